"""The gradient of depthwise weights, or of a bias (kernels/generic/depthwise_weights.cl)."""

from miopy.device import Device
from miopy.plan import Plan
from miopy.problem import ConvProblem
from miopy.solvers.common import split_k
from miopy.solvers.common.cost import LONE_STORE_CYCLES, gpu_cycle_seconds
from miopy.solvers.common.grid import balanced, ceil_div, item_launch
from miopy.solvers.common.sliding_window import SlidingWindow, sliding_window_of
from miopy.solvers.generic.depthwise_cost import rough_seconds
from miopy.solvers.space import Config, Space, covering

_ROW_SPLITS = tuple(2**power for power in range(13))


def gradient_space(problem: ConvProblem, window: SlidingWindow, widths: dict[str, list[int]]) -> Space:
    depth, height, along_w = window.slides
    choices = {
        "row_splits": covering(_ROW_SPLITS, window.batch * depth.count * height.count),
        "column_splits": covering((1, 4, 8, 16, 32), along_w.count),
    }
    elements = problem.elements_of(problem.result)
    return Space({**widths, **choices}, lambda config: split_k.fit(elements, config.row_splits * config.column_splits))


def gradient_plan(problem: ConvProblem, device: Device, config: Config) -> Plan:
    window = sliding_window_of(problem)
    depth, height, along_w = window.slides
    across, splits = window.across_channels, config.row_splits * config.column_splits
    epilogue = split_k.epilogue_for(problem, splits)
    tap_block = balanced(along_w.most_taps, 8)
    items = splits * window.result_channels // (config.width if across else 1)
    items *= depth.most_taps * height.most_taps * ceil_div(along_w.most_taps, tap_block)
    idle = max(device.compute_units * (1 if device.is_cpu else 512) / items, 1)
    # Measured against the other solvers' estimates on an H100.
    slowness = 1 if device.is_cpu or problem.result == "b" else 1.5 if across else 3
    # Its lanes' channels lie a filter apart.
    lone_stores = 0 if device.is_cpu or not across or window.w_filter == 1 else splits * problem.elements_of("w")
    launch = item_launch(
        "depthwise_weights",
        (*problem.operands, *epilogue.buffers),
        device,
        items,
        constants={"WIDTH": config.width, "TAP_BLOCK": tap_block, "ACROSS_CHANNELS": across},
        sizes=window.sizes()
        | {
            "ITEMS": items,
            "ROW_SPLITS": config.row_splits,
            "COLUMN_SPLITS": config.column_splits,
            "SPLIT_STRIDE": problem.elements_of(problem.result),
        },
        context={
            "dy_dtype": problem.dtype,
            "source_dtype": problem.w_dtype if "x" in problem.operands else None,
            "padding_mode": window.padding_mode,
            "epilogue": epilogue,
        },
        wide=window.wide,
        seconds=rough_seconds(problem, window, device, config) * idle * slowness
        + lone_stores * LONE_STORE_CYCLES * gpu_cycle_seconds(device) / device.compute_units,
    )
    return split_k.reduced(Plan((launch,)), problem, device, splits)
