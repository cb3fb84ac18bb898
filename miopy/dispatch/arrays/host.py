"""NumPy arrays: used in place by a CPU device, and copied to and from any other."""

import ctypes
from collections.abc import Callable

import numpy as np

from miopy import dtypes
from miopy.dispatch.arrays.backend import Array, ArrayBackend, Arrays, kind_error, overlap_error, refuse_repeats
from miopy.dispatch.arrays.pool import HostPool
from miopy.dispatch.engine import Engine
from miopy.dispatch.prepared import PreparedCall
from miopy.errors import BadParameterError
from miopy.runtime.interface import Buffer, Workspace
from miopy.runtime.opencl import OpenCLStream, as_buffer

# Smaller results come from the allocator's own warm pages.
_LEAST_POOLED_BYTES = 65536
_pool = HostPool()


def is_dense(array: np.ndarray) -> bool:
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype.isnative


def dense(array: np.ndarray, dtype: str | None = None) -> np.ndarray:
    """The array itself if kernels can read it as it lies, else a copy that they can. `dtype` is for a bias."""
    if dtype is not None and array.dtype is not dtypes.NUMPY[dtype]:
        return np.ascontiguousarray(dtypes.as_addend(array, dtype))
    return array if is_dense(array) else array.astype(array.dtype.newbyteorder("="), order="C")


class HostBackend(ArrayBackend):
    stream: OpenCLStream

    def __init__(self, engine: Engine, stream: OpenCLStream, fetch: Callable[[Array], np.ndarray]) -> None:
        """`fetch` brings an array of any other kind to the host."""
        self.engine, self.stream, self._fetch = engine, stream, fetch
        self._in_place = engine.device.is_cpu

    def cast(self, array: Array, dtype: str) -> Array:
        return np.ascontiguousarray(dtypes.convert(array, dtype)).reshape(array.shape)

    def to_host(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def run(self, call: PreparedCall, arrays: Arrays, out: Array | None, workspace: Array | None) -> Array:
        stream, buffers = self.stream, call.resident.copy()
        for name, array in arrays.items():
            if type(array) is not np.ndarray:
                arrays[name] = self._fetch(array)
        in_residual = out is not None and _check_out(out, arrays)
        scratch = None if workspace is None else self._workspace(workspace, arrays, out)
        result: np.ndarray = out if out is not None and is_dense(out) else allocate_result(call)
        if not result.size:
            return result if out is None else out

        for name, array in arrays.items():
            # Stored back, so that a copy lives for as long as a kernel may read it.
            arrays[name] = array = dense(array, call.accumulator if name in ("scale", "bias") else None)
            buffers[name] = self._buffer(array)
        if in_residual and result is out:
            buffers[call.result] = buffers["residual"]
        else:
            buffers[call.result] = self._buffer(result) if self._in_place else stream.allocate(result.nbytes)
        try:
            with stream.lock:
                call.executable.run(stream, buffers, scratch)
            stream.download(buffers[call.result], result)
        except BaseException:
            stream.finish()  # Even an interrupt must not free memory under a running kernel.
            raise
        if out is None or result is out:
            return result
        out[...] = result
        return out

    def _buffer(self, array: np.ndarray) -> Buffer:
        if not self._in_place or not array.size:
            return self.stream.upload(array)
        if array.flags.writeable:
            return self.stream.share(as_buffer(array))
        # Intel's runtime copies a buffer that is declared read-only. No kernel writes to an input.
        return self.stream.share((ctypes.c_char * array.nbytes).from_address(array.ctypes.data))

    def _workspace(self, workspace: Array, arrays: Arrays, out: Array | None) -> Workspace | None:
        """Another device cannot use the host's memory, so there the array only sets the limit."""
        if not isinstance(workspace, np.ndarray):
            return None
        if not (workspace.flags.c_contiguous and workspace.flags.writeable) or workspace.dtype.hasobject:
            raise BadParameterError(
                "workspace is a strided, read-only or object array; it must be plain writable memory"
            )
        for name, array in (*arrays.items(), ("out", out)):
            if array is not None and _overlap(workspace, array):
                raise overlap_error("workspace", name)
        if not self._in_place or not workspace.size or workspace.ctypes.data % 8:
            return None
        return Workspace(self._buffer(workspace), workspace.nbytes, self._carver(workspace.reshape(-1).view(np.uint8)))

    def _carver(self, memory: np.ndarray) -> Callable[[Buffer, int, int], Buffer]:
        return lambda _, offset, nbytes: self.stream.share(memory[offset : offset + nbytes])


def allocate_result(call: PreparedCall) -> np.ndarray:
    return allocate(call.shape, call.dtype, call.size * call.dtype.itemsize)


def allocate(shape: tuple[int, ...], dtype: np.dtype, nbytes: int) -> np.ndarray:
    return np.empty(shape, dtype) if nbytes < _LEAST_POOLED_BYTES else _pool.lend(shape, dtype, nbytes)


def _overlap(first: np.ndarray, second: np.ndarray) -> bool:
    try:
        return np.may_share_memory(first, second) and np.shares_memory(first, second, max_work=10**5)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _check_out(out: Array, arrays: Arrays) -> bool:
    """Refuses a destination that cannot be one. True if it is the residual."""
    if not isinstance(out, np.ndarray):
        raise kind_error("out", out, "a NumPy array")
    if not out.flags.writeable:
        raise BadParameterError("out is read-only; it must be writable")
    refuse_repeats(out, out.strides)
    in_residual = False
    for name, array in arrays.items():
        if _overlap(out, array):
            in_residual = name == "residual" and array.__array_interface__ == out.__array_interface__
            if not in_residual:
                raise overlap_error("out", name)
    return in_residual
