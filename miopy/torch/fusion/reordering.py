"""Puts a tensor's channels last in memory, or first. PyTorch's own copy takes eight times as long on a GPU."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from miopy import dtypes
from miopy.dispatch.prepared import PreparedCall
from miopy.plan import Plan
from miopy.solvers.nvidia.any_transposing import any_transpose_launch
from miopy.torch import compat, kernel_calls, settings
from miopy.torch.geometry import as_laid_out, as_result, dense_strides
from miopy.torch.live import Bound
from miopy.torch.sites import Shortcut, Site

# With fewer elements, or a shorter side, the kernel gains less than its compiling costs.
_LEAST_ELEMENTS, _LEAST_SIDE = 1 << 20, 16


def strides_of(shape: torch.Size, channels_last: bool) -> tuple[int, ...]:
    """Those of a new tensor. PyTorch tells formats apart by the axes of size one too."""
    return dense_strides([max(size, 1) for size in shape], channels_last and len(shape) > 2)


def lies(tensor: Tensor, channels_last: bool) -> bool:
    return tensor.stride() == strides_of(tensor.shape, channels_last)


class Reorder(Site):
    def __init__(self, channels_last: bool) -> None:
        super().__init__()
        self._last = channels_last

    @functools.cached_property
    def back(self) -> "Reorder":
        return Reorder(not self._last)

    def _checked(self, tensors: tuple[Any, ...]) -> tuple[Any, Shortcut | None]:
        (x,), last = tensors, self._last and tensors[0].dim() > 2
        shape, strides = x.shape, strides_of(x.shape, last)

        def by_pytorch(x: Tensor) -> Tensor:
            return x.new_empty_strided(shape, strides).copy_(x)

        if not settings.is_unobserved(tensors):
            return by_pytorch(x), None
        if settings.wants_gradient(tensors):  # Its gradient must be turned back, or a caller's `view` would fail.
            return _apply(self, x), functools.partial(_apply, self)
        if (found := _matrices(x, last)) is None:
            return by_pytorch(x), by_pytorch
        (order, sizes), dtype = found, dtypes.dtype_name("x", x.dtype)
        backend = settings.backend_of(x)

        def run(call: PreparedCall, x: Tensor) -> Tensor:
            return as_result(backend.run(call, {"x": x.detach().permute(order)}, None, None), last)

        def is_right(call: PreparedCall) -> bool:
            trial = torch.empty_like(x).normal_(generator=torch.Generator(x.device).manual_seed(0))
            return torch.equal(run(call, trial), trial)

        def plan() -> Plan:
            return Plan((any_transpose_launch(("x", "y"), dtype, *sizes, backend.engine.device),))

        form = (tuple(as_laid_out(x, last).shape), dtype)
        if (
            call := kernel_calls.prepared(backend, "transposition", sizes, form, plan, is_right, may_defer=True)
        ) is None:
            return by_pytorch(x), None
        result = run(call, x)
        return result, Bound(kernel_calls.binding_of(backend, call, "transposition", last, result), {"x": 0})


def is_for_kernel(x: Tensor) -> bool:
    return x.is_cuda and x.dtype in kernel_calls.TYPES and x.numel() >= _LEAST_ELEMENTS


def _matrices(x: Tensor, channels_last: bool) -> tuple[list[int], tuple[int, int, int]] | None:
    """The order of its axes in memory; and the count, rows and columns of the matrices to transpose."""
    others = [0, *range(2, x.dim())]
    for place in (range(1, x.dim() - 1) if channels_last else [x.dim() - 1]) if is_for_kernel(x) else ():
        order = [*others[:place], 1, *others[place:]]
        if x.permute(order).is_contiguous():
            channels, count = x.shape[1], math.prod(x.shape[axis] for axis in others[: place if channels_last else 1])
            sides = (channels, x.numel() // count // channels)
            rows, columns = sides if channels_last else sides[::-1]
            return (order, (count, rows, columns)) if min(sides) >= _LEAST_SIDE else None
    return None


class _Reordering(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reorder: Reorder, x: Tensor) -> Any:
        ctx.reorder = reorder
        return reorder.run(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, ctx.reorder.back.run(gradients[0])


_apply = compat.bare_apply(_Reordering)
