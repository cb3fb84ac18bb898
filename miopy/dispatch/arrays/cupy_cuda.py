"""CuPy's arrays: the work joins the current stream, with no copy. Imported only once one is seen."""

from collections.abc import Callable

import cupy
import numpy as np

from miopy import dtypes
from miopy.dispatch.arrays import host, kinds
from miopy.dispatch.arrays.backend import (
    Array,
    ArrayBackend,
    Arrays,
    Memory,
    byte_range,
    kind_error,
    overlap_error,
    ranges_meet,
    refuse_repeats,
)
from miopy.dispatch.engine import Engine
from miopy.dispatch.prepared import PreparedCall
from miopy.errors import BadParameterError, DeviceError
from miopy.runtime.cuda import Allocator, CudaRuntime, CudaStream
from miopy.runtime.interface import Buffers, Workspace
from miopy.solvers.common.copying import StridedView

# Kernels read vectors of up to this many bytes.
_ALIGNMENT = 16

# A graph may be replayed at any later time, and CuPy's pool knows nothing of it, so what it names is never let go.
_captured: list[object] = []


def current_device() -> int | None:
    return int(cupy.cuda.runtime.getDevice()) if cupy.cuda.is_available() else None


def allocator(index: int) -> Allocator:
    def allocate(nbytes: int) -> Memory:
        with cupy.cuda.Device(index):
            pointer = cupy.cuda.alloc(nbytes)
        return Memory(pointer, pointer.ptr)

    return allocate


class Backend(ArrayBackend):
    def __init__(self, engine: Engine, index: int, stream: int, fetch: Callable[[Array], np.ndarray]) -> None:
        """`fetch` brings an array of any other kind to the host."""
        assert isinstance(engine.runtime, CudaRuntime)
        self.engine, self.stream, self._index, self._fetch = engine, CudaStream(engine.runtime, stream), index, fetch

    def is_capturing(self) -> bool:
        stream = cupy.cuda.get_current_stream(self._index)
        return bool(stream.ptr and stream.is_capturing())

    def refuse_if_capturing(self) -> None:
        if self.is_capturing():
            raise DeviceError("this call compiles or reads the host, which a graph cannot capture; run it once before")

    def run(self, call: PreparedCall, arrays: Arrays, out: Array | None, workspace: Array | None) -> Array:
        if out is not None:
            self._check_out(out, arrays)
        scratch = None if workspace is None else self._workspace(workspace, arrays, out)
        with cupy.cuda.Device(self._index):
            result = out if out is not None and _is_dense(out) else cupy.empty(call.shape, call.dtype)
            if call.size:
                buffers = self._inputs(call, arrays)
                buffers[call.result] = _memory(result)
                with self.stream.lock:
                    call.executable.run(self.stream, buffers, scratch)
                if self.is_capturing():
                    _captured.append((call, buffers))
            if out is None or result is out:
                return result
            out[...] = result
        return out

    def to_host(self, array: Array) -> np.ndarray:
        self.refuse_if_capturing()
        return np.asarray(array.get())

    def cast(self, array: Array, dtype: str) -> Array:
        with cupy.cuda.Device(self._index):
            result = cupy.empty(shape := array.shape, dtypes.NUMPY[dtype])
        if array.size:
            reading = StridedView("source", dtypes.dtype_name("array", array.dtype), array.strides)
            self.copy(shape, _memory(array), reading, _memory(result), StridedView.dense("target", dtype, shape))
        return result

    def _inputs(self, call: PreparedCall, arrays: Arrays) -> Buffers:
        buffers = call.resident.copy()
        for name, array in arrays.items():
            dtype = call.accumulator if name in ("scale", "bias") else None
            if not kinds.is_on_cuda(array):
                self.refuse_if_capturing()
                buffers[name] = self.stream.upload(host.dense(self._fetch(array), dtype))
                continue
            array = self._dense(name, array)
            is_right = dtype is None or array.dtype == dtypes.NUMPY[dtype]
            buffers[name] = _memory(array if is_right else self.cast(array, str(dtype)))
        return buffers

    def _dense(self, name: str, array: Array) -> Array:
        if not isinstance(array, cupy.ndarray):
            array = cupy.from_dlpack(array.detach() if getattr(array, "requires_grad", False) else array)
        if array.data.device_id != self._index:
            raise BadParameterError(f"{name} is on {array.device}; it must be on {self._index}, like the first array")
        return array if _is_dense(array) else array.copy(order="C")

    def _is_here(self, array: Array) -> bool:
        return isinstance(array, cupy.ndarray) and array.data.device_id == self._index

    def _check_out(self, out: Array, arrays: Arrays) -> None:
        if not self._is_here(out):
            raise kind_error("out", out, f"a CuPy array on device {self._index}")
        refuse_repeats(out, out.strides)
        for name, array in arrays.items():
            if self._overlap(out, array) and (name != "residual" or _identity(out) != _identity(array)):
                raise overlap_error("out", name)

    def _workspace(self, workspace: Array, arrays: Arrays, out: Array | None) -> Workspace | None:
        if not self._is_here(workspace):
            return None  # The device cannot use this memory, so the array only sets the limit.
        if not _is_dense(workspace):
            raise BadParameterError(f"workspace is strided or misaligned; it must be dense and on {_ALIGNMENT} bytes")
        for name, array in (*arrays.items(), ("out", out)):
            if self._overlap(workspace, array):
                raise overlap_error("workspace", name)
        return Workspace(_memory(workspace), workspace.nbytes, self.stream.carve)

    def _overlap(self, first: Array, second: Array) -> bool:
        return self._is_here(second) and ranges_meet(
            *(byte_range(each.shape, each.strides, each.data.ptr, each.itemsize) for each in (first, second))
        )


def _memory(array: Array) -> Memory:
    return Memory(array, array.data.ptr)


def _is_dense(array: Array) -> bool:
    return bool(array.flags.c_contiguous and not array.data.ptr % _ALIGNMENT)


def _identity(array: Array) -> tuple[object, ...]:
    return array.data.ptr, array.strides, array.dtype
