"""The path that every call takes: recognise the arrays, look the call up, and run it where they live."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from miopy import arguments
from miopy.api import preparing, signs
from miopy.api.handle import Handle, resolved
from miopy.api.operands import as_array, out_spec, repeated, scale_operand, workspace_size
from miopy.api.weights import Weights
from miopy.dispatch.arrays.backend import Array, ArrayBackend
from miopy.dispatch.prepared import CallKey, Options, PreparedCall
from miopy.problem import TENSORS
from miopy.search.candidates import FindResult
from miopy.solvers import registry

OPERANDS = {kind: names[:-1] for kind, names in TENSORS.items()} | {"transpose": ("y", "w")}


def hashable(given: Any) -> Any:
    """The same arguments with lists and arrays as tuples. Anything else unhashable is left to be refused by name."""
    if isinstance(given, np.ndarray):
        return hashable(given.tolist())
    if arguments.is_sequence(given):
        return tuple(map(hashable, given))
    return given if isinstance(given, Hashable) else repr(given)


def checked_solver(solver: Any) -> str | FindResult | None:
    return solver if solver is None or isinstance(solver, FindResult) else registry.solver_named(solver).name


def dispatch(
    kind: str,
    first: Any,
    second: Any,
    target: Any,
    bias: Any,
    residual: Any,
    activation: Any,
    options: Options,
    out: Any,
    workspace: Any,
    solver: Any,
    handle: Handle | None,
    scale: Any = None,
) -> Array:
    names = OPERANDS[kind]
    first = as_array("the first array", first)
    arrays, second_spec, bias_spec, residual_spec = {names[0]: first}, None, None, None
    if len(names) > 1:
        arrays[names[1]] = second = as_array(names[1], second)
        second_spec = (second.shape, second.dtype)
    if bias is not None:
        arrays["bias"] = bias = as_array("bias", bias)
        bias_spec = (bias.shape, bias.dtype)
    if residual is not None:
        arrays["residual"] = residual = as_array("residual", residual)
        residual_spec = (residual.shape, residual.dtype)
    given, scale_spec = scale, None
    if scale is not None:
        scale, scale_spec = scale_operand(scale)
        if scale is not None:
            arrays["scale"] = scale
    key = CallKey(
        kind,
        (first.shape, first.dtype),
        second_spec,
        target,
        bias_spec,
        residual_spec,
        None if out is None else out_spec(out),
        activation,
        options,
        solver,
        None if workspace is None else workspace_size(workspace),
        None,
        scale_spec,
    )
    handle = resolved(handle)
    backend = handle._backend_of(first)
    call = prepared(backend, key, handle.workspace_limit)
    if signs.is_in_doubt(call.problem) and (pair := signs.retyped(call.problem, arrays, handle._to_host)):
        options = options._replace(out_dtype=call.problem.out_dtype)
        return dispatch(kind, *pair, target, bias, residual, activation, options, out, workspace, None, handle, given)
    if scale is not None and not scale.shape:
        arrays["scale"] = repeated(scale, call.problem.result_channels)
    return backend.run(call, arrays, out, workspace)


def prepared(
    backend: ArrayBackend, key: CallKey, limit: int, weights: Weights | None = None, *, may_defer: bool = False
) -> PreparedCall:
    """The call from the cache, else made now. `weights` are those of a Convolution.

    `may_defer` says that the caller would sooner run a slower kernel for now than wait for its own.
    """
    calls, given = backend.engine.calls, key
    try:
        call = calls.settled.get(key)
    except TypeError:
        key = CallKey(*map(hashable, key))._replace(options=Options(*map(hashable, key.options)))
        call = calls.settled.get(key)
    # What a deferred call runs may never have been timed, which the others are promised.
    if call is not None and (may_defer or not call.is_deferred):
        return call
    interim = calls.interim.get(key)
    if interim is None or (interim.call.is_deferred and not may_defer):
        interim = None
    elif preparing.goes_on(backend, interim):
        return interim.call
    elif backend.is_capturing():
        return preparing.for_capture(backend, key, interim, weights)
    return preparing.made(backend, key, given, checked_solver(given.solver), limit, weights, interim, may_defer)
