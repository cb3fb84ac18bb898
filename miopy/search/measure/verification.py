"""Trial data for a problem, and the check of a result against the reference."""

import math
from typing import Any

import numpy as np

from miopy import dtypes, layouts, reference
from miopy.activation import Activation, as_activation, parameter_array
from miopy.problem import RESIDUALS, ConvProblem, extras_of
from miopy.solvers.base import Traits
from miopy.solvers.common.epilogue import PARAMETERS

# A large tensor repeats a block of random values. Its prime length keeps the repeats off every stride.
_RANDOM_BLOCK = 1_000_003
# Up to this much arithmetic the whole result is checked; beyond it, a sample.
_WHOLE_FLOPS = 20_000_000
# The whole reference loops over the taps in Python.
_WHOLE_TAPS = 1000
_SAMPLE_TERMS = 4_000_000
_MOST_SAMPLES = 256
_LARGEST_FLOAT8 = 448


class TrialData:
    """Random tensors of its own, never the caller's, and what they must give."""

    def __init__(self, problem: ConvProblem) -> None:
        self.problem, self.result_dtype = problem, dtypes.NUMPY[problem.out_dtype]
        generator = np.random.default_rng(0)
        names = problem.inputs
        self.tensors = {name: _random(generator, problem.shape_of(name), problem.dtype_of(name)) for name in names}
        if problem.bias and problem.out_dtype in dtypes.HALVES:  # A bias that a peer can hold in its own type.
            self.tensors["bias"] = self.tensors["bias"].astype(self.result_dtype).astype(self.tensors["bias"].dtype)
        channels = problem.result_channels
        if problem.activation == "prelu":
            self.activation = Activation("prelu", slope=generator.uniform(-1, 1, channels))
        else:
            self.activation = as_activation(problem.activation)
        self.tensors[PARAMETERS] = parameter_array(self.activation, channels, problem.activation_dtype)

        elements = problem.elements_of(problem.result)
        self._depth = max(problem.flops // max(2 * elements, 1), 1) * (2 if problem.result == "b" else 1)
        if problem.result == "x":  # Its cells differ in how many taps reach them.
            self._depth = problem.elements_of("w") // problem.x_extents.channels
        taps = math.prod(problem.w_extents.spatial)
        if problem.flops <= _WHOLE_FLOPS and elements <= _RANDOM_BLOCK and taps <= _WHOLE_TAPS:
            self._places = np.arange(elements)
            self._expected = reference.convolve(problem, self.tensors, self.activation).reshape(-1)
        else:
            count = min(max(_SAMPLE_TERMS // self._depth, 4), _MOST_SAMPLES)
            self._places = np.array([0, elements - 1, *generator.integers(0, elements, count)])
            self._expected = reference_at(problem, self.tensors, self._places, self.activation)

    def fault(self, result: np.ndarray, traits: Traits) -> str | None:
        """What is wrong with a result that was all NaN before the run; None if nothing is."""
        problem, flat = self.problem, result.reshape(-1)
        if problem.out_dtype in dtypes.FLOATS:
            bits = flat.view(f"u{flat.itemsize}")
            # In float8 those bits are also what a large negative result rounds to.
            if bits.max(initial=0) == np.iinfo(bits.dtype).max and problem.out_dtype != dtypes.FLOAT8:
                return "it left elements unwritten, or read scratch that nothing had written"
            rounded = dtypes.convert(self._expected, problem.out_dtype).astype(np.float64)
            expected = np.where(np.isinf(rounded), rounded, self._expected)
        else:
            expected = dtypes.convert(self._expected, problem.out_dtype).astype(np.float64)
        got = flat[self._places].astype(np.float64)
        with np.errstate(invalid="ignore"):
            right = (got == expected) | (np.abs(got - expected) <= self._tolerance(traits))
        if problem.out_dtype == dtypes.FLOAT8:
            right |= np.isnan(got) & (np.abs(expected) > _LARGEST_FLOAT8)
        if right.all():
            return None
        wrong = int(np.argmin(right))
        return f"element {self._places[wrong]} is {got[wrong]:.7g}, where the reference has {expected[wrong]:.7g}"

    def moments_fault(self, result: np.ndarray, moments: np.ndarray) -> str | None:
        count = self.problem.result_channels
        channels = slice(None) if result.size <= _RANDOM_BLOCK else [0, count // 3, count - 1]
        with np.errstate(invalid="ignore"):
            expected = reference.moments(self.problem, result, channels)
        right = moments_agree(moments[:, 0, channels], expected) | ~np.isfinite(expected).all(-1)
        return None if right.all() else "the moments are not those of the result"

    def _tolerance(self, traits: Traits) -> np.ndarray:
        """Many times the rounding error of sums of random terms, yet far below one misplaced term."""
        problem, depth, roundoff = self.problem, self._depth, dtypes.UNIT_ROUNDOFF
        term = math.prod(_largest(problem.dtype_of(name)) for name in problem.operands)
        summing = roundoff.get(problem.accumulator, 0) * (depth + 4) * (8 + math.sqrt(depth) / 16)
        summing *= 16 if traits.winograd else 1
        if traits.fft:  # The bound of docs/numerics.md, whose filter has taps in the padding too.
            summing += 32 * roundoff[problem.accumulator] * depth
        if traits.reduced_precision:
            summing += 6 * math.sqrt(depth) * roundoff["tf32" if traits.reduced_precision == "tf32" else "bfloat16"]
        summing += traits.short_sums * math.sqrt(depth) * 2.0**-9
        extras = extras_of(problem)
        if extras.input_activation:  # The few activated values next to a tie may round either way.
            summing += 4 * roundoff[problem.dtype]
        summing *= max(abs(extras.factor), 1)
        relative = roundoff.get(problem.out_dtype, 0) + 16 * roundoff.get(problem.activation_dtype, 0)
        whole_step = problem.out_dtype not in dtypes.FLOATS and problem.activation_dtype in dtypes.FLOATS
        return np.asarray(2 * summing * term + relative * (np.abs(self._expected) + 1) + whole_step)


def moments_agree(parts: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """To a small part of the spread, however large the mean."""
    pivot, gaps, squares, count = np.moveaxis(parts.astype(np.float64), -1, 0)
    wanted_count, mean, variance = np.moveaxis(expected, -1, 0)
    slack = 1e-4 * variance + (1e-6 * mean) ** 2
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray(
            (np.abs(count - wanted_count) <= 1e-5 * wanted_count)
            & ((pivot + gaps / count - mean) ** 2 <= 1e-4 * slack)
            & (np.abs(squares / count - (gaps / count) ** 2 - variance) <= slack)
        )


def _largest(dtype: str) -> int:
    return 1 if dtype in (*dtypes.FLOATS, "bool") else 255 if dtype == "uint8" else 127


def _random(generator: np.random.Generator, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    count = min(math.prod(shape), _RANDOM_BLOCK)
    block: np.ndarray
    if dtype in dtypes.FLOATS:
        block = generator.random(count, np.float32) * 2 - 1
    else:
        least = -_largest(dtype) if dtype.startswith("int") else 0
        block = generator.integers(least, _largest(dtype), count, endpoint=True)
    return np.resize(block.astype(dtypes.NUMPY[dtype]), shape)


def reference_at(
    problem: ConvProblem, tensors: reference.Tensors, places: np.ndarray, activation: Activation | None = None
) -> np.ndarray:
    """The reference at some flat places of the result, at a cost that follows their number."""
    given = {name: reference.channels_first(problem, name, tensors[name]) for name in problem.operands}
    wide = reference.wide_type(problem)
    if problem.result == "b":
        return np.array([given["y"][:, channel].astype(wide).sum() for channel in places])
    layout = problem.weight_layout if problem.result == "w" else layouts.output_layout(problem.layout)
    shape = problem.shape_of(problem.result)
    cells = [layouts.by_role(tuple(map(int, np.unravel_index(place, shape))), layout) for place in places]
    sums = np.array([_sum(problem, given, tensors, cell) for cell in cells])
    channels = np.array([cell.channels for cell in cells])
    residuals = [tensors[name].reshape(-1)[places] for name in problem.inputs if name in RESIDUALS]
    return reference.finish(problem, sums, channels, tensors, residuals, activation)


def _sum(problem: ConvProblem, given: reference.Tensors, tensors: reference.Tensors, cell: layouts.Extents) -> Any:
    first, second = _factors(problem, given, cell)
    group = cell.channels * problem.groups // problem.result_channels
    first = reference.as_multiplied(
        problem, problem.operands[0], first[None], tensors, (cell.outer, group * len(first))
    )
    return np.vdot(first, second.astype(first.dtype))


def _factors(problem: ConvProblem, given: reference.Tensors, cell: layouts.Extents) -> tuple[np.ndarray, np.ndarray]:
    """The two arrays whose dot product is one element of the result."""
    channels, filters = problem.w_extents.channels, problem.w_extents.outer // problem.groups
    per_axis = [_links(problem, axis, at) for axis, at in enumerate(cell.spatial)]
    picks: list[Any] = [(slice(None), *np.ix_(*indices)) for indices in zip(*per_axis, strict=True)]
    x_at, w_at, y_at = picks
    if problem.result == "y":
        first = cell.channels // filters * channels
        return given["x"][cell.outer, first : first + channels][x_at], given["w"][cell.channels][w_at]
    if problem.result == "x":
        group = slice(cell.channels // channels * filters, (cell.channels // channels + 1) * filters)
        return given["y"][cell.outer, group][y_at], given["w"][group, cell.channels % channels][w_at]
    return given["y"][:, cell.outer][y_at], given["x"][:, cell.outer // filters * channels + cell.channels][x_at]


def _links(problem: ConvProblem, axis: int, at: int) -> tuple[np.ndarray, ...]:
    """On one axis, each (input cell, tap, output cell) that the result's cell `at` takes part in."""
    taps = np.array([at]) if problem.result == "w" else np.arange(problem.w_extents.spatial[axis])
    outputs = np.array([at]) if problem.result == "y" else np.arange(problem.y_extents.spatial[axis])
    if problem.result == "x" and problem.padding_mode == "zeros":
        near = (at + problem.padding[axis][0] - taps * problem.dilation[axis]) // problem.stride[axis]
        outputs = np.unique(near[(near >= 0) & (near < outputs.size)])
    cells = reference.cells_on_axis(problem, axis, outputs[:, None], taps[None, :])
    rows, columns = np.nonzero(cells == at if problem.result == "x" else cells >= 0)
    return cells[rows, columns], taps[columns], outputs[rows]
