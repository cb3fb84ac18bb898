"""The CPU's convolution in depthwise or small groups, with the channels last (kernels/cpu/depthwise_rows.cl)."""

import math
from dataclasses import replace

from miopy import dtypes, layouts
from miopy.device import Device
from miopy.plan import Plan
from miopy.problem import ConvProblem
from miopy.solvers.base import Solver
from miopy.solvers.common.copying import StridedView, copy_launch
from miopy.solvers.common.cost import cpu_seconds
from miopy.solvers.common.cpu_limits import native_width
from miopy.solvers.common.direct_general import border_plan
from miopy.solvers.common.geometry import Strides, geometry_of
from miopy.solvers.common.grid import balanced, ceil_div, round_up, widest
from miopy.solvers.common.packing import PACKED
from miopy.solvers.common.sliding_window import (
    SlidingWindow,
    backward_window,
    forward_window,
    sliding_window_of,
    why_not_sliding,
)
from miopy.solvers.cpu import cores
from miopy.solvers.cpu.depthwise_slide import (
    MOST_UNROLLED_TAPS,
    slide_constants,
    slide_context,
    slide_cycles,
)
from miopy.solvers.space import Config, Space, at_most, covering

# More than this would crowd the source out of the first cache, so the channels are then taken in blocks.
_MOST_WEIGHT_BYTES, _BLOCK_BYTES = 20_000, 256


class DepthwiseRows(Solver):
    """Forward and backward-data. It streams through the tensors in the order of memory."""

    name = "DepthwiseRows"

    def why_not(self, problem: ConvProblem, device: Device) -> str | None:
        if reason := cores.why_not_cpu(problem, device) or why_not_sliding(problem):
            return reason
        if problem.groups < 2:
            return "it needs several groups"
        along_w = sliding_window_of(problem).slides[2]
        if not layouts.is_channels_last(problem.layout):
            return "it needs the channels last"
        if not 0 < along_w.most_taps <= MOST_UNROLLED_TAPS:
            return f"it unrolls 1 to {MOST_UNROLLED_TAPS} taps along W"
        return None

    def space(self, problem: ConvProblem, device: Device) -> Space:
        window = sliding_window_of(problem)
        width = _width(problem, device)
        items = covering((1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14), window.slides[2].count)
        # The prefetches are unrolled, and grow with the square of the stride.
        return Space(
            {
                "width": (width,),
                "item_w": items,
                "ahead": (0, 1, 2, 4) if window.slides[2].step <= 4 and window.channels == window.filters else (0,),
            }
        )

    def default_config(self, problem: ConvProblem, device: Device) -> Config:
        space, work = self.space(problem, device), cores.Work(problem, device)
        ahead = at_most(space.choices["ahead"], 2 * cores.wants_prefetch(problem, device))
        # The accumulators share the registers with a row of taps and one element, unless the taps are very many.
        unspilled = max(device.vector_registers - sliding_window_of(problem).slides[2].most_taps - 1, 7)
        configs = [each for each in space if each.ahead == ahead and each.item_w <= min(14 - 3 * ahead, unspilled)]
        return min(configs, key=lambda config: _seconds(work, config))

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        packing, window = _packing(problem, device, config.width)
        along_w, (block_c, span, items) = window.slides[2], _split(problem, device, config)
        tap_counts = sorted({phase.taps for phase in along_w.phases} - {0})
        launch = cores.window_launch(
            "depthwise_rows",
            problem,
            window,
            (PACKED,),
            items,
            constants=slide_constants(along_w, config)
            | {"AHEAD": config.ahead, "GROUP_LANES": min(window.filters, config.width)},
            sizes={"SPAN": span, "BLOCK_C": block_c, "PATCH": geometry_of(problem).taps * window.channels},
            context=slide_context(along_w, config, along_w.most_taps) | {"tap_counts": tap_counts},
            seconds=_seconds(cores.Work(problem, device), config),
            activates_late=True,
        )
        return packing + Plan((launch,)) + border_plan(problem, device)


def _width(problem: ConvProblem, device: Device) -> int:
    """A vector is a part of one group's filters, or whole groups that read where they write."""
    window, native = sliding_window_of(problem), native_width(device, problem.accumulator)
    is_whole = window.channels == window.filters and native % window.filters == 0
    return widest(native, window.result_channels if is_whole else window.filters)


def _packing(problem: ConvProblem, device: Device, width: int) -> tuple[Plan, SlidingWindow]:
    """With the window that reads what it packs."""
    geometry, window = geometry_of(problem), sliding_window_of(problem)
    taps, lanes, tap = [axis.taps for axis in geometry.axes], min(window.filters, width), window.channels * width
    spatial, vector, groups = (taps[1] * taps[2] * tap, taps[2] * tap, tap), geometry.taps * tap, width // lanes
    # Each axis's extent, its stride in the weights, and its stride in the packed ones.
    axes = [
        (window.groups // groups, groups * window.w_group, window.filters // lanes * vector),
        (window.filters // lanes, lanes * window.w_filter, vector),
        *zip(taps, geometry.w.spatial, spatial, strict=True),
        (window.channels, window.w_channel, width),
        (groups, window.w_group, lanes),
        (lanes, window.w_filter, 1),
    ]
    shape, given, packed = zip(*axes, strict=True)
    source = StridedView.in_elements("w", problem.w_dtype, given)
    launch = copy_launch(shape, source, StridedView.in_elements(PACKED, problem.accumulator, packed), device)
    plan = Plan(packing=(launch,), packed={PACKED: problem.elements_of("w") * dtypes.size_of(problem.accumulator)})
    geometry = replace(geometry, w=Strides(0, 0, spatial))
    return plan, (forward_window if problem.direction == "forward" else backward_window)(geometry)


def _split(problem: ConvProblem, device: Device, config: Config) -> tuple[int, int, int]:
    """The channels and the rows of a work-item, and how many items there are."""
    window, size = sliding_window_of(problem), dtypes.size_of(problem.accumulator)
    rows, block_c = window.pixels // window.slides[2].count * window.phases, window.result_channels
    # The prefetches count on whole pixels.
    if not config.ahead and window.patch * block_c * size > _MOST_WEIGHT_BYTES:
        block_c = round_up(balanced(block_c, _BLOCK_BYTES // size), 16)
    blocks = ceil_div(window.result_channels, block_c)
    span = ceil_div(rows, round_up(ceil_div(8 * device.compute_units, blocks), min(device.compute_units, 4)))
    return block_c, span, blocks * ceil_div(rows, span)


def _seconds(work: cores.Work, config: Config) -> float:
    window, device = sliding_window_of(work.problem), work.device
    along_w = window.slides[2]
    tiles = ceil_div(along_w.count, config.item_w)
    per_row = slide_cycles(along_w, device, config.item_w, along_w.most_taps)
    if device.shapes_vary or len(along_w.phases) > 1:  # The tiles at both ends then check every element.
        per_row += min(2 / tiles, 1) * 0.7 * along_w.span(config.item_w)
    if window.channels > 1:
        problem, pixel_bytes = work.problem, along_w.source_stride * dtypes.size_of(work.problem.dtype)
        # Each line is read once for each of its channels, so a row's lines must not crowd one set of the first cache.
        crowds = along_w.span(config.item_w) * math.gcd(pixel_bytes, 4096) > 10 * 4096
        per_row *= (0.8 + window.channels / 400) * (1 + crowds) * (1 if problem.dtype == problem.accumulator else 2)
    per_tile = window.channels * window.mean_taps / along_w.most_taps * 1.3 * per_row + 6 + 1.5 * config.item_w
    cycles = (
        window.pixels / along_w.count * window.phases * tiles * (30 + window.result_channels / config.width * per_tile)
    )
    return cpu_seconds(device, cycles, _split(work.problem, device, config)[2], work.traffic)
