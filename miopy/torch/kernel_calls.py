"""Prepared calls for the kernels that are no convolutions. They write the buffer "y", and no search chooses them."""

import math
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from miopy import dtypes
from miopy.dispatch.arrays.backend import ArrayBackend
from miopy.dispatch.engine import Engine
from miopy.dispatch.prepared import PreparedCall, remember
from miopy.plan import Plan
from miopy.runtime.executable import Executable
from miopy.solvers.common.copying import StridedView
from miopy.torch.binding import Binding

_calls: weakref.WeakKeyDictionary[Engine, dict[Any, PreparedCall]] = weakref.WeakKeyDictionary()


def prepared(
    backend: ArrayBackend,
    name: str,
    problem: Any,
    result: tuple[tuple[int, ...], str],
    plan_of: Callable[[], Plan],
    is_right: Callable[[PreparedCall], bool],
) -> PreparedCall | None:
    """`result` is a shape in memory's order, and a type. None if it is new during a capture, or fails its trial."""
    engine, (shape, dtype) = backend.engine, result
    known = _calls.setdefault(engine, {})
    if (found := known.get(key := (name, problem, result))) or backend.is_capturing():
        return found
    plan, form = plan_of(), (shape, StridedView.dense("y", dtype, shape).strides, math.prod(shape))
    call = PreparedCall(problem, Executable(plan, engine.compiler), {}, "y", *form, dtypes.NUMPY[dtype], "float32")
    if not engine.finder.vetting.accepts(f"the kernel for a {name}", plan, lambda: is_right(call)):
        return None
    remember(known, key, call)
    return call


def binding_of(backend: ArrayBackend, call: PreparedCall, name: str, channels_last: bool, result: Tensor) -> Binding:
    form = (result.shape, result.stride(), result.dtype)
    return Binding(backend, weakref.ref(call), f"miopy::{name}", channels_last, form)
