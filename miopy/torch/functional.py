"""The signatures of torch.nn.functional and torch.nn.grad, on miopy's operators."""

import marshal
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.compiler import is_dynamo_compiling

from miopy import arguments
from miopy.dispatch.prepared import remember
from miopy.errors import BadParameterError
from miopy.torch import casting, settings, stock
from miopy.torch.geometry import Geometry, checked_geometry, is_channels_last, per_axis
from miopy.torch.gradients import Direction
from miopy.torch.sites import Shortcut, Site
from miopy.torch.straight_line import Recorder, StraightLine, Value

Steps = int | Sequence[int]

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def _operands(**tensors: Tensor | None) -> list[Any]:
    """The tensors as autocast wants them, checked to be of one type and on one device."""
    operands: list[Any] = []
    for name, tensor in tensors.items():
        if tensor is None and name == "bias":
            operands.append(None)
            continue
        if not isinstance(tensor, Tensor):
            raise BadParameterError(f"{name} is {type(tensor).__name__}; it must be a torch.Tensor")
        dtype = settings.autocast_type(tensor)
        if dtype not in FLOATS and dtype not in _INTEGERS:
            advice = ". Convolve the real and imaginary parts apart" if dtype.is_complex else ""
            raise BadParameterError(
                f"{name} is {dtype}; it must be float16, bfloat16, float32, float64 or an integer type{advice}"
            )
        if operands and (dtype, tensor.device) != (operands[0].dtype, operands[0].device):
            raise BadParameterError(
                f"{name} is {dtype} on {tensor.device}; "
                f"like {next(iter(tensors))} it must be {operands[0].dtype} on {operands[0].device}"
            )
        # Kernels read the bias as float32, so autocast's rounding of it would only have to be undone.
        stays = dtype == tensor.dtype or (name == "bias" and tensor.dtype == torch.float32)
        operands.append(tensor if stays else tensor.to(dtype))
    return operands


def convolve(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    output_padding: Any = None,
    for_stock: bool = False,
) -> Tensor:
    """Any of the six functions. An `output_padding` makes it a transposed one.

    `for_stock` says that the caller wrote PyTorch's function, which then runs whatever miopy cannot.
    """
    options, site = (rank, stride, padding, dilation, groups, output_padding, for_stock), None
    if not is_dynamo_compiling():
        try:  # Unlike a tuple, these bytes tell 1 from 1.0 and from True.
            key = marshal.dumps(options, 2)
            site = _sites.get(key) or _new_site(key, options)
        except ValueError:
            pass
    if site is None:
        return _convolve(input, weight, bias, *options)[0]
    result: Tensor = site.run(input, weight) if bias is None else site.run(input, weight, bias)
    return result


class _Function(Site):
    def __init__(self, options: tuple[Any, ...]) -> None:
        super().__init__()
        self._options = options

    def _checked(self, tensors: tuple[Any, ...]) -> tuple[Tensor, Shortcut | None]:
        x, w, bias = (*tensors, None)[:3]
        result, direction, operands = _convolve(x, w, bias, *self._options)
        if direction is None or not settings.is_unobserved(tensors) or not result.is_floating_point():
            return result, None
        casts = [
            None if each is given else casting.BY_PYTORCH[each.dtype]
            for each, given in zip(operands, tensors, strict=True)
        ]
        if casts[1] and type(w) is torch.nn.Parameter:
            shortcut, casts[1] = direction.shortcut_casting(w, *operands), None
        else:
            shortcut = direction.shortcut_for(*operands)
        if shortcut is None or not any(casts):
            return result, shortcut

        def body(record: Recorder, *values: Value) -> Any:
            pairs = zip(casts, values, strict=True)
            return record(shortcut, *[record(cast, value) if cast else value for cast, value in pairs])

        return result, StraightLine(body)


_sites: dict[bytes, _Function] = {}


def _new_site(key: bytes, options: tuple[Any, ...]) -> _Function | None:
    # A copy, so that a list may change later. It differs where NumPy's numbers were given, which come back as bytes.
    copy = marshal.loads(key)
    if repr(copy) != repr(options):
        return None
    remember(_sites, key, site := _Function(copy))
    return site


def _convolve(
    input: Any,
    weight: Any,
    bias: Any,
    rank: int,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    output_padding: Any,
    for_stock: bool,
) -> tuple[Tensor, Direction | None, list[Tensor]]:
    """The result. Where one direction on the operands gave it as it is, those too."""
    given = (input, weight, bias, stride, padding, dilation, groups, output_padding)
    if isinstance(input, fx.Proxy):
        proxy: Any = input.tracer.create_proxy("call_function", convolve, (rank, *given), {})
        return proxy, None, []
    rank = operator.index(rank)  # torch.compile(dynamic=True) would make it a symbol.
    if stock.is_exporting_to_onnx() or (for_stock and stock.must_run(input, weight, bias)):
        return stock.convolve(rank, *given), None, []
    x, w, bias = _operands(input=input, weight=weight, bias=bias)
    if x.dim() not in (rank + 1, rank + 2):
        raise BadParameterError(
            f"input has shape {tuple(x.shape)}; a {rank}D convolution needs {rank + 1} or {rank + 2} axes"
        )
    is_batched = x.dim() == rank + 2
    x = x if is_batched else x[None]
    geometry = checked_geometry(rank, w.shape, stride, padding, dilation, groups, is_channels_last(x, w))
    extra = None if output_padding is None else per_axis("output_padding", output_padding, rank, 0)
    if _has_nothing_to_convolve(x, w, geometry, extra):
        result = _empty_result(x, w, geometry, extra)
    elif extra is not None and not x.is_floating_point():
        result = _transposed_integers(x, w, bias, extra, geometry)
    else:
        direction = Direction("forward", (), geometry) if extra is None else Direction("transpose", extra, geometry)
        result = direction(x, w, bias)
        if is_batched:
            return result, direction, [x, w] if bias is None else [x, w, bias]
    return result if is_batched else result[0], None, []


def _has_nothing_to_convolve(x: Tensor, w: Tensor, geometry: Geometry, extra: list[int] | None) -> bool:
    """PyTorch takes an input of no channels, and an empty batch of empty images. miopy's calls refuse both."""
    if x.numel() != 0 or x.shape[1] != (w.shape[1] * geometry.groups if extra is None else w.shape[0]):
        return False
    return x.shape[1] == 0 or (x.shape[0] == 0 and 0 in x.shape[2:])


def _empty_result(x: Tensor, w: Tensor, geometry: Geometry, extra: list[int] | None) -> Tensor:
    batch, channels, *sizes = (
        geometry.forward_shape(x.shape, w.shape)
        if extra is None
        else geometry.transposed_shape(x.shape, w.shape, extra)
    )
    # Made from the operands, so that they get their gradients of zeros.
    return (x.sum(dtype=x.dtype) + w.sum(dtype=w.dtype)).repeat(batch, channels if x.shape[1] else 0, *sizes)


def _transposed_integers(x: Tensor, w: Tensor, bias: Tensor | None, extra: list[int], geometry: Geometry) -> Tensor:
    """Integers convolve only forward: so over x with zeros between its cells, and with the filters flipped."""
    stride, padding, dilation, groups, channels_last = geometry
    if any(cells >= max(step, gap) for cells, step, gap in zip(extra, stride, dilation, strict=True)):
        raise BadParameterError(f"output_padding is {tuple(extra)}; it must be below the stride or the dilation")
    axes = range(len(stride))
    spread = x.new_zeros(*x.shape[:2], *((x.shape[2 + axis] - 1) * stride[axis] + 1 for axis in axes))
    spread[tuple(slice(None, None, step) for step in (1, 1, *stride))] = x
    margins = [(w.shape[2 + axis] - 1) * dilation[axis] - padding[2 * axis] for axis in axes]
    sides = [margins[axis] + more for axis in reversed(axes) for more in (0, extra[axis])]
    filters = torch.unflatten(w, 0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip([2 + axis for axis in axes])
    dense = Geometry([1] * len(stride), [0] * len(padding), dilation, groups, channels_last)
    return Direction("forward", (), dense)(torch.nn.functional.pad(spread, sides), filters, bias)


def _convolution(rank: int) -> Callable[..., Tensor]:
    def function(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Steps = 1,
        padding: Steps | str = 0,
        dilation: Steps = 1,
        groups: int = 1,
    ) -> Tensor:
        """As the function of the same name in torch.nn.functional."""
        return convolve(rank, input, weight, bias, stride, padding, dilation, groups)

    function.__name__ = function.__qualname__ = f"conv{rank}d"
    return function


def _transposed(rank: int) -> Callable[..., Tensor]:
    def function(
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
        if output_padding is None or isinstance(padding, str):
            raise BadParameterError(f"padding is {padding!r} and output_padding {output_padding!r}; both take integers")
        return convolve(rank, input, weight, bias, stride, padding, dilation, groups, output_padding)

    function.__name__ = function.__qualname__ = f"conv_transpose{rank}d"
    return function


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed, (1, 2, 3))


def _sizes(argument: str, given: Any) -> tuple[int, ...]:
    # A tensor's own shape may be symbolic under torch.compile, and checking it would fix it.
    return tuple(given) if isinstance(given, torch.Size) else arguments.shape(argument, given)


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
    (dy, w), shape = _operands(grad_output=grad_output, weight=weight), _sizes("input_size", input_size)
    geometry = checked_geometry(2, w.shape, stride, padding, dilation, groups, is_channels_last(dy, w))
    if len(shape) != 4 or shape[1] != w.shape[1] * groups or geometry.forward_shape(shape, w.shape) != dy.shape:
        raise BadParameterError(
            f"input_size is {shape}; it must be the 4 sizes of an input whose convolution has "
            f"grad_output's shape {tuple(dy.shape)}"
        )
    return Direction.backward_data(shape, w.shape, geometry)(dy, w)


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
    (x, dy), shape = _operands(input=input, grad_output=grad_output), _sizes("weight_size", weight_size)
    geometry = checked_geometry(2, shape, stride, padding, dilation, groups, is_channels_last(x, dy))
    return Direction("backward_weights", shape, geometry)(dy, x)
