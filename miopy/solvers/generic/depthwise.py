"""Convolutions whose groups each have one input channel, and the gradient of a bias."""

import math

from miopy import layouts
from miopy.device import Device
from miopy.plan import Plan
from miopy.problem import ConvProblem
from miopy.solvers.base import Solver
from miopy.solvers.common.direct_general import border_plan
from miopy.solvers.common.epilogue import epilogue_of
from miopy.solvers.common.geometry import geometry_of
from miopy.solvers.common.grid import ceil_div, item_launch
from miopy.solvers.common.packing import PACKED, packed_by_tap
from miopy.solvers.common.sliding_window import SlidingWindow, sliding_window_of, why_no_window
from miopy.solvers.generic import depthwise_cost
from miopy.solvers.generic.depthwise_cost import aligned_runs, rough_seconds
from miopy.solvers.generic.depthwise_weights import gradient_plan, gradient_space
from miopy.solvers.space import Config, Space, at_most, covering


class Depthwise(Solver):
    """Every direction, with any multiplier. Vectors run across channels when they are last, else along W."""

    name = "Depthwise"

    def why_not(self, problem: ConvProblem, device: Device) -> str | None:
        if geometry_of(problem).channels > 1:
            return "it needs one input channel per group"
        if problem.layout == layouts.QUADS:
            return "it does not read NCHW4"
        return why_no_window(problem)

    def space(self, problem: ConvProblem, device: Device) -> Space:
        window = sliding_window_of(problem)
        along_w = window.slides[2]
        widths = (1, 2, 4, 8, 16) if device.is_cpu else (1, 2, 4, 8)
        if window.across_channels:
            choices = {"width": [width for width in widths if window.result_channels % width == 0]}
        else:
            choices = {"width": list(covering(widths, along_w.count))}
        if problem.result in ("w", "b"):
            return gradient_space(problem, window, choices)
        choices["item_h"] = list(covering((1, 2, 4) if device.is_cpu else (1, 2, 4, 7), window.slides[1].count))
        choices["item_w"] = list(covering((1, 2, 4, 7, 8, 14), along_w.count))
        choices |= {"unrolling": [0, 1, 2], "pack": [0, 1] if window.across_channels else [0]}
        return Space(choices, lambda config: _allows(window, device, config))

    def default_config(self, problem: ConvProblem, device: Device) -> Config:
        window, space = sliding_window_of(problem), self.space(problem, device)
        across, along_w = window.across_channels, window.slides[2]
        width = at_most(space.choices["width"], device.vector_width if device.is_cpu else 4 if across else 1)
        if problem.result in ("w", "b"):
            columns = 1 if device.is_cpu or across else at_most(space.choices["column_splits"], along_w.count)
            items = window.result_channels // (width if across else 1) * window.mean_taps / along_w.most_taps * columns
            wanted = device.compute_units * (8 if device.is_cpu else 1024)
            wish = {"width": width, "column_splits": columns, "row_splits": math.ceil(wanted / items)}
            return space.first_legal(wish, {"row_splits": 1}, {"column_splits": 1})
        if not device.is_cpu:
            return min(self.shortlist(problem, device), key=lambda each: each[0])[1]
        item_w = 2 if not across else 7 if along_w.count % 7 == 0 else 4
        wish = {"width": width, "item_w": item_w, "unrolling": 1, "pack": 1}
        return space.first_legal(wish, {"item_w": min(item_w, 4)}, {"unrolling": 0})

    def shortlist(self, problem: ConvProblem, device: Device) -> list[tuple[float, Config]]:
        """The configs that a GPU's default is chosen from, with the cost model's seconds for each."""
        if problem.result in ("w", "b"):
            return []
        window, space = sliding_window_of(problem), self.space(problem, device)
        packing = 0 if problem.packed_weights else 1.5 * device.launch_seconds
        # Tuning all but always ends at pairs of channels, or single elements, and few accumulators.
        lanes = at_most(space.choices["width"], 2 if window.across_channels else 1)
        modest = (each for each in space if each.width == lanes and each.item_h * each.item_w * lanes <= 32)
        registers = device.architecture.item_registers or (255 if device.is_untried else None)
        if registers and window.mean_taps * lanes > registers / 3:
            modest = (each for each in modest if each.unrolling < 2)  # It would hold the whole filter.
        return [(_gpu_seconds(problem, window, device, each) + each.pack * packing, each) for each in modest]

    def work(self, problem: ConvProblem, device: Device, config: Config) -> depthwise_cost.Work:
        return depthwise_cost.work_of(problem, sliding_window_of(problem), device, config)

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        if problem.result in ("w", "b"):
            return gradient_plan(problem, device, config)
        window, epilogue = sliding_window_of(problem), epilogue_of(problem)
        packing, weights, w_dtype = Plan(), "w", problem.w_dtype
        if config.pack:
            packing, window = packed_by_tap(problem, device)
            weights, w_dtype = PACKED, problem.accumulator
        across = window.across_channels
        depth, height, along_w = window.slides
        items = (
            window.batch * window.phases * depth.count * ceil_div(height.count, config.item_h) * window.result_channels
        )
        items = items * ceil_div(along_w.count, config.item_w * (1 if across else config.width))
        items //= config.width if across else 1
        source_run, result_run = aligned_runs(problem, window, device, config)
        launch = item_launch(
            "depthwise",
            (problem.operands[0], weights, *epilogue.buffers),
            device,
            items,
            constants={
                "WIDTH": config.width,
                "ITEM_W": config.item_w,
                "ITEM_H": config.item_h,
                "UNROLLING": config.unrolling,
                "SPAN_H": height.span(config.item_h),
                "ROW_STEP": math.gcd(height.tap_step, height.step if config.item_h > 1 else 0),
                "WINDOW_STEP": along_w.step,
                "WINDOW_TAP_STEP": along_w.tap_step,
                "MOST_TAPS_W": max(along_w.most_taps, 1),
                "ACROSS_CHANNELS": across,
                "SOURCE_RUN": source_run,
                "RESULT_RUN": result_run,
                "LEAD": along_w.phases[0].origin % source_run,
                "WEIGHTS_ADJACENT": window.has_adjacent_weights(config.width),
            },
            sizes=window.sizes() | {"ITEMS": items},
            context=window.context(problem) | {"w_dtype": w_dtype, "epilogue": epilogue},
            wide=window.wide,
            seconds=(rough_seconds if device.is_cpu else _gpu_seconds)(problem, window, device, config),
        )
        return packing + Plan((launch,)) + border_plan(problem, device)


def _gpu_seconds(problem: ConvProblem, window: SlidingWindow, device: Device, config: Config) -> float:
    return depthwise_cost.seconds(depthwise_cost.work_of(problem, window, device, config), device)


def _allows(window: SlidingWindow, device: Device, config: Config) -> bool:
    """Keeps the accumulators within the registers, and unrolled code within what compiles quickly."""
    _, height, along_w = window.slides
    accumulators, lanes = config.item_h * config.item_w, 1 if device.is_cpu else config.width
    if accumulators * lanes > (16 if device.is_cpu else 112) or height.span(config.item_h) > 4 * height.span(1) + 16:
        return False
    if not config.unrolling:
        return True
    run = 1 if window.across_channels else config.width
    rows = height.span(config.item_h) if config.unrolling == 2 else 1
    products = accumulators * lanes * along_w.most_taps * (height.most_taps if config.unrolling == 2 else 1)
    # On a CPU, each element of a window along W has a slow path for the border.
    most_elements = 32 if device.is_cpu and not window.across_channels else 128
    return (
        along_w.span(config.item_w * run) * lanes <= most_elements
        and rows <= 12
        and products <= (256 if device.is_cpu else 2048)
    )
