"""Shortcuts on a CPU device: the tensors' own memory becomes the kernels' buffers."""

import ctypes
import weakref
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from miopy.dispatch.arrays import openmp
from miopy.dispatch.arrays.backend import ArrayBackend
from miopy.dispatch.arrays.host import allocate_result
from miopy.dispatch.arrays.torch_cpu import as_tensor
from miopy.dispatch.prepared import PreparedCall
from miopy.runtime import environment
from miopy.runtime.interface import Buffer
from miopy.runtime.opencl import OpenCLStream, as_buffer
from miopy.torch.sites import Shortcut


def shortcut(backend: ArrayBackend, call: PreparedCall, names: Sequence[str], channels_last: bool) -> Shortcut:
    """For dense tensors of the types that the plan reads. It serves for as long as the call lives."""
    stream, alive = backend.stream, weakref.ref(call)
    assert isinstance(stream, OpenCLStream)

    def run(*tensors: Tensor) -> Tensor | None:
        environment.refuse_if_forked()
        if (kept := alive()) is None:
            return None
        buffers = kept.resident.copy()
        for name, tensor in zip(names, tensors, strict=True):
            if (buffer := buffer_of(stream, tensor)) is None:
                return None
            buffers[name] = buffer
        result = allocate_result(kept)
        buffers[kept.result] = stream.share(as_buffer(result))
        with openmp.workers_asleep():
            try:
                with stream.lock:
                    kept.executable.run(stream, buffers)
                stream.download(buffers[kept.result], result)
            except BaseException:
                stream.finish()  # Even an interrupt must not free memory under a running kernel.
                raise
        return tensor_of(result, channels_last)

    return run


def buffer_of(stream: OpenCLStream, tensor: Tensor) -> Buffer | None:
    """It does not keep the tensor alive. None if no kernel can read that where it lies."""
    if not (address := tensor.data_ptr()) or address % tensor.itemsize:
        return None
    return stream.share((ctypes.c_char * tensor.nbytes).from_address(address))


def tensor_of(result: np.ndarray, channels_last: bool) -> Tensor:
    return as_tensor(result.transpose(0, -1, *range(1, result.ndim - 1)) if channels_last else result)
