"""A norm that takes statistics, with its residual and its activation, as one call."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from miopy import dtypes
from miopy.dispatch.arrays.backend import ArrayBackend
from miopy.dispatch.engine import Engine
from miopy.dispatch.prepared import PreparedCall, remember
from miopy.runtime.executable import Executable
from miopy.solvers.common.copying import StridedView
from miopy.solvers.generic import norms
from miopy.torch import live, observing, settings
from miopy.torch.binding import Binding
from miopy.torch.fusion import norm_gradients
from miopy.torch.fusion.norm_launches import backend_of, dense
from miopy.torch.fusion.norm_vetting import is_trusted
from miopy.torch.fusion.normed import RUNNING, TYPES, WHOLE, Normed
from miopy.torch.geometry import as_laid_out, as_result
from miopy.torch.live import Bound
from miopy.torch.sites import Shortcut, Site

__all__ = ["NormStep", "Normed", "pays", "run", "run_in_training"]

# On the CPU, PyTorch is done with fewer elements in the time that a launch takes.
LEAST_ON_CPU = 3 << 18

_calls: weakref.WeakKeyDictionary[Engine, dict[Any, PreparedCall]] = weakref.WeakKeyDictionary()


def pays(normed: Normed, x: Tensor, trains: bool = False) -> bool:
    """Whether the kernels are worth their launches."""
    if x.is_cuda:
        return True
    if normed.axis == -1 and not normed.activation:  # PyTorch's own is as fast.
        return False
    # Where PyTorch's are at their best, ours gain only once the tensors outgrow the caches.
    is_close = trains and normed.kind != "group"
    if normed.kind == "batch":
        is_close = bool(normed.channels_last) or not x.is_contiguous() or math.prod(x.shape[2:]) % 4 != 0
    return x.numel() >= LEAST_ON_CPU * (8 if is_close else 1) and backend_of(x).engine.device.is_cpu


class NormStep(Site):
    """Its tensors have `roles`, "x" first. `as_written` takes the same, but for the moments."""

    def __init__(self, normed: Normed, roles: Sequence[str], as_written: Callable[..., Any]) -> None:
        super().__init__()
        self._normed, self._roles, self._as_written = normed, roles, as_written
        if "moments" in roles:
            written = live.getter([place for place, role in enumerate(roles) if role != "moments"])
            self._as_written = lambda *tensors: as_written(*written(tensors))

    def _checked(self, tensors: tuple[Any, ...]) -> tuple[Any, Shortcut | None]:
        normed, given = self._normed, dict(zip(self._roles, tensors, strict=True))
        if any(not isinstance(each, Tensor) for each in tensors) or not settings.is_unobserved(tensors):
            return self._as_written(*tensors), None
        trains = settings.wants_gradient(tensors)
        form = self._form(given) if normed.suits(given) and pays(normed, tensors[0], trains) else None
        if form is None or not is_trusted(normed, given, *form):
            return self._as_written(*tensors), self._as_written
        is_plain = normed.kind != "batch" and "bias" not in given and not trains
        return (run if is_plain else run_in_training)(normed, given, *form)

    def _form(self, given: Mapping[str, Tensor]) -> tuple[torch.dtype, bool] | None:
        """The result's type, and whether its channels lie last.

        PyTorch's depend on its version, the device and autocast. A corner of the input shows them.
        """
        normed, x = self._normed, given["x"]
        axis = normed.axis % x.dim()
        corner = tuple(slice(None if each == axis else 2) for each in range(x.dim()))
        with torch.no_grad():
            sample = self._as_written(
                *(
                    each[corner].clone() if role in WHOLE else each.clone() if role in RUNNING else each
                    for role, each in given.items()
                )
            )
        is_hidden = normed.feeds_convolutions and x.is_cuda
        last, dtype = axis == 1 and _is_channels_last(x if is_hidden else sample), sample.dtype
        if is_forced := axis == 1 and normed.channels_last is not None:
            last = bool(normed.channels_last)
        if dtype not in TYPES or not (is_hidden or is_forced or last or sample.is_contiguous()):
            return None
        dtype = settings.autocast_type(sample) if is_hidden and "residual" not in given else dtype
        return (dtype, last) if given.get("residual", sample).dtype == dtype or "residual" not in given else None


def _is_channels_last(x: Tensor) -> bool:
    return not x.is_contiguous() and x.movedim(1, -1).is_contiguous()


def run_in_training(
    normed: Normed, given: Mapping[str, Tensor], dtype: torch.dtype, last: bool
) -> tuple[Tensor, Shortcut | None]:
    """As `run`, for a norm that needs gradients, writes to running statistics, or has a bias."""
    forward = norm_gradients.forward_launches(normed, given, dtype, last)
    shortcut = norm_gradients.adapted(norm_gradients.Node(normed, [*given], last).around(forward), given, last)
    if (observer := observing.observer) is not None:
        observer.norm(normed, given)
    return shortcut(*given.values()), None if observer else shortcut


def run(normed: Normed, given: Mapping[str, Tensor], dtype: torch.dtype, last: bool) -> tuple[Tensor, Bound | None]:
    """The result has this type. With `last`, its second axis is the fastest in memory."""
    orders = {role: last and role in WHOLE for role in given}
    operands = {role: _source(place, given[role], orders[role]) for place, role in enumerate(given)}
    tensors, backend = live.operands_of(operands, [*given.values()]), backend_of(given["x"])
    arrays = {role: as_laid_out(each, orders[role]) for role, each in tensors.items()}
    call = _prepared(backend, normed.problem(given, dtype, last), tuple(arrays["x"].shape))
    result = as_result(backend.run(call, arrays, None, None), last)
    if (observer := observing.observer) is not None:
        observer.norm(normed, given)
        return result, None
    form = (result.shape, result.stride(), result.dtype)
    return result, Bound(Binding(backend, weakref.ref(call), f"miopy::{normed.kind}_norm", last, form), operands)


def _source(place: int, tensor: Tensor, last: bool) -> int | live.Source:
    return place if dense(tensor, last) is tensor else lambda tensors: dense(tensors[place], last)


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
