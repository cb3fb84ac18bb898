"""Prepared calls for the kernels that are no convolutions. They write the buffer "y", and no search chooses them."""

import contextlib
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from miopy import dtypes
from miopy.api.preparing import is_warming_up
from miopy.dispatch.arrays.backend import ArrayBackend
from miopy.dispatch.engine import Engine
from miopy.dispatch.prepared import PreparedCall, remember
from miopy.errors import MiopyError
from miopy.plan import Plan
from miopy.runtime.executable import Executable, Rendered
from miopy.solvers.common.copying import StridedView
from miopy.torch import compat
from miopy.torch.binding import Binding

# The element types of all these kernels.
TYPES = (torch.float32, torch.float16, torch.bfloat16)

_calls: weakref.WeakKeyDictionary[Engine, dict[Any, PreparedCall]] = weakref.WeakKeyDictionary()
# Those that were put off, each with the thread that compiles for it.
_coming: weakref.WeakKeyDictionary[Engine, dict[Any, threading.Thread]] = weakref.WeakKeyDictionary()


def prepared(
    backend: ArrayBackend,
    name: str,
    problem: Any,
    result: tuple[tuple[int, ...], str],
    plan_of: Callable[[], Plan],
    is_right: Callable[[PreparedCall], bool],
    may_defer: bool = False,
) -> PreparedCall | None:
    """`result` is a shape in memory's order, and a type. None if it is new during a capture, or fails its trial.

    With `may_defer` it is also None while its kernel compiles, unless a convolution would wait for its own.
    """
    engine, (shape, dtype) = backend.engine, result
    known, coming = _calls.setdefault(engine, {}), _coming.setdefault(engine, {})
    if found := known.get(key := (name, problem, result)):
        return found
    is_capturing, may_defer = backend.is_capturing(), may_defer and _may_defer(engine)
    if is_capturing and (key not in coming or engine.device.is_untried):  # A graph must not record a trial.
        return None
    if thread := coming.get(key):
        if may_defer and thread.is_alive() and not is_capturing:
            return None
        thread.join()
        coming.pop(key, None)
    rendered = Rendered.of(plan := plan_of(), engine.compiler.sources(plan))
    if may_defer and thread is None and not all(map(engine.compiler.has, rendered.sources)):
        remember(coming, key, _compiling(engine, rendered))
        return None
    form = (shape, StridedView.dense("y", dtype, shape).strides, math.prod(shape))
    call = PreparedCall(problem, Executable(rendered, engine.compiler), {}, "y", *form, dtypes.NUMPY[dtype], "float32")
    if not engine.finder.vetting.accepts(f"the kernel for a {name}", plan, lambda: is_right(call)):
        return None
    remember(known, key, call)
    return call


def _may_defer(engine: Engine) -> bool:
    """A CPU's compiler would take the caller's own cores, and its process may fork."""
    waits = engine.device.is_cpu or is_warming_up() or compat.wants_determinism() or compat.cudnn_wants_determinism()
    return not waits and engine.find_mode in ("fast", "hybrid") and engine.deferral.scheduler.most_workers > 0


def _compiling(engine: Engine, rendered: Rendered) -> threading.Thread:
    def work() -> None:
        with contextlib.suppress(MiopyError), engine.runtime.beside_capture():  # The caller will meet it again.
            for source in rendered.sources:
                engine.compiler.program(source)

    # No daemon, since an exit under a compiling driver can crash.
    thread = threading.Thread(target=work, name="miopy compiling")
    thread.start()
    return thread


def binding_of(backend: ArrayBackend, call: PreparedCall, name: str, channels_last: bool, result: Tensor) -> Binding:
    form = (result.shape, result.stride(), result.dtype)
    return Binding(backend, weakref.ref(call), f"miopy::{name}", channels_last, form)
