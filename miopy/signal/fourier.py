"""The method for long filters: NumPy's FFT on the host, by overlap-save along the longest axis."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from miopy.arguments import Shape
from miopy.signal.window import Window, cells_read, shape_of

# One core's time for each cell and each doubling of a transform's size, over all three transforms.
_SECONDS_PER_STEP = 0.7e-9
_SECONDS_PER_CALL = 1e-4
# A block is this many filters long, which wastes little on the overlap and still fits the caches.
_FILTERS_PER_BLOCK = 8
_LEAST_BLOCK = 1024


def seconds(signal: np.ndarray, taps: np.ndarray, window: Window, dtype: np.dtype[Any]) -> float:
    """A rough estimate."""
    sizes, _, blocks = _blocking(signal, taps.shape, window)
    steps = blocks * math.prod(sizes) * math.log2(math.prod(sizes) + 1)
    return _SECONDS_PER_CALL + _SECONDS_PER_STEP * steps * math.sqrt(_working_type(dtype).itemsize / 4)


def convolve(signal: np.ndarray, taps: np.ndarray, window: Window, dtype: np.dtype[Any]) -> np.ndarray:
    sizes, axis, blocks = _blocking(signal, taps.shape, window)
    working, shape, axes = _working_type(dtype), shape_of(window), tuple(range(-signal.ndim, 0))
    step = sizes[axis] - taps.shape[axis] + 1
    cells, padding = cells_read(signal, taps.shape, window)
    # The zeros before the signal are left out: a transform is circular, so it finds them at the end.
    starts = [count - 1 - before for count, (before, _) in zip(taps.shape, padding, strict=True)]
    if blocks == 1:
        pieces = cells.astype(working, copy=False)[None]
    else:
        before, starts[axis] = padding[axis][0], taps.shape[axis] - 1
        padded = np.zeros(_with(cells.shape, axis, (blocks - 1) * step + sizes[axis]), working)
        padded[(slice(None),) * axis + (slice(before, before + cells.shape[axis]),)] = cells
        windows = sliding_window_view(padded, sizes[axis], axis)[(slice(None),) * axis + (slice(None, None, step),)]
        pieces = np.moveaxis(windows, (axis, -1), (0, axis + 1))

    forward, inverse = (np.fft.fftn, np.fft.ifftn) if working.kind == "c" else (np.fft.rfftn, np.fft.irfftn)
    with np.errstate(invalid="ignore"):
        spectra = forward(pieces, sizes, axes)
        spectra *= forward(taps.astype(working, copy=False), sizes, axes)
        circular = inverse(spectra, sizes, axes)
    kept = shape if blocks == 1 else _with(shape, axis, step)
    parts = circular[(slice(None), *(slice(start, start + size) for start, size in zip(starts, kept, strict=True)))]
    result: np.ndarray = np.moveaxis(parts, 0, axis).reshape(_with(shape, axis, -1))[tuple(map(slice, shape))]
    if dtype.kind in "biu":
        # Through a wide integer, so that a narrow one wraps as it does in the direct method.
        result = np.rint(result)
        result = result.astype(np.int64) if dtype != np.uint64 else result.clip(0)
    return np.ascontiguousarray(result, dtype)


def _working_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float64) if dtype.kind in "biu" else np.dtype(np.float32) if dtype.itemsize == 2 else dtype


def _blocking(signal: np.ndarray, taps: Shape, window: Window) -> tuple[Shape, int, int]:
    """The size of a transform, the axis that is cut into blocks, and their number."""
    cells, padding = cells_read(signal, taps, window)
    sizes = tuple(
        _fast_size(max(size + max(pair), count, length + count - 1 - pair[0]))
        for size, pair, count, length in zip(cells.shape, padding, taps, shape_of(window), strict=True)
    )
    axis = max(range(len(sizes)), key=lambda at: sizes[at] / taps[at])
    block = 1 << (max(_FILTERS_PER_BLOCK * taps[axis], _LEAST_BLOCK) - 1).bit_length()
    if 2 * block > sizes[axis]:
        return sizes, axis, 1
    return _with(sizes, axis, block), axis, -(-shape_of(window)[axis] // (block - taps[axis] + 1))


def _fast_size(least: int) -> int:
    """The next size whose only factors are 2, 3 and 5."""
    odd: list[int] = [3**threes * 5**fives for threes in range(5) for fives in range(4)]
    return min(factor << (-(-least // factor) - 1).bit_length() for factor in odd)


def _with(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
