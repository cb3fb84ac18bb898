"""The operators' derivatives. Each one's gradients are the other two, so they can be differentiated again."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from miopy.torch import compat, operators, settings
from miopy.torch.geometry import Geometry
from miopy.torch.sites import Shortcut, Site, Wrapped
from miopy.torch.straight_line import Recorder, StraightLine, Value

# What makes the gradient of each tensor argument, if it is wanted.
Makers = tuple[Callable[[], Tensor], ...]


class Direction:
    """An operator with all but its tensors. It is no tuple, because the transforms would take one apart."""

    def __init__(self, kind: str, target: Sequence[int], geometry: Geometry, math: str | None = None) -> None:
        # `math` is what set_math had chosen for the forward pass that this one is a gradient of.
        self.kind, self.target, self.geometry, self.math = kind, target, geometry, math
        self._kernel: operators.Kernel | None = None
        self._gradients: dict[Hashable, _Gradients] = {}

    @staticmethod
    def backward_data(
        x_shape: Sequence[int], w_shape: Sequence[int], geometry: Geometry, math: str | None = None
    ) -> "Direction":
        free = geometry.free_cells(x_shape, w_shape)
        extra = [cells % step for cells, step in zip(free, geometry.stride, strict=True)]
        return Direction("transpose", extra, geometry, math)

    def __call__(self, first: Tensor, second: Tensor, bias: Tensor | None = None) -> Tensor:
        tensors = (first, second) if bias is None else (first, second, bias)
        result: Tensor
        if settings.is_unobserved(tensors):
            # PyTorch's way to an operator written in Python takes longer than most kernels do on a GPU.
            self.math = self.math or settings.chosen_math()
            result = (
                _apply_directly((self.kernel.run, self._gradients_of(tensors)), *tensors)
                if settings.wants_gradient(tensors)
                else self.kernel.run(*tensors)
            )
        elif not torch.compiler.is_compiling() and compat.is_transformed():
            result = _Transformable.apply(self, *tensors)  # type: ignore[no-untyped-call]
        else:
            result = self.as_operator(*tensors)
        return result

    def shortcut_for(self, *tensors: Tensor) -> Shortcut | None:
        """After a call on these."""
        if not settings.wants_gradient(tensors):
            return self.kernel.shortcut_for(*tensors)
        with torch.no_grad():  # As it is inside a Function.
            launch = self.kernel.shortcut_for(*tensors)
        gradients = self._gradients_of(tensors)
        return launch and Wrapped(launch, lambda launch: partial(_apply_directly, (launch, gradients)))

    @property
    def kernel(self) -> operators.Kernel:
        if self._kernel is None:
            self._kernel = operators.kernel_of(self.kind, self.target, self.geometry, self.math)
        return self._kernel

    def as_operator(self, first: Tensor, second: Tensor, bias: Tensor | None = None) -> Any:
        rest = [bias] * (self.kind != "backward_weights") + [[*self.target]] * (self.kind != "forward")
        return operators.OPERATORS[self.kind](first, second, *rest, *self.geometry)

    def gradients(self, wanted: tuple[bool, ...], bias_type: torch.dtype | None = None) -> "_Gradients":
        if (key := (wanted, bias_type)) not in self._gradients:
            self._gradients[key] = _Gradients(self.kind, self.geometry, self.math, *key)
        return self._gradients[key]

    def _gradients_of(self, tensors: Sequence[Tensor]) -> "_Gradients":
        # Under autocast the bias is wider than the rest. A GPU then sums straight into its type, which spares a cast.
        bias_type = tensors[2].dtype if len(tensors) > 2 and tensors[2].is_cuda else None
        return self.gradients(tuple([each.requires_grad for each in tensors]), bias_type)


def _bias_gradient(dy: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return dy.sum([0, *range(2, dy.dim())], dtype=dtype or dy.dtype)


def _of_forward(dy: Tensor, x: Tensor, w: Tensor, geometry: Geometry, math: str | None) -> Makers:
    return (
        lambda: Direction.backward_data(x.shape, w.shape, geometry, math)(dy, w),
        lambda: Direction("backward_weights", w.shape, geometry, math)(dy, x),
        lambda: _bias_gradient(dy),
    )


def _of_transpose(dy: Tensor, x: Tensor, w: Tensor, geometry: Geometry, math: str | None) -> Makers:
    # An output padding of a whole stride or more gives the forward problem elements that x does not have.
    sizes = geometry.forward_shape(dy.shape, w.shape)[2:]
    extra = [whole - size for whole, size in zip(sizes, x.shape[2:], strict=True)]

    def resized(tensor: Tensor, sign: int) -> Tensor:
        sides = [side for cells in extra[::-1] for side in (0, sign * cells)]
        return torch.nn.functional.pad(tensor, sides) if any(extra) else tensor

    return (
        lambda: resized(Direction("forward", (), geometry, math)(dy, w), -1),
        lambda: Direction("backward_weights", w.shape, geometry, math)(resized(x, 1), dy),
        lambda: _bias_gradient(dy),
    )


def _of_backward_weights(dw: Tensor, dy: Tensor, x: Tensor, geometry: Geometry, math: str | None) -> Makers:
    return (
        lambda: Direction("forward", (), geometry, math)(x, dw),
        lambda: Direction.backward_data(x.shape, dw.shape, geometry, math)(dy, dw),
    )


_MAKERS = {"forward": _of_forward, "transpose": _of_transpose, "backward_weights": _of_backward_weights}


def _made(makers: Makers, wanted: Sequence[bool]) -> tuple[Tensor | None, ...]:
    return tuple(makers[place]() if is_wanted else None for place, is_wanted in enumerate(wanted))


class _Gradients(Site):
    """All of one call's, behind one guard. It takes the result's gradient and the two operands."""

    def __init__(
        self, kind: str, geometry: Geometry, math: str | None, wanted: tuple[bool, ...], bias_type: torch.dtype | None
    ) -> None:
        super().__init__()
        self._kind, self._geometry, self._math, self._wanted, self._bias_type = kind, geometry, math, wanted, bias_type

    def _checked(self, tensors: tuple[Any, ...]) -> tuple[Any, Shortcut | None]:
        (dy, x, w), geometry, math = tensors, self._geometry, self._math
        makers = (*_MAKERS[self._kind](dy, x, w, geometry, math)[:2], lambda: _bias_gradient(dy, self._bias_type))
        gradients = _made(makers, self._wanted)
        if torch.is_grad_enabled() or not settings.is_unobserved(tensors):
            return gradients, None
        math = math or settings.chosen_math()
        # Each direction, with its operands' places among the tensors.
        if self._kind == "forward":
            ways = [(Direction.backward_data(x.shape, w.shape, geometry, math), 0, 2)]
        elif self._kind == "transpose" and geometry.forward_shape(dy.shape, w.shape) == x.shape:
            ways = [(Direction("forward", (), geometry, math), 0, 2)]
        else:
            return gradients, None
        ways.append(
            (Direction("backward_weights", w.shape, geometry, math), *((0, 1), (1, 0))[self._kind != "forward"])
        )
        parts: list[tuple[Any, ...] | None] = [
            (direction.shortcut_for(tensors[first], tensors[second]), first, second) if is_wanted else None
            for (direction, first, second), is_wanted in zip(ways, self._wanted, strict=False)
        ]
        if any(part and part[0] is None for part in parts):
            return gradients, None
        axes, dtype = (0, *range(2, dy.dim())), self._bias_type or dy.dtype
        parts += [(lambda dy: dy.sum(axes, dtype=dtype), 0) if is_wanted else None for is_wanted in self._wanted[2:]]

        def body(record: Recorder, *values: Value) -> Any:
            return tuple(part and record(part[0], *[values[place] for place in part[1:]]) for part in parts)

        return gradients, StraightLine(body)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.geometry = Geometry(*inputs[-len(Geometry._fields) :])


def _of_operator(kind: str, ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    first, second = ctx.saved_tensors
    return _made(_MAKERS[kind](gradient, first, second, ctx.geometry, None), ctx.needs_input_grad)


for _kind, _operator in operators.OPERATORS.items():
    _operator.register_autograd(partial(_of_operator, _kind), setup_context=_remember)


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, way: tuple[Shortcut, _Gradients], *tensors: Tensor) -> Any:
        launch, ctx.gradients = way
        if (result := launch(*tensors)) is not None:  # A checkpoint counts what is saved.
            ctx.save_for_backward(tensors[0], tensors[1])
        return result

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, w = ctx.saved_tensors
        return None, *ctx.gradients.run(dy, x, w)


_apply_directly = compat.bare_apply(_Direct)


class _Transformable(torch.autograd.Function):
    """The same derivatives for torch.func and forward mode, which cannot use those registered with an operator."""

    generate_vmap_rule = True

    @staticmethod
    def forward(direction: Direction, *tensors: Tensor) -> Any:
        return direction.as_operator(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.direction, *tensors = inputs
        ctx.save_for_backward(*tensors[:2])
        ctx.save_for_forward(*tensors[:2])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.direction.gradients(ctx.needs_input_grad[1:]).run(gradients[0], *ctx.saved_tensors)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Any:
        (first, second), (_, of_first, of_second, *of_bias) = ctx.saved_tensors, tangents
        return ctx.direction(of_first, second, *of_bias) + ctx.direction(first, of_second)
