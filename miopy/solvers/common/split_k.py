"""Split-K: each slice of GEMM K writes its own copy of the result, and one launch adds them up."""

from dataclasses import replace

from miopy import dtypes
from miopy.device import Device
from miopy.plan import Plan
from miopy.problem import ConvProblem
from miopy.solvers.common.cost import memory_seconds
from miopy.solvers.common.epilogue import Epilogue, epilogue_of
from miopy.solvers.common.gemm_view import GemmView
from miopy.solvers.common.geometry import WIDE_ELEMENTS, geometry_of
from miopy.solvers.common.grid import ceil_div, item_launch, widest

BUFFER = "split_k"
SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_LEAST_K = 16
_MOST_ELEMENTS = 2**24
# On a GPU, so many work-items share an element's copies, and each adds one in about this time.
_MOST_SLICES, _ADDING_SECONDS = 16, 4.5e-8


def fit(elements: int, splits: int) -> bool:
    """Whether the copies stay small. A large result has blocks enough without splitting."""
    return splits == 1 or elements * splits <= _MOST_ELEMENTS


def choices(view: GemmView, least_k: int = _LEAST_K) -> list[int]:
    return [
        splits
        for splits in SPLITS
        if splits == 1 or (splits * least_k <= view.most_k and fit(view.result_elements, splits))
    ]


def seconds(device: Device, elements: int, splits: int) -> float:
    waiting = 0 if device.is_cpu else splits / _MOST_SLICES * _ADDING_SECONDS
    return max(memory_seconds(device, 4 * elements * (splits + 1)), waiting) if splits > 1 else 0


def epilogue_for(problem: ConvProblem, splits: int) -> Epilogue:
    """The problem's own, unless there are splits to add up first."""
    return epilogue_of(problem) if splits == 1 else Epilogue.raw(BUFFER, problem.accumulator)


def reduced(plan: Plan, problem: ConvProblem, device: Device, splits: int) -> Plan:
    """The plan, followed by the reduction if its last launch writes the splits' copies."""
    return plan + reduction_plan(problem, device, splits) if BUFFER in plan.launches[-1].buffers else plan


def reduction_plan(problem: ConvProblem, device: Device, splits: int) -> Plan:
    geometry, epilogue = geometry_of(problem), epilogue_of(problem)
    elements = problem.elements_of(problem.result)
    channels, stride = elements, 1
    if epilogue.is_per_channel:
        channels = problem.result_channels
        stride = (geometry.x if problem.result == "x" else geometry.y).channel
    width = widest(device.vector_width if device.is_cpu else 4, channels if stride == 1 else stride)
    items = elements // width
    slices = 1
    while (
        not device.is_cpu
        and slices < _MOST_SLICES
        and 8 * slices <= splits
        and items * slices < 1024 * device.compute_units
    ):
        slices *= 2
    launch = item_launch(
        "split_k",
        (BUFFER, *epilogue.buffers),
        device,
        items,
        sizes={"ELEMENTS": elements, "SPLITS": splits, "CHANNELS": channels, "CHANNEL_STRIDE": stride},
        context={"epilogue": epilogue},
        wide=elements * splits >= WIDE_ELEMENTS,
        seconds=seconds(device, elements, splits),
    )
    slices = widest(slices, launch.group_size)
    launch = replace(
        launch,
        groups=launch.groups if slices == 1 else ceil_div(items * slices, launch.group_size),
        constants={"WIDTH": width, "ACROSS_CHANNELS": stride == 1, "SLICES": slices},
    )
    return Plan((launch,), {BUFFER: splits * elements * dtypes.size_of(problem.accumulator)})
