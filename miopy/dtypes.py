"""Element types, by NumPy's names, and the rules that combine them."""

from typing import Any

import ml_dtypes
import numpy as np

from miopy.errors import BadParameterError

FLOATS = ("float16", "bfloat16", "float32", "float64")
HALVES = ("float16", "bfloat16")
BYTES = ("int8", "uint8")
INTEGERS = (*BYTES, "int16", "uint16", "int32", "uint32", "int64", "uint64")

NUMPY: dict[str, np.dtype[Any]] = {
    name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name) for name in (*FLOATS, *INTEGERS, "bool")
}

UNIT_ROUNDOFF = {
    "bfloat16": 2.0**-8,
    "float16": 2.0**-11,
    "tf32": 2.0**-11,
    "float32": 2.0**-24,
    "float64": 2.0**-53,
}


def dtype_name(argument: str, given: Any) -> str:
    """The name of anything that spells a supported type, PyTorch's types included."""
    name = str(given).removeprefix("torch.")
    if name not in NUMPY and given is not None:
        try:
            name = np.dtype(given).name
        except (TypeError, ValueError):
            name = repr(given)
    if name not in NUMPY:
        raise BadParameterError(f"{argument} is {name}; it must be one of {', '.join(NUMPY)}")
    return name


def size_of(dtype: str) -> int:
    return NUMPY[dtype].itemsize


def result_of(first: str, second: str) -> str:
    """The type of a convolution of these two, unless the caller asks for another."""
    floats = {dtype for dtype in (first, second) if dtype in FLOATS}
    if not floats:
        return "int64" if 8 in (size_of(first), size_of(second)) else "int32"
    return "float32" if floats == set(HALVES) else max(floats, key=size_of)


def accumulator_of(first: str, second: str) -> str:
    result = result_of(first, second)
    return "float32" if result in HALVES else result


def convert(values: np.ndarray, dtype: str) -> np.ndarray:
    """A copy in another type, as kernels convert: integers round to nearest even and saturate."""
    target = NUMPY[dtype]
    if dtype not in INTEGERS or values.dtype.kind == "b":
        with np.errstate(over="ignore"):
            return values.astype(target)
    limits = np.iinfo(target)
    if values.dtype.kind in "iu":
        own = np.iinfo(values.dtype)
        held: np.ndarray = values.clip(max(limits.min, own.min), min(limits.max, own.max))
        return held.astype(target)
    rounded = np.rint(np.nan_to_num(values.astype(np.float64)))
    # The largest 64-bit integer is no float64, so the top end is set after converting.
    too_large = rounded >= limits.max
    result: np.ndarray = np.where(too_large, 0, np.maximum(rounded, limits.min)).astype(target)
    result[too_large] = limits.max
    return result
