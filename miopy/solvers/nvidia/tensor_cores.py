"""What all solvers on NVIDIA's tensor cores share."""

from typing import Any

from miopy import dtypes
from miopy.device import Device
from miopy.problem import ConvProblem
from miopy.solvers.base import Traits
from miopy.solvers.common.grid import ceil_div

# For the cost model: the clock that these GPUs hold under load.
CYCLES_PER_SECOND = 1.75e9
_LEAST_SPREAD_SECONDS = 5e-6


def operand_types(problem: ConvProblem) -> dict[str, str] | None:
    """The type in which tensor cores would read each operand; None if they have none for it."""
    given = {name: problem.dtype_of(name) for name in problem.operands}
    kinds = set(given.values())
    if kinds <= set(dtypes.BYTES) or (len(kinds) == 1 and kinds <= set(dtypes.HALVES)):
        return given
    if dtypes.FLOAT8 in kinds and kinds <= set(dtypes.NARROW_FLOATS):  # Either 16-bit type holds it exactly.
        return dict.fromkeys(given, "bfloat16" if "bfloat16" in kinds else "float16")
    if "float32" not in kinds or not kinds <= {"float32", *dtypes.HALVES}:
        return None
    # A float16 beside a float32 keeps its bits in tf32, but would not in bfloat16.
    return dict.fromkeys(given, "bfloat16" if problem.math == "bf16" and "float16" not in kinds else "float32")


def why_not(problem: ConvProblem, device: Device) -> str | None:
    if not device.tensor_architecture.has("mma"):
        return "it needs an NVIDIA GPU of compute capability 8.0 or later"
    if operand_types(problem) is None:
        return (
            "tensor cores take two float16, two bfloat16, float8, two 8-bit integers, or a float32 that may be rounded"
        )
    return None


def traits(problem: ConvProblem) -> Traits:
    if "float32" not in map(problem.dtype_of, problem.operands):
        return Traits()
    return Traits(reduced_precision="bf16" if "bfloat16" in (operand_types(problem) or {}).values() else "tf32")


def warp_context(device: Device, family: str, a_dtype: str, b_dtype: str) -> dict[str, Any]:
    """The variables of kernels/nvidia/warp.cl. A kernel that uses wgmma also sets that instruction's shape."""
    a, b = (device.tensor_architecture.matrix_instruction(family, dtype) for dtype in (a_dtype, b_dtype))
    return {"instruction": a, "operands": (a.operand, b.operand), "wgmma_n": 0}


def reserved_bytes(device: Device, resident: int, seconds: float) -> int:
    """The local memory that keeps more than `resident` work-groups off a compute unit.

    A kernel that is launched early fills the units as they come free, and so might leave others without work. One that
    is short gains more from having room to start beside the kernel before it.
    """
    is_long = seconds > _LEAST_SPREAD_SECONDS or device.shapes_vary
    is_early = device.launcher == "cuda" and device.architecture.has("wgmma")
    return device.unit_local_bytes // (resident + 1) if is_long and is_early else 0


def most_registers(group_size: int, resident: int) -> int:
    """The registers that a work-item can have if this many work-groups are to share a compute unit."""
    return min(16384 // ceil_div(resident * group_size, 128) // 256 * 8, 255)
