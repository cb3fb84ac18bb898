"""Pooling, and the gate of squeeze-and-excite, as steps. With them a network's convolutions make one chain."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from miopy import dtypes
from miopy.device import Device
from miopy.dispatch.arrays.backend import ArrayBackend
from miopy.dispatch.prepared import PreparedCall
from miopy.plan import Plan
from miopy.solvers.generic import pooling
from miopy.solvers.generic.pooling import Gate, Images, Mean, Window
from miopy.torch import kernel_calls, observing, settings
from miopy.torch.fusion.pooling_gradients import MaxPooling
from miopy.torch.geometry import as_laid_out, as_result
from miopy.torch.live import Bound
from miopy.torch.sites import Shortcut, Site

# All of a step but its tensors.
Pooled = Mean | Window | Gate


class PoolStep(Site):
    """It takes images with the channels last. `as_written` serves for the rest, and shows PyTorch's result's form."""

    def __init__(self, pooled: Pooled, as_written: Callable[..., Any]) -> None:
        super().__init__()
        self._pooled, self._as_written = pooled, as_written

    def _checked(self, tensors: tuple[Any, ...]) -> tuple[Any, Shortcut | None]:
        pooled, as_written = self._pooled, self._as_written
        if not all(isinstance(each, Tensor) for each in tensors) or not settings.is_unobserved(tensors):
            return as_written(*tensors), None
        if not _suit(tensors):
            return as_written(*tensors), as_written
        if settings.wants_gradient(tensors):
            shortcut = self._with_gradient(tensors[0]) or as_written
            return shortcut(*tensors), shortcut
        x, theirs = tensors[0], as_written(*tensors)
        backend = settings.backend_of(x)
        last = pooled.kind != "mean" or theirs.stride(-1) > 1
        shape, is_in_order = tuple(as_laid_out(theirs, last).shape), as_laid_out(theirs, last).is_contiguous()
        if not is_in_order or theirs.dtype != x.dtype or not _lies_on(x, backend):
            return theirs, as_written
        del theirs
        if (call := self._prepared(backend, tensors, shape, last)) is None:
            return as_written(*tensors), None
        result = _run(backend, call, pooled, tensors, last)
        binding = kernel_calls.binding_of(backend, call, pooled.kind, last, result)
        operands: Any = {role: place for place, role in enumerate(_roles(pooled))}
        return result, None if observing.observer else Bound(binding, operands)

    def _with_gradient(self, x: Tensor) -> MaxPooling | None:
        """It is never put off, since a checkpoint must save the same tensors when it runs again."""
        pooled, backend = self._pooled, settings.backend_of(x)
        if not isinstance(pooled, Window) or pooled.kind != "max" or not _lies_on(x, backend):
            return None
        with torch.no_grad():
            theirs = self._as_written(x)
        if theirs.dtype != x.dtype or not as_laid_out(theirs, True).is_contiguous():
            return None
        pool = MaxPooling(backend, pooled, _images(x), x, theirs.shape)
        return pool if pool.is_trusted(x, self._as_written) else None

    def _prepared(
        self, backend: ArrayBackend, tensors: Sequence[Tensor], shape: tuple[int, ...], last: bool
    ) -> PreparedCall | None:
        pooled, x = self._pooled, tensors[0]
        images = _images(x)

        def is_right(call: PreparedCall) -> bool:
            generator = torch.Generator(x.device).manual_seed(0)
            trial = [torch.empty_like(each).normal_(generator=generator) for each in tensors]
            ours, tolerance = _run(backend, call, pooled, trial, last), 16 * torch.finfo(x.dtype).eps
            return torch.allclose(ours, self._as_written(*trial), tolerance, tolerance)

        plan = functools.partial(_plan, pooled, images, shape, backend.engine.device)
        form = (shape, images.dtype)
        return kernel_calls.prepared(backend, pooled.kind, (pooled, images), form, plan, is_right, may_defer=True)


def _images(x: Tensor) -> Images:
    return Images(x.shape[0], x.shape[2], x.shape[3], x.shape[1], dtypes.dtype_name("x", x.dtype))


def _suit(tensors: Sequence[Tensor]) -> bool:
    x = tensors[0]
    if x.dim() != 4 or x.dtype not in kernel_calls.TYPES or not x.numel() or not (x.is_cpu or x.is_cuda):
        return False
    if x.is_contiguous() or not x.is_contiguous(memory_format=torch.channels_last):
        return False
    return all(
        (each.shape, each.dtype, each.device) == (shape, x.dtype, x.device) and as_laid_out(each, True).is_contiguous()
        for each, shape in zip(tensors[1:], ((*x.shape[:2], 1, 1), x.shape), strict=False)
    )


def _lies_on(x: Tensor, backend: ArrayBackend) -> bool:
    """No such step is worth a copy to another device."""
    device = backend.engine.device
    return device.launcher == "cuda" if x.is_cuda else device.is_cpu


def _roles(pooled: Pooled) -> tuple[str, ...]:
    return ("gated", "gate", "residual")[: 2 + pooled.has_residual] if isinstance(pooled, Gate) else ("x",)


def _plan(pooled: Pooled, images: Images, shape: tuple[int, ...], device: Device) -> Plan:
    if isinstance(pooled, Window):
        return pooling.over_windows(images, pooled, (shape[1], shape[2]), device)
    return pooling.gate(images, pooled, device) if isinstance(pooled, Gate) else pooling.mean(images, device)


def _run(backend: ArrayBackend, call: PreparedCall, pooled: Pooled, tensors: Sequence[Tensor], last: bool) -> Tensor:
    arrays = {role: as_laid_out(each, True) for role, each in zip(_roles(pooled), tensors, strict=True)}
    return as_result(backend.run(call, arrays, None, None), last)
