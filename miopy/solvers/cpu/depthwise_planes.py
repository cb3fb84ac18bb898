"""The CPU's depthwise convolution for large filters, or with the channels first (kernels/cpu/depthwise_planes.cl)."""

from miopy import dtypes, layouts
from miopy.device import Device
from miopy.plan import Plan
from miopy.problem import ConvProblem
from miopy.solvers.base import Solver
from miopy.solvers.common.cost import cpu_seconds, traffic_seconds
from miopy.solvers.common.cpu_limits import MOST_PRIVATE_BYTES, native_width
from miopy.solvers.common.direct_general import border_plan
from miopy.solvers.common.grid import balanced, ceil_div, round_up
from miopy.solvers.common.packing import PACKED, packed_by_tap
from miopy.solvers.common.sliding_window import Slide, SlidingWindow, sliding_window_of, why_no_single_window
from miopy.solvers.cpu import cores
from miopy.solvers.cpu.depthwise_slide import slide_constants, slide_context, slide_cycles, why_not_across_channels
from miopy.solvers.space import Config, Space, covering

# The part of the first-level cache that a block of taps and its elements may take.
_NEAREST_BYTES = 20 * 1024


class DepthwisePlanes(Solver):
    """Forward, and backward-data at stride 1, on a copy of a few channels that it keeps in the cache."""

    name = "DepthwisePlanes"

    def why_not(self, problem: ConvProblem, device: Device) -> str | None:
        if reason := why_not_across_channels(problem, device) or why_no_single_window(problem):
            return reason
        if len(problem.stride) > 2:
            return "it needs one or two spatial axes"
        return None if any(self.space(problem, device)) else "the cells under its filter must fit a thread's stack"

    def space(self, problem: ConvProblem, device: Device) -> Space:
        window = sliding_window_of(problem)
        _, height, along_w = window.slides
        # Channels that are first are transposed four at a time.
        native = max(native_width(device, problem.accumulator), 4)
        choices = {
            "width": sorted({max(native // 2, 4), native}),
            "item_w": covering((1, 4, 7, 8, 10, 12, 14), along_w.count),
            "tap_block": sorted({min(taps, along_w.most_taps) for taps in (1, 3, 4, 5, 6, 7, 9, 13)}),
            "block_h": covering((1, 8, 16, 32, 64), height.count),
            "block_w": covering((8, 16, 32, 64, 128, 512), along_w.count),
        }

        def allows(config: Config) -> bool:
            block_w = round_up(config.block_w, config.item_w)
            vectors = height.span(config.block_h) * (along_w.span(block_w) + 4) + config.block_h * (block_w + 4)
            private = (vectors + window.patch) * config.width * dtypes.size_of(problem.accumulator)
            return config.item_w + config.tap_block < device.vector_registers and private <= MOST_PRIVATE_BYTES

        return Space(choices, allows)

    def default_config(self, problem: ConvProblem, device: Device) -> Config:
        space, window = self.space(problem, device), sliding_window_of(problem)
        narrow = space.choices["width"][0]
        likely = {name: space.choices[name][-3:] for name in ("block_h", "block_w")}
        likely["tap_block"] = space.choices["tap_block"][1:] or (1,)
        likely["width"] = (narrow,) if window.groups <= narrow else space.choices["width"][-1:]
        configs = list(space.extended(likely)) or [next(iter(space))]
        traffic = traffic_seconds(problem, device)
        return min(configs, key=lambda config: _seconds(window, device, config, traffic))

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        packing, window = packed_by_tap(problem, device)
        _, height, along_w = window.slides
        row_bytes = (
            (along_w.span(config.item_w) + along_w.most_taps) * config.width * dtypes.size_of(problem.accumulator)
        )
        constants = {
            "CHANNELS_LAST": layouts.is_channels_last(problem.layout),
            "MOST_TAPS_H": height.most_taps,
            "TAP_BLOCK": config.tap_block,
            "ROW_BLOCK": balanced(height.most_taps, max(_NEAREST_BYTES // row_bytes, 2)),
            "BLOCK_H": config.block_h,
            "BLOCK_W": round_up(config.block_w, config.item_w),
            "SPAN_H": height.span(config.block_h),
        }
        launch = cores.window_launch(
            "depthwise_planes",
            problem,
            window,
            (PACKED,),
            _items(window, config),
            constants=slide_constants(along_w, config) | constants,
            sizes={},
            context=slide_context(along_w, config, config.tap_block),
            seconds=_seconds(window, device, config, traffic_seconds(problem, device)),
        )
        return packing + Plan((launch,)) + border_plan(problem, device)


def _blocks(window: SlidingWindow, config: Config) -> tuple[int, int]:
    _, height, along_w = window.slides
    return ceil_div(height.count, config.block_h), ceil_div(along_w.count, round_up(config.block_w, config.item_w))


def _items(window: SlidingWindow, config: Config) -> int:
    down, across = _blocks(window, config)
    return window.batch * ceil_div(window.groups, config.width) * down * across


def _taps_inside(slide: Slide, results: int) -> float:
    """About how many taps reach the source from a run of results."""
    overhang = min(max(-slide.phases[0].origin / slide.tap_step - results / 2, 0), slide.most_taps / 2)
    reaching = slide.most_taps - overhang**2 * slide.tap_step / slide.source_size
    return max(reaching, min(slide.source_size / slide.tap_step + results - 1, slide.most_taps / 2), 1)


def _seconds(window: SlidingWindow, device: Device, config: Config, traffic: float) -> float:
    _, height, along_w = window.slides
    down, across = _blocks(window, config)
    per_row = slide_cycles(along_w, device, config.item_w, config.tap_block)
    if config.tap_block < along_w.most_taps:
        per_row = _taps_inside(along_w, config.item_w) * (per_row / config.tap_block) + 2 * config.tap_block
    tiles = height.count * ceil_div(along_w.count, config.item_w)
    multiplying = tiles * (_taps_inside(height, 1) * per_row + 8 + config.item_w)
    copied = (height.count * height.step + (down - 1) * height.span(1)) * (
        along_w.count * along_w.step + across * (along_w.span(1) + 4)
    )
    moving = 4 * (copied + height.count * along_w.count) + 2 * down * across * window.patch
    # The last channels go one by one.
    vectors = ceil_div(window.groups, config.width)
    moving *= vectors + window.groups % config.width
    # With the channels last, a plane has one line of each pixel, which memory cannot stream.
    waiting = traffic * (1 if window.across_channels else 0.5)
    return cpu_seconds(device, window.batch * (vectors * multiplying + moving), _items(window, config)) + waiting
