"""Depthwise along rows that are dense in memory, in whole vectors however the rows lie."""

import math

from miopy import dtypes
from miopy.device import Device
from miopy.plan import Launch, Plan, RunTime, Size
from miopy.problem import ConvProblem
from miopy.solvers.base import Solver
from miopy.solvers.common import split_k
from miopy.solvers.common.cost import compute_seconds, gpu_cycle_seconds, smooth_max, traffic_seconds
from miopy.solvers.common.direct_general import border_plan
from miopy.solvers.common.epilogue import epilogue_of
from miopy.solvers.common.geometry import geometry_of
from miopy.solvers.common.grid import ceil_div, item_launch
from miopy.solvers.common.sliding_window import SlidingWindow, sliding_window_of, why_no_window
from miopy.solvers.generic.group_sums import (
    WORD_TYPES,
    adding_seconds,
    group_sizes,
    meeting_constants,
    resident_groups,
    split_choices,
)
from miopy.solvers.space import Config, Space

_MOST_SPAN = 64


class DepthwiseSequence(Solver):
    """Every direction. An item takes `vectors` vectors of 16 bytes, and loads their source `load_words` at a time."""

    name = "DepthwiseSequence"

    def why_not(self, problem: ConvProblem, device: Device) -> str | None:
        geometry, window = geometry_of(problem), sliding_window_of(problem)
        *others, along_w = window.slides
        if problem.result == "b" or geometry.channels > 1 or geometry.filters > 1:
            return "it needs one input and one output channel per group"
        if problem.dtype not in WORD_TYPES or problem.accumulator != "float32":
            return "it takes float16, bfloat16 and float32"
        if problem.result == "w" and problem.w_dtype != problem.dtype:
            return "its backward-weights needs x and dy of one type"
        if geometry.channels_last and geometry.groups > 1:
            return "it needs channels first"
        if max(problem.stride) > 1 or not all(slide.is_pointwise for slide in others):
            return "it slides along the last axis alone, at stride 1"
        if along_w.span(1) > _MOST_SPAN:
            return f"it keeps the filter in registers, and so takes a span of at most {_MOST_SPAN}"
        return why_no_window(problem)

    def space(self, problem: ConvProblem, device: Device) -> Space:
        space = Space({"vectors": (1, 2), "load_words": (1, 2, 4)})
        if problem.result != "w":
            return space
        splits = split_choices(problem, sliding_window_of(problem).pixels // 1024)
        return space.extended({"group_size": group_sizes(device), "splits": splits})

    def default_config(self, problem: ConvProblem, device: Device) -> Config:
        space, taps = self.space(problem, device), geometry_of(problem).taps
        wish = {"vectors": 1 if taps <= 16 else 2, "load_words": dtypes.size_of(problem.dtype)}
        if problem.result != "w":
            return space.first_legal(wish)
        configs = (space.first_legal(wish | {"group_size": 128, "splits": each}) for each in space.choices["splits"])
        return min(
            configs,
            key=lambda config: _seconds(problem, device, config) + adding_seconds(problem, device, config.splits),
        )

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        window, vector = sliding_window_of(problem), 16 // dtypes.size_of(problem.dtype)
        along_w, row_items = window.slides[2], _row_items(problem, config)
        constants = {"VECTOR": vector, "RUN": vector * config.vectors, "LOAD": vector * config.load_words // 4}
        constants |= {"TAPS": along_w.most_taps, "TAP_STEP": along_w.tap_step}
        shared = ("GROUPS", "SOURCE_W", "RESULT_W", "ORIGIN_W", "W_OFFSET", "W_STRIDE_GROUP", "W_STRIDE_W")
        sizes: dict[str, Size] = {name: size for name, size in window.sizes().items() if name in shared}
        sizes |= {
            "PLANE_ROWS": _rows(window) // window.batch,
            "ROW_ITEMS": row_items,
            "SOURCE_ELEMENTS": _rows(window) * window.groups * along_w.source_size,
        }
        # A CPU's offsets are always wide: see solvers/cpu/cores.py.
        wide, seconds = window.wide or device.is_cpu, _seconds(problem, device, config)
        if problem.result == "w":
            epilogue = split_k.epilogue_for(problem, config.splits)
            launch = Launch(
                "depthwise_sequence_weights",
                (*problem.operands, *epilogue.buffers),
                window.groups * config.splits,
                config.group_size,
                constants | meeting_constants(device, along_w.most_taps, config.group_size, 1, 1),
                sizes | {"BATCH": window.batch, "SPLITS": RunTime(config.splits)},
                window.context(problem) | {"epilogue": epilogue},
                wide=wide,
                seconds=seconds,
            )
            return split_k.reduced(Plan((launch,)), problem, device, config.splits)
        epilogue, items = epilogue_of(problem), _rows(window) * window.groups * row_items
        launch = item_launch(
            "depthwise_sequence",
            (*problem.operands, *epilogue.buffers),
            device,
            items,
            constants=constants,
            sizes=sizes | {"ITEMS": items},
            context=window.context(problem) | {"epilogue": epilogue},
            wide=wide,
            seconds=seconds,
        )
        return Plan((launch,)) + border_plan(problem, device)


def _rows(window: SlidingWindow) -> int:
    """Of one channel."""
    return window.pixels // window.slides[2].count


def _row_items(problem: ConvProblem, config: Config) -> int:
    """Enough for a row that starts as late in a vector as any can."""
    length, vector = sliding_window_of(problem).slides[2].result_size, 16 // dtypes.size_of(problem.dtype)
    return ceil_div(length + vector - math.gcd(length, vector), vector * config.vectors)


def _seconds(problem: ConvProblem, device: Device, config: Config) -> float:
    """The GPU's coefficients are cycles, set from timings on an H100."""
    window, traffic = sliding_window_of(problem), traffic_seconds(problem, device)
    if device.is_cpu:
        return compute_seconds(device, problem.flops, 0.02) + traffic
    run, taps = config.vectors * 16 // dtypes.size_of(problem.dtype), window.patch
    slots = 80 + 1.2 * run * taps + 4 * window.slides[2].span(run) + 6 * taps
    if window.slides[2].result_size % (run // config.vectors):  # A warp with a row's end goes by the element there.
        slots += 500 * min(32 / _row_items(problem, config), 1)
    items = _rows(window) * _row_items(problem, config)
    busy, chain = window.groups * items * slots / (128 * device.compute_units), 2 * slots
    if problem.result == "w":
        per_unit = ceil_div(window.groups * config.splits, device.compute_units)
        waves = ceil_div(per_unit, resident_groups(device, config.group_size, 32 + 2 * taps + run))
        turns = ceil_div(items, config.splits * config.group_size)
        busy = per_unit * (turns * slots + 10 * taps) * config.group_size / 128
        chain = waves * (turns * (800 + 2 * slots) + 10 * config.group_size)
    cycle = gpu_cycle_seconds(device)
    return device.launch_seconds + smooth_max(busy * cycle, chain * cycle, 0.93 * traffic)
