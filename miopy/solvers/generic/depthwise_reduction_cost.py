"""The GPU cost model of kernels/generic/depthwise_reduction.cl."""

from typing import NamedTuple

from miopy.device import Device
from miopy.solvers.common.cost import gpu_cycle_seconds, memory_bytes, smooth_max
from miopy.solvers.common.grid import ceil_div


class Work(NamedTuple):
    """What a launch does, apart from the coefficients."""

    groups: int
    group_size: int
    resident: int
    # A work-item's tiles, and for each its arithmetic, conversions, loads, and the cache lines under its warp's loads.
    turns: int
    multiply_adds: int
    lanes: int
    loads: int
    lines: float
    # The sums that it brings to the meeting, and the slices that it adds there.
    sums: int
    slices: int
    moved_bytes: float
    # How many of those a work-group reads in a row.
    run_bytes: int


class Cycles(NamedTuple):
    """The coefficients, which tools/fit.py fits to timings on an H100."""

    # Issue slots.
    multiply_add: float = 0.621
    lane: float = 1.24
    load: float = 0.469
    line: float = 2.16
    tile: float = 97.3
    meeting: float = 21.8
    # The wait for a tile, what a lone warp needs per slot and for its first run through the code, and adding a slice.
    latency: float = 140.0
    lone_slot: float = 2.68
    first_slot: float = 1.43
    slice: float = 12.4
    launch: float = 1650.0
    # For each byte and compute unit, and for each run of them.
    byte: float = 0.0796
    run: float = 0.421


CYCLES = Cycles()


def seconds(work: Work, device: Device, cost: Cycles = CYCLES) -> float:
    """The slowest of three: the compute units' busy time, one work-group's chain of waits, and the memory."""
    slots = cost.tile + work.multiply_adds * cost.multiply_add + work.lanes * cost.lane + work.loads * cost.load
    per_unit = ceil_div(work.groups, device.compute_units)
    busy = per_unit * work.group_size / 128 * (work.turns * (slots + work.lines * cost.line) + work.sums * cost.meeting)
    each = work.turns * (cost.latency + slots * cost.lone_slot) + work.slices * cost.slice
    memory = memory_bytes(work.moved_bytes) * (cost.byte + cost.run / work.run_bytes) / device.compute_units
    longest = smooth_max(busy, ceil_div(per_unit, work.resident) * each, memory)
    return (cost.launch + cost.first_slot * slots + longest) * gpu_cycle_seconds(device)
