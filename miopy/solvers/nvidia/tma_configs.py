"""The configs of `ImplicitGemmHalo` that are worth an estimate."""

import itertools
from collections.abc import Iterator

from miopy import dtypes
from miopy.device import Device
from miopy.problem import ConvProblem
from miopy.solvers.common.grid import ceil_div, round_up
from miopy.solvers.nvidia import tma_boxes, tma_operands
from miopy.solvers.nvidia.tma_boxes import SHORT_PIECE, halos_of
from miopy.solvers.nvidia.tma_operands import Reading, Source
from miopy.solvers.nvidia.tma_pipeline import MOST_COLUMNS, Pipeline
from miopy.solvers.nvidia.tma_tiles import box_of
from miopy.solvers.space import Config

_TILES_N = (8, 16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 224, 256)
LINES = (32, 64, 128)
# The `halo` with which the taps of the outermost axis roll (kernels/nvidia/gemm_tma.cl).
ROLLING = 3
# The tiles, multiplying warps and resident work-groups that the default is chosen from.
_SHAPES = (
    (64, 4, 1),
    (64, 4, 2),
    (128, 4, 2),
    (128, 8, 1),
    (128, 8, 2),
    (192, 12, 1),
    (256, 8, 1),
    (256, 8, 2),
    (384, 12, 1),
    (512, 8, 1),
)


def source_for(source: Source, halo: int) -> Source | None:
    """As the kernel sees it with this halo. None if its taps cannot roll."""
    if halo != ROLLING:
        return source
    rolled = tma_operands.rolled(source)
    return rolled if rolled and rolled.rolled_taps * source.columns <= MOST_COLUMNS else None


def rolls_in_vain(pipeline: Pipeline) -> bool:
    """Whether too many tiles would only prepare sums, or the sums would crowd the registers in which they move."""
    preparing = pipeline.source.preparing_tiles
    return preparing > 0 and (pipeline.run < 2 * preparing or pipeline.sums > 128)


def tiles_n_of(phases: int) -> list[int]:
    """Whole filters, each with all its phases."""
    tiles = {round_up(each, 8 * phases // min(phases & -phases, 8)) for each in _TILES_N}
    return sorted(tile for tile in tiles if tile <= MOST_COLUMNS)


def packs_of(problem: ConvProblem, device: Device, source: Source) -> tuple[int, ...]:
    """The values of `pack` that are worth a look."""
    ready = tma_operands.weights_in_place(source, problem.dtype)
    if tma_operands.packed_weights(source, problem.dtype, LINES[-1], device) is None:
        return (0,) if ready else ()
    if ready is None or (ready.transposed and problem.packed_weights):
        return (1,)
    return (0, 1) if ready.transposed else (0,)


def likely_configs(problem: ConvProblem, device: Device, reading: int, source: Source) -> Iterator[Config]:
    window, columns = source.window, source.columns
    channel_bytes = window.channels * dtypes.size_of(problem.dtype)
    least = round_up(channel_bytes, 32)
    slack = 1 if window.groups > 1 else 1.15
    line = max(each for each in LINES if round_up(channel_bytes, each) <= slack * least)
    # For each number of tiles across the columns the narrowest, and none that leaves much idle.
    by_count = {ceil_div(columns, tile): tile for tile in tiles_n_of(source.column_phases)[::-1]}
    wasted = {tile: count * tile / columns for count, tile in by_count.items() if tile >= min(columns, 32)}
    tiles_n = [tile for tile, waste in wasted.items() if waste <= 1.08 * min(wasted.values()) or tile in (64, 128)]
    packs = packs_of(problem, device, source)
    halos = [0] if reading == Reading.UNFOLDED else halos_of(window)
    halos = halos[-1:] if source.reads_rows else halos
    for (tile_m, warps_m, resident), halo, square in itertools.product(_SHAPES, [*halos, ROLLING], (0, 1)):
        if square > halo or (read := source_for(source, halo)) is None:
            continue
        if resident > 1 and (halo == ROLLING or source.is_transposed_locally):
            continue
        if halo == ROLLING and square and source.gathering_warps:  # Its short rows would each come from memory.
            continue
        if (box := box_of(read, device.shapes_vary, tile_m, halo, square)) is None:
            continue
        boxes = box.count(tma_boxes.extents_of(read.window)) * window.phases
        for tile_n, pack in itertools.product(tiles_n, packs):
            tiles = boxes * ceil_div(columns, tile_n) * window.groups
            # Small tiles only serve to fill the device, and a second work-group needs tiles to spare.
            is_small = tile_m * tile_n < 128 * min(columns, 128) or 2 * tile_n < min(columns, 128)
            if (is_small and tiles > 4 * device.compute_units) or (resident > 1 and tiles <= device.compute_units):
                continue
            # Beside the gathering of a whole halo, the widest tiles ask more of the cache than the model knows.
            if source.gathering_warps and halo == 2 and tile_n > 192:
                continue
            # Wide tiles hide a gather, and then a halo that is rounded up to pieces only costs.
            if source.is_transposed_locally and halo == 2 and (tile_n > 128 or window.slides[2].count < SHORT_PIECE):
                continue
            shape = {"tile_m": tile_m, "tile_n": tile_n, "warps_m": warps_m, "resident": resident, "line_bytes": line}
            yield Config(shape, halo=halo, square=square, reading=reading, pack=pack, splits=1)
