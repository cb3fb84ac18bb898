"""Convolutions whose groups each have one input channel, and the gradient of a bias."""

import math
from dataclasses import replace
from typing import NamedTuple

from miopy import dtypes, layouts
from miopy.device import Device
from miopy.plan import Plan
from miopy.problem import ConvProblem
from miopy.solvers.base import Solver
from miopy.solvers.direct_general import border_plan
from miopy.solvers.space import Config, Space, at_most, covering
from miopy.solvers.steps import partials
from miopy.solvers.steps.copying import StridedView, copy_launch
from miopy.solvers.steps.epilogue import Epilogue, epilogue_of
from miopy.solvers.steps.geometry import Geometry, Strides, geometry_of
from miopy.solvers.steps.grid import ceil_div, compute_seconds, item_launch, memory_bytes, smooth_max, traffic_seconds
from miopy.solvers.steps.sweep import Sweep, backward_sweep, forward_sweep, sweep_of, why_no_sweep

_PACKED = "packed_w"
_ROW_SPLITS = tuple(2**power for power in range(13))


class Depthwise(Solver):
    """Every direction, with any multiplier. Vectors run across channels when they are last, else along W."""

    name = "Depthwise"

    def why_not(self, problem: ConvProblem, device: Device) -> str | None:
        if geometry_of(problem).channels > 1:
            return "it needs one input channel per group"
        if problem.layout == layouts.QUADS:
            return "it does not read NCHW4"
        return why_no_sweep(problem)

    def space(self, problem: ConvProblem, device: Device) -> Space:
        sweep = sweep_of(problem)
        along_w = sweep.slides[2]
        widths = (1, 2, 4, 8, 16) if device.is_cpu else (1, 2, 4, 8)
        if _across_channels(sweep):
            choices = {"width": [width for width in widths if sweep.result_channels % width == 0]}
        else:
            choices = {"width": list(covering(widths, along_w.count))}
        if problem.result in ("w", "b"):
            return _gradient_space(problem, sweep, choices)
        choices["item_h"] = list(covering((1, 2, 4), sweep.slides[1].count))
        choices["item_w"] = list(covering((1, 2, 4, 7, 8, 14), along_w.count))
        choices |= {"unrolling": [0, 1, 2], "pack": [0, 1] if _across_channels(sweep) else [0]}
        return Space(choices, lambda config: _allows(sweep, device, config))

    def default_config(self, problem: ConvProblem, device: Device) -> Config:
        sweep, space = sweep_of(problem), self.space(problem, device)
        across, along_w = _across_channels(sweep), sweep.slides[2]
        width = at_most(space.choices["width"], device.vector_width if device.is_cpu else 4 if across else 1)
        if problem.result in ("w", "b"):
            columns = 1 if device.is_cpu or across else at_most(space.choices["column_splits"], along_w.count)
            items = sweep.result_channels // (width if across else 1) * sweep.mean_taps / along_w.most_taps * columns
            wanted = device.compute_units * (8 if device.is_cpu else 1024)
            wish = {"width": width, "column_splits": columns, "row_splits": math.ceil(wanted / items)}
            return space.first_legal(wish, {"row_splits": 1}, {"column_splits": 1})
        if not device.is_cpu:
            packing = 0 if problem.packed_weights else 1.5 * device.launch_seconds
            # Tuning all but always ends at pairs of channels, or single cells, and few sums.
            lanes = at_most(space.choices["width"], 2 if across else 1)
            modest = (each for each in space if each.width == lanes and each.item_h * each.item_w <= 16)
            return min(modest, key=lambda config: _gpu_seconds(problem, sweep, device, config) + config.pack * packing)
        item_w = 2 if not across else 7 if along_w.count % 7 == 0 else 4
        wish = {"width": width, "item_w": item_w, "unrolling": 1, "pack": 1}
        return space.first_legal(wish, {"item_w": min(item_w, 4)}, {"unrolling": 0})

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        if problem.result in ("w", "b"):
            return _gradient_plan(problem, device, config)
        geometry, epilogue = geometry_of(problem), epilogue_of(problem)
        packing, weights, w_dtype = Plan(), "w", problem.w_dtype
        if config.pack:
            packing, geometry = _packing(problem, device)
            weights, w_dtype = _PACKED, problem.accumulator
        sweep = (forward_sweep if problem.direction == "forward" else backward_sweep)(geometry)
        across = _across_channels(sweep)
        depth, height, along_w = sweep.slides
        items = sweep.batch * sweep.phases * depth.count * ceil_div(height.count, config.item_h) * sweep.result_channels
        items = items * ceil_div(along_w.count, config.item_w * (1 if across else config.width))
        items //= config.width if across else 1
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
                "WEIGHTS_ADJACENT": sweep.has_adjacent_weights(config.width),
            },
            sizes=sweep.sizes() | {"ITEMS": items},
            context=sweep.context(problem) | {"w_dtype": w_dtype, "epilogue": epilogue},
            wide=sweep.wide,
            seconds=(_seconds if device.is_cpu else _gpu_seconds)(problem, sweep, device, config),
        )
        return packing + Plan((launch,)) + border_plan(problem, device)


def _across_channels(sweep: Sweep) -> bool:
    return sweep.result_channels > 1 and sweep.result.channel == 1 and sweep.source.channel == 1


def _allows(sweep: Sweep, device: Device, config: Config) -> bool:
    """Keeps the sums within the registers, and unrolled code within what compiles quickly."""
    _, height, along_w = sweep.slides
    sums, lanes = config.item_h * config.item_w, 1 if device.is_cpu else config.width
    if sums * lanes > (16 if device.is_cpu else 112) or height.span(config.item_h) > 4 * height.span(1) + 16:
        return False
    if not config.unrolling:
        return True
    run = 1 if _across_channels(sweep) else config.width
    rows = height.span(config.item_h) if config.unrolling == 2 else 1
    products = sums * lanes * along_w.most_taps * (height.most_taps if config.unrolling == 2 else 1)
    return (
        along_w.span(config.item_w * run) * lanes <= 128 and rows <= 12 and products <= (256 if device.is_cpu else 2048)
    )


def _seconds(problem: ConvProblem, sweep: Sweep, device: Device, config: Config) -> float:
    efficiency = 0.25 if _across_channels(sweep) else 0.1
    if device.is_cpu:
        efficiency *= config.width / device.vector_width
    return compute_seconds(device, problem.flops, efficiency) + traffic_seconds(problem, device)


class _Cycles(NamedTuple):
    """The GPU cost model's coefficients, fitted to timings on an H100."""

    # Issue slots per work-item: a multiply-add, a loaded lane, a load, a scattered load, and the item itself.
    multiply_add: float = 1.23
    lane: float = 5.12
    load: float = 1.88
    scattered_load: float = 13.6
    item: float = 4.66
    # The wait for each source row that is not unrolled, and what a lone warp needs per slot.
    latency: float = 140.0
    lone_slot: float = 1.25
    launch: float = 1320.0
    byte: float = 0.106


_CYCLES = _Cycles()


def _gpu_seconds(problem: ConvProblem, sweep: Sweep, device: Device, config: Config) -> float:
    cost, across, (depth, height, along_w) = _CYCLES, _across_channels(sweep), sweep.slides
    lanes, run = config.width, 1 if across else config.width
    # Rows in the padding are skipped.
    rows = min(height.span(config.item_h), height.source_size) * depth.most_taps * sweep.channels
    taps = sweep.mean_taps * sweep.channels * min(height.source_size / height.span(1), 1)
    sums = config.item_h * config.item_w
    window = along_w.span(config.item_w * run) if config.unrolling else along_w.most_taps * sums * run
    weights = taps * (1 if config.unrolling == 2 else config.item_h)
    vector_weights = not across or config.pack
    slots = (
        cost.item
        + sums * lanes * taps * cost.multiply_add
        + (rows * window + sums) * (cost.load + lanes / run * cost.lane)
    )
    slots += weights * (cost.load if vector_weights else lanes * cost.scattered_load)
    slots += 0 if across else (rows * window + sums * run) * cost.scattered_load * math.sqrt(config.item_w * run) / 8
    items = sweep.batch * sweep.phases * depth.count * sweep.result_channels * ceil_div(height.count, config.item_h)
    groups = items * ceil_div(along_w.count, config.item_w * run) * run / lanes / 128
    registers = 32 + lanes * sums + window * lanes / run * (2 if config.unrolling == 2 else 1)
    per_unit = math.ceil(groups / device.compute_units)
    waves = math.ceil(per_unit / min(max(512 // registers, 2), 12))
    chain = waves * (slots * cost.lone_slot + cost.latency * (1 if config.unrolling == 2 else rows))
    moved = memory_bytes(problem.bytes_of("x") + problem.bytes_of("y")) * cost.byte / device.compute_units
    return (
        (cost.launch + smooth_max(per_unit * slots, chain, moved)) * 256 * device.compute_units / device.nominal_flops
    )


def _packing(problem: ConvProblem, device: Device) -> tuple[Plan, Geometry]:
    """Reorders the weights so that those of consecutive result channels are neighbours."""
    geometry = geometry_of(problem)
    taps = [axis.taps for axis in geometry.axes]
    if problem.direction == "forward":
        group, filters, tap = geometry.filters, 1, geometry.groups * geometry.filters
    else:
        group, filters, tap = 1, geometry.groups * geometry.taps, geometry.groups
    spatial = (taps[1] * taps[2] * tap, taps[2] * tap, tap)
    launch = copy_launch(
        (*taps, geometry.filters, geometry.groups),
        StridedView.in_elements("w", problem.w_dtype, (*geometry.w.spatial, geometry.w.outer, geometry.w_group)),
        StridedView.in_elements(_PACKED, problem.accumulator, (*spatial, filters, group)),
        device,
    )
    packed = {_PACKED: problem.elements_of("w") * dtypes.size_of(problem.accumulator)}
    return Plan(packing=(launch,), packed=packed), replace(geometry, w=Strides(filters, 0, spatial), w_group=group)


def _gradient_space(problem: ConvProblem, sweep: Sweep, widths: dict[str, list[int]]) -> Space:
    depth, height, along_w = sweep.slides
    choices = {
        "row_splits": covering(_ROW_SPLITS, sweep.batch * depth.count * height.count),
        "column_splits": covering((1, 4, 8, 16, 32), along_w.count),
    }
    elements = problem.elements_of(problem.result)
    return Space({**widths, **choices}, lambda config: partials.fit(elements, config.row_splits * config.column_splits))


def _gradient_plan(problem: ConvProblem, device: Device, config: Config) -> Plan:
    sweep = sweep_of(problem)
    depth, height, along_w = sweep.slides
    across, splits = _across_channels(sweep), config.row_splits * config.column_splits
    epilogue = epilogue_of(problem) if splits == 1 else Epilogue.raw(partials.BUFFER, problem.accumulator)
    tap_block = ceil_div(along_w.most_taps, ceil_div(along_w.most_taps, 8))
    items = splits * sweep.result_channels // (config.width if across else 1)
    items *= depth.most_taps * height.most_taps * ceil_div(along_w.most_taps, tap_block)
    idle = max(device.compute_units * (1 if device.is_cpu else 512) / items, 1)
    launch = item_launch(
        "depthwise_weights",
        (*problem.operands, *epilogue.buffers),
        device,
        items,
        constants={"WIDTH": config.width, "TAP_BLOCK": tap_block, "ACROSS_CHANNELS": across},
        sizes=sweep.sizes()
        | {
            "ITEMS": items,
            "ROW_SPLITS": config.row_splits,
            "COLUMN_SPLITS": config.column_splits,
            "SPLIT_STRIDE": problem.elements_of(problem.result),
        },
        context={
            "dy_dtype": problem.dtype,
            "source_dtype": problem.w_dtype if "x" in problem.operands else None,
            "padding_mode": sweep.padding_mode,
            "epilogue": epilogue,
        },
        wide=sweep.wide,
        seconds=_seconds(problem, sweep, device, config) * idle,
    )
    return Plan((launch,)) + (Plan() if splits == 1 else partials.summing_plan(problem, device, splits))
