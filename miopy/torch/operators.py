"""The three directions as PyTorch operators. Each one's gradients are the other two.

Tensors are batched, and `padding` is flat: before and after for each axis in turn.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from miopy import calls, layouts
from miopy.problem import spans


def _lies_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() > 3 and not tensor.is_contiguous() and tensor.movedim(1, -1).is_contiguous()


def _is_channels_last(first: Tensor, second: Tensor) -> bool:
    """As in PyTorch, either operand's format carries over to the result."""
    return _lies_channels_last(first) or _lies_channels_last(second)


def _options(
    first: Tensor,
    second: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> dict[str, Any]:
    may_round = first.is_cuda and first.dtype == torch.float32 and torch.backends.cudnn.allow_tf32
    return {
        "stride": tuple(stride),
        "padding": tuple(zip(padding[::2], padding[1::2], strict=True)),
        "dilation": tuple(dilation),
        "groups": groups,
        "layout": layouts.data_layouts(len(stride))[_is_channels_last(first, second)],
        "math": "tf32" if may_round else "default",
        "deterministic": torch.are_deterministic_algorithms_enabled() or bool(torch.backends.cudnn.deterministic),
    }


def _run(function: Any, first: Tensor, second: Tensor, third: Any, geometry: tuple[Any, ...], **more: Any) -> Tensor:
    options = _options(first, second, *geometry) | more
    is_last = _is_channels_last(first, second)
    operands = (first.movedim(1, -1), second.movedim(1, -1)) if is_last else (first, second)
    result: Tensor = function(*operands, third, **options)
    # Detached, so that autograd does not take the result for a view, which could not be changed in place.
    return result.movedim(-1, 1).detach() if is_last else result


def _empty(shape: Sequence[int], first: Tensor, second: Tensor) -> Tensor:
    if _is_channels_last(first, second):
        return first.new_empty((shape[0], *shape[2:], shape[1])).movedim(-1, 1).detach()
    return first.new_empty(shape)


def _free_cells(
    x_shape: Sequence[int], w_shape: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> list[int]:
    """On each axis, how far the filter can move over the padded input."""
    covered = spans(tuple(w_shape[2:]), tuple(dilation))
    return [size + padding[2 * axis] + padding[2 * axis + 1] - covered[axis] for axis, size in enumerate(x_shape[2:])]


@torch.library.custom_op("miopy::forward", mutates_args=())
def forward(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    return _run(calls.convolution_forward, x, w, bias, (stride, padding, dilation, groups))


@torch.library.custom_op("miopy::transpose", mutates_args=())
def transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    output_padding: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    geometry = (stride, padding, dilation, groups)
    return _run(calls.convolution_transpose, x, w, bias, geometry, output_padding=tuple(output_padding))


@torch.library.custom_op("miopy::backward_weights", mutates_args=())
def backward_weights(
    dy: Tensor,
    x: Tensor,
    w_shape: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    shape = (w_shape[0], *w_shape[2:], w_shape[1]) if _is_channels_last(dy, x) else tuple(w_shape)
    return _run(calls.convolution_backward_weights, dy, x, shape, (stride, padding, dilation, groups))


def backward_data(
    dy: Tensor,
    w: Tensor,
    x_shape: Sequence[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    unread = [free % step for free, step in zip(_free_cells(x_shape, w.shape, padding, dilation), stride, strict=True)]
    result: Tensor = transpose(dy, w, None, unread, stride, padding, dilation, groups)
    return result


@forward.register_fake
def _forward_shape(
    x: Tensor, w: Tensor, bias: Any, stride: list[int], padding: list[int], dilation: list[int], groups: int
) -> Tensor:
    sizes = (
        free // step + 1 for free, step in zip(_free_cells(x.shape, w.shape, padding, dilation), stride, strict=True)
    )
    return _empty((x.shape[0], w.shape[0], *sizes), x, w)


@transpose.register_fake
def _transpose_shape(
    x: Tensor,
    w: Tensor,
    bias: Any,
    output_padding: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    free = _free_cells([0] * x.dim(), w.shape, padding, dilation)
    sizes = ((size - 1) * stride[axis] - free[axis] + output_padding[axis] for axis, size in enumerate(x.shape[2:]))
    return _empty((x.shape[0], w.shape[1] * groups, *sizes), x, w)


@backward_weights.register_fake
def _weights_shape(dy: Tensor, x: Tensor, w_shape: list[int], *geometry: Any) -> Tensor:
    return _empty(w_shape, dy, x)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.geometry, ctx.inputs = inputs[-4:], len(inputs)


def _gradients(ctx: Any, *makers: Any) -> tuple[Tensor | None, ...]:
    made = [make() if wanted else None for make, wanted in zip(makers, ctx.needs_input_grad, strict=False)]
    return (*made, *[None] * (ctx.inputs - len(made)))


def _bias_gradient(dy: Tensor) -> Tensor:
    return dy.sum([0, *range(2, dy.dim())])


def _forward_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, w = ctx.saved_tensors
    return _gradients(
        ctx,
        lambda: backward_data(dy, w, x.shape, *ctx.geometry),
        lambda: backward_weights(dy, x, list(w.shape), *ctx.geometry),
        lambda: _bias_gradient(dy),
    )


def _transpose_gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, w = ctx.saved_tensors
    stride, padding, dilation, _ = ctx.geometry
    # An output padding of a whole stride or more gives the forward problem cells that x does not have.
    free = _free_cells(dy.shape, w.shape, padding, dilation)
    extra = [cells // step + 1 - size for cells, step, size in zip(free, stride, x.shape[2:], strict=True)]
    whole = torch.nn.functional.pad(x, [side for cells in extra[::-1] for side in (0, cells)]) if any(extra) else x
    return _gradients(
        ctx,
        lambda: forward(dy, w, None, *ctx.geometry)[tuple(map(slice, x.shape))],
        lambda: backward_weights(whole, dy, list(w.shape), *ctx.geometry),
        lambda: _bias_gradient(dy),
    )


def _weights_gradients(ctx: Any, dw: Tensor) -> tuple[Tensor | None, ...]:
    dy, x = ctx.saved_tensors
    return _gradients(
        ctx,
        lambda: forward(x, dw, None, *ctx.geometry),
        lambda: backward_data(dy, dw, x.shape, *ctx.geometry),
    )


forward.register_autograd(_forward_gradients, setup_context=_remember)
transpose.register_autograd(_transpose_gradients, setup_context=_remember)
backward_weights.register_autograd(_weights_gradients, setup_context=_remember)
