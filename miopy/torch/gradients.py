"""The operators' derivatives. Each one's gradients are the other two, so they can be differentiated again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from miopy.torch import operators, settings
from miopy.torch.geometry import Geometry

# What makes the gradient of each tensor argument, if it is wanted.
Makers = tuple[Callable[[], Tensor], ...]


def forward(x: Tensor, w: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    return _apply(operators.forward, (x, w, bias), geometry)


def transpose(x: Tensor, w: Tensor, bias: Tensor | None, output_padding: list[int], geometry: Geometry) -> Tensor:
    return _apply(operators.transpose, (x, w, bias), (output_padding, *geometry))


def backward_weights(dy: Tensor, x: Tensor, w_shape: Sequence[int], geometry: Geometry) -> Tensor:
    return _apply(operators.backward_weights, (dy, x), (list(w_shape), *geometry))


def backward_data(dy: Tensor, w: Tensor, x_shape: Sequence[int], geometry: Geometry) -> Tensor:
    free = geometry.free_cells(x_shape, w.shape)
    return transpose(dy, w, None, [cells % step for cells, step in zip(free, geometry.stride, strict=True)], geometry)


def _apply(operator: Any, tensors: tuple[Tensor | None, ...], rest: tuple[Any, ...]) -> Tensor:
    result: Tensor
    if settings.is_unobserved(tensors):
        # PyTorch's way to an operator written in Python takes longer than most kernels do on a GPU.
        if torch.is_grad_enabled():
            result = _Direct.apply(_Bound(operator, rest), *tensors)  # type: ignore[no-untyped-call]
        else:
            result = operators.KERNELS[operator](*tensors, *rest)
    elif not torch.compiler.is_compiling() and settings.is_transformed():
        result = _Transformable.apply(_Bound(operator, rest), *tensors)  # type: ignore[no-untyped-call]
    else:
        result = operator(*tensors, *rest)
    return result


def _bias_gradient(dy: Tensor) -> Tensor:
    return dy.sum([0, *range(2, dy.dim())], dtype=dy.dtype)


def _of_forward(dy: Tensor, x: Tensor, w: Tensor, geometry: Geometry) -> Makers:
    return (
        lambda: backward_data(dy, w, x.shape, geometry),
        lambda: backward_weights(dy, x, w.shape, geometry),
        lambda: _bias_gradient(dy),
    )


def _of_transpose(dy: Tensor, x: Tensor, w: Tensor, geometry: Geometry) -> Makers:
    # An output padding of a whole stride or more gives the forward problem cells that x does not have.
    sizes = geometry.forward_shape(dy.shape, w.shape)[2:]
    extra = [whole - size for whole, size in zip(sizes, x.shape[2:], strict=True)]

    def resized(tensor: Tensor, sign: int) -> Tensor:
        sides = [side for cells in extra[::-1] for side in (0, sign * cells)]
        return torch.nn.functional.pad(tensor, sides) if any(extra) else tensor

    return (
        lambda: resized(forward(dy, w, None, geometry), -1),
        lambda: backward_weights(resized(x, 1), dy, w.shape, geometry),
        lambda: _bias_gradient(dy),
    )


def _of_backward_weights(dw: Tensor, dy: Tensor, x: Tensor, geometry: Geometry) -> Makers:
    return lambda: forward(x, dw, None, geometry), lambda: backward_data(dy, dw, x.shape, geometry)


_MAKERS = {
    operators.forward: _of_forward,
    operators.transpose: _of_transpose,
    operators.backward_weights: _of_backward_weights,
}


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.geometry = Geometry(*inputs[-len(Geometry._fields) :])


def _gradients(operator: Any, ctx: Any, gradient: Tensor, skipped: int = 0) -> tuple[Tensor | None, ...]:
    first, second = ctx.saved_tensors
    makers = _MAKERS[operator](gradient, first, second, ctx.geometry)
    return tuple(makers[place - skipped]() if wanted else None for place, wanted in enumerate(ctx.needs_input_grad))


for _operator in _MAKERS:
    _operator.register_autograd(partial(_gradients, _operator), setup_context=_remember)


@dataclass(slots=True)
class _Bound:
    """An operator with all but its tensors. It is one object, because the transforms would take lists apart."""

    operator: Any
    rest: tuple[Any, ...]


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bound: _Bound, *tensors: Tensor | None) -> Tensor:
        result = operators.KERNELS[bound.operator](*tensors, *bound.rest)
        ctx.bound = bound
        _remember(ctx, (*tensors, *bound.rest), result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return _gradients(ctx.bound.operator, ctx, gradients[0], skipped=1)


class _Transformable(torch.autograd.Function):
    """The same derivatives for torch.func and forward mode, which cannot use those registered with an operator."""

    generate_vmap_rule = True

    @staticmethod
    def forward(bound: _Bound, *tensors: Tensor | None) -> Any:
        return bound.operator(*tensors, *bound.rest)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.bound, *tensors = inputs
        _remember(ctx, (*tensors, *ctx.bound.rest), output)
        ctx.save_for_forward(*tensors[:2])

    backward = staticmethod(_Direct.backward)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        (first, second), (_, of_first, of_second, *of_bias) = ctx.saved_tensors, tangents
        pairs = ((of_first, second, *of_bias), (first, of_second, *[None] * len(of_bias)))
        return torch.add(*(_apply(ctx.bound.operator, tensors, ctx.bound.rest) for tensors in pairs))
