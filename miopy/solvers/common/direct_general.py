"""A convolution straight from its definition, whole or at its border (kernels/common/direct_general.cl)."""

from miopy import layouts
from miopy.device import Device
from miopy.plan import Plan
from miopy.problem import ConvProblem
from miopy.solvers.common.cost import compute_seconds
from miopy.solvers.common.epilogue import epilogue_of
from miopy.solvers.common.geometry import geometry_of
from miopy.solvers.common.grid import item_launch


def has_border_pass(problem: ConvProblem) -> bool:
    """Whether `border_plan` reads the operands and writes some results again."""
    return problem.direction == "backward_data" and problem.padding_mode != "zeros"


def border_plan(problem: ConvProblem, device: Device) -> Plan:
    """Completes a backward-data that treated its padding as zeros.

    Another padding mode copies elements near the border, so those receive further gradient. This computes them anew.
    """
    return direct_plan(problem, device, border_only=True) if has_border_pass(problem) else Plan()


def direct_plan(problem: ConvProblem, device: Device, border_only: bool) -> Plan:
    geometry, epilogue = geometry_of(problem), epilogue_of(problem)
    elements = problem.elements_of(problem.result)
    copies = {f"COPIES_{name}": 1 + axis.before + max(axis.after, 0) for name, axis in geometry.named_axes}
    share = min(sum((axis.before + abs(axis.after)) / axis.size for axis in geometry.axes), 1) if border_only else 1
    # Few long sums leave most of a GPU idle.
    busy = min(elements / (device.compute_units * (1 if device.is_cpu else 1024)), 1) if elements else 1
    # A CPU's scalar sum over the pixels takes a line of the cache for each element, unless they are neighbours.
    is_strided = device.is_cpu and problem.result in ("w", "b") and layouts.is_channels_last(problem.layout)
    launch = item_launch(
        "direct_general",
        (*problem.operands, *epilogue.buffers),
        device,
        elements,
        constants={"BORDER_ONLY": border_only},
        sizes=geometry.sizes() | copies | {"ELEMENTS": elements, "BATCH": problem.x_extents.outer},
        context={
            "direction": problem.direction,
            "operands": {name: problem.dtype_of(name) for name in problem.operands},
            "padding_mode": geometry.padding_mode,
            "epilogue": epilogue,
        },
        wide=geometry.wide,
        seconds=compute_seconds(
            device, share * (problem.flops + 20 * elements), (0.002 if is_strided else 0.02) * busy
        ),
    )
    return Plan((launch,))
