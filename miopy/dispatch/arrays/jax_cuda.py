"""JAX's arrays on a CUDA device, with no copy. Imported only once one is seen.

A plan runs as a custom call of XLA's, which lends its stream and owns the result and the scratch. So JAX orders it as
one of its own operations, and the host waits for nothing.
"""

import ctypes
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.dlpack
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from miopy import dtypes
from miopy.arguments import Shape
from miopy.dispatch.arrays import host, kinds
from miopy.dispatch.arrays.backend import Array, ArrayBackend, Arrays, Memory
from miopy.dispatch.arrays.jax_cpu import device_of, making, refuse_out
from miopy.dispatch.engine import Engine
from miopy.dispatch.prepared import PreparedCall
from miopy.errors import BadParameterError
from miopy.runtime.cuda import Allocator, CudaRuntime, CudaStream
from miopy.runtime.executable import Executable
from miopy.runtime.interface import Workspace
from miopy.solvers.common.copying import StridedView

_SCRATCH = "scratch of the plan"
# Not the runtime's lock, whose holder may be waiting for XLA to come to this launch.
_launching = threading.Lock()
_custom_calls: weakref.WeakKeyDictionary[Executable, dict[Any, Callable[[Arrays], Array]]] = weakref.WeakKeyDictionary()
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def current_device() -> int | None:
    return int(jax.local_devices()[0].local_hardware_id) if jax.default_backend() == "gpu" else None


def allocator(index: int) -> Allocator:
    def allocate(nbytes: int) -> Memory:
        with making(np.dtype(np.uint8)), jax.default_device(_device(index)):
            # Its last user may still be running, and the next one is on another stream.
            array = jax.numpy.zeros(nbytes, np.uint8).block_until_ready()
        return Memory(array, array.unsafe_buffer_pointer())

    return allocate


class Backend(ArrayBackend):
    def __init__(self, engine: Engine, index: int, stream: int, fetch: Callable[[Array], np.ndarray]) -> None:
        """`stream` serves for uploading and packing weights. `fetch` brings an array of any other kind to the host."""
        assert isinstance(engine.runtime, CudaRuntime)
        self.engine, self.stream, self._runtime = engine, CudaStream(engine.runtime, stream), engine.runtime
        self._device, self._fetch = _device(index), fetch

    def run(self, call: PreparedCall, arrays: Arrays, out: Array | None, workspace: Array | None) -> Array:
        refuse_out(out)
        inputs = {name: memory.owner for name, memory in call.resident.items()}
        for name, array in arrays.items():
            dtype = call.accumulator if name in ("scale", "bias") else None
            if not kinds.is_on_cuda(array):
                # JAX may read it after the call has returned.
                inputs[name] = host.dense(self._fetch(array), dtype).reshape(-1).view(np.uint8).copy()
                continue
            array = self._own(name, array)
            inputs[name] = array if dtype is None or array.dtype == dtypes.NUMPY[dtype] else self.cast(array, dtype)
        result = self._queued(call.executable, inputs, call.result, call.shape, call.dtype)
        # Another library's stream knows nothing of XLA's, and might change its array too soon.
        is_mixed = any(not isinstance(each, jax.Array) and kinds.is_on_cuda(each) for each in arrays.values())
        return result.block_until_ready() if is_mixed else result

    def cast(self, array: Array, dtype: str) -> Array:
        shape, own = array.shape, dtypes.dtype_name("array", array.dtype)
        views = StridedView.dense("source", own, shape), StridedView.dense("target", dtype, shape)
        copier = self.copier(shape, *views) if array.size else None
        return self._queued(copier, {"source": self._own("array", array)}, "target", shape, dtypes.NUMPY[dtype])

    def to_host(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def _own(self, name: str, array: Array) -> Array:
        if not isinstance(array, jax.Array):
            with making(np.dtype(np.float64)):
                array = jax.dlpack.from_dlpack(array.detach() if getattr(array, "requires_grad", False) else array)
        if (device := device_of(array)) != self._device:
            raise BadParameterError(f"{name} is on {device}; it must be on {self._device}, like the first array")
        return array

    def _queued(self, executable: Executable | None, inputs: Arrays, result: str, shape: Shape, dtype: Any) -> Array:
        with making(np.dtype(np.float64)), jax.default_device(self._device):
            if executable is None or not math.prod(shape):
                return jax.numpy.zeros(shape, dtype)
            known = _custom_calls.setdefault(executable, {})
            if (form := (result, shape, dtype)) not in known:
                known[form] = _custom_call(self._runtime, executable, *form)
            return known[form](inputs)


def _device(index: int) -> Any:
    return next(each for each in jax.local_devices(backend="gpu") if each.local_hardware_id == index)


def _custom_call(runtime: CudaRuntime, executable: Executable, result: str, shape: Shape, dtype: Any) -> Any:
    """It must not hold the executable, which is its key."""
    steps, regions, nbytes = executable.steps, executable.regions, executable.workspace_bytes

    def launch(context: Any, outputs: Arrays, inputs: Arrays) -> None:
        stream = CudaStream(runtime, context.stream)
        buffers = {name: Memory(None, _address(each)) for name, each in (inputs | outputs).items()}
        if regions:
            Workspace(buffers[_SCRATCH], nbytes, stream.carve).bind(regions, buffers)
        with _launching:
            stream.run(steps, buffers)

    forms = {result: jax.ShapeDtypeStruct(shape, dtype)}
    forms |= {_SCRATCH: jax.ShapeDtypeStruct((max(nbytes, 1),), np.uint8)} if regions else {}
    return jax.jit(lambda inputs: buffer_callback(launch, forms)(inputs)[result])


def _address(buffer: Any) -> int:
    """DLPack's tensor begins with it. CUDA's array interface would be plainer, but lacks float8."""
    capsule = buffer.__dlpack__()
    return ctypes.c_uint64.from_address(_capsule_pointer(capsule, b"dltensor")).value
