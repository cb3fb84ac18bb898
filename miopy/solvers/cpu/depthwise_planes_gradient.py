"""The CPU's gradient of depthwise weights with the channels first (kernels/cpu/depthwise_planes_gradient.cl)."""

from miopy import dtypes, layouts
from miopy.device import Device
from miopy.plan import Launch, Plan
from miopy.problem import ConvProblem
from miopy.solvers.base import Solver
from miopy.solvers.common import split_k
from miopy.solvers.common.cost import cpu_seconds, traffic_seconds
from miopy.solvers.common.cpu_limits import MOST_PRIVATE_BYTES, native_width
from miopy.solvers.common.grid import ceil_div
from miopy.solvers.common.sliding_window import SlidingWindow, sliding_window_of
from miopy.solvers.cpu import cores
from miopy.solvers.cpu.depthwise_slide import MOST_UNROLLED_TAPS, why_not_depthwise
from miopy.solvers.space import Config, Space, covering


class DepthwisePlanesGradient(Solver):
    """Backward-weights, on a copy of a few channels that it keeps in the cache."""

    name = "DepthwisePlanesGradient"

    def why_not(self, problem: ConvProblem, device: Device) -> str | None:
        if reason := cores.why_not_cpu(problem, device) or why_not_depthwise(problem):
            return reason
        if problem.direction != "backward_weights" or layouts.is_channels_last(problem.layout):
            return "it computes backward-weights with the channels first"
        if len(problem.stride) > 2 or sliding_window_of(problem).slides[2].most_taps > MOST_UNROLLED_TAPS:
            return f"it takes one or two spatial axes, and at most {MOST_UNROLLED_TAPS} taps along W"
        return None if any(self.space(problem, device)) else "the cells under its filter must fit a thread's stack"

    def space(self, problem: ConvProblem, device: Device) -> Space:
        window = sliding_window_of(problem)
        _, height, along_w = window.slides
        # Channels are transposed four at a time.
        native = max(native_width(device, problem.accumulator), 4)
        splits = covering((1, 2, 4, 8, 16, 32, 64), ceil_div(window.pixels, 256))
        choices = {
            "width": sorted({4, max(native // 2, 4), native}),
            "block_h": covering((1, 8, 16, 32), height.count),
            "block_w": covering((16, 64, 128), along_w.count),
            "splits": [count for count in splits if split_k.fit(problem.elements_of("w"), count)],
        }

        def allows(config: Config) -> bool:
            vectors = (height.span(config.block_h) + 1) * (along_w.span(config.block_w) + 4) + window.patch
            return vectors * config.width * dtypes.size_of(problem.accumulator) <= MOST_PRIVATE_BYTES

        return Space(choices, allows)

    def default_config(self, problem: ConvProblem, device: Device) -> Config:
        window, traffic = sliding_window_of(problem), traffic_seconds(problem, device)
        space = self.space(problem, device)
        summing = {
            splits: split_k.seconds(device, problem.elements_of("w"), splits) for splits in space.choices["splits"]
        }
        return min(space, key=lambda config: _seconds(window, device, config, traffic) + summing[config.splits])

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        window, epilogue = sliding_window_of(problem), split_k.epilogue_for(problem, config.splits)
        _, height, along_w = window.slides
        constants = {
            "WIDTH": config.width,
            "MOST_TAPS_H": height.most_taps,
            "MOST_TAPS_W": along_w.most_taps,
            "WINDOW_STEP": along_w.step,
            "WINDOW_TAP_STEP": along_w.tap_step,
            "BLOCK_H": config.block_h,
            "BLOCK_W": config.block_w,
            "SPAN_H": height.span(config.block_h),
        }
        elements = {"SOURCE_ELEMENTS": problem.elements_of("x"), "RESULT_ELEMENTS": problem.elements_of("y")}
        types = {"source_dtype": problem.w_dtype, "dy_dtype": problem.dtype}
        launch = Launch(
            "depthwise_planes_gradient",
            ("y", "x", *epilogue.buffers),
            config.splits * ceil_div(window.groups, config.width),
            group_size=1,
            constants=constants,
            sizes=window.sizes() | elements | {"SPLITS": config.splits, "SPLIT_STRIDE": problem.elements_of("w")},
            context=window.context(problem) | types | {"epilogue": epilogue},
            wide=True,
            seconds=_seconds(window, device, config, traffic_seconds(problem, device)),
        )
        return split_k.reduced(Plan((launch,)), problem, device, config.splits)


def _seconds(window: SlidingWindow, device: Device, config: Config, traffic: float) -> float:
    _, height, along_w = window.slides
    down, across = ceil_div(height.count, config.block_h), ceil_div(along_w.count, config.block_w)
    rows = height.count * height.step + (down - 1) * height.span(1)
    copied = rows * (along_w.count * along_w.step + across * (along_w.span(1) + 4)) + height.count * along_w.count
    # Fewer channels than lanes go one by one.
    per_copy = 2 + config.width / 8 if window.groups >= config.width else 4 + 3 * window.groups
    # A sum waits for the one before it.
    per_row = along_w.count * max(0.6 * along_w.most_taps, 3) + across * (10 + 2 * along_w.most_taps)
    per_plane = copied * per_copy + height.count * height.most_taps * per_row
    vectors, busy_splits = ceil_div(window.groups, config.width), min(config.splits, window.batch * down * across)
    cycles = window.batch * vectors * per_plane + 2 * config.splits * window.groups * window.patch
    return cpu_seconds(device, cycles, vectors * max(busy_splits, 1), traffic)
