"""ConvProblem: everything that decides which kernel runs."""

import math
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ConfigDict, PrivateAttr, SerializerFunctionWrapHandler, model_serializer

from miopy import accumulators, arguments, dtypes, extras, layouts, problem_checks
from miopy.activation import activation_name
from miopy.arguments import Padding, Shape
from miopy.errors import BadParameterError
from miopy.extras import Extras
from miopy.layouts import Extents

# Tensors keep their forward names in every direction: the operands in the order of the call, then the result.
TENSORS = {
    "forward": ("x", "w", "y"),
    "backward_data": ("y", "w", "x"),
    "backward_weights": ("y", "x", "w"),
    "backward_bias": ("y", "b"),
}
# The tensors of the result's shape that an epilogue adds.
RESIDUALS = ("residual", "addend")
INPUT_TERMS = ("input_scale", "input_shift")
PADDING_MODES = ("zeros", "reflect", "replicate", "circular", "symmetric")
MATH_MODES = ("default", "strict", "tf32", "bf16")


class ConvProblem(BaseModel):
    """A convolution, checked and in one canonical spelling. Frozen and hashable.

    The shapes describe the forward convolution in every direction, with their axes in the order of
    `layout` and `weight_layout`. `dtype` is the type of the call's first array and `w_dtype` of its
    second. A transposed convolution is `backward_data`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    x_shape: Shape
    w_shape: Shape
    stride: Shape
    padding: Padding
    dilation: Shape
    groups: int
    dtype: str
    layout: str
    direction: str
    w_dtype: str
    out_dtype: str
    weight_layout: str
    # Database keys leave out fields at their default, so a new field with a default keeps old keys valid.
    padding_mode: str = "zeros"
    bias: bool = False
    residual: bool = False
    residual_dtype: str | None = None
    activation: str | None = None
    math: str = "default"
    deterministic: bool = False
    packed_weights: bool = False
    scale: bool = False
    _extras: Extras = PrivateAttr(default_factory=Extras)

    def __init__(
        self,
        *,
        x_shape: Any,
        w_shape: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        dtype: Any = "float32",
        layout: str | None = None,
        direction: str = "forward",
        w_dtype: Any = None,
        out_dtype: Any = None,
        weight_layout: str | None = None,
        padding_mode: str = "zeros",
        bias: bool = False,
        residual: bool = False,
        residual_dtype: Any = None,
        activation: Any = None,
        math: str = "default",
        deterministic: bool = False,
        packed_weights: bool = False,
        scale: bool = False,
    ) -> None:
        x_shape, w_shape = arguments.shape("x_shape", x_shape), arguments.shape("w_shape", w_shape)
        rank = spatial_rank(w_shape)
        layout, weight_layout = layouts.resolve(layout, weight_layout, rank)
        problem_checks.check_axes(x_shape, w_shape, layout)
        direction = arguments.choice("direction", direction, [*TENSORS])
        stride = arguments.per_axis("stride", stride, rank, 1)
        dilation = arguments.per_axis("dilation", dilation, rank, 1)
        if isinstance(padding, str):
            sizes = layouts.extents_of(x_shape, layout).spatial
            taps = layouts.extents_of(w_shape, weight_layout).spatial
            padding = arguments.named_padding(padding, sizes, spans(taps, dilation), stride)
        # A transposed convolution's output padding can reach past the padding, which then turns negative.
        least_after = -arguments.LARGEST_SIZE if direction == "backward_data" else 0
        padding = arguments.padding_pairs(padding, rank, least_after)
        padding_mode = arguments.choice("padding_mode", padding_mode, PADDING_MODES)

        dtype = dtypes.dtype_name("dtype", dtype)
        w_dtype = dtype if w_dtype is None else dtypes.dtype_name("w_dtype", w_dtype)
        usual = dtypes.result_of(dtype, w_dtype)
        out_dtype = usual if out_dtype is None else dtypes.dtype_name("out_dtype", out_dtype)
        residual = arguments.flag("residual", residual)
        if residual_dtype is not None:
            residual_dtype = dtypes.dtype_name("residual_dtype", residual_dtype)

        super().__init__(
            x_shape=x_shape,
            w_shape=w_shape,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=arguments.integer("groups", groups, 1),
            dtype=dtype,
            layout=layout,
            direction=direction,
            w_dtype=w_dtype,
            out_dtype=out_dtype,
            weight_layout=weight_layout,
            padding_mode=padding_mode if any(map(any, padding)) else "zeros",
            bias=arguments.flag("bias", bias),
            residual=residual,
            residual_dtype=residual_dtype if residual and residual_dtype != out_dtype else None,
            activation=activation_name(activation),
            math=arguments.choice("math", math, MATH_MODES),
            deterministic=arguments.flag("deterministic", deterministic),
            packed_weights=arguments.flag("packed_weights", packed_weights),
            scale=arguments.flag("scale", scale),
        )
        problem_checks.check(self, self._padded_sizes(), spans(self.w_extents.spatial, dilation))

    @model_serializer(mode="wrap")
    def _as_earlier_releases_read_it(self, serialize: SerializerFunctionWrapHandler) -> Any:
        return {name: value for name, value in serialize(self).items() if name != "scale" or value}

    def __setstate__(self, state: dict[Any, Any]) -> None:
        fields = state["__dict__"] | {"scale": state["__dict__"].get("scale", False)}
        private = state.get("__pydantic_private__") or {"_extras": extras.NONE}
        super().__setstate__(state | {"__dict__": fields, "__pydantic_private__": private})

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        """The kernel cache tells problems apart by their repr."""
        yield from super().__repr_args__()
        if self._extras != extras.NONE:
            yield "extras", self._extras

    def replace(self, **changes: Any) -> "ConvProblem":
        """A checked copy with some fields changed. The others keep their values, defaulted or not."""
        return with_extras(type(self)(**(dict(self) | changes)), self._extras)

    @property
    def x_extents(self) -> Extents:
        return layouts.extents_of(self.x_shape, self.layout)

    @property
    def w_extents(self) -> Extents:
        return layouts.extents_of(self.w_shape, self.weight_layout)

    @property
    def y_extents(self) -> Extents:
        x, w = self.x_extents, self.w_extents
        axes = zip(self._padded_sizes(), spans(w.spatial, self.dilation), self.stride, strict=True)
        return Extents(x.outer, w.outer, tuple((size - span) // stride + 1 for size, span, stride in axes))

    @property
    def y_shape(self) -> Shape:
        return layouts.shape_of(self.y_extents, layouts.output_layout(self.layout))

    @property
    def operands(self) -> tuple[str, ...]:
        """The names of the tensors that this direction reads."""
        return TENSORS[self.direction][:-1]

    @property
    def result(self) -> str:
        """The name of the tensor that this direction writes."""
        return TENSORS[self.direction][-1]

    @property
    def inputs(self) -> tuple[str, ...]:
        """The operands, and then the tensors that the epilogue reads."""
        steps = (name for name in ("scale", "bias", "residual") if getattr(self, name))
        wanted = self._extras
        return (*self.operands, *steps, *["addend"] * wanted.addend, *INPUT_TERMS * bool(wanted.input_terms))

    @property
    def has_epilogue(self) -> bool:
        return self.inputs != self.operands or self.activation is not None

    @property
    def result_channels(self) -> int:
        return self.x_extents.channels if self.result == "x" else self.w_extents.outer

    def shape_of(self, tensor: str) -> Shape:
        """The shape of "x", "w", "y", "b" (a bias's gradient), "scale", "bias" or "residual"."""
        if tensor in ("b", "scale", "bias"):
            return (self.result_channels,)
        if tensor in INPUT_TERMS:
            first = self.x_extents if self.operands[0] == "x" else self.y_extents
            return (first.outer if self._extras.input_terms == "image" else 1, first.channels)
        if tensor == "moments":
            return (self.x_extents.outer if self._extras.moments == "image" else 1, 1, self.result_channels, 4)
        if tensor in RESIDUALS:
            return self.shape_of(self.result)
        if tensor == "w" and self._extras.reorders_weights:
            return (self.w_shape[0], self.w_shape[-1], *self.w_shape[1:-1])
        return self.x_shape if tensor == "x" else self.w_shape if tensor == "w" else self.y_shape

    def dtype_of(self, tensor: str) -> str:
        if tensor in ("scale", "bias"):
            return self.activation_dtype if self.scale else self._extras.bias_dtype or self.accumulator
        if tensor in RESIDUALS:
            return self.residual_dtype or self.out_dtype
        if tensor == self.result:
            return self.out_dtype
        if tensor == "moments" or tensor in INPUT_TERMS:
            return "float32"
        return (self.dtype, self.w_dtype)[self.operands.index(tensor)]

    def elements_of(self, tensor: str) -> int:
        return math.prod(self.shape_of(tensor))

    def bytes_of(self, tensor: str) -> int:
        return self.elements_of(tensor) * dtypes.size_of(self.dtype_of(tensor))

    @property
    def accumulator(self) -> str:
        return accumulators.accumulator(self)

    @property
    def activation_dtype(self) -> str:
        """The type that the activation works in: integer sums that are scaled or end as floats convert first."""
        return accumulators.activation_dtype(self)

    @property
    def flops(self) -> int:
        """Multiplications plus additions, by the direct method."""
        if self.direction == "backward_bias":
            return self.elements_of("y")
        return 2 * self.elements_of("y") * self.elements_of("w") // self.w_extents.outer

    @property
    def geometry_text(self) -> str:
        """The shapes, and those of stride, dilation, padding and groups that are not the default."""
        pairs = tuple(before if before == after else f"({before},{after})" for before, after in self.padding)
        parts = {"x": self.x_shape, "w": self.w_shape, "stride": self.stride, "dilation": self.dilation}
        shown = {name: values for name, values in parts.items() if name in "xw" or max(values) > 1}
        words = [f"{name}={'x'.join(map(str, values))}" for name, values in shown.items()]
        words += [f"padding={'x'.join(map(str, pairs))}"] * any(pairs) + [f"groups={self.groups}"] * (self.groups > 1)
        return " ".join(words)

    def __str__(self) -> str:
        words = [self.direction, self.dtype, self.layout, self.geometry_text]
        usual = {name: field.default for name, field in ConvProblem.model_fields.items() if not field.is_required()}
        usual |= {
            "w_dtype": self.dtype,
            "out_dtype": dtypes.result_of(self.dtype, self.w_dtype),
            "weight_layout": layouts.resolve(self.layout, None, len(self.stride))[1],
        }
        unusual = [(name, value) for name, value in self if value != usual.get(name, value)]
        words += [name if value is True else f"{name}={value}" for name, value in unusual]
        return " ".join(words + self._extras.words)

    def _padded_sizes(self) -> Shape:
        return tuple(size + sum(pair) for size, pair in zip(self.x_extents.spatial, self.padding, strict=True))


def extras_of(problem: ConvProblem) -> Extras:
    return problem._extras


def with_extras(problem: ConvProblem, wanted: Extras) -> ConvProblem:
    """Less those that belong to a bias or a residual which the problem does not have."""
    if wanted == problem._extras:
        return problem
    bias_dtype = wanted.bias_dtype if problem.bias and not problem.scale else None
    copy = problem.model_copy()
    copy._extras = wanted._replace(bias_dtype=bias_dtype, addend=wanted.addend and problem.residual)
    problem_checks.check_extras(copy, copy._extras)
    return copy


def spatial_rank(w_shape: Shape) -> int:
    if not 3 <= len(w_shape) <= 5:
        raise BadParameterError(
            f"w has shape {w_shape}; it needs 3 to 5 axes: output channels, input channels and 1 to 3 spatial ones"
        )
    return len(w_shape) - 2


def spans(taps: Shape, dilation: Shape) -> Shape:
    """How many input cells a filter covers on each axis."""
    return tuple((count - 1) * step + 1 for count, step in zip(taps, dilation, strict=True))
