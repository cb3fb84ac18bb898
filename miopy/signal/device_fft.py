"""Transforms where the signal lies: the solver Fft along one axis, and for more the array's own library."""

import functools
import importlib
import math
from dataclasses import replace
from typing import Any

import numpy as np

from miopy.arguments import Shape
from miopy.device import Device
from miopy.dispatch.arrays import kinds
from miopy.dispatch.arrays.backend import Array, ArrayBackend
from miopy.ndimage.checks import type_of
from miopy.ndimage.running import cached, call_of
from miopy.problem import ConvProblem
from miopy.search.candidates import Candidate, check_fits
from miopy.signal.fourier import fast_size, working_type
from miopy.signal.window import Window, shape_of
from miopy.solvers.generic.fft import LEAST_TAPS, Fft

# The solver reads interleaved channels one by one, which pays for only a few.
_MOST_CHANNELS = 8
# Roughly, for a library's three transforms and their product on a GPU.
_SECONDS_PER_CALL, _PASSES_OVER_MEMORY = 2e-4, 40


def solver_plan(
    signal: Array, filter_shape: Shape, window: Window, dtype: np.dtype[Any], device: Device
) -> tuple[ConvProblem, Candidate] | None:
    """None unless the filter is real, long, and along one axis."""
    taps = math.prod(filter_shape)
    if taps < LEAST_TAPS or taps != max(filter_shape) or dtype.name not in ("float32", "float64"):
        return None
    if dtype == np.float64 and not device.has_float64:
        return None
    axis, shape = filter_shape.index(taps), tuple(signal.shape)
    channels, part = math.prod(shape[axis + 1 :]), window[axis]
    padding = (taps - 1 - part.start, part.stop - shape[axis])
    others = zip(shape_of(window[:axis] + window[axis + 1 :]), shape[:axis] + shape[axis + 1 :], strict=True)
    if channels > _MOST_CHANNELS or min(padding) < 0 or any(count != extent for count, extent in others):
        return None
    x_shape = (math.prod(shape[:axis]), shape[axis], channels)
    return _planned(x_shape, taps, padding, type_of(signal).name, dtype.name, device)


@functools.lru_cache(64)
def _planned(
    x_shape: Shape, taps: int, padding: tuple[int, int], source: str, dtype: str, device: Device
) -> tuple[ConvProblem, Candidate]:
    channels, solver, varying = x_shape[2], Fft(), replace(device, shapes_vary=True)
    types: dict[str, Any] = {"dtype": source, "w_dtype": dtype, "out_dtype": dtype}
    problem = ConvProblem(
        x_shape=x_shape, w_shape=(channels, taps, 1), padding=[padding], groups=channels, layout="NWC", **types
    )
    config = solver.default_config(problem, varying)
    plan = solver.plan(problem, varying, config)
    return problem, Candidate(solver, config, plan.packing_each_call().with_run_time_sizes())


def by_solver(
    backend: ArrayBackend, problem: ConvProblem, candidate: Candidate, signal: Array, taps: np.ndarray, window: Window
) -> Array | None:
    """None if its kernels fail on an untried device."""
    engine, shape, dtype = backend.engine, shape_of(window), np.dtype(problem.out_dtype)
    check_fits(problem, engine.device)
    if (problem, shape) not in engine.calls.filters:
        backend.refuse_if_capturing()
        if not engine.finder.vetting.passes(problem, candidate):
            return None
    call = cached(backend, (problem, shape), lambda: call_of(backend, candidate.plan, "y", shape, dtype))
    w = np.tile(taps.ravel()[::-1].astype(dtype), problem.groups)
    return backend.run(call, {"x": signal, "w": w}, None, None)


def library_seconds(shape: Shape, taps: Shape, dtype: np.dtype[Any], device: Device) -> float:
    elements = math.prod(size + count for size, count in zip(shape, taps, strict=True))
    return _SECONDS_PER_CALL + _PASSES_OVER_MEMORY * elements * dtype.itemsize / device.nominal_bandwidth


def library_of(array: Array) -> Any:
    name = kinds.library_of(array) or "numpy"
    return importlib.import_module("jax.numpy" if name == "jax" else name)


def by_library(first: Array, second: Array, axes: list[int], window: Window, dtype: np.dtype[Any]) -> Array:
    """One whole transform of two arrays of one kind. They broadcast on the other axes."""
    library, working = library_of(first), working_type(dtype)
    fft = library.fft
    forward, inverse = (fft.fftn, fft.ifftn) if dtype.kind == "c" else (fft.rfftn, fft.irfftn)
    lengths = [fast_size(first.shape[axis] + second.shape[axis] - 1) for axis in axes]
    with kinds.exact_types(first), np.errstate(invalid="ignore"):
        one, other = (forward(kinds.converted(each, working), lengths, axes) for each in (first, second))
        result = inverse(one * other, lengths, axes)[window]
        if dtype.kind in "biu":
            result = kinds.converted(library.round(result), np.dtype(np.int64))
        return kinds.converted(result, dtype, copy=True)
