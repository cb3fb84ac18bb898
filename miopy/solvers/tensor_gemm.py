"""The implicit GEMM on NVIDIA's tensor cores."""

from typing import ClassVar

from miopy import dtypes
from miopy.device import Device
from miopy.plan import Plan
from miopy.problem import ConvProblem
from miopy.solvers.base import Solver, Traits
from miopy.solvers.direct_general import border_plan
from miopy.solvers.space import Config, Space
from miopy.solvers.steps import gemm_tensor
from miopy.solvers.steps.gemm_tensor import Product
from miopy.solvers.steps.view import gemm_view, why_no_view


def operand_types(problem: ConvProblem) -> dict[str, str] | None:
    """The type in which tensor cores would read each operand; None if that would lose what the problem may not."""
    given = {name: problem.dtype_of(name) for name in problem.operands}
    kinds = set(given.values())
    if kinds <= set(dtypes.BYTES) or (len(kinds) == 1 and kinds <= set(dtypes.HALVES)):
        return given
    if "float32" not in kinds or not kinds <= {"float32", *dtypes.HALVES}:
        return None
    # A float16 beside a float32 keeps its bits in tf32, but would not in bfloat16.
    return dict.fromkeys(
        given, "bfloat16" if problem.math == "bf16" and "float16" not in kinds else "float32"
    )


def why_no_tensor_cores(problem: ConvProblem, device: Device) -> str | None:
    if device.tensor_sm < 80:
        return "it needs an NVIDIA GPU of compute capability 8.0 or later"
    if operand_types(problem) is None:
        return "tensor cores take two float16, two bfloat16, two 8-bit integers, or a float32 that may be rounded"
    return None


def tensor_traits(problem: ConvProblem) -> Traits:
    types = operand_types(problem) or {}
    if "float32" not in map(problem.dtype_of, problem.operands):
        return Traits()
    return Traits(reduced_precision="bf16" if "bfloat16" in types.values() else "tf32")


class _TensorGemm(Solver):
    wgmma: ClassVar[bool]

    def why_not(self, problem: ConvProblem, device: Device) -> str | None:
        if self.wgmma and device.tensor_sm != 90:
            return "it needs a Hopper GPU (compute capability 9.0)"
        return why_no_tensor_cores(problem, device) or why_no_view(problem)

    def traits(self, problem: ConvProblem) -> Traits:
        return tensor_traits(problem)

    def space(self, problem: ConvProblem, device: Device) -> Space:
        return gemm_tensor.space(self._product(problem, device))

    def default_config(self, problem: ConvProblem, device: Device) -> Config:
        return gemm_tensor.default_config(self._product(problem, device))

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        return gemm_tensor.plan(self._product(problem, device), config) + border_plan(problem, device)

    def _product(self, problem: ConvProblem, device: Device) -> Product:
        types = operand_types(problem)
        assert types is not None
        return gemm_tensor.product(
            problem, gemm_view(problem, device), device, tuple(types.items()), self.wgmma
        )


class ImplicitGemmMma(_TensorGemm):
    """Warp-wide mma.sync, fed by ldmatrix from swizzled tiles and a multi-stage cp.async pipeline."""

    name = "ImplicitGemmMma"
    wgmma = False


class ImplicitGemmWgmma(_TensorGemm):
    """Hopper's asynchronous wgmma, which reads the same tiles straight from local memory."""

    name = "ImplicitGemmWgmma"
    wgmma = True
