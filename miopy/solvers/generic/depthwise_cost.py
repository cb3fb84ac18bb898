"""The cost model of the depthwise kernels."""

import math
from typing import NamedTuple

from miopy import dtypes
from miopy.device import Device
from miopy.problem import ConvProblem
from miopy.solvers.common.cost import (
    activation_slots,
    compute_seconds,
    gpu_cycle_seconds,
    memory_bytes,
    smooth_max,
    traffic_seconds,
)
from miopy.solvers.common.grid import ceil_div, widest
from miopy.solvers.common.sliding_window import SlidingWindow
from miopy.solvers.space import Config


def rough_seconds(problem: ConvProblem, window: SlidingWindow, device: Device, config: Config) -> float:
    efficiency = 0.25 if window.across_channels else 0.1
    if device.is_cpu:
        efficiency *= config.width / device.vector_width
    return compute_seconds(device, problem.flops, efficiency) + traffic_seconds(problem, device)


def aligned_runs(problem: ConvProblem, window: SlidingWindow, device: Device, config: Config) -> tuple[int, int]:
    """How many neighbours along W a GPU's item loads, and stores, as one aligned vector."""
    along_w = window.slides[2]
    is_dense = along_w.source_stride == along_w.result_stride == len(along_w.phases) == 1
    if device.is_cpu or device.shapes_vary or window.across_channels or not is_dense or config.width > 1:
        return 1, 1
    source, result = (min(16 // dtypes.size_of(dtype), 8) for dtype in (problem.dtype, problem.out_dtype))
    source = source if config.unrolling and window.padding_mode == "zeros" else 1
    return (
        widest(source, along_w.source_size, config.item_w * along_w.step),
        widest(result, along_w.result_size, config.item_w),
    )


def touched(unit: int, run_bytes: float, row_items: int, row_gap: float) -> float:
    """The lines or sectors of `unit` bytes under a warp's access: `row_items` runs to a row, rows `row_gap` apart."""
    rows = math.ceil(32 / row_items)
    apart = rows * (1 + (min(row_items, 32) - 1) * run_bytes / unit)
    return min(apart, 32, 1 + (rows - 1) * row_gap / unit + min(row_items, 32) * run_bytes / unit)


class Work(NamedTuple):
    """What a launch does, apart from the coefficients. All between `groups` and `moved_bytes` is for one work-item."""

    groups: float
    resident: int
    multiply_adds: float
    # Elements that are converted, loads of the source and the weights, and stores.
    lanes: float
    loads: float
    stores: float
    activation: float
    # The cache lines under its warp's loads of the source and of the weights, and the sectors under its stores.
    lines: float
    weight_lines: float
    sectors: float
    # The source rows that are awaited one by one.
    waits: float
    moved_bytes: float


class Cycles(NamedTuple):
    """The GPU cost model's coefficients, which tools/fit.py fits to timings on an H100."""

    # Issue slots.
    multiply_add: float = 1.36
    lane: float = 1.11
    load: float = 3.27
    store: float = 1.49
    activation: float = 0.931
    item: float = 200.0
    # The cache's cycles, for four warps.
    line: float = 1.6
    weight_line: float = 1.53
    sector: float = 5.3
    # A wait, and what a lone warp needs per slot and for its first run through the code.
    latency: float = 931.0
    lone_slot: float = 1.39
    first_slot: float = 1.95
    launch: float = 1260.0
    byte: float = 0.0853


CYCLES = Cycles()


def work_of(problem: ConvProblem, window: SlidingWindow, device: Device, config: Config) -> Work:
    across, (depth, height, along_w) = window.across_channels, window.slides
    lanes, run = config.width, 1 if across else config.width
    size, result_size = dtypes.size_of(problem.dtype), dtypes.size_of(problem.out_dtype)
    source_run, result_run = aligned_runs(problem, window, device, config)
    # Rows in the padding are skipped.
    rows = min(height.span(config.item_h), height.source_size) * depth.most_taps * window.channels
    taps = window.mean_taps * window.channels * min(height.source_size / height.span(1), 1)
    results, columns = config.item_h * config.item_w, config.item_w * run
    span = along_w.span(columns) if config.unrolling else along_w.most_taps * results * run
    held = span * lanes / run
    middle = min(columns * along_w.step, span)
    loads, stores = rows * (span - middle + middle / source_run), results * run / result_run
    weights = taps * (1 if config.unrolling == 2 else config.item_h) * (lanes if across and not config.pack else 1)
    row_items, bands = ceil_div(along_w.count, columns), ceil_div(height.count, config.item_h)
    if across:
        vectors, pitch = window.result_channels // lanes, window.result_channels * config.item_w
        lines = touched(128, lanes * size, vectors, pitch * size * along_w.step)
        sectors = touched(32, lanes * result_size, vectors, pitch * result_size * len(along_w.phases))
        weight_lines = touched(128, lanes * (4 if config.pack else abs(window.w_group) * size), vectors, 0)
    else:
        gaps = config.item_h * height.source_stride * height.step, config.item_h * height.result_stride
        lines = touched(128, columns * along_w.step * along_w.source_stride * size, row_items, gaps[0] * size)
        sectors = touched(32, columns * len(along_w.phases) * result_size, row_items, gaps[1] * result_size)
        weight_lines = 1 + 32 / (row_items * bands) * min(taps * size / 128, 1)
    items = window.batch * window.phases * depth.count * window.result_channels * bands * row_items * run / lanes
    registers = 32 + lanes * results + held * (2 if config.unrolling == 2 else 1)
    return Work(
        items / 128,
        int(min(max(512 // registers, 2), 12)),
        results * lanes * taps,
        rows * held + results * lanes,
        loads + weights,
        stores,
        results * lanes * activation_slots(problem),
        loads * lines,
        weights * weight_lines,
        stores * sectors,
        1 if config.unrolling == 2 else rows,
        problem.bytes_of("x") + problem.bytes_of("y"),
    )


def seconds(work: Work, device: Device, cost: Cycles = CYCLES) -> float:
    """The slowest of four: issuing, the cache, one work-group's chain of waits, and the memory."""
    slots = cost.item + work.multiply_adds * cost.multiply_add + work.lanes * cost.lane + work.loads * cost.load
    slots += work.stores * cost.store + work.activation * cost.activation
    caching = work.lines * cost.line + work.weight_lines * cost.weight_line + work.sectors * cost.sector
    per_unit = math.ceil(work.groups / device.compute_units)
    chain = ceil_div(per_unit, work.resident) * (slots * cost.lone_slot + cost.latency * work.waits)
    moved = memory_bytes(work.moved_bytes) * cost.byte / device.compute_units
    starting = cost.launch + cost.first_slot * slots / work.waits
    return (starting + smooth_max(per_unit * slots, per_unit * caching, chain, moved)) * gpu_cycle_seconds(device)
