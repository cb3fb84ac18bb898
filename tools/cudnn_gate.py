"""Calls back just before cuDNN first runs a kernel.

cuDNN's search spends half a second on the host for many gradients, compiling its plans, and then a few milliseconds
on the card. With this a process can wait for the card in between. It needs a C compiler.
"""

import contextlib
import ctypes
import subprocess
import tempfile
from collections.abc import Callable, Iterator

_SOURCE = """
#include <dlfcn.h>

void (*before_execute)(void);

int cudnnBackendExecute(void *handle, void *plan, void *arguments) {
    static int (*execute)(void *, void *, void *);
    if (!execute) execute = dlsym(dlopen("libcudnn.so.9", RTLD_LAZY), "cudnnBackendExecute");
    void (*callback)(void) = before_execute;
    before_execute = 0;
    if (callback) callback();
    return execute(handle, plan, arguments);
}
"""

# Without `install`, nothing reads it.
_before_execute = ctypes.c_void_p()


def install() -> None:
    """Call it before PyTorch is imported, whose calls to cuDNN then come here first."""
    global _before_execute
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", f"{folder}/gate.so", "-ldl"]
        subprocess.run(command, input=_SOURCE, text=True, check=True)
        library = ctypes.CDLL(f"{folder}/gate.so", ctypes.RTLD_GLOBAL)
    _before_execute = ctypes.c_void_p.in_dll(library, "before_execute")


@contextlib.contextmanager
def calling(callback: Callable[[], None]) -> Iterator[None]:
    pointer = ctypes.CFUNCTYPE(None)(callback)
    _before_execute.value = ctypes.cast(pointer, ctypes.c_void_p).value
    try:
        yield
    finally:
        _before_execute.value = None
