"""Element types, by NumPy's names, and the rules that combine them."""

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

from miopy.errors import BadParameterError


@dataclass(frozen=True)
class ElementType:
    # A quad is four 8-bit integers in one word.
    kind: Literal["float", "integer", "bool", "quad"]
    # None for a type that exists only inside kernels.
    numpy: type[Any] | None
    # What a kernel stores it as. The narrow floats are plain bits, so that no device needs cl_khr_fp16.
    c_storage: str
    unit_roundoff: float = 0.0


FLOAT8 = "float8_e4m3fn"
TYPES = {
    FLOAT8: ElementType("float", ml_dtypes.float8_e4m3fn, "uchar", 2.0**-4),
    "float16": ElementType("float", np.float16, "ushort", 2.0**-11),
    "bfloat16": ElementType("float", ml_dtypes.bfloat16, "ushort", 2.0**-8),
    "float32": ElementType("float", np.float32, "float", 2.0**-24),
    "float64": ElementType("float", np.float64, "double", 2.0**-53),
    "int8": ElementType("integer", np.int8, "char"),
    "uint8": ElementType("integer", np.uint8, "uchar"),
    "int16": ElementType("integer", np.int16, "short"),
    "uint16": ElementType("integer", np.uint16, "ushort"),
    "int32": ElementType("integer", np.int32, "int"),
    "uint32": ElementType("integer", np.uint32, "uint"),
    "int64": ElementType("integer", np.int64, "long"),
    "uint64": ElementType("integer", np.uint64, "ulong"),
    "bool": ElementType("bool", np.bool_, "uchar"),
    "tf32": ElementType("float", None, "float", 2.0**-11),
    "int8x4": ElementType("quad", None, "uint"),
    "uint8x4": ElementType("quad", None, "uint"),
}

# The types that an array can have.
NUMPY: dict[str, np.dtype[Any]] = {name: np.dtype(row.numpy) for name, row in TYPES.items() if row.numpy}
FLOATS = tuple(name for name in NUMPY if TYPES[name].kind == "float")
INTEGERS = tuple(name for name in NUMPY if TYPES[name].kind == "integer")
HALVES = tuple(name for name in FLOATS if NUMPY[name].itemsize == 2)
# Floats that kernels hold as bits, and compute with as float32.
NARROW_FLOATS = (FLOAT8, *HALVES)
BYTES = tuple(name for name in INTEGERS if NUMPY[name].itemsize == 1)
UNSIGNED = tuple(name for name in NUMPY if NUMPY[name].kind in "bu")
BEYOND_INT32 = ("uint32", "int64", "uint64")
UNIT_ROUNDOFF = {name: row.unit_roundoff for name, row in TYPES.items() if row.kind == "float"}


def is_float(dtype: str) -> bool:
    """A name that the table lacks is a KeyError, and so is never taken for an integer."""
    return TYPES[dtype].kind == "float"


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
    floats = {dtype for dtype in (first, second) if is_float(dtype)}
    if not floats:
        if "uint64" in (first, second) and {first, second} <= {*UNSIGNED}:
            return "uint64"
        return "int64" if {first, second} & {*BEYOND_INT32} else "int32"
    if floats == {FLOAT8}:
        return "bfloat16"
    return "float32" if floats == set(HALVES) else max(floats, key=size_of)


def accumulator_of(first: str, second: str) -> str:
    result = result_of(first, second)
    return "float32" if is_float(result) and size_of(result) < 4 else result


def largest_magnitude(dtype: str) -> int:
    """Of an integer type or bool."""
    return 1 if dtype == "bool" else max(-np.iinfo(NUMPY[dtype]).min, np.iinfo(NUMPY[dtype]).max)


def as_addend(values: np.ndarray, dtype: str) -> np.ndarray:
    """A copy to add to sums of this type. Unsigned sums wrap, so a negative number wraps too, and then subtracts."""
    if dtype != "uint64" or values.dtype.kind in "bu":
        return convert(values, dtype)
    return np.where(values < 0, convert(values, "int64").astype(np.uint64), convert(values, dtype))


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
