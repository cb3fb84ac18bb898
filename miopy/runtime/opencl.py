"""The default launcher: pyopencl."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from miopy.device import Device
from miopy.errors import BuildError, DeviceError, DeviceLimitError
from miopy.kernels import Source
from miopy.runtime import discovery, pocl_cache, ptx
from miopy.runtime.interface import Buffer, Buffers, Invocation, Program, Runtime, Stream

# Beneath pyopencl's Program, whose cache takes locks and unpickles, and whose warning at a compiler's chatter cannot be
# silenced in one thread alone.
_Program: Any = cl._cl._Program

_FRESH = int(cl.mem_flags.READ_WRITE)
_COPIED, _SHARED = _FRESH | cl.mem_flags.COPY_HOST_PTR, _FRESH | cl.mem_flags.USE_HOST_PTR
_OUT_OF_MEMORY = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
)


class _Step(NamedTuple):
    kernel: cl.Kernel
    buffers: tuple[tuple[int, str], ...]
    global_size: tuple[int]
    local_size: tuple[int]


def translated(error: cl.Error, device: Device) -> Exception:
    if error.code in _OUT_OF_MEMORY:
        return DeviceLimitError(f"{device.name} is out of memory; its limit is {device.memory_bytes} bytes ({error})")
    return DeviceError(f"the driver of {device.name} failed: {error}")


class OpenCLRuntime(Runtime):
    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        self.context, self.cl_device = context, device
        self.device = discovery.describe(device)
        self.lock = threading.RLock()

    def build(self, source: Source) -> tuple[Program, bytes]:
        program, binary = self.compile(source)
        # In Intel's runtime a program from source keeps 2 MB of the compiler's state, and one from a binary a quarter.
        if ptx.needs_sm_90a(source.text) or (self.device.is_native_cpu and self.device.driver_family != "PoCL"):
            program = self.load(source, binary)
        return program, binary

    def compile(self, source: Source) -> tuple[Program, bytes]:
        """The driver's own program, and the finished binary, which on NVIDIA is PTX."""
        with self._turn_for(source):
            try:
                program = self._built(_Program(self.context, source.text), source)
            except BuildError:
                # On a file system without locks, PoCL may fail while another process builds the same text.
                program = self._built(_Program(self.context, source.text), source)
            devices: Any = program.get_info(cl.program_info.DEVICES)
            binaries: Any = program.get_info(cl.program_info.BINARIES)
        binary = bytes(binaries[devices.index(self.cl_device)])
        return program, ptx.for_sm_90a(binary) if ptx.needs_sm_90a(source.text) else binary

    def load(self, source: Source, binary: bytes) -> Program:
        with self._turn_for(source):
            try:
                program = _Program(self.context, [self.cl_device], [binary])
            except cl.Error as error:
                raise BuildError(f"{self.device.name} refuses the binary of {source.kernel}: {error}") from error
            return self._built(program, source)

    def _turn_for(self, source: Source) -> contextlib.AbstractContextManager[None]:
        return pocl_cache.turn_for(source.text) if self.device.driver_family == "PoCL" else contextlib.nullcontext()

    def _built(self, program: Any, source: Source) -> cl.Program:
        options = "-w"
        if source.max_registers and self.device.architecture.inline_ptx:
            options += f" -cl-nv-maxrregcount={source.max_registers}"
        try:
            program._build(options=options.encode(), devices=[self.cl_device])
        except cl.Error as error:
            log = program.get_build_info(self.cl_device, cl.program_build_info.LOG)
            raise BuildError(f"{self.device.name} could not build {source.kernel}: {error}\n{log}") from error
        return cl.Program(program)

    def step(self, program: Program, invocation: Invocation) -> _Step:
        kernel = cl.Kernel(program, invocation.source.kernel)
        kernel.set_arg(len(invocation.buffers), invocation.sizes)
        size = invocation.group_size
        return _Step(kernel, tuple(enumerate(invocation.buffers)), (invocation.groups * size,), (size,))

    def timing_stream(self) -> "OpenCLStream":
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        return OpenCLStream(self, cl.CommandQueue(self.context, self.cl_device, profiling))


class OpenCLStream(Stream):
    def __init__(self, runtime: OpenCLRuntime, queue: cl.CommandQueue) -> None:
        super().__init__(runtime.lock)
        self.queue, self.context, self._runtime = queue, runtime.context, runtime
        self._in_order = not queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        # What the next command must wait for, and the last command queued. Both belong to the holder of `lock`.
        self.pending: list[cl.Event] = []
        self.last: cl.Event | None = None
        self._recorded: list[cl.Event] | None = None

    def _buffer(self, flags: int, nbytes: int, host: Any = None) -> cl.Buffer:
        try:
            return cl.Buffer(self.context, flags, nbytes, host)
        except cl.Error as error:
            raise translated(error, self._runtime.device) from error

    def allocate(self, nbytes: int) -> Buffer:
        return self._buffer(_FRESH, max(nbytes, 1))

    def carve(self, buffer: Buffer, offset: int, nbytes: int) -> Buffer:
        whole: Any = cl.Buffer.from_int_ptr(buffer.int_ptr)  # A pooled buffer has no sub-regions of its own.
        return whole.get_sub_region(offset, nbytes)

    def upload(self, array: np.ndarray) -> Buffer:
        return self._buffer(_COPIED, 0, as_buffer(array)) if array.size else self.allocate(1)

    def share(self, memory: Any) -> Buffer:
        """A buffer on the host's own writable memory, which a CPU device uses in place."""
        return self._buffer(_SHARED, 0, memory)

    def download(self, buffer: Buffer, array: np.ndarray) -> None:
        if array.size:
            with self.lock:
                waits, self.pending = self.pending, []
                if self.last is not None and not self._in_order:
                    waits.append(self.last)
            try:
                cl.enqueue_copy(self.queue, as_buffer(array), buffer, wait_for=waits)
            except cl.Error as error:
                raise translated(error, self._runtime.device) from error

    def poison(self, buffer: Buffer, nbytes: int) -> None:
        if nbytes:
            cl.enqueue_fill_buffer(self.queue, buffer, np.array([255], np.uint8), 0, nbytes)

    def run(self, steps: Sequence[_Step], buffers: Buffers) -> None:
        waits, self.pending = self.pending, []
        try:
            for kernel, names, global_size, local_size in steps:
                for index, name in names:
                    kernel.set_arg(index, buffers[name])
                if not self._in_order and self.last is not None:
                    waits.append(self.last)
                self.last = cl.enqueue_nd_range_kernel(self.queue, kernel, global_size, local_size, None, waits)
                waits = []
                if self._recorded is not None:
                    self._recorded.append(self.last)
        except cl.Error as error:
            raise translated(error, self._runtime.device) from error

    def finish(self) -> None:
        try:
            self.queue.finish()
        except cl.Error as error:
            raise translated(error, self._runtime.device) from error

    def time(self, work: Callable[[], None], repeats: int) -> list[float]:
        runs: list[list[cl.Event]] = []
        try:
            for _ in range(repeats):
                self._recorded = []
                runs.append(self._recorded)
                work()
        finally:
            self._recorded = None
            self.finish()
        return [(events[-1].profile.end - events[0].profile.start) * 1e-9 if events else 0.0 for events in runs]


def as_buffer(array: np.ndarray) -> np.ndarray:
    """A contiguous array in a form that has the buffer protocol, which bfloat16 lacks."""
    return array.reshape(-1).view(np.uint8) if array.dtype.kind == "V" else array
