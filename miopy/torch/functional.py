"""The signatures of torch.nn.functional and torch.nn.grad, on miopy's operators."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from miopy import arguments
from miopy.errors import BadParameterError
from miopy.problem import spans
from miopy.torch import operators

Steps = int | Sequence[int]


def _geometry(
    rank: int, w_shape: Sequence[int], stride: Any, padding: Any, dilation: Any, groups: Any
) -> tuple[list[int], list[int], list[int], int]:
    if len(w_shape) != rank + 2:
        raise BadParameterError(f"weight has shape {tuple(w_shape)}; a {rank}D convolution needs {rank + 2} axes")
    steps, gaps = (
        arguments.per_axis("stride", stride, rank, 1),
        arguments.per_axis("dilation", dilation, rank, 1),
    )
    if not isinstance(padding, str):
        flat = [cells for pair in arguments.padding_pairs(padding, rank) for cells in pair]
    elif arguments.choice("padding (if not numbers)", padding, ("same", "valid")) == "valid":
        flat = [0, 0] * rank
    elif max(steps) > 1:
        raise BadParameterError(f"padding is 'same' with stride {steps}; as in PyTorch, it needs a stride of 1")
    else:
        flat = [cells for span in spans(tuple(w_shape[2:]), gaps) for cells in ((span - 1) // 2, span // 2)]
    return list(steps), flat, list(gaps), arguments.integer("groups", groups, 1)


def _check_alike(**tensors: Tensor | None) -> None:
    (first_name, first), *others = ((name, tensor) for name, tensor in tensors.items() if tensor is not None)
    if not first.is_floating_point():
        raise BadParameterError(f"{first_name} is {first.dtype}; it must be float16, bfloat16, float32 or float64")
    for name, tensor in others:
        if (tensor.dtype, tensor.device) != (first.dtype, first.device):
            raise BadParameterError(
                f"{name} is {tensor.dtype} on {tensor.device}; "
                f"like {first_name} it must be {first.dtype} on {first.device}"
            )


def _batched(operator: Any, rank: int, input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    _check_alike(input=input, weight=weight, bias=bias)
    if input.dim() not in (rank + 1, rank + 2):
        raise BadParameterError(
            f"input has shape {tuple(input.shape)}; a {rank}D convolution needs {rank + 1} or {rank + 2} axes"
        )
    result: Tensor = operator(input if input.dim() == rank + 2 else input[None], weight, bias, *rest)
    return result if input.dim() == rank + 2 else result[0]


def _convolution(rank: int) -> Callable[..., Tensor]:
    def convolve(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Steps = 1,
        padding: Steps | str = 0,
        dilation: Steps = 1,
        groups: int = 1,
    ) -> Tensor:
        """As the function of the same name in torch.nn.functional."""
        geometry = _geometry(rank, weight.shape, stride, padding, dilation, groups)
        return _batched(operators.forward, rank, input, weight, bias, *geometry)

    convolve.__name__ = convolve.__qualname__ = f"conv{rank}d"
    return convolve


def _transposed(rank: int) -> Callable[..., Tensor]:
    def convolve(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Steps = 1,
        padding: Steps = 0,
        output_padding: Steps = 0,
        groups: int = 1,
        dilation: Steps = 1,
    ) -> Tensor:
        """As the function of the same name in torch.nn.functional."""
        geometry = _geometry(rank, weight.shape, stride, padding, dilation, groups)
        extra = list(arguments.per_axis("output_padding", output_padding, rank, 0))
        return _batched(operators.transpose, rank, input, weight, bias, extra, *geometry)

    convolve.__name__ = convolve.__qualname__ = f"conv_transpose{rank}d"
    return convolve


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed, (1, 2, 3))


def conv2d_input(
    input_size: Sequence[int],
    weight: Tensor,
    grad_output: Tensor,
    stride: Steps = 1,
    padding: Steps = 0,
    dilation: Steps = 1,
    groups: int = 1,
) -> Tensor:
    """As torch.nn.grad.conv2d_input: the gradient with respect to the input."""
    _check_alike(grad_output=grad_output, weight=weight)
    shape, geometry = (
        arguments.shape("input_size", input_size),
        _geometry(2, weight.shape, stride, padding, dilation, groups),
    )
    result = (
        operators.backward_data(grad_output, weight, shape, *geometry) if len(shape) == grad_output.dim() == 4 else None
    )
    if result is None or result.shape != shape:
        raise BadParameterError(
            f"input_size is {shape}; it must be the 4 sizes of an input whose convolution has "
            f"grad_output's shape {tuple(grad_output.shape)}"
        )
    return result


def conv2d_weight(
    input: Tensor,
    weight_size: Sequence[int],
    grad_output: Tensor,
    stride: Steps = 1,
    padding: Steps = 0,
    dilation: Steps = 1,
    groups: int = 1,
) -> Tensor:
    """As torch.nn.grad.conv2d_weight: the gradient with respect to the weights."""
    _check_alike(input=input, grad_output=grad_output)
    shape = arguments.shape("weight_size", weight_size)
    result: Tensor = operators.backward_weights(
        grad_output, input, list(shape), *_geometry(2, shape, stride, padding, dilation, groups)
    )
    return result
