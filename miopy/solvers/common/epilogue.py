"""Where a kernel's accumulators go, and what happens to them on the way (kernels/common/epilogue.cl)."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from miopy.activation import DEFAULTS
from miopy.dtypes import FLOATS
from miopy.problem import RESIDUALS, ConvProblem, extras_of

PARAMETERS = "activation"
Kind = Literal["scale", "bias", "residual", "addend"]
KINDS: tuple[Kind, ...] = get_args(Kind)


class Step(NamedTuple):
    """One thing that is done to an accumulator, and the buffer that it reads for that."""

    kind: Kind
    buffer: str
    dtype: str


@dataclass(frozen=True)
class Epilogue:
    """The steps in their order, then the factor, the activation, and one rounding to `dtype` in `buffer`."""

    buffer: str
    dtype: str
    accumulator: str
    activation_dtype: str
    steps: tuple[Step, ...] = ()
    activation: str | None = None
    factor: float = 1.0

    @staticmethod
    def raw(buffer: str, accumulator: str, adding: bool = False) -> "Epilogue":
        """Stores the accumulators as they are, or adds them to what the buffer holds."""
        return Epilogue(
            buffer, accumulator, accumulator, accumulator, (Step("residual", buffer, accumulator),) * adding
        )

    def step(self, kind: str) -> Step | None:
        return next((step for step in self.steps if step.kind == kind), None)

    @property
    def residual(self) -> Step | None:
        return self.step("residual")

    @property
    def residuals(self) -> list[Step]:
        """The steps that read a tensor like the result."""
        return [step for step in self.steps if step.kind in RESIDUALS]

    @property
    def is_per_channel(self) -> bool:
        """Whether it needs to know an element's channel."""
        return bool(self.step("scale") or self.step("bias")) or self.activation == "prelu"

    @property
    def parameter_names(self) -> list[str]:
        return list(DEFAULTS[self.activation or "identity"])

    @property
    def has_parameters(self) -> bool:
        return bool(self.parameter_names)

    @property
    def is_brief(self) -> bool:
        """Whether it takes so few instructions that a kernel may repeat it for every register."""
        return self.activation not in ("elu", "mish", "swish", "gelu") and self.dtype in (*FLOATS, "int32")

    @property
    def fields(self) -> list[tuple[str, str, str]]:
        """The qualifier, type and name of each pointer in a kernel's Result."""
        steps = [("const ", step.dtype, step.kind) for step in self.steps]
        return [
            ("", self.dtype, "out"),
            *steps,
            *[("const ", self.activation_dtype, "parameters")] * self.has_parameters,
        ]

    @property
    def buffers(self) -> tuple[str, ...]:
        """The buffers behind a kernel's RESULT_PARAMETERS."""
        return (self.buffer, *(step.buffer for step in self.steps), *[PARAMETERS] * self.has_parameters)


def epilogue_of(problem: ConvProblem) -> Epilogue:
    inputs = problem.inputs
    steps = tuple(Step(kind, kind, problem.dtype_of(kind)) for kind in KINDS if kind in inputs)
    types = (problem.out_dtype, problem.accumulator, problem.activation_dtype)
    return Epilogue(problem.result, *types, steps, problem.activation, extras_of(problem).factor)
