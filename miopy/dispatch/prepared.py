"""Prepared calls, and the one cache that holds them for the functions and for every Convolution."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from miopy import dtypes
from miopy.arguments import Shape
from miopy.dispatch.demand import Demand, Serving
from miopy.extras import Extras
from miopy.problem import ConvProblem
from miopy.runtime.executable import Executable
from miopy.runtime.interface import Buffers
from miopy.search.background.jobs import Job, Stage
from miopy.solvers.common.copying import StridedView

# An array's shape and type, as the array itself spells them.
Spec = tuple[Any, Any]

_MOST_CALLS, _MOST_INTERIM_CALLS = 8192, 1024


class Options(NamedTuple):
    """The keywords that all directions share, unchecked."""

    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: Any = 1
    padding_mode: Any = "zeros"
    layout: Any = None
    weight_layout: Any = None
    out_dtype: Any = None
    math: Any = "default"
    deterministic: Any = False


class CallKey(NamedTuple):
    """A call's arguments as they were given, less the arrays' contents."""

    # A direction, or "transpose".
    kind: str
    first: Spec
    second: Spec | None
    # x_shape, w_shape or output_padding, by the kind.
    target: Any
    bias: Spec | None
    residual: Spec | None
    out: Spec | None
    activation: Any
    options: Options
    solver: Any = None
    workspace_bytes: int | None = None
    # Tells one Convolution's calls from another's. The functions' have none.
    layer: int | None = None
    # `(None, number)` for a plain number.
    scale: Spec | None = None
    extras: Extras | None = None


@dataclass(frozen=True, slots=True, weakref_slot=True)
class PreparedCall:
    """All that is known of a call before its arrays are."""

    problem: ConvProblem
    executable: Executable
    # Buffers that stay from call to call: the activation's parameters, and a Convolution's weights and bias.
    resident: Buffers
    # The result's name in the plan, and its form as the caller sees it.
    result: str
    shape: Shape
    strides: Shape
    size: int
    dtype: np.dtype[Any]
    # The type that the scale and the bias are read in: as a rule, the accumulators'.
    accumulator: str
    # Whether it was made for a caller who would not wait, and so may be another than the find mode's choice.
    is_deferred: bool = False

    @staticmethod
    def of(
        problem: ConvProblem, shape: Shape, executable: Executable, resident: Buffers, is_deferred: bool = False
    ) -> "PreparedCall":
        strides = StridedView.dense(problem.result, problem.out_dtype, shape).strides
        form = (shape, strides, math.prod(shape), dtypes.NUMPY[problem.out_dtype])
        return PreparedCall(problem, executable, resident, problem.result, *form, problem.dtype_of("bias"), is_deferred)


class Interim(NamedTuple):
    """A call whose kernels are still to be replaced, if it goes on long enough."""

    call: PreparedCall
    demand: Demand
    loss: float
    # It is looked at again when its job has left this stage, or its demand has this many calls.
    job: Job | None
    stage: Stage | None
    due: int

    @staticmethod
    def of(call: PreparedCall, demand: Demand, serving: Serving) -> "Interim":
        return Interim(call, demand, serving.loss or 0, serving.job, serving.stage, demand.next_review)


def remember(cache: dict[Any, Any], key: Hashable, value: Any, most: int = 1024) -> None:
    """Bounds a cache that warm calls read with a bare lookup, by dropping its oldest entry."""
    cache[key] = value
    while len(cache) > most:
        cache.pop(next(iter(cache)), None)


class PreparedCalls:
    """Interim calls are bounded apart, so that changing shapes never push out recurring ones."""

    def __init__(self) -> None:
        self.settled: dict[CallKey, PreparedCall] = {}
        self.interim: dict[CallKey, Interim] = {}
        # Those of miopy.ndimage and miopy.signal, which no find changes.
        self.filters: dict[Hashable, PreparedCall] = {}

    def put(self, key: CallKey, call: PreparedCall | Interim) -> None:
        self.interim.pop(key, None)
        if isinstance(call, Interim):
            self.settled.pop(key, None)
            remember(self.interim, key, call, _MOST_INTERIM_CALLS)
        else:
            remember(self.settled, key, call, _MOST_CALLS)

    def forget(self, is_unwanted: Callable[[CallKey, PreparedCall], bool], only_settled: bool = False) -> None:
        """Safe in a finaliser, which may run on any thread and at any point."""
        for key, call in self.settled.copy().items():
            if is_unwanted(key, call):
                self.settled.pop(key, None)
        for key, interim in () if only_settled else self.interim.copy().items():
            if is_unwanted(key, interim.call):
                self.interim.pop(key, None)

    def forget_executable(self, executable: Executable) -> None:
        self.forget(lambda _, call: call.executable is executable)
