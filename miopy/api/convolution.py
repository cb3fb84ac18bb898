"""Convolution: a layer that owns its weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from miopy import arguments
from miopy.activation import Activation, as_activation, parameter_array
from miopy.api import signs
from miopy.api.calls import PaddingLike, Steps
from miopy.api.handle import Handle, resolved
from miopy.api.operands import as_array, out_spec, workspace_size
from miopy.api.request import describe, smallest_input
from miopy.api.running import OPERANDS, checked_solver, dispatch, hashable, prepared
from miopy.api.weights import Weights
from miopy.dispatch.arrays import host
from miopy.dispatch.arrays.backend import Array
from miopy.dispatch.prepared import CallKey, Options, Spec
from miopy.errors import BadParameterError
from miopy.problem import ConvProblem
from miopy.runtime.executable import Executable
from miopy.search.candidates import FindResult, check_buffer
from miopy.search.find import policy
from miopy.solvers import registry


class Convolution:
    """A convolution with fixed weights, which it copies now and packs once for the kernels that it runs.

    The keywords are those of `convolution_forward`, or with `transposed=True` of `convolution_transpose`.
    `out` and `workspace` set defaults for the calls.
    """

    def __init__(
        self,
        w: Array,
        bias: Array | None = None,
        *,
        activation: str | Activation | None = None,
        scale: float | Array | None = None,
        transposed: bool = False,
        output_padding: Steps = 0,
        stride: Steps = 1,
        padding: PaddingLike = 0,
        dilation: Steps = 1,
        groups: int = 1,
        padding_mode: str = "zeros",
        layout: str | None = None,
        weight_layout: str | None = None,
        out: Array | None = None,
        out_dtype: Any = None,
        workspace: Array | None = None,
        math: str = "default",
        deterministic: bool = False,
        solver: str | FindResult | None = None,
        handle: Handle | None = None,
    ) -> None:
        options = Options(
            stride, padding, dilation, groups, padding_mode, layout, weight_layout, out_dtype, math, deterministic
        )
        self._options = Options(*map(hashable, options))
        self._kind = "transpose" if arguments.flag("transposed", transposed) else "forward"
        self._output_padding = hashable(output_padding)
        if not transposed and np.any(output_padding):
            raise BadParameterError(f"output_padding is {output_padding!r}; it needs transposed=True")
        self._activation, self._solver = as_activation(activation), checked_solver(solver)
        self._out, self._workspace = out, workspace
        given = {"w": as_array("w", w)} | ({} if bias is None else {"bias": as_array("bias", bias)})
        given |= {} if scale is None else {"scale": as_array("scale", scale)}
        specs = {name: (array.shape, array.dtype) for name, array in given.items()}
        self._w, self._bias, self._scale = specs["w"], specs.get("bias"), specs.get("scale")
        # A stand-in input is described, so that a mistake is reported where it was made.
        channels = self._describe(smallest_input(self._kind, self._w, self._options)).result_channels
        self._handle = resolved(handle)
        self._home = self._handle._backend_of(given["w"])
        for name, array in given.items():
            check_buffer(name, tuple(array.shape), int(array.nbytes), self._home.engine.device)
        copies = {name: host.dense(self._handle._to_host(array)).copy() for name, array in given.items()}
        if scale is not None:
            copies["scale"] = np.resize(copies["scale"], channels)
        self._weights = Weights(copies, self._activation)

    def __call__(
        self,
        x: Array,
        residual: Array | None = None,
        out: Array | None = None,
        workspace: Array | None = None,
    ) -> Array:
        x = as_array("x", x)
        arrays, residual_spec = {OPERANDS[self._kind][0]: x}, None
        if residual is not None:
            arrays["residual"] = residual = as_array("residual", residual)
            residual_spec = (residual.shape, residual.dtype)
        out = self._out if out is None else out
        workspace = self._workspace if workspace is None else workspace
        backend, room = self._handle._backend_of(x), None if workspace is None else workspace_size(workspace)
        key = self._key(
            (x.shape, x.dtype), residual_spec, None if out is None else out_spec(out), room, self._weights.number
        )
        call = prepared(backend, key, self._handle.workspace_limit, self._weights)
        if room is not None and room < call.executable.workspace_bytes:
            raise BadParameterError(
                f"workspace has {room} bytes; for x of shape {tuple(x.shape)} this layer needs "
                f"{call.executable.workspace_bytes}, as workspace_bytes(x_shape) tells"
            )
        own = self._weights.arrays
        if signs.is_in_doubt(call.problem) and signs.retyped(call.problem, arrays | own, self._handle._to_host):
            operands = (x, own["w"], self._output_padding, own.get("bias"), residual, self._activation, self._options)
            return dispatch(self._kind, *operands, out, workspace, None, self._handle, own.get("scale"))
        return backend.run(call, arrays, out, workspace)

    def problem(self, x_shape: Sequence[int], dtype: Any = None, residual: bool = False) -> ConvProblem:
        """The problem of a call on such an input. `dtype` is the input's, by default that of the weights."""
        x = (arguments.shape("x_shape", x_shape), self._w[1] if dtype is None else dtype)
        return self._describe(x).replace(residual=residual)

    def prepare(self, x_shape: Sequence[int], dtype: Any = None) -> None:
        """Chooses, compiles and packs now, so that such inputs never wait for that, with or without a residual."""
        self._promise(x_shape, dtype)

    def workspace_bytes(self, x_shape: Sequence[int], dtype: Any = None) -> int:
        """The scratch that such an input needs. It prepares the shape, so the answer holds from then on."""
        return max(executable.workspace_bytes for executable in self._promise(x_shape, dtype))

    def _key(self, x: Spec, residual: Spec | None, out: Spec | None, room: int | None, layer: int) -> CallKey:
        operands = (x, self._w, self._output_padding, self._bias, residual, out)
        return CallKey(self._kind, *operands, self._activation, self._options, self._solver, room, layer, self._scale)

    def _describe(self, x: Spec) -> ConvProblem:
        problem, _ = describe(self._key(x, None, None, None, layer=0))
        parameter_array(self._activation, problem.result_channels, problem.activation_dtype)
        return problem

    def _promise(self, x_shape: Sequence[int], dtype: Any) -> list[Executable]:
        engine, limit = self._home.engine, self._handle.workspace_limit
        plain, with_residual = (self.problem(x_shape, dtype, residual) for residual in (False, True))
        promised = self._weights.promised
        with engine.choosing:
            if (engine, plain) not in promised:
                chosen = engine.choice(plain, self._solver, limit).candidate
                applies = not registry.refusal(chosen.solver, with_residual, engine.device)
                twin = (
                    policy.like(engine.finder, chosen, with_residual, limit)
                    or engine.choice(with_residual, self._solver if applies else None, limit).candidate
                )
                for problem, candidate in ((with_residual, twin), (plain, chosen)):
                    executable = engine.compiled(candidate)
                    promised[engine, problem] = executable, self._weights.resident(self._home, problem, executable)
                number, problems = self._weights.number, (plain, with_residual)
                engine.calls.forget(lambda key, call: key.layer == number and call.problem in problems)
        return [promised[engine, problem][0] for problem in (plain, with_residual)]
