"""Generates the shortest way from a few addresses to the launches of some executables.

All their kernels read their pointers from one table, so a call fills that and asks the driver to launch.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cuda.bindings import driver

from miopy.runtime.cuda import CudaRuntime
from miopy.runtime.executable import Executable
from miopy.runtime.generating import Writer

# Where a buffer lies: a variable that holds an address, and the bytes from there. Without a variable, the address.
Place = tuple[str | None, int]


class Operand(NamedTuple):
    buffer: str
    # In bytes: how far the buffer lies behind the address that is given, and what must divide that address.
    offset: int = 0
    alignment: int = 16


class _Config(ctypes.Structure):
    """CUlaunchConfig. Through ctypes a launch takes half the time that it does through the bindings."""

    _fields_ = (
        ("sizes", ctypes.c_uint * 7),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


@functools.cache
def _launch_kernel() -> Any:
    return ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx


def write_launches(code: Writer, runtime: CudaRuntime, runs: Sequence[tuple[Executable, Mapping[str, Place]]]) -> None:
    """On the stream in the variable `stream`. The code holds only addresses, so its caller keeps the rest alive."""
    used = dict.fromkeys(places[name] for each, places in runs for step in each.steps for _, name in step.buffers)
    varying = [place for place in used if place[0]]
    slots = {place: slot for slot, place in enumerate(dict.fromkeys([*varying, *used]))}
    table = (ctypes.c_uint64 * len(slots))(*(offset for _, offset in slots))
    addresses = (f"{name} + {code.constant(offset)}" if offset else f"{name}" for name, offset in varying)
    fill = code.call(struct.Struct(f"{len(varying)}Q").pack_into, code.constant(table), "0", *addresses)
    code.add(f"with {code.constant(threading.Lock())}:", f"    {fill}")
    launch, again = code.constant(_launch_kernel()), code.constant(functools.partial(_launch_in_context, runtime))
    for executable, places in runs:
        for step in executable.steps:
            pointers = [ctypes.addressof(table) + 8 * slots[places[name]] for _, name in step.buffers]
            parameters = (ctypes.c_void_p * (len(pointers) + 1))(*pointers, ctypes.addressof(step.sizes))
            config = _Config.from_buffer_copy(_Config.from_address(step.config.getPtr()))
            name, kernel = code.constant(config), code.constant(ctypes.c_void_p(int(step.function.handle)))
            rest = f"{kernel}, {code.constant(parameters)}"
            code.add(
                f"    {name}.stream = stream",
                f"    if {launch}({code.constant(ctypes.byref(config))}, {rest}, None): {again}({name}, {rest})",
            )


def _launch_in_context(runtime: CudaRuntime, config: _Config, function: ctypes.c_void_p, parameters: Any) -> None:
    """A new thread, such as autograd's, has no current context, and gets ours. Any other failure happens again."""
    if not int(driver.cuCtxGetCurrent()[1]):
        driver.cuCtxSetCurrent(runtime.call(driver.cuCtxGetCurrent))
    bound = driver.CUlaunchConfig(_ptr=ctypes.addressof(config))
    runtime.call(driver.cuLaunchKernelEx, bound, function.value, ctypes.addressof(parameters), 0)
