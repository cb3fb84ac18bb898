"""Turns a call's raw arguments into a problem. This runs once per distinct call, never on a warm one."""

from typing import Any

from miopy import arguments, dtypes, layouts
from miopy.arguments import Shape
from miopy.dispatch.prepared import CallKey, Options, Spec
from miopy.errors import BadParameterError
from miopy.layouts import Extents
from miopy.problem import ConvProblem, spans, spatial_rank, with_extras

_ARGUMENTS = {
    "forward": ("x", "w"),
    "transpose": ("x", "w"),
    "backward_data": ("dy", "w"),
    "backward_weights": ("dy", "x"),
    "backward_bias": ("dy", "dy"),
}


def describe(key: CallKey) -> tuple[ConvProblem, Shape]:
    """The problem, and the result's shape as the caller sees it: without the axes that the inputs left out."""
    kind, options = key.kind, key.options
    names, second = _ARGUMENTS[kind], key.second or key.first
    first_shape, second_shape = tuple(key.first[0]), tuple(second[0])
    settings: dict[str, Any] = options._asdict() | {
        "direction": "backward_data" if kind == "transpose" else kind,
        "dtype": dtypes.dtype_name(f"the type of {names[0]}", key.first[1]),
        "w_dtype": dtypes.dtype_name(f"the type of {names[1]}", second[1]),
        "bias": key.bias is not None,
        "scale": key.scale is not None,
        "residual": key.residual is not None,
        "residual_dtype": key.residual and dtypes.dtype_name("the type of residual", key.residual[1]),
        "activation": key.activation,
        "packed_weights": key.layer is not None,
    }
    if kind == "backward_bias":
        problem = ConvProblem(**settings | _bias_geometry(first_shape, options.layout))
        return problem, _checked(key, problem, problem.shape_of("b"))

    data_shape, w_shape = first_shape, second_shape
    if kind == "backward_data":
        data_shape = arguments.shape("x_shape", key.target)
    elif kind == "backward_weights":
        data_shape, w_shape = second_shape, arguments.shape("w_shape", key.target)
    axes = _Axes(data_shape, w_shape, options)
    settings |= {"x_shape": axes.data_shape, "w_shape": axes.w_shape}
    if kind == "transpose":
        settings |= _transposed_geometry(axes, key.target, options)
    problem = ConvProblem(**settings)
    if key.extras:
        problem = with_extras(problem, key.extras)

    if names[0] == "dy" and first_shape != axes.as_given(problem.y_shape):
        raise BadParameterError(
            f"dy has shape {first_shape}; for x {data_shape} and w {w_shape} with these parameters it must be "
            f"{axes.as_given(problem.y_shape)}"
        )
    shape = w_shape if problem.result == "w" else axes.as_given(problem.shape_of(problem.result))
    return problem, _checked(key, problem, shape)


def smallest_input(kind: str, w: Spec, options: Options) -> Spec:
    """An input that suits these weights and options, if any does."""
    w_shape = tuple(w[0])
    plain = len(w_shape) in (1, 2)
    rank = len(w_shape) if plain else spatial_rank(w_shape)
    layout, weight_layout = layouts.resolve(options.layout, options.weight_layout, rank)
    filters = Extents(1, 1, w_shape) if plain else layouts.extents_of(w_shape, weight_layout)
    pairs = arguments.padding_pairs(0 if isinstance(options.padding, str) else options.padding, rank)
    cells = spans(filters.spatial, arguments.per_axis("dilation", options.dilation, rank, 1))
    sizes = tuple(max(span, 1) + sum(pair) for span, pair in zip(cells, pairs, strict=True))
    channels = (
        filters.outer if kind == "transpose" else filters.channels * arguments.integer("groups", options.groups, 1)
    )
    # Integer weights may yet meet a float input, which allows the most.
    dtype = "int8" if layout == layouts.QUADS else "float32"
    return (sizes if plain else layouts.shape_of(Extents(1, channels, sizes), layout)), dtype


class _Axes:
    """Fills in the axes that a call may leave out: the batch, or for a plain image or signal the channels too."""

    def __init__(self, data_shape: Shape, w_shape: Shape, options: Options) -> None:
        self._plain = len(data_shape) == len(w_shape) and len(w_shape) in (1, 2)
        rank = len(w_shape) if self._plain else spatial_rank(w_shape)
        self.layout, self.weight_layout = layouts.resolve(options.layout, options.weight_layout, rank)
        self._unbatched = len(data_shape) == len(self.layout) - 1
        self.data_shape, self.w_shape = (1,) * self._unbatched + data_shape, w_shape
        if self._plain:
            self.data_shape = layouts.shape_of(Extents(1, 1, data_shape), self.layout)
            self.w_shape = layouts.shape_of(Extents(1, 1, w_shape), self.weight_layout)
        if len(self.data_shape) != len(self.layout):
            raise BadParameterError(
                f"x has shape {data_shape}; with w of shape {w_shape} it needs the {len(self.layout)} axes "
                f"{self.layout}, or those without N"
            )

    def as_given(self, shape: Shape) -> Shape:
        if self._plain:
            return layouts.extents_of(shape, self.layout).spatial
        return shape[1:] if self._unbatched else shape


def _transposed_geometry(axes: _Axes, output_padding: Any, options: Options) -> dict[str, Any]:
    """The forward problem whose backward-data this transposed convolution is."""
    given, w = (
        layouts.extents_of(axes.data_shape, axes.layout),
        layouts.extents_of(axes.w_shape, axes.weight_layout),
    )
    rank = len(given.spatial)
    if given.channels != w.outer or 0 in given.spatial:
        raise BadParameterError(
            f"x has shape {axes.data_shape} ({axes.layout}); to be transposed with w of shape {axes.w_shape} "
            f"({axes.weight_layout}) it needs {w.outer} channels, as on w's O axis, and no empty spatial axis"
        )
    stride = arguments.per_axis("stride", options.stride, rank, 1)
    dilation = arguments.per_axis("dilation", options.dilation, rank, 1)
    extra = arguments.per_axis("output_padding", output_padding, rank, 0)
    padding = options.padding
    if isinstance(padding, str):
        padding = arguments.choice("padding (if not numbers)", padding, ("same", "valid"))
    limits = (1,) * rank if isinstance(padding, str) and padding == "same" else tuple(map(max, stride, dilation))
    if any(cells >= limit for cells, limit in zip(extra, limits, strict=True)):
        raise BadParameterError(
            f"output_padding is {output_padding!r}; it must be below {limits}: below the stride or the dilation, "
            "and 0 with padding='same'"
        )
    if isinstance(padding, str) and padding == "same":
        sizes = tuple(size * step for size, step in zip(given.spatial, stride, strict=True))
    else:
        pairs = arguments.padding_pairs(0 if isinstance(padding, str) else padding, rank)
        parts = list(zip(given.spatial, stride, spans(w.spatial, dilation), pairs, extra, strict=True))
        sizes = tuple((size - 1) * step + span - sum(pair) + cells for size, step, span, pair, cells in parts)
        if min(sizes) < 1:
            raise BadParameterError(
                f"padding is {options.padding!r}, which leaves an output of {sizes}; it must leave a cell"
            )
        # Whole strides of output padding would give the forward problem more outputs than x has.
        padding = [(before, after - cells // step * step) for _, step, _, (before, after), cells in parts]
    channels = w.channels * arguments.integer("groups", options.groups, 1)
    return {
        "x_shape": layouts.shape_of(Extents(given.outer, channels, sizes), axes.layout),
        "padding": padding,
    }


def _bias_geometry(shape: Shape, layout: Any) -> dict[str, Any]:
    """The smallest problem whose y is `dy`."""
    if isinstance(layout, str) and len(layout) == len(shape) + 1:
        shape = (1, *shape)
    if len(shape) == 2:
        shape = (*shape, 1)
    if not 3 <= len(shape) <= 5:
        raise BadParameterError(f"dy has shape {shape}; it needs a batch axis, channels and up to 3 spatial axes")
    layout, weight_layout = layouts.resolve(layout, None, len(shape) - 2)
    channels = layouts.extents_of(shape, layouts.output_layout(layout)).channels
    w_shape = layouts.shape_of(Extents(channels, 1, (1,) * (len(shape) - 2)), weight_layout)
    return {"x_shape": shape, "w_shape": w_shape, "groups": max(channels, 1)}


def _checked(key: CallKey, problem: ConvProblem, shape: Shape) -> Shape:
    """Checks the arrays that go with a result of this shape."""
    scale = key.scale if key.scale and key.scale[0] is not None else None
    for name, spec, wanted in (
        ("scale", scale, () if scale and not scale[0] else problem.shape_of("scale")),
        ("bias", key.bias, problem.shape_of("bias")),
        ("residual", key.residual, shape),
        ("out", key.out, shape),
    ):
        if spec is not None:
            dtype = dtypes.dtype_name(f"the type of {name}", spec[1])
            if tuple(spec[0]) != wanted:
                raise BadParameterError(f"{name} has shape {tuple(spec[0])}; it must be {wanted}")
            if name == "out" and dtype != problem.out_dtype:
                raise BadParameterError(
                    f"out is {dtype}, but the result is {problem.out_dtype}; pass out_dtype={dtype!r} to convert"
                )
    return shape
