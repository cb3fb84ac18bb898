"""A norm that takes statistics, with its residual and its activation, as one call."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from miopy import dtypes
from miopy.solvers.generic import norms
from miopy.torch import kernel_calls, live, observing, settings
from miopy.torch.fusion import norm_gradients
from miopy.torch.fusion.norm_launches import dense
from miopy.torch.fusion.norm_vetting import agrees, is_trusted
from miopy.torch.fusion.normed import RUNNING, WHOLE, Normed
from miopy.torch.geometry import as_laid_out, as_result
from miopy.torch.live import Bound
from miopy.torch.settings import backend_of
from miopy.torch.sites import Shortcut, Site

__all__ = ["NormStep", "Normed", "pays", "run", "run_in_training"]

# On the CPU, PyTorch is done with fewer elements in the time that a launch takes.
LEAST_ON_CPU = 3 << 18

# While PyTorch is asked for a result's form, so that a step inside `as_written` leaves the answer to it too.
_is_sampling = ContextVar("is_sampling", default=False)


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
        if normed.gives_terms:
            self._as_written = lambda *tensors: normed.by_operators(dict(zip(roles, tensors, strict=True)))
        elif "moments" in roles:
            written = live.getter([place for place, role in enumerate(roles) if role != "moments"])
            self._as_written = lambda *tensors: as_written(*written(tensors))

    def _checked(self, tensors: tuple[Any, ...]) -> tuple[Any, Shortcut | None]:
        normed, given = self._normed, dict(zip(self._roles, tensors, strict=True))
        if (
            _is_sampling.get()
            or any(not isinstance(each, Tensor) for each in tensors)
            or not settings.is_unobserved(tensors)
        ):
            return self._as_written(*tensors), None
        trains = settings.wants_gradient(tensors)
        form = self._form(given) if normed.suits(given) and pays(normed, tensors[0], trains) else None
        if form is None:
            return self._as_written(*tensors), self._as_written
        is_plain = normed.kind != "batch" and "bias" not in given and not trains
        result, shortcut = (run if is_plain else run_in_training)(normed, given, *form)
        return (self._as_written(*tensors), None) if result is None else (result, shortcut)

    def _form(self, given: Mapping[str, Tensor]) -> tuple[torch.dtype, bool] | None:
        """The result's type, and whether its channels lie last.

        PyTorch's depend on its version, the device and autocast. A corner of the input shows them.
        """
        normed, x = self._normed, given["x"]
        if normed.gives_terms:
            return x.dtype, _is_channels_last(x)
        axis = normed.axis % x.dim()
        corner = tuple(slice(None if each == axis else 2) for each in range(x.dim()))
        token = _is_sampling.set(True)
        try:
            with torch.no_grad():
                copies = {role: given[role].clone() for role in given.keys() & RUNNING}
                copies |= {role: given[role][corner].clone() for role in given.keys() & WHOLE}
                sample = self._as_written(*{**given, **copies}.values())
        finally:
            _is_sampling.reset(token)
        is_hidden = normed.feeds_convolutions and x.is_cuda
        last, dtype = axis == 1 and _is_channels_last(x if is_hidden else sample), sample.dtype
        if is_forced := axis == 1 and normed.channels_last is not None:
            last = bool(normed.channels_last)
        if dtype not in kernel_calls.TYPES or not (is_hidden or is_forced or last or sample.is_contiguous()):
            return None
        dtype = settings.autocast_type(sample) if is_hidden and "residual" not in given else dtype
        return (dtype, last) if given.get("residual", sample).dtype == dtype or "residual" not in given else None


def _is_channels_last(x: Tensor) -> bool:
    return not x.is_contiguous() and x.movedim(1, -1).is_contiguous()


def run_in_training(
    normed: Normed, given: Mapping[str, Tensor], dtype: torch.dtype, last: bool
) -> tuple[Any, Shortcut | None]:
    """As `run`, for a norm that needs gradients, writes to running statistics, or has a bias."""
    if not is_trusted(normed, given, dtype, last):
        return None, None
    forward = norm_gradients.forward_launches(normed, given, dtype, last)
    shortcut = norm_gradients.adapted(norm_gradients.Node(normed, [*given], last).around(forward), given, last)
    if (observer := observing.observer) is not None:
        observer.norm(normed, given)
    return shortcut(*given.values()), shortcut


def run(normed: Normed, given: Mapping[str, Tensor], dtype: torch.dtype, last: bool) -> tuple[Any, Bound | None]:
    """The result has this type, and with `last` its second axis is the fastest in memory. None if no kernel serves."""
    orders = {role: last and role in WHOLE for role in given}
    operands = {role: _source(place, given[role], orders[role]) for place, role in enumerate(given)}
    tensors, backend = live.operands_of(operands, [*given.values()]), backend_of(given["x"])
    arrays = {role: as_laid_out(each, orders[role]) for role, each in tensors.items()}
    problem, shape = normed.problem(given, dtype, last), tuple(arrays["x"].shape)
    is_right = functools.partial(agrees, normed, given, dtype, last)
    if normed.gives_terms:
        shape, dtype, last = (2, problem.batch, problem.channels), torch.float32, False
    name, form = f"{normed.kind}_norm", (shape, dtypes.dtype_name("result", dtype))
    plan = functools.partial(norms.plan, problem, backend.engine.device)
    if (call := kernel_calls.prepared(backend, name, problem, form, plan, lambda _: is_right())) is None:
        return None, None
    result = as_result(backend.run(call, arrays, None, None), last)
    if (observer := observing.observer) is not None:
        observer.norm(normed, given)
    return result, Bound(kernel_calls.binding_of(backend, call, name, last, result), operands)


def _source(place: int, tensor: Tensor, last: bool) -> int | live.Source:
    return place if dense(tensor, last) is tensor else lambda tensors: dense(tensors[place], last)
