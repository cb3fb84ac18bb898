"""Element types, by NumPy's names, and the rules that combine them."""

import importlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from miopy.errors import BadParameterError


@dataclass(frozen=True)
class ElementType:
    # A quad is four 8-bit integers in one word.
    kind: Literal["float", "integer", "bool", "quad"]
    # The module that defines it for NumPy. None for a type that exists only inside kernels.
    module: Literal["numpy", "ml_dtypes"] | None
    size: int
    # What a kernel stores it as. The narrow floats are plain bits, so that no device needs cl_khr_fp16.
    c_storage: str
    unit_roundoff: float = 0.0


FLOAT8 = "float8_e4m3fn"
TYPES = {
    FLOAT8: ElementType("float", "ml_dtypes", 1, "uchar", 2.0**-4),
    "float16": ElementType("float", "numpy", 2, "ushort", 2.0**-11),
    "bfloat16": ElementType("float", "ml_dtypes", 2, "ushort", 2.0**-8),
    "float32": ElementType("float", "numpy", 4, "float", 2.0**-24),
    "float64": ElementType("float", "numpy", 8, "double", 2.0**-53),
    "int8": ElementType("integer", "numpy", 1, "char"),
    "uint8": ElementType("integer", "numpy", 1, "uchar"),
    "int16": ElementType("integer", "numpy", 2, "short"),
    "uint16": ElementType("integer", "numpy", 2, "ushort"),
    "int32": ElementType("integer", "numpy", 4, "int"),
    "uint32": ElementType("integer", "numpy", 4, "uint"),
    "int64": ElementType("integer", "numpy", 8, "long"),
    "uint64": ElementType("integer", "numpy", 8, "ulong"),
    "bool": ElementType("bool", "numpy", 1, "uchar"),
    "tf32": ElementType("float", None, 4, "float", 2.0**-11),
    "int8x4": ElementType("quad", None, 4, "uint"),
    "uint8x4": ElementType("quad", None, 4, "uint"),
}


class _ArrayTypes(Mapping[str, np.dtype[Any]]):
    """Each is looked up when first asked for, since importing ml_dtypes can take longer than all of miopy."""

    def __init__(self) -> None:
        self._modules = {name: row.module for name, row in TYPES.items() if row.module}
        self._known: dict[str, np.dtype[Any]] = {}

    def __getitem__(self, name: str) -> np.dtype[Any]:
        if name not in self._known:
            self._known[name] = np.dtype(getattr(importlib.import_module(self._modules[name]), name))
        return self._known[name]

    def __contains__(self, name: object) -> bool:
        return name in self._modules

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)


# The types that an array can have.
NUMPY = _ArrayTypes()
FLOATS = tuple(name for name in NUMPY if TYPES[name].kind == "float")
INTEGERS = tuple(name for name in NUMPY if TYPES[name].kind == "integer")
HALVES = tuple(name for name in FLOATS if TYPES[name].size == 2)
# Floats that kernels hold as bits, and compute with as float32.
NARROW_FLOATS = (FLOAT8, *HALVES)
BYTES = tuple(name for name in INTEGERS if TYPES[name].size == 1)
UNSIGNED = tuple(name for name in NUMPY if name.startswith(("uint", "bool")))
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
    return TYPES[dtype].size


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
