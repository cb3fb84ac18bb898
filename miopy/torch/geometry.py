"""A convolution's arguments in the operators' spelling, and the shapes and memory formats that follow from them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from miopy import arguments, layouts
from miopy.dispatch.prepared import Options
from miopy.errors import BadParameterError
from miopy.problem import spans


class Geometry(NamedTuple):
    stride: list[int]
    # Before and after, for each axis in turn.
    padding: list[int]
    dilation: list[int]
    groups: int
    # How the result lies in memory, and so how the kernels want the operands.
    channels_last: bool

    def options(self, **others: Any) -> Options:
        """For miopy's own calls."""
        pairs = tuple(zip(self.padding[::2], self.padding[1::2], strict=True))
        layout = layouts.data_layouts(len(self.stride))[self.channels_last]
        return Options(tuple(self.stride), pairs, tuple(self.dilation), self.groups, layout=layout, **others)

    def free_cells(self, x_shape: Sequence[int], w_shape: Sequence[int]) -> list[int]:
        """On each axis, how far the filter can move over the padded input."""
        covered = spans(tuple(w_shape[2:]), tuple(self.dilation))
        padding = self.padding
        return [
            size + padding[2 * axis] + padding[2 * axis + 1] - covered[axis] for axis, size in enumerate(x_shape[2:])
        ]

    def forward_shape(self, x_shape: Sequence[int], w_shape: Sequence[int]) -> tuple[int, ...]:
        free = self.free_cells(x_shape, w_shape)
        return (x_shape[0], w_shape[0], *(cells // step + 1 for cells, step in zip(free, self.stride, strict=True)))

    def transposed_shape(self, x_shape: Sequence[int], w_shape: Sequence[int], extra: Sequence[int]) -> tuple[int, ...]:
        free = self.free_cells([0] * len(x_shape), w_shape)
        sizes = ((size - 1) * self.stride[axis] - free[axis] + extra[axis] for axis, size in enumerate(x_shape[2:]))
        return (x_shape[0], w_shape[1] * self.groups, *sizes)


def checked_geometry(
    rank: int, w_shape: Sequence[int], stride: Any, padding: Any, dilation: Any, groups: Any, channels_last: bool
) -> Geometry:
    """From the arguments of torch.nn.functional."""
    if len(w_shape) != rank + 2:
        raise BadParameterError(f"weight has shape {tuple(w_shape)}; a {rank}D convolution needs {rank + 2} axes")
    steps, gaps = per_axis("stride", stride, rank, 1), per_axis("dilation", dilation, rank, 1)
    if not isinstance(padding, str):
        flat = [cells for cells in per_axis("padding", padding, rank, 0) for _ in range(2)]
    elif arguments.choice("padding (if not numbers)", padding, ("same", "valid")) == "valid":
        flat = [0, 0] * rank
    elif max(steps) > 1:
        raise BadParameterError(f"padding is 'same' with stride {tuple(steps)}; as in PyTorch, it needs a stride of 1")
    else:
        flat = [cells for span in spans(tuple(w_shape[2:]), tuple(gaps)) for cells in ((span - 1) // 2, span // 2)]
    return Geometry(steps, flat, gaps, arguments.integer("groups", groups, 1), channels_last)


def per_axis(argument: str, given: Any, rank: int, least: int) -> list[int]:
    # A module's tuples are checked on every call, so they get a short cut.
    if type(given) is tuple and len(given) == rank and all(type(each) is int and each >= least for each in given):
        return list(given)
    return list(arguments.per_axis(argument, given, rank, least))


def is_channels_last(first: Tensor, second: Tensor) -> bool:
    """As in PyTorch, either operand's format carries over to the result."""
    return _lies_channels_last(first) or _lies_channels_last(second)


def _lies_channels_last(tensor: Tensor) -> bool:
    """By the order of the strides, so that slices count, and tensors of one channel or one cell."""
    strides = tensor.stride()
    if len(strides) < 4 or not 0 < strides[1] <= strides[-1] or strides[2] == strides[1] or strides[2] < strides[3]:
        return False
    return bool(strides[0] >= strides[2] * tensor.shape[2])


def in_memory_order(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    return (shape[0], *shape[2:], shape[1]) if channels_last else tuple(shape)


def dense_strides(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(in_memory_order(range(len(shape)), channels_last)):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def as_laid_out(tensor: Tensor, channels_last: bool) -> Tensor:
    """With the axes in miopy's order, which is that of memory."""
    return tensor.movedim(1, -1) if channels_last and tensor.dim() > 1 else tensor


def as_result(tensor: Tensor, channels_last: bool) -> Tensor:
    """With the axes back in PyTorch's order. Detached, since autograd forbids changing an operator's view in place."""
    return tensor.movedim(-1, 1).detach() if channels_last else tensor
