"""The cost model's basic estimates, on which every solver builds its own."""

import math

from miopy.device import Device
from miopy.problem import ConvProblem

# What a CPU spends on starting one work-item.
_ITEM_CYCLES = 200
# What a GPU's compute unit spends on storing an element that is alone in its sector.
LONE_STORE_CYCLES = 3.3


def compute_seconds(device: Device, flops: float, efficiency: float) -> float:
    return device.launch_seconds + flops / (device.nominal_flops * efficiency)


def gpu_cycle_seconds(device: Device) -> float:
    """One cycle of a compute unit, taken as the time of 128 multiply-adds."""
    return 256 * device.compute_units / device.nominal_flops


def smooth_max(*values: float) -> float:
    """The time of activities that overlap, but never perfectly."""
    return math.cbrt(sum(value**3 for value in values))


def memory_bytes(moved_bytes: float) -> float:
    """Bytes weighted by their cost: those that stay in the last cache count for less."""
    return moved_bytes * min(0.55 + moved_bytes / 1.4e8, 1.05)


def memory_seconds(device: Device, moved_bytes: float) -> float:
    return device.launch_seconds + memory_bytes(moved_bytes) / device.nominal_bandwidth


def activation_slots(problem: ConvProblem) -> int:
    """About how many issue slots of a GPU one result's activation takes. An exponential or a quotient counts eight."""
    return {None: 0, "elu": 24, "mish": 24, "swish": 16, "gelu": 16}.get(problem.activation, 2)


def tensor_bytes(problem: ConvProblem) -> int:
    """Of x, w and y together, which a modest workspace stays within."""
    return sum(map(problem.bytes_of, "xwy"))


def least_bytes(problem: ConvProblem) -> float:
    """Each operand read once, and the result written once."""
    moved = {name: float(problem.bytes_of(name)) for name in (*problem.operands, problem.result)}
    if "x" in problem.operands:  # A stride beyond the filter's size skips elements.
        for taps, stride in zip(problem.w_extents.spatial, problem.stride, strict=True):
            moved["x"] *= min(taps / stride, 1)
    return sum(moved.values())


def traffic_seconds(problem: ConvProblem, device: Device) -> float:
    return memory_bytes(least_bytes(problem)) / device.nominal_bandwidth


def cpu_seconds(device: Device, cycles: float, items: int, traffic: float = 0.0) -> float:
    """The time of `cycles` in all, in equal work-items, beside `traffic` seconds of memory's."""
    balance = (math.ceil(items / device.compute_units) * device.compute_units + 0.02 * device.compute_units) / items
    cycles_per_second = device.nominal_flops / (4 * device.vector_width)
    return device.launch_seconds + smooth_max((cycles + _ITEM_CYCLES * items) * balance / cycles_per_second, traffic)
