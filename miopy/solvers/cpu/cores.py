"""What the CPU's own kernels share: their launch, and the split over the cores."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from miopy import layouts
from miopy.device import Device
from miopy.plan import Launch, RunTime, Size
from miopy.problem import ConvProblem
from miopy.solvers.common.cost import traffic_seconds
from miopy.solvers.common.epilogue import Epilogue, epilogue_of
from miopy.solvers.common.grid import ceil_div, round_up
from miopy.solvers.common.sliding_window import SlidingWindow, sliding_window_of


@dataclass(frozen=True)
class Work:
    """A problem on a device, with what every estimate of its configs needs."""

    problem: ConvProblem
    device: Device

    @cached_property
    def window(self) -> SlidingWindow:
        return sliding_window_of(self.problem).flattened()

    @cached_property
    def traffic(self) -> float:
        return traffic_seconds(self.problem, self.device)


def why_not_cpu(problem: ConvProblem, device: Device) -> str | None:
    if not device.is_cpu:
        return "it is written for CPUs"
    return "it does not read NCHW4" if problem.layout == layouts.QUADS else None


def wants_prefetch(problem: ConvProblem, device: Device) -> int:
    """1 or 0. Tensors that the last cache holds arrive in time by themselves."""
    return int(problem.bytes_of("x") + problem.bytes_of("y") > 4e6 * device.compute_units)


def as_arguments(sizes: Mapping[str, Size]) -> dict[str, Size]:
    return {name: RunTime(size) if isinstance(size, int) else size for name, size in sizes.items()}


def balanced_block(extent: int, most: int, step: int, device: Device, others: int = 1) -> int:
    """A multiple of `step`, near `most`, that cuts the extent into equal blocks that the cores can share evenly.

    Each block is `others` work-items.
    """
    steps = max(ceil_div(extent, step), 1)
    blocks = ceil_div(steps, ceil_div(most, step))
    if blocks * others % device.compute_units:
        blocks = round_up(blocks, ceil_div(device.compute_units, others))
    return ceil_div(steps, blocks) * step


def early_part(epilogue: Epilogue) -> Epilogue:
    """Without an activation that had better wait (kernels/cpu/late_activation.cl)."""
    is_late = not epilogue.is_brief and epilogue.dtype == epilogue.activation_dtype == "float32"
    return replace(epilogue, activation=None) if is_late else epilogue


def window_launch(
    kernel: str,
    problem: ConvProblem,
    window: SlidingWindow,
    buffers: tuple[str, ...],
    items: int,
    *,
    constants: Mapping[str, int],
    sizes: Mapping[str, Size],
    context: Mapping[str, Any],
    seconds: float,
    activates_late: bool = False,
) -> Launch:
    """For a kernel that includes kernels/cpu/cores.cl. It takes the source, `buffers`, and the epilogue's."""
    source, epilogue = problem.operands[0], epilogue_of(problem)
    epilogues = {"epilogue": epilogue, "early_epilogue": early_part(epilogue) if activates_late else epilogue}
    return Launch(
        kernel,
        (source, *buffers, *epilogue.buffers),
        items,
        group_size=1,
        constants=constants,
        sizes={**window.sizes(), "SOURCE_ELEMENTS": problem.elements_of(source), **sizes},
        context={**window.context(problem), **epilogues, **context},
        # Always: LLVM 15 has been seen to widen a 32-bit offset that starts in the padding as if it were unsigned.
        wide=True,
        seconds=seconds,
    )
