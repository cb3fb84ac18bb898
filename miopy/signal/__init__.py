"""`convolve` and `correlate`, with the arguments and results of scipy.signal's. It does not need SciPy."""

from miopy.signal.functions import convolve, correlate

__all__ = ["convolve", "correlate"]
