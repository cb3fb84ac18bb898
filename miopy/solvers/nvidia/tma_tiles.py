"""Which pixels a tile of the TMA kernel takes, and how its results are stored."""

import functools

from miopy.solvers.common.grid import widest
from miopy.solvers.nvidia import tma_boxes
from miopy.solvers.nvidia.specialised import Store, store_along_rows
from miopy.solvers.nvidia.tma_boxes import Box
from miopy.solvers.nvidia.tma_operands import Source
from miopy.solvers.space import Config

# Storing decides the time of a 1x1 up to so many channels, if its results outgrow the cache.
_FEW_CHANNELS, CACHED_RESULTS = 128, 16 << 20
_LONG_PLANE = 1024


@functools.lru_cache(maxsize=512)
def box_of(source: Source, shapes_vary: bool, rows: int, halo: int, square: int) -> Box | None:
    window = source.window
    extents = tma_boxes.extents_of(window, shapes_vary)
    if source.in_planes:
        return None if square else tma_boxes.planes_box(extents, rows)
    if not shapes_vary and not source.is_transposed_locally and _waits_for_partial_sectors(source):
        return None if square else tma_boxes.overlapping_box(rows)
    most = 1 << 16 if source.reads_rows else tma_boxes.MOST_BOX_ELEMENTS
    limits = (most, *(most // slide.step for slide in window.slides))
    if source.rolled_taps > 1:
        extents = (extents[0], 1, extents[2] if window.slides[1].count > 1 else 1, extents[3])
    # With channels first, memory is read or written a row of the box at a time.
    run_cost = 2.0 * (source.reads_rows + (window.result.channel > 1))
    multiple = widest(8, extents[3]) if run_cost else 1
    *outer, reach_w = tma_boxes.reaches_of(window, halo)
    reaches, in_pieces = (*outer, source.skipped_lines + reach_w), source.is_transposed_locally
    if in_pieces and halo == 0 and window.slides[2].most_taps > 1:  # Only the first tap's boxes would be aligned.
        return None
    return tma_boxes.best_box(
        extents, limits, reaches, rows, bool(square), run_cost, 8 if in_pieces else multiple, in_pieces
    )


def _waits_for_partial_sectors(source: Source) -> bool:
    """Whether a third more multiplying is worth it, to store long planes that start inside a sector in whole ones."""
    window = source.window
    plane, is_row = window.result.channel, window.is_pointwise and window.slides[2].count == window.result.channel
    is_unaligned = is_row and source.result_size == 2 and plane % tma_boxes.SECTOR_HALVES > 0 and plane >= _LONG_PLANE
    return is_unaligned and window.channels <= _FEW_CHANNELS and window.pixels * window.filters > CACHED_RESULTS


def store_of(source: Source, box: Box, config: Config, size: int, can_deal: bool, has_residual: bool) -> Store:
    window, most, along_w = source.window, min(16 // size, 8), source.window.slides[2]
    if window.result.channel == 1 or source.column_phases > 1:
        across = source.column_phases == 1
        width = widest(most, window.filters if across else source.column_phases, config.tile_n // 4)
        dealt = width > 2 and across and can_deal and window.filters % (4 * width) == 0
        return Store(width, staged=width > 2 and not dealt, across_channels=across, dealt=dealt)
    if len(along_w.phases) > 1 or along_w.result_stride > 1 or config.tile_n % 16:
        return Store()
    straddles = box.block_w == 0 and box.lines > box.loaded_w
    width = widest(most, along_w.result_size, box.w, box.loaded_w if straddles else 0)
    return store_along_rows(width, size, has_residual)
