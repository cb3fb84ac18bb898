"""The operators' derivatives. Each one's gradients are the other two, so they can be differentiated again."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from miopy.torch import casting, compat, operators, settings
from miopy.torch.binding import adapter
from miopy.torch.geometry import Geometry, as_laid_out
from miopy.torch.sites import Shortcut, Site, Wrapped
from miopy.torch.straight_line import Recorder, StraightLine, Value

# What makes the gradient of each tensor argument, if it is wanted.
Makers = tuple[Callable[[], Tensor], ...]
# Those of the weights and the bias, where they are not the operands'. Autograd casts a gradient that has another.
Types = tuple[torch.dtype | None, torch.dtype | None]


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
        launch, gradients = self._inside_function(tensors), self._gradients_of(tensors)
        return launch and Wrapped(launch, lambda launch: partial(_apply_directly, (launch, gradients)))

    def shortcut_casting(self, wide: Tensor, *tensors: Tensor) -> Shortcut | None:
        """The same for a shortcut that takes `wide` weights. Their cast needs no node of its own in autograd."""
        wants_gradient = settings.wants_gradient(tensors)
        launch = self._inside_function(tensors) if wants_gradient else self.kernel.shortcut_for(*tensors)
        if launch is None:
            return None
        narrow = casting.shortcut(wide, tensors[1].dtype)

        def body(record: Recorder, x: Value, w: Value, *bias: Value) -> Any:
            result = record(launch, x, w := record(narrow, w), *bias)
            return (result, w) if wants_gradient else result

        if not wants_gradient:
            return StraightLine(body)
        if wide.requires_grad:
            casting.shortcut(tensors[1], wide.dtype)  # So that a later call has nothing to compile.
        gradients = self._gradients_of(tensors, wide.dtype)
        return Wrapped(StraightLine(body), lambda launch: partial(_apply_casting, (launch, gradients)))

    def _inside_function(self, tensors: Sequence[Tensor]) -> Shortcut | None:
        with torch.no_grad():
            return self.kernel.shortcut_for(*tensors)

    @property
    def kernel(self) -> operators.Kernel:
        if self._kernel is None:
            self._kernel = operators.kernel_of(self.kind, self.target, self.geometry, self.math)
        return self._kernel

    def as_operator(self, first: Tensor, second: Tensor, bias: Tensor | None = None) -> Any:
        rest = [bias] * (self.kind != "backward_weights") + [[*self.target]] * (self.kind != "forward")
        return operators.OPERATORS[self.kind](first, second, *rest, *self.geometry)

    def gradients(self, wanted: tuple[bool, ...], types: Types = (None, None)) -> "_Gradients":
        if (key := (wanted, types)) not in self._gradients:
            self._gradients[key] = _Gradients(self.kind, self.geometry, self.math, *key)
        return self._gradients[key]

    def _gradients_of(self, tensors: Sequence[Tensor], w_type: torch.dtype | None = None) -> "_Gradients":
        # Under autocast the bias is wider than the rest. A GPU then sums straight into its type, which spares a cast.
        bias_type = tensors[2].dtype if len(tensors) > 2 and tensors[2].is_cuda else None
        return self.gradients(tuple([each.requires_grad for each in tensors]), (w_type, bias_type))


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

    def __init__(self, kind: str, geometry: Geometry, math: str | None, wanted: tuple[bool, ...], types: Types) -> None:
        super().__init__()
        self._kind, self._geometry, self._math, self._wanted = kind, geometry, math, wanted
        self._w_type, self._bias_type = types

    def _checked(self, tensors: tuple[Any, ...]) -> tuple[Any, Shortcut | None]:
        (dy, x, w), geometry = tensors, self._geometry
        may_shorten = not torch.is_grad_enabled() and settings.is_unobserved(tensors)
        # Made dense once for both directions.
        if adapt := adapter(dy, dy.dtype, geometry.channels_last) if may_shorten else None:
            dy = adapt(dy)
        of_x, of_w, *_ = _MAKERS[self._kind](dy, x, w, geometry, self._math)
        gradients = _made((of_x, of_w, lambda: _bias_gradient(dy, self._bias_type)), self._wanted)
        parts = self._parts(dy, x, w) if may_shorten else None
        if parts is None:
            return gradients, None
        widen = self._w_type and gradients[1] is not None and casting.shortcut(gradients[1], self._w_type)

        def body(record: Recorder, dy: Value, *operands: Value) -> Any:
            values, found = (record(adapt, dy) if adapt else dy, *operands), []
            for place, part in enumerate(parts):
                value = part and record(part[0], *[values[at] for at in part[1]])
                found.append(record(widen, value) if widen and place == 1 else value)
            return tuple(found)

        return gradients, StraightLine(body)

    def _parts(self, *tensors: Tensor) -> list[tuple[Any, tuple[int, ...]] | None] | None:
        """For each gradient that is wanted, its shortcut, and the places of its operands among the tensors."""
        (dy, x, w), geometry, math = tensors, self._geometry, self._math or settings.chosen_math()
        of_w = Direction("backward_weights", w.shape, geometry, math)
        if self._kind == "forward":
            directions = [(Direction.backward_data(x.shape, w.shape, geometry, math), (0, 2)), (of_w, (0, 1))]
        elif self._kind == "transpose" and geometry.forward_shape(dy.shape, w.shape) == x.shape:
            directions = [(Direction("forward", (), geometry, math), (0, 2)), (of_w, (1, 0))]
        else:
            return None
        axes, dtype = (0, *range(2, dy.dim())), self._bias_type or dy.dtype
        every: list[tuple[Any, tuple[int, ...]]] = [
            (each.shortcut_for(tensors[first], tensors[second]), (first, second))
            for each, (first, second) in directions
        ]
        every.append((lambda dy: dy.sum(axes, dtype=dtype), (0,)))
        parts = [part if is_wanted else None for part, is_wanted in zip(every, self._wanted, strict=False)]
        return None if any(part and part[0] is None for part in parts) else parts


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.geometry = Geometry(*inputs[-len(Geometry._fields) :])


def _of_operator(kind: str, ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (first, second), last = ctx.saved_tensors, ctx.geometry.channels_last
    # Made dense once for both directions, and in the graph, where a compiler can fuse the copy.
    gradient = as_laid_out(gradient, last).contiguous()
    gradient = gradient.movedim(-1, 1) if last else gradient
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


class _Casting(torch.autograd.Function):
    """Its shortcut gives the result and the weights as they were cast."""

    @staticmethod
    def forward(ctx: Any, way: tuple[Shortcut, _Gradients], *tensors: Tensor) -> Any:
        launch, ctx.gradients = way
        if (results := launch(*tensors)) is None:
            return None
        ctx.save_for_backward(tensors[0], results[1])
        ctx.wide = tensors[1]  # Not saved, since under autocast it may change before the gradients are worked out.
        return results[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, w = ctx.saved_tensors
        if torch.is_grad_enabled():  # For a second derivative, the copy must depend on the weights.
            w = w + (ctx.wide - ctx.wide.detach()).to(w.dtype)
        return None, *ctx.gradients.run(dy, x, w)


_apply_directly, _apply_casting = map(compat.bare_apply, (_Direct, _Casting))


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
