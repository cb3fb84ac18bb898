"""A norm that takes statistics, and its activation, as one call for inference."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from miopy import dtypes
from miopy.activation import Activation
from miopy.api.handle import resolved
from miopy.dispatch.arrays.backend import ArrayBackend
from miopy.dispatch.engine import Engine
from miopy.dispatch.prepared import PreparedCall, remember
from miopy.runtime.executable import Executable
from miopy.solvers.common.copying import StridedView
from miopy.solvers.generic import norms
from miopy.solvers.generic.norms import NormProblem
from miopy.torch import live, observing, settings
from miopy.torch.binding import Binding
from miopy.torch.geometry import as_laid_out, as_result
from miopy.torch.live import Bound
from miopy.torch.sites import Shortcut, Site

_TYPES = (torch.float32, torch.float16, torch.bfloat16)
# On the CPU, PyTorch is done with fewer elements in the time that a launch takes.
LEAST_ON_CPU = 3 << 18

_calls: weakref.WeakKeyDictionary[Engine, dict[Any, PreparedCall]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Normed:
    """All but the tensors. "layer" and "rms" norms are over the last axis; the others have their channels second."""

    kind: str
    eps: float
    # None gives each channel its own.
    groups: Any = None
    # How many the input must have, if the function was told.
    channels: Any = None
    factor: float = 1.0
    activation: Activation | None = None
    # Only convolutions read it, so nobody can tell how it lies in memory, or in which type under autocast.
    feeds_convolutions: bool = False
    # How far a "batch" norm moves its running statistics.
    momentum: float = 0.0
    # The residual is the sum's first term, so PyTorch's result lies as it does.
    residual_leads: bool = False
    # How the result lies, unless that follows PyTorch. It does not bear on norms over the last axis.
    channels_last: bool | None = None

    @property
    def axis(self) -> int:
        return -1 if self.kind in ("layer", "rms") else 1

    def suits(self, given: Mapping[str, Tensor]) -> bool:
        """Whether the kernels take these tensors, and are worth their launch."""
        x, affine = given["x"], [each for role, each in given.items() if role != "x"]
        if self.kind == "batch" or given.keys() - {"x", "gain", "shift"}:
            return False
        if x.dim() < 3 or any(each.dtype not in _TYPES or each.device != x.device for each in given.values()):
            return False
        channels, groups = x.shape[self.axis], 1 if self.groups is None else self.groups
        shape = (channels, *[1] * (x.dim() - 2)) if self.kind == "unit" else (channels,)
        if any(each.shape != shape for each in affine) or self.channels not in (None, channels):
            return False
        if type(groups) is not int or groups < 1 or channels % groups or x.numel() <= x.shape[0] * channels:
            return False
        if x.is_cuda:
            return True
        if self.axis == -1 and not self.activation:  # PyTorch's own is as fast.
            return False
        return x.numel() >= LEAST_ON_CPU and resolved(settings.current(x.dtype, False).handle).device.is_cpu


class NormStep(Site):
    """Its tensors have `roles`: "x", then any of "gain" and "shift". `as_written` takes the same."""

    def __init__(self, normed: Normed, roles: Sequence[str], as_written: Callable[..., Any]) -> None:
        super().__init__()
        self._normed, self._roles, self._as_written = normed, roles, as_written

    def _checked(self, tensors: tuple[Any, ...]) -> tuple[Any, Shortcut | None]:
        normed, given = self._normed, dict(zip(self._roles, tensors, strict=True))
        if any(each is None for each in tensors) or not settings.is_unobserved(tensors):
            return self._as_written(*tensors), None
        if settings.wants_gradient(tensors) or not normed.suits(given):
            return self._as_written(*tensors), self._as_written
        # PyTorch's type and strides depend on its version, the device and autocast. A corner of the input shows them.
        x, axis = tensors[0], normed.axis % tensors[0].dim()
        corner = x[tuple(slice(None if each == axis else 2) for each in range(x.dim()))]
        sample = self._as_written(corner.clone(), *tensors[1:])
        is_hidden = normed.feeds_convolutions and x.is_cuda
        last = axis == 1 and _is_channels_last(x if is_hidden else sample)
        if is_forced := axis == 1 and normed.channels_last is not None:
            last = bool(normed.channels_last)
        if sample.dtype not in _TYPES or not (is_hidden or is_forced or last or sample.is_contiguous()):
            return self._as_written(*tensors), self._as_written
        return run(normed, given, settings.autocast_type(sample) if is_hidden else sample.dtype, last)


def _is_channels_last(x: Tensor) -> bool:
    return not x.is_contiguous() and x.movedim(1, -1).is_contiguous()


def run(normed: Normed, given: Mapping[str, Tensor], dtype: torch.dtype, last: bool) -> tuple[Tensor, Bound | None]:
    """The result has this type. With `last`, its second axis is the fastest in memory."""
    x = given["x"]
    operands = {role: _source(place, each, last and role == "x") for place, (role, each) in enumerate(given.items())}
    arrays = {role: as_laid_out(each, last) for role, each in live.operands_of(operands, [*given.values()]).items()}
    backend = resolved(settings.current(x.dtype, x.is_cuda).handle)._backend_of(x)
    call = _prepared(backend, _problem(normed, given, dtype, last), tuple(arrays["x"].shape))
    result = as_result(backend.run(call, arrays, None, None), last)
    if (observer := observing.observer) is not None:
        observer.norm(normed, given)
        return result, None
    form = (result.shape, result.stride(), result.dtype)
    return result, Bound(Binding(backend, weakref.ref(call), f"miopy::{normed.kind}_norm", last, form), operands)


def _source(place: int, tensor: Tensor, last: bool) -> int | live.Source:
    if place and tensor.dim() > 1:
        return lambda tensors: tensors[place].detach().flatten().contiguous()
    if as_laid_out(tensor, last).is_contiguous():
        return place
    return lambda tensors: as_result(as_laid_out(tensors[place], last).contiguous(), last)


def _problem(normed: Normed, given: Mapping[str, Tensor], dtype: torch.dtype, last: bool) -> NormProblem:
    x, types = given["x"], {role: dtypes.dtype_name(role, each.dtype) for role, each in given.items()}
    channels = x.shape[normed.axis]
    return NormProblem(
        normed.kind,
        x.shape[0],
        channels,
        x.numel() // (x.shape[0] * channels),
        last or normed.axis == -1,
        normed.eps,
        types["x"],
        dtypes.dtype_name("result", dtype),
        types.get("gain"),
        types.get("shift"),
        normed.groups or channels,
        normed.factor,
        normed.activation,
    )


def _prepared(backend: ArrayBackend, problem: Any, shape: tuple[int, ...]) -> PreparedCall:
    engine = backend.engine
    known = _calls.setdefault(engine, {})
    if (call := known.get((problem, shape))) is None:
        backend.refuse_if_capturing()
        executable = Executable(norms.plan(problem, engine.device), engine.compiler)
        form = (shape, StridedView.dense("y", problem.out_dtype, shape).strides, math.prod(shape))
        call = PreparedCall(problem, executable, {}, "y", *form, dtypes.NUMPY[problem.out_dtype], "float32")
        remember(known, (problem, shape), call)
    return call
