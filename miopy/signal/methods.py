"""The operands of a convolution, and the choice of a method for them."""

import math
from typing import Any

import numpy as np

from miopy import dtypes
from miopy.api.handle import Handle, resolved
from miopy.api.operands import as_array
from miopy.dispatch.arrays import kinds
from miopy.dispatch.arrays.backend import Array
from miopy.errors import BadParameterError
from miopy.ndimage.checks import type_of
from miopy.signal import device_fft, direct, fourier
from miopy.signal.window import Window

_TYPES = (*dtypes.NUMPY, "complex64", "complex128")


def operands(in1: Any, in2: Any) -> tuple[Array, Array]:
    first, second = as_array("in1", in1), as_array("in2", in2)
    for name, array in (("in1", first), ("in2", second)):
        if type_of(array).name not in _TYPES:
            raise BadParameterError(f"{name} is {array.dtype}; it must be one of {', '.join(_TYPES)}")
    if first.ndim != second.ndim:
        raise BadParameterError(
            f"in1 has shape {tuple(first.shape)} and in2 {tuple(second.shape)}; they need the same dimensionality"
        )
    return first, second


def result_type(*given: np.dtype[Any]) -> np.dtype[Any]:
    try:
        return np.result_type(*given)
    except np.exceptions.DTypePromotionError:  # NumPy has no rule for bfloat16 beside most types.
        return np.result_type(*(np.float32 if each.name == "bfloat16" else each for each in given))


def on_host(array: Array, handle: Handle | None) -> np.ndarray:
    return np.asarray(array) if isinstance(array, np.ndarray | np.generic) else resolved(handle)._to_host(array)


def like(model: Array, array: Array, handle: Handle | None) -> Array:
    return array if type(array) is type(model) else kinds.placed_like(model, on_host(array, handle))


def convolved(
    first: Array, second: Array, window: Window, dtype: np.dtype[Any], method: str, handle: Handle | None
) -> Array:
    """Of the first array's kind. The larger array is the signal."""
    signal, taps = (first, second) if math.prod(first.shape) >= math.prod(second.shape) else (second, first)
    signal = like(first, signal, handle)
    if method == "direct":
        return direct.convolve(signal, on_host(taps, handle), window, dtype, handle)
    backend, on_cuda = resolved(handle)._backend_of(signal), kinds.is_on_cuda(signal)
    device, shapes = backend.engine.device, (tuple(signal.shape), tuple(taps.shape))
    may_sum = method == "auto" and (device.has_float64 or dtype.name not in ("float64", "complex128"))
    summing = direct.seconds(signal, taps, window, dtype, device) if may_sum else math.inf
    # A small call is not worth further estimates.
    if summing <= fourier.SECONDS_PER_CALL:
        return direct.convolve(signal, on_host(taps, handle), window, dtype, handle)
    planned = device_fft.solver_plan(signal, shapes[1], window, dtype, device)
    solving = planned[1].plan.seconds if planned else math.inf
    transforming = (
        device_fft.library_seconds(*shapes, dtype, device) if on_cuda else fourier.seconds(*shapes, window, dtype)
    )
    if may_sum and (summing <= min(solving, transforming) or not _suits_fft(signal, taps, dtype, handle)):
        return direct.convolve(signal, on_host(taps, handle), window, dtype, handle)
    if planned and solving < transforming:
        result = device_fft.by_solver(backend, *planned, signal, on_host(taps, handle), window)
        if result is not None:
            return result
    axes = [axis for axis, count in enumerate(taps.shape) if count > 1] or [0]
    if on_cuda and len(axes) <= 3:  # As many as every library transforms at once.
        return device_fft.by_library(signal, like(signal, taps, handle), axes, window, dtype)
    return kinds.placed_like(signal, fourier.convolve(on_host(signal, handle), on_host(taps, handle), window, dtype))


def _suits_fft(signal: Array, taps: Array, dtype: np.dtype[Any], handle: Handle | None) -> bool:
    arrays = [each if kinds.is_on_cuda(each) else on_host(each, handle) for each in (signal, taps)]
    if dtype.kind in "biu":
        # A transform's error follows the norms. Within this bound it stays far below the half that rounding forgives.
        return math.prod(map(_norm, arrays)) < 2.0**45
    # A transform would spread a NaN over everything.
    return all(device_fft.library_of(each).isfinite(each).all() for each in arrays)


def _norm(array: Array) -> float:
    with kinds.exact_types(array):
        return float(device_fft.library_of(array).linalg.norm(kinds.converted(array, np.dtype(np.float64)).ravel()))
