"""Which pixels a tile of the TMA kernel takes, and how its results are stored."""

import functools

from miopy.solvers.common.grid import widest
from miopy.solvers.nvidia import tma_boxes
from miopy.solvers.nvidia.specialised import Store
from miopy.solvers.nvidia.tma_boxes import Box
from miopy.solvers.nvidia.tma_operands import Source
from miopy.solvers.space import Config


@functools.lru_cache(maxsize=512)
def box_of(source: Source, shapes_vary: bool, rows: int, halo: int, square: int) -> Box | None:
    window = source.window
    extents = tma_boxes.extents_of(window, shapes_vary)
    if source.in_planes:
        return None if square else tma_boxes.planes_box(extents, rows)
    most = 1 << 16 if source.gathering_warps else tma_boxes.MOST_BOX_ELEMENTS
    limits = (most, *(most // slide.step for slide in window.slides))
    # With channels first, memory is read or written a row of the box at a time.
    run_cost = 2.0 * (bool(source.gathering_warps) + (window.result.channel > 1))
    multiple = widest(8, extents[3]) if run_cost else 1
    return tma_boxes.best_box(
        extents, limits, tma_boxes.reaches_of(window, halo), rows, bool(square), run_cost, multiple
    )


def store_of(source: Source, box: Box, config: Config, size: int, can_deal: bool) -> Store:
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
    return Store(width, staged=width > 1, along_rows=width > 1)
