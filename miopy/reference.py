"""The convolution in plain NumPy, in float64 or 64-bit integers: the oracle that kernels are checked against.

Tensors go by their forward names ("x", "w", "y", "scale", "bias", "residual", "addend"), in the problem's layouts.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from miopy import dtypes, layouts
from miopy.activation import Activation, as_activation, parameter_array
from miopy.problem import INPUT_TERMS, RESIDUALS, ConvProblem, extras_of

Tensors = Mapping[str, np.ndarray]

_NUMPY_PAD_MODES: dict[str, Any] = {
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
    "symmetric": "symmetric",
}


def convolve(problem: ConvProblem, tensors: Tensors, activation: Activation | None = None) -> np.ndarray:
    """The problem's whole result, before rounding to its `out_dtype`."""
    wide = wide_type(problem)
    given = {
        name: as_multiplied(problem, name, channels_first(problem, name, tensors[name]), tensors)
        for name in problem.operands
    }
    if problem.direction == "backward_bias":
        return np.asarray(given["y"].sum(axis=(0, *range(2, given["y"].ndim))))

    x, w, y = problem.x_extents, problem.w_extents, problem.y_extents
    groups, filters = problem.groups, w.outer // problem.groups
    # Spatial axes are flattened, and x gains one last cell of zeros for the padding to read.
    shapes = {
        "x": (x.outer, groups, w.channels, math.prod(x.spatial)),
        "w": (groups, filters, w.channels, math.prod(w.spatial)),
        "y": (y.outer, groups, filters, math.prod(y.spatial)),
    }
    flat = {
        name: given[name].reshape(shape) if name in given else np.zeros(shape, wide) for name, shape in shapes.items()
    }
    flat["x"] = np.pad(flat["x"], [(0, 0)] * 3 + [(0, 1)])
    outputs = np.arange(shapes["y"][-1])
    with np.errstate(invalid="ignore", over="ignore"):
        for tap in range(shapes["w"][-1]):
            cells = cells_read(problem, outputs, np.asarray(tap))
            if problem.direction == "forward":
                flat["y"] += flat["w"][..., tap] @ flat["x"][..., cells]
            elif problem.direction == "backward_data":
                everywhere: Any = (..., cells)
                np.add.at(flat["x"], everywhere, flat["w"][..., tap].swapaxes(1, 2) @ flat["y"])
            else:
                flat["w"][..., tap] = (flat["y"] @ flat["x"][..., cells].swapaxes(2, 3)).sum(axis=0)
    flat["x"] = flat["x"][..., :-1]

    extents = {"x": x, "w": w, "y": y}[problem.result]
    sums = flat[problem.result].reshape(extents.outer, extents.channels, *extents.spatial)
    channels = np.arange(extents.channels).reshape(-1, *[1] * len(extents.spatial))
    residuals = [channels_first(problem, name, tensors[name]) for name in problem.inputs if name in RESIDUALS]
    result = finish(problem, sums, channels, tensors, residuals, activation)
    order = layouts.permutation(layouts.data_layouts(len(x.spatial))[0], _layout_of(problem, problem.result))
    return np.ascontiguousarray(result.transpose(order))


def as_multiplied(
    problem: ConvProblem, operand: str, values: np.ndarray, tensors: Tensors, origin: tuple[int, int] = (0, 0)
) -> np.ndarray:
    """A part of an operand in the wide type, after all that comes before the convolution.

    Its axes are images, channels and any others, and `origin` is its first image and channel.
    """
    extras = extras_of(problem)
    if operand == problem.operands[0] and extras.input_activation:
        values = values.astype(np.float64)
        with np.errstate(invalid="ignore", over="ignore"):
            if extras.input_terms:
                image, channel = origin[0] * (extras.input_terms == "image"), origin[1]
                part: Any = (slice(image, image + len(values)), slice(channel, channel + values.shape[1]))
                scale, shift = (tensors[name][*part, *[None] * (values.ndim - 2)] for name in INPUT_TERMS)
                values = values * scale + shift
            values = dtypes.convert(_activate(values, np.zeros((), int), extras.input_activation), problem.dtype)
    return values.astype(wide_type(problem))


def moments(problem: ConvProblem, result: np.ndarray, channels: Any = slice(None)) -> np.ndarray:
    """The count, mean and variance of a stored result, on the last axis of [image, channel]."""
    values = channels_first(problem, problem.result, result)[:, channels].astype(np.float64)
    values = values.reshape(problem.shape_of("moments")[0], -1, *values.shape[1:])
    axes = (1, *range(3, values.ndim))
    mean = values.mean(axes)
    return np.stack([np.full_like(mean, values.size // mean.size), mean, values.var(axes)], -1)


def wide_type(problem: ConvProblem) -> type[np.generic]:
    if problem.accumulator in dtypes.FLOATS:
        return np.float64
    return np.uint64 if problem.accumulator == "uint64" else np.int64


def _layout_of(problem: ConvProblem, tensor: str) -> str:
    if tensor == "w" and extras_of(problem).reorders_weights:
        return layouts.weight_layouts(len(problem.stride))[0]
    return problem.weight_layout if tensor == "w" else layouts.output_layout(problem.layout)


def channels_first(problem: ConvProblem, tensor: str, array: np.ndarray) -> np.ndarray:
    if tensor == "x" and problem.layout == layouts.QUADS:
        x = problem.x_extents
        return np.moveaxis(array, 4, 2).reshape(x.outer, x.channels, *x.spatial)
    first = layouts.data_layouts(len(problem.stride))[0]
    return array.transpose(layouts.permutation(_layout_of(problem, tensor), first))


def cells_read(problem: ConvProblem, outputs: np.ndarray, taps: np.ndarray) -> np.ndarray:
    """The flat cell of x that each flat output reads through each flat tap; -1 for a zero of the padding."""
    output_at = np.unravel_index(outputs, problem.y_extents.spatial)
    tap_at = np.unravel_index(taps, problem.w_extents.spatial)
    cells, inside = np.zeros((), np.int64), np.ones((), bool)
    for axis, size in enumerate(problem.x_extents.spatial):
        at = cells_on_axis(problem, axis, output_at[axis], tap_at[axis])
        cells, inside = cells * size + at, inside & (at >= 0)
    return np.where(inside, cells, -1)


def cells_on_axis(problem: ConvProblem, axis: int, outputs: Any, taps: Any) -> np.ndarray:
    """The same for one spatial axis."""
    size, (before, after) = problem.x_extents.spatial[axis], problem.padding[axis]
    padded = np.asarray(outputs * problem.stride[axis] + taps * problem.dilation[axis])
    if problem.padding_mode == "zeros":
        return np.where((padded >= before) & (padded < before + size), padded - before, -1)
    mode = _NUMPY_PAD_MODES[problem.padding_mode]
    return np.asarray(np.pad(np.arange(size), (before, max(after, 0)), mode)[padded])


def finish(
    problem: ConvProblem,
    sums: np.ndarray,
    channels: np.ndarray,
    tensors: Tensors,
    residuals: Sequence[np.ndarray],
    activation: Activation | None,
) -> np.ndarray:
    """The epilogue, for sums that belong to the given result channels."""
    if problem.scale:
        with np.errstate(invalid="ignore", over="ignore"):
            sums = sums * dtypes.convert(tensors["scale"], problem.dtype_of("scale")).astype(np.float64)[channels]
    if problem.bias:
        sums = sums + dtypes.as_addend(tensors["bias"], problem.dtype_of("bias")).astype(sums.dtype)[channels]
    if problem.activation_dtype in dtypes.FLOATS:
        sums = sums.astype(np.float64)
    for residual in residuals:
        sums = sums + dtypes.as_addend(residual, sums.dtype.name)
    with np.errstate(invalid="ignore", over="ignore"):
        if (factor := extras_of(problem).factor) != 1:
            sums = sums * factor
        return _activate(sums, channels, activation or as_activation(problem.activation))


def _activate(x: np.ndarray, channels: np.ndarray, activation: Activation) -> np.ndarray:
    given = activation.parameters
    result: np.ndarray
    match activation.name:
        case "relu":
            result = np.maximum(x, 0)
        case "leaky_relu" | "prelu":
            slopes = np.atleast_1d(given["slope"])
            result = np.where(x > 0, x, x * slopes[channels % slopes.size])
        case "clip" if x.dtype.kind in "iu":
            result = np.clip(x, *parameter_array(activation, 1, x.dtype.name))
        case "clip":
            result = np.clip(x, given["lower"], given["upper"])
        case "elu":
            result = np.where(x >= 0, x, given["alpha"] * np.expm1(x))
        case "hswish":
            result = x * given["scale"] * np.maximum(np.minimum(x, given["shift"]) + given["shift"], 0)
        case "mish":
            result = np.where(x > given["threshold"], x, x * np.tanh(np.log1p(np.exp(x))))
        case "hard_sigmoid":
            result = np.clip(x * given["scale"] + given["shift"], 0, 1)
        case "swish":
            result = x / (1 + np.exp(-given["slope"] * x))
        case "gelu":
            result = x * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))) / 2
        case _:
            result = x
    return result
