"""Each mode's result is a window of the full convolution, which is the same whichever array is the filter."""

import numpy as np

from miopy.arguments import Padding, Shape

Window = tuple[slice, ...]


def shape_of(window: Window) -> Shape:
    return tuple(part.stop - part.start for part in window)


def cells_read(signal: np.ndarray, taps: Shape, window: Window) -> tuple[np.ndarray, Padding]:
    """The part of the signal that the window depends on, and the zeros around it that the filter passes over."""
    axes = [
        (part.start - count + 1, part.stop, size) for part, count, size in zip(window, taps, signal.shape, strict=True)
    ]
    inside = tuple(slice(max(start, 0), stop) for start, stop, _ in axes)
    return signal[inside], tuple((max(-start, 0), max(stop - size, 0)) for start, stop, size in axes)
