"""The activation before a convolution, for the plans whose kernels do not apply it as they load."""

from miopy import dtypes
from miopy.activation import Activation
from miopy.device import Device
from miopy.layouts import is_channels_last
from miopy.plan import Launch, Plan, RunTime, renamed
from miopy.problem import INPUT_TERMS, ConvProblem, extras_of
from miopy.solvers.common.cost import memory_seconds
from miopy.solvers.common.epilogue import Epilogue
from miopy.solvers.common.geometry import WIDE_ELEMENTS
from miopy.solvers.common.grid import ceil_div, item_launch, widest

BUFFER = "activated"
# The template variable by which a launch is given the activation, and so tells that it applies it.
VARIABLE = "input_activation"


def keeps_zeros(activation: Activation) -> bool:
    """Whether it may be applied to the padding too."""
    given = activation.parameters
    return given["lower"] <= 0 <= given["upper"] if activation.name == "clip" else activation.name != "hard_sigmoid"


def context(problem: ConvProblem) -> dict[str, object]:
    """For kernels/common/input_activation.cl."""
    activation = extras_of(problem).input_activation
    assert activation is not None
    wide = "float64" if problem.dtype == "float64" else "float32"
    return {
        VARIABLE: Epilogue(BUFFER, problem.dtype, wide, wide, activation=activation.name),
        "input_parameters": [*activation.parameters.values()],
    }


def seconds(problem: ConvProblem, device: Device) -> float:
    return memory_seconds(device, 2 * problem.bytes_of(problem.operands[0]))


def ensured(plan: Plan, problem: ConvProblem, device: Device) -> Plan:
    """The plan, on an activated copy of its input unless it needs none."""
    if extras_of(problem).input_activation is None or any(each.context.get(VARIABLE) for each in plan.launches):
        return plan
    name = problem.operands[0]
    return Plan((_launch(problem, device),), {BUFFER: problem.bytes_of(name)}) + renamed(plan, name, BUFFER)


def _launch(problem: ConvProblem, device: Device) -> Launch:
    name, width = problem.operands[0], device.vector_width if device.is_cpu else 16 // dtypes.size_of(problem.dtype)
    elements, terms, is_last = (
        problem.elements_of(name),
        extras_of(problem).input_terms,
        is_channels_last(problem.layout),
    )
    sizes = {"ELEMENTS": elements}
    if terms:
        images, channels = problem.shape_of("input_scale")
        positions = elements // (problem.x_extents.outer * channels)
        width = widest(width, channels if is_last else positions)
        sizes |= {"CHANNELS": channels, "POSITIONS": positions, "ELEMENTS_WITH_THE_SAME_TERMS": elements // images}
    return item_launch(
        "activate",
        (name, BUFFER, *INPUT_TERMS * bool(terms)),
        device,
        ceil_div(elements, width),
        constants={"WIDTH": width, "INPUT_TERMS": bool(terms), "ACROSS_CHANNELS": is_last},
        sizes={key: RunTime(size) for key, size in sizes.items()},
        context=context(problem),
        wide=device.is_cpu or elements >= WIDE_ELEMENTS,
        seconds=seconds(problem, device),
    )
