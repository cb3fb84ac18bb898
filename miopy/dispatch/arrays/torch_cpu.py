"""PyTorch's CPU tensors, as NumPy arrays on the same memory. Imported only once a tensor is seen."""

import contextlib
import math

import numpy as np
import torch

from miopy import dtypes
from miopy.dispatch.arrays import openmp
from miopy.dispatch.arrays.backend import Array, ArrayBackend, Arrays, kind_error
from miopy.dispatch.arrays.host import HostBackend, allocate
from miopy.dispatch.prepared import PreparedCall
from miopy.errors import BadParameterError

# Those that torch.from_numpy does not know.
_FOREIGN_TYPES = {dtypes.NUMPY[name]: getattr(torch, name) for name in ("bfloat16", dtypes.FLOAT8)}
_NUMPY_TYPES = {getattr(torch, name): numpy for name, numpy in dtypes.NUMPY.items()}
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def refuse_if_freed(tensor: torch.Tensor) -> None:
    if not tensor.data_ptr() and tensor.numel():
        raise BadParameterError(f"a tensor of shape {tuple(tensor.shape)} has no memory, as if it were offloaded")


def as_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Not by `Tensor.numpy`, which would forbid resizing the tensor's storage from then on."""
    if not tensor.is_cpu or tensor.is_neg():
        tensor = tensor.detach().cpu().resolve_neg()
    dtype = _NUMPY_TYPES.get(tensor.dtype)
    if dtype is None or type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.numel():
        tensor = tensor.detach()
        return tensor.numpy() if dtype is None else tensor.view(_BITS[dtype.itemsize]).numpy().view(dtype)
    refuse_if_freed(tensor)
    return np.asarray(_Memory(tensor)).view(dtype)


class _Memory:
    def __init__(self, tensor: torch.Tensor) -> None:
        size, self._storage = tensor.itemsize, tensor.untyped_storage()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "typestr": f"=u{size}",
            "shape": tuple(tensor.shape),
            "strides": None if tensor.is_contiguous() else tuple(size * step for step in tensor.stride()),
        }


def as_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype in _FOREIGN_TYPES:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(_FOREIGN_TYPES[array.dtype])
    return torch.from_numpy(array)


def empty_strided(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """A dense tensor on the pool's memory, whose pages are mapped already."""
    size, count = dtype.itemsize, math.prod(shape)
    memory = allocate((count,), _NUMPY_TYPES[dtype], count * size)
    return as_tensor(np.ndarray(shape, memory.dtype, memory, strides=[size * step for step in strides]))


class TorchCpuBackend(ArrayBackend):
    def __init__(self, host: HostBackend) -> None:
        self.engine, self.stream, self._host = host.engine, host.stream, host

    def run(self, call: PreparedCall, arrays: Arrays, out: Array | None, workspace: Array | None) -> Array:
        with openmp.workers_asleep() if self.engine.device.is_cpu else contextlib.nullcontext():
            return self._run(call, arrays, out, workspace)

    def _run(self, call: PreparedCall, arrays: Arrays, out: Array | None, workspace: Array | None) -> Array:
        if isinstance(workspace, torch.Tensor):
            workspace = as_numpy(workspace) if workspace.is_cpu else None
        if out is None:
            return as_tensor(self._host.run(call, arrays, None, workspace))
        if not isinstance(out, torch.Tensor) or not out.is_cpu:
            raise kind_error("out", out, "a CPU tensor")
        self._host.run(call, arrays, as_numpy(out), workspace)
        return out

    def cast(self, array: Array, dtype: str) -> Array:
        return as_tensor(self._host.cast(as_numpy(array), dtype))

    def to_host(self, array: Array) -> np.ndarray:
        return as_numpy(array)
