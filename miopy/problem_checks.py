"""What makes a problem impossible, though each of its fields is well formed."""

import math
from typing import TYPE_CHECKING

from miopy import arguments, dtypes, layouts
from miopy.activation import EXACT_ON_INTEGERS
from miopy.arguments import Shape
from miopy.errors import BadParameterError
from miopy.extras import Extras

if TYPE_CHECKING:
    from miopy.problem import ConvProblem


def check_axes(x_shape: Shape, w_shape: Shape, layout: str) -> None:
    if len(x_shape) != len(layout):
        raise BadParameterError(
            f"x has shape {x_shape}; with w of shape {w_shape} it needs the {len(layout)} axes {layout}"
        )
    if layout == layouts.QUADS and x_shape[-1] != 4:
        raise BadParameterError(f"x has shape {x_shape}; layout NCHW4 needs a last axis of 4")


def check(problem: "ConvProblem", padded: Shape, span: Shape) -> None:
    """`padded` is the input's extents with its padding, and `span` the filter's with its dilation."""
    _check_channels(problem)
    _check_extents(problem, padded, span)
    _check_types(problem)


def _check_channels(problem: "ConvProblem") -> None:
    x, w = problem.x_extents, problem.w_extents
    if min(x.channels, *x.spatial) < 1 or min(problem.w_shape) < 1:
        raise BadParameterError(f"x has shape {problem.x_shape} and w {problem.w_shape}; only the batch axis may be 0")
    if x.channels % problem.groups or w.outer % problem.groups:
        raise BadParameterError(
            f"groups is {problem.groups}; it must divide the {x.channels} input channels of x "
            f"({problem.layout}) and the {w.outer} output channels of w ({problem.weight_layout})"
        )
    if w.channels * problem.groups != x.channels:
        raise BadParameterError(
            f"w has shape {problem.w_shape} ({problem.weight_layout}), so {w.channels} input channels per group; "
            f"x has shape {problem.x_shape} ({problem.layout}), so with groups={problem.groups} it needs "
            f"{x.channels // problem.groups}"
        )


def _check_extents(problem: "ConvProblem", padded: Shape, span: Shape) -> None:
    if any(size < needed for size, needed in zip(padded, span, strict=True)):
        raise BadParameterError(
            f"the filter w spans {span} cells with its dilation, but x is {padded} with its padding; "
            "the filter must fit in the padded input"
        )
    for size, pair in zip(problem.x_extents.spatial, problem.padding, strict=True):
        most = {"reflect": size - 1, "circular": size}.get(problem.padding_mode, arguments.LARGEST_SIZE)
        if max(pair) > most:
            raise BadParameterError(
                f"padding is {problem.padding}; on an axis of {size}, padding_mode={problem.padding_mode!r} "
                f"takes at most {most}"
            )
    padded_elements = max(problem.x_extents.outer, 1) * problem.x_extents.channels * math.prod(padded)
    elements = max(padded_elements, problem.elements_of("w"), problem.elements_of("y"))
    if elements > arguments.LARGEST_SIZE:
        raise BadParameterError(
            f"x {problem.x_shape}, w {problem.w_shape} and padding {problem.padding} make a tensor of {elements} "
            f"elements; the limit is {arguments.LARGEST_SIZE}"
        )


def _check_types(problem: "ConvProblem") -> None:
    exact = problem.accumulator not in dtypes.FLOATS
    if problem.out_dtype == "bool":
        raise BadParameterError("out_dtype is bool; it must be a float or an integer type")
    if exact and problem.direction != "forward":
        raise BadParameterError(
            f"dtype is {problem.dtype} with {problem.w_dtype}; integers convolve forward only, so "
            f"{problem.direction} needs a float type such as float32"
        )
    if dtypes.FLOAT8 in (problem.dtype, problem.w_dtype) and problem.direction != "forward":
        raise BadParameterError(
            f"dtype is {problem.dtype} with {problem.w_dtype}; float8 convolves forward only, so "
            f"{problem.direction} needs a wider type such as bfloat16"
        )
    if problem.layout == layouts.QUADS and (problem.dtype not in dtypes.BYTES or problem.direction != "forward"):
        raise BadParameterError(
            f"layout is NCHW4 with {problem.dtype}, {problem.direction}; it takes int8 or uint8, forward"
        )
    if problem.activation not in (None, *EXACT_ON_INTEGERS) and problem.activation_dtype not in dtypes.FLOATS:
        raise BadParameterError(
            f"activation is {problem.activation} with out_dtype {problem.out_dtype}; on integers, anything but "
            "relu and clip needs a float out_dtype such as float32"
        )
    if problem.result in ("w", "b") and (problem.has_epilogue or problem.packed_weights):
        raise BadParameterError(
            f"direction is {problem.direction}; scale, bias, residual, activation and packed_weights need forward "
            "or backward_data"
        )


def check_extras(problem: "ConvProblem", extras: Extras) -> None:
    if extras.words and (problem.result in ("w", "b") or not {problem.dtype, problem.out_dtype} <= {*dtypes.FLOATS}):
        raise BadParameterError(f"{', '.join(extras.words)} needs floats, and forward or backward_data")
    if extras.input_activation and extras.input_activation.name == "prelu":
        raise BadParameterError("the activation before a convolution is prelu; it can be any other")
    if extras.reorders_weights and problem.weight_layout != layouts.weight_layouts(len(problem.stride))[1]:
        raise BadParameterError(
            f"weight_layout is {problem.weight_layout}; weights are only reordered to channels last"
        )
    if extras.moments and (problem.out_dtype not in ("float32", *dtypes.HALVES) or not problem.x_extents.outer):
        raise BadParameterError("moments are taken of at least one image, in float32 or a 16-bit float")
    if extras.input_terms and (not extras.input_activation or problem.dtype == "float64"):
        raise BadParameterError("a scale and a shift of the input need an activation, and a type of at most 32 bits")
    if not math.isfinite(extras.factor):
        raise BadParameterError(f"factor is {extras.factor}; it must be finite")
