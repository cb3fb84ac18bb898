"""The box of pixels that makes a tile's rows, and how its lines lie in local memory (kernels/nvidia/gemm_tma.cl)."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from miopy.solvers.common.grid import balanced, ceil_div, round_up
from miopy.solvers.common.sliding_window import SlidingWindow

MOST_BOX_ELEMENTS = 256
SECTOR_HALVES = 16
# The pixels of a row that are transposed at once. TMA is slow on lines that it does not swizzle, and on short ones.
SHORT_PIECE, LONG_PIECE = 32, 64
# What an extent is taken for where one kernel is to serve many shapes.
_TYPICAL_EXTENTS = ((1 << 16,), (192, 192), (16, 64, 64))
# From a box's width to that of its loaded rows.
_Width = Callable[[int], int]


class Box(NamedTuple):
    n: int
    d: int
    h: int
    w: int
    loaded_h: int
    loaded_w: int
    # From one eight rows of the tile to the next, in lines.
    group_lines: int = 8
    # The blocks of 64 rows stand `blocks_w` side by side, `block_w` lines apart, and in rows `block_lines` apart.
    blocks_w: int = 1
    block_w: int = 0
    block_lines: int = 64
    # Whether a block's last rows are the next one's first.
    overlaps: bool = False

    @property
    def lines(self) -> int:
        return self.n * self.d * self.loaded_h * self.loaded_w

    def read_lines(self, rows: int) -> int:
        """With those that rows beyond the box read."""
        last = rows // 64 - 1
        first = last % self.blocks_w * self.block_w + last // self.blocks_w * self.block_lines
        reach = (self.loaded_h - self.h) * self.loaded_w + self.loaded_w - self.w
        return max(first + 7 * self.group_lines + 8 + reach, self.lines)

    def count(self, extents: tuple[int, ...]) -> int:
        return math.prod(map(ceil_div, extents, self))

    def constants(self) -> dict[str, int]:
        return {(f"BOX_{name}" if len(name) == 1 else name).upper(): value for name, value in self._asdict().items()}


def extents_of(window: SlidingWindow, typical: bool = False) -> tuple[int, ...]:
    counts = [slide.count for slide in window.slides]
    if not typical:
        return (window.batch, *counts)
    rank = 3 - next((axis for axis, count in enumerate(counts) if count > 1), 2)
    return (1,) * (4 - rank) + _TYPICAL_EXTENTS[rank - 1]


def reaches_of(window: SlidingWindow, halo: int) -> tuple[int, ...]:
    """How far the taps reach beyond a box along D, H and W, if the last `halo` axes are loaded with that."""
    return tuple(slide.span(1) - 1 if axis >= 3 - halo else 0 for axis, slide in enumerate(window.slides))


def halos_of(window: SlidingWindow, most: int = 2) -> list[int]:
    """The numbers of axes that can have a halo, and gain by the last of them."""
    slides = window.slides[::-1]
    unstrided = [halo for halo in range(1, most + 1) if all(slide.step == 1 for slide in slides[:halo])]
    return [0, *(halo for halo in unstrided if slides[halo - 1].most_taps > 1)]


def lengths_of(extent: int, most: int, multiple: int = 1) -> list[int]:
    """The lengths that cut an extent into equal parts, and the powers of two."""
    cells, most = ceil_div(extent, multiple), min(most // multiple, ceil_div(extent, multiple))
    parts = range(ceil_div(cells, max(most, 1)), ceil_div(cells, max(most, 1)) + 6)
    equal = {ceil_div(cells, count) for count in parts} | {1 << power for power in range(most.bit_length())}
    return [length * multiple for length in sorted(equal) if length <= most]


@functools.lru_cache(maxsize=512)
def best_box(
    extents: tuple[int, ...],
    limits: tuple[int, ...],
    reaches: tuple[int, ...],
    rows: int,
    square: bool,
    run_cost: float,
    multiple: int,
    in_pieces: bool = False,
) -> Box | None:
    """Of the boxes whose loaded extents keep to `limits`, about the one with the fewest tiles and lines.

    The blocks of a `square` one are 8 x 8 pixels. Its width is a `multiple`, and each row costs `run_cost` pixels.
    Rows that are loaded `in_pieces` are rounded up to those.
    """

    def cost(box: Box) -> tuple[float, int, int]:
        each = rows * (1 + run_cost / box.w) + 0.06 * box.lines * any(reaches)
        return box.count(extents) * each, box.n, -min(box.h, box.w)

    def loaded(w: int) -> int:
        return round_up(w + reaches[2], 1 if not in_pieces else LONG_PIECE if w >= 4 * LONG_PIECE else SHORT_PIECE)

    boxes = _in_blocks(extents, limits, reaches[1], loaded, rows, 8 if square else 64) if any(reaches) else iter(())
    found = [*boxes, *(() if square else _dense(extents, limits, reaches, loaded, rows, multiple))]
    return min(found, key=cost, default=None)


def _dense(
    extents: tuple[int, ...],
    limits: tuple[int, ...],
    reaches: tuple[int, ...],
    loaded: _Width,
    rows: int,
    multiple: int,
) -> Iterator[Box]:
    """A tile's rows are consecutive lines, the halo's among them."""
    _, reach_h, reach_w = reaches
    for w in lengths_of(extents[3], min(rows, limits[3] - reach_w), multiple):
        room = (rows - w) // loaded(w) + 1
        heights = lengths_of(extents[2], min(room, limits[2] - reach_h))
        for h in heights[-1:] if reach_h else heights:
            yield from _stacked(
                extents, limits, Box(1, 1, h, w, h + reach_h, loaded(w)), (room - h) // (h + reach_h) + 1
            )


def _in_blocks(
    extents: tuple[int, ...], limits: tuple[int, ...], reach_h: int, loaded: _Width, rows: int, block_w: int
) -> Iterator[Box]:
    """Each block of 64 rows is `block_w` pixels wide, and starts on a line of its own."""
    blocks, block_h = rows // 64, 64 // block_w
    for blocks_w in (count for count in range(1, blocks + 1) if blocks % count == 0):
        w, room = blocks_w * block_w, blocks // blocks_w * block_h
        loaded_w = loaded(w)
        if loaded_w > limits[3] or w >= round_up(extents[3], block_w) + block_w:
            continue
        group_lines = loaded_w if block_w == 8 else 8
        for h in lengths_of(extents[2], min(room, limits[2] - reach_h)):
            box = Box(1, 1, h, w, h + reach_h, loaded_w, group_lines, blocks_w, block_w, block_h * loaded_w)
            yield from _stacked(extents, limits, box, (room - h) // box.loaded_h + 1)
            if h <= block_h <= box.loaded_h:  # Each row of blocks can have an image to itself.
                yield from _stacked(extents, limits, box._replace(block_lines=box.loaded_h * loaded_w), room // block_h)


def _stacked(extents: tuple[int, ...], limits: tuple[int, ...], box: Box, planes: int) -> Iterator[Box]:
    """The box with so many planes at most, along D and the batch."""
    for d in {1, balanced(extents[1], min(planes, limits[1]))}:
        yield box._replace(d=d, n=balanced(extents[0], min(planes // d, limits[0])))


def planes_box(extents: tuple[int, ...], rows: int) -> Box:
    """Whole blocks of 64 pixels from one long row of each image."""
    widths = (w for w in range(64, rows + 1, 64) if rows % w == 0)
    return min((Box(rows // w, 1, 1, w, 1, w) for w in widths), key=lambda box: (box.count(extents), box.n))


def overlapping_box(rows: int) -> Box | None:
    """From one long row, in blocks that share a sector of 16-bit results with the next."""
    blocks, step = rows // 64, 64 - SECTOR_HALVES
    box = Box(1, 1, 1, blocks * step, 1, blocks * step + SECTOR_HALVES, blocks_w=blocks, block_w=step, overlaps=True)
    return box if box.loaded_w <= MOST_BOX_ELEMENTS else None
