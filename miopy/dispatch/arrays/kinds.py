"""Tells the array libraries apart. They are heavy and optional, and whoever holds an array has imported its own."""

import importlib
import importlib.util
import sys
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

import numpy as np
import pyopencl.array as cl_array

from miopy.dispatch.arrays.backend import Array
from miopy.errors import BadParameterError
from miopy.runtime import advice

# Each library, and its class of arrays. All three can hold memory on a CUDA device.
_CLASSES = {"torch": "Tensor", "cupy": "ndarray", "jax": "Array"}
LIBRARIES = tuple(_CLASSES)
# DLPack's numbers for the kinds of memory.
_ON_HOST, _ON_CUDA = (1, 3, 11), (2, 13)


def library_of(given: Any) -> str | None:
    for name, kind in _CLASSES.items():
        if name in sys.modules and isinstance(given, getattr(sys.modules[name], kind, ())):
            return name
    return None


def is_on_cuda(array: Array) -> bool:
    return library_of(array) is not None and array.__dlpack_device__()[0] in _ON_CUDA


def adopted(argument: str, given: Any) -> Array:
    """Any other library's array, through DLPack and with no copy: as NumPy's on the host, else as one of LIBRARIES'."""
    try:
        memory = given.__dlpack_device__()[0] if hasattr(given, "__dlpack_device__") else _ON_HOST[0]
        if memory in _ON_HOST:
            return _on_host(given)
        if memory in _ON_CUDA and (libraries := installed(("cupy", "torch", "jax"))):
            library = importlib.import_module("jax.dlpack" if libraries[0] == "jax" else libraries[0])
            return library.from_dlpack(given)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise BadParameterError(f"{argument} cannot be read through DLPack: {error}") from error
    raise BadParameterError(
        f"{argument} is on DLPack's device type {int(memory)}; it must be on the CPU, or on CUDA with CuPy, PyTorch or "
        "JAX installed to hold the result"
    )


def _on_host(given: Any) -> np.ndarray:
    try:
        return np.from_dlpack(given)
    except (BufferError, RuntimeError, TypeError):
        # NumPy's DLPack lacks bfloat16, and some libraries export only their simplest arrays.
        if hasattr(given, "__array__"):
            return np.asarray(given)
        if not installed(("torch",)):
            raise
    from miopy.dispatch.arrays.torch_cpu import as_numpy

    return as_numpy(sys.modules["torch"].from_dlpack(given))


def converted(array: Array, dtype: np.dtype[Any], copy: bool = False) -> Array:
    """By the array's own library, and so as C converts: integers wrap."""
    if library_of(array) == "torch":
        return array.detach().to(getattr(sys.modules["torch"], dtype.name), copy=copy)
    if isinstance(array, cl_array.Array):
        return array if array.dtype == dtype and not copy else array.astype(dtype)
    with exact_types(array):
        return array.astype(dtype, copy=copy)


def exact_types(array: Array) -> AbstractContextManager[Any]:
    """Within it, the array's library narrows no 64-bit type, as JAX otherwise does."""
    return sys.modules["jax"].enable_x64(True) if library_of(array) == "jax" else nullcontext()


def placed_like(model: Array, array: np.ndarray) -> Array:
    """A NumPy array as one of the model's kind, on the model's device."""
    if isinstance(model, np.ndarray):
        return array
    library, array = library_of(model), np.require(array, array.dtype.newbyteorder("="), ("C", "W"))
    if library == "torch":
        from miopy.dispatch.arrays.torch_cpu import as_tensor

        return as_tensor(array if min(array.strides, default=0) >= 0 else array.copy()).to(model.device)
    if library == "jax":
        from miopy.dispatch.arrays.jax_cpu import beside

        return beside(model, array)
    if library == "cupy":
        with model.device:
            return sys.modules["cupy"].asarray(array)
    return cl_array.to_device(model.queue, array)


def installed(libraries: tuple[str, ...]) -> list[str]:
    """Those already imported come first."""
    found = [name for name in libraries if sys.modules.get(name) or importlib.util.find_spec(name)]
    return sorted(found, key=lambda name: name not in sys.modules)


def cuda_module(library: str) -> ModuleType:
    """The one with that library's `allocator` and `current_device`, and for CuPy and JAX their `Backend`."""
    advice.refuse_without_cuda(library)
    return importlib.import_module(f"miopy.dispatch.arrays.{library}_cuda")


def place_of(array: Array) -> tuple[str, int | None, int]:
    """The library of a CuPy or JAX array, its CUDA device if it is on one, and its stream. XLA lends JAX's later."""
    if library_of(array) == "cupy":
        index = array.data.device_id
        return "cupy", index, sys.modules["cupy"].cuda.get_current_stream(index).ptr
    from miopy.dispatch.arrays.jax_cpu import device_of

    device = device_of(array)
    return "jax", device.local_hardware_id if device.platform != "cpu" and is_on_cuda(array) else None, 0
