"""How dy and x reach the TMA kernel of the weights' gradient: with their channels last, and if large in parts."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from miopy import layouts
from miopy.device import Device
from miopy.plan import Plan
from miopy.problem import ConvProblem
from miopy.solvers.common.cost import least_bytes
from miopy.solvers.common.grid import balanced, ceil_div
from miopy.solvers.common.matrix import Axis
from miopy.solvers.common.sliding_window import Slide, SlidingWindow, sliding_window_of
from miopy.solvers.nvidia.tma_operands import tma_strides, with_source
from miopy.solvers.nvidia.transposing import Run, channels_last, transpose_launch

OHWI = "w_channels_last"
# With the splits' sums, more would pass the usual limit on the workspace.
MOST_COPIED_BYTES = 176 << 20
_MOST_PARTS = 1024
# In slabs with fewer rows, too much of x is copied twice.
_LEAST_ROWS = 16


class Part(NamedTuple):
    """Some of the pixels, as the kernel sees them after the launches of `copying`."""

    copying: Plan
    window: SlidingWindow
    # Of dy and of x: the buffer, and the part's first element in it.
    buffers: tuple[str, ...]
    firsts: tuple[int, ...]


class Band(NamedTuple):
    """The groups that the kernel takes as one."""

    channels: int
    filters: int
    # How many bands there are.
    number: int


class Operands(NamedTuple):
    parts: tuple[Part, ...]
    band: Band
    # Gives the result its layout.
    after: Plan
    elements: int
    # By the largest part.
    moved_bytes: float

    @property
    def window(self) -> SlidingWindow:
        return self.parts[0].window


class _Cut(NamedTuple):
    """A window on whole images, or on a slab of one, and the first elements of dy and x under it."""

    window: SlidingWindow
    firsts: tuple[int, int]
    axis: int = 0


@functools.lru_cache(maxsize=64)
def operands_of(problem: ConvProblem, device: Device) -> Operands:
    window = sliding_window_of(problem)
    parts: tuple[Part, ...] = (_part(window, _Cut(window, (0, 0)), problem.dtype, device),)
    if MOST_COPIED_BYTES < (copied := parts[0].copying.workspace_bytes) < MOST_COPIED_BYTES * _MOST_PARTS:
        parts = tuple(_part(window, cut, problem.dtype, device) for cut in _cuts(window, copied / window.batch))
    moved = least_bytes(problem) / len(parts)
    return Operands(parts, _band(window), _laying_out(problem, window, device), problem.elements_of("w"), moved)


def _band(window: SlidingWindow) -> Band:
    """About the shortest line of channels. TMA starts on multiples of eight."""
    step = 8 // math.gcd(8, window.channels, window.filters)
    merged = min(max(32 // window.channels // step, 1) * step, window.groups)
    return Band(merged * window.channels, merged * window.filters, ceil_div(window.groups, merged))


def _cuts(window: SlidingWindow, image_bytes: float) -> Iterator[_Cut]:
    dy, x = window.result.outer, window.source.outer
    if image_bytes <= MOST_COPIED_BYTES:
        images = balanced(window.batch, int(MOST_COPIED_BYTES / image_bytes))
        for first in range(0, window.batch, images):
            yield _Cut(replace(window, batch=min(images, window.batch - first)), (first * dy, first * x))
        return
    slabs = math.ceil(image_bytes / MOST_COPIED_BYTES)
    axis = max(range(3), key=lambda each: min(window.slides[each].count, _LEAST_ROWS * slabs))
    slide = window.slides[axis]
    halo = ceil_div(slide.span(1) - 1, slide.step)
    rows = balanced(slide.count, max(int(slide.count * MOST_COPIED_BYTES / image_bytes) - halo, halo, 1))
    for image in range(window.batch):
        for first in range(0, slide.count, rows):
            slab, start = _slab(slide, first, min(rows, slide.count - first))
            slides = (*window.slides[:axis], slab, *window.slides[axis + 1 :])
            firsts = (image * dy + first * slide.result_stride, image * x + start * slide.source_stride)
            yield _Cut(replace(window, batch=1, slides=slides), firsts, axis)


def _slab(slide: Slide, first: int, rows: int) -> tuple[Slide, int]:
    """Some rows of dy, and the first row of x that they need. It has one even if they meet only padding."""
    origin = slide.phases[0].origin + first * slide.step
    start = min(max(origin, 0), slide.source_size - 1)
    size = max(min(origin + slide.span(rows), slide.source_size) - start, 1)
    phase = replace(slide.phases[0], origin=origin - start)
    return replace(slide, phases=(phase,), source_size=size, result_size=rows), start


def _part(whole: SlidingWindow, cut: _Cut, dtype: str, device: Device) -> Part:
    window, copying, buffers, firsts, strides = cut.window, Plan(), [], [], []
    for name, channels, given, size, first in (
        ("y", window.result_channels, window.result, "result_size", cut.firsts[0]),
        ("x", window.groups * window.channels, window.source, "source_size", cut.firsts[1]),
    ):
        sizes = [getattr(slide, size) for slide in window.slides]
        if tma_strides((whole.batch, *(getattr(slide, size) for slide in whole.slides)), given, 2) is None:
            shape = (window.batch, channels, *sizes)
            copy, name, given = channels_last(name, dtype, shape, given, device, first, cut.axis)
            copying, first = copying + copy, 0
        buffers.append(name)
        firsts.append(first)
        strides.append(tma_strides((window.batch, *sizes), given, 2))
    assert strides[0] is not None and strides[1] is not None
    slides = (replace(slide, result_stride=step) for slide, step in zip(window.slides, strides[0].spatial, strict=True))
    window = with_source(replace(window, result=strides[0], slides=tuple(slides)), strides[1])
    return Part(copying, window, tuple(buffers), tuple(firsts))


def _laying_out(problem: ConvProblem, window: SlidingWindow, device: Device) -> Plan:
    taps, channels, filters = round(window.mean_taps), window.channels, window.result_channels
    oihw, ohwi, _ = layouts.weight_layouts(len(problem.stride))
    if problem.weight_layout == ohwi or (problem.weight_layout == oihw and min(taps, channels) == 1):
        return Plan()
    batch: Run = (filters, window.patch, window.patch)
    columns, rows = (channels, 1, taps), Axis(taps, channels)
    if problem.weight_layout != oihw:
        batch, columns, rows = (1, 0, 0), (window.patch, 1, filters), Axis(filters, window.patch)
    launch = transpose_launch((OHWI, "w"), problem.out_dtype, batch, columns, rows, columns[2], device)
    return Plan((launch,), {OHWI: problem.bytes_of("w")})
