"""Runs a filter where its input lies, through the device's cache of prepared calls."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from miopy.api.handle import Handle, resolved
from miopy.arguments import Shape
from miopy.dispatch.arrays import kinds
from miopy.dispatch.arrays.backend import Array, ArrayBackend, OverlapError
from miopy.dispatch.prepared import PreparedCall, remember
from miopy.ndimage import checks
from miopy.ndimage.planning import RESULT, SOURCE, Filter, plan_of
from miopy.ndimage.vetting import needs_plain_kernels
from miopy.plan import Plan
from miopy.runtime.executable import Executable
from miopy.search.candidates import check_buffer
from miopy.solvers.common.filter_passes import Pass, grown

# A filter is no ConvProblem, and backends need none.
_NO_PROBLEM: Any = None


def run(
    passes: Sequence[Pass],
    source: Array,
    target: checks.Target,
    cval: Any,
    handle: Handle | None,
    joining: Literal["chain", "sum", "parts"] = "chain",
) -> Array:
    backend = resolved(handle)._backend_of(source)
    if not passes:
        return _copied(backend, source, target)
    source_type = checks.type_of(source)
    checks.refuse_types(source_type, target.dtype, joining == "parts")
    fill = checks.fill_of(cval, source_type)
    if all(reach.mode != "constant" for each in passes for reach in each.reaches):
        fill = 0j
    return filtered(backend, Filter(tuple(passes), fill, joining), source, target)


def filtered(backend: ArrayBackend, work: Filter, source: Array, target: checks.Target) -> Array:
    shape, source_type, out = tuple(source.shape), checks.type_of(source), target.array

    def prepare() -> PreparedCall:
        result_shape, device = grown(shape, work.passes), backend.engine.device
        for name, form, dtype in ((SOURCE, shape, source_type), (RESULT, result_shape, target.dtype)):
            check_buffer(name, form, math.prod(form) * dtype.itemsize, device)
        plan, tables = Plan(), dict[str, np.ndarray]()
        if 0 not in shape:
            is_plain = needs_plain_kernels(backend, work, shape, source_type, target.dtype)
            plan, tables = plan_of(work, shape, source_type.name, target.dtype.name, device, is_plain)
        # Other weights of the same size share the compiled plan.
        about = (repr(plan), result_shape, target.dtype)
        bare = cached(backend, about, lambda: call_of(backend, plan, RESULT, result_shape, target.dtype))
        return replace(bare, resident={name: backend.stream.upload(table) for name, table in tables.items()})

    call = cached(backend, (work, shape, source_type, target.dtype), prepare)
    try:
        return backend.run(call, {SOURCE: source}, out, None)
    except OverlapError:  # SciPy filters in place too.
        assert out is not None
        out[...] = backend.run(call, {SOURCE: source}, None, None)
        return out


def cached(backend: ArrayBackend, about: Hashable, prepare: Callable[[], PreparedCall]) -> PreparedCall:
    """Sizes and weights can change with every call, so these are bounded apart from a network's layers."""
    call = backend.engine.calls.filters.get(about)
    if call is None:
        backend.refuse_if_capturing()
        call = prepare()
        with backend.engine.choosing:
            remember(backend.engine.calls.filters, about, call)
    return call


def call_of(backend: ArrayBackend, plan: Plan, result: str, shape: Shape, dtype: np.dtype[Any]) -> PreparedCall:
    strides = tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    executable = Executable(plan, backend.engine.compiler)
    return PreparedCall(_NO_PROBLEM, executable, {}, result, shape, strides, math.prod(shape), dtype, "")


def _copied(backend: ArrayBackend, source: Array, target: checks.Target) -> Array:
    """A filter along no axis is the array's own library's plain copy."""
    if target.array is not None:
        target.array[...] = source
        return target.array
    return kinds.converted(source, target.dtype, copy=True)
