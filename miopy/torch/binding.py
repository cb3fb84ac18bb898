"""Runs one convolution on tensors, and binds its prepared call to their form, so that later ones only launch."""

import contextlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from miopy.activation import Activation, as_activation
from miopy.api.handle import resolved
from miopy.api.running import OPERANDS, prepared
from miopy.api.weights import Weights
from miopy.dispatch.arrays.backend import ArrayBackend
from miopy.dispatch.prepared import CallKey, PreparedCall, Spec
from miopy.errors import BadParameterError
from miopy.extras import Extras
from miopy.problem import INPUT_TERMS
from miopy.runtime import environment
from miopy.torch import compat, host, moments, observing, straight_line
from miopy.torch.geometry import Geometry, as_laid_out, as_result, in_memory_order
from miopy.torch.settings import Settings
from miopy.torch.sites import Shortcut

# Makes a tensor fit for a kernel.
Adapter = Callable[[Tensor], Tensor]
# The types of bias that kernels widen themselves.
NARROW_BIASES = {torch.float16: "float16", torch.bfloat16: "bfloat16"}


@dataclass(frozen=True)
class Convolving:
    """One of miopy's calls, less its tensors."""

    # As in a CallKey, but a w_shape is in PyTorch's order.
    kind: str
    target: tuple[int, ...] | None
    geometry: Geometry
    settings: Settings
    padding_mode: str = "zeros"
    activation: Activation | None = None
    # As in Extras. The others follow from the tensors.
    input_activation: Activation | None = None
    factor: float = 1.0

    def run(
        self, tensors: Mapping[str, Tensor], packed: Mapping[str, Tensor] | None = None, weights: Weights | None = None
    ) -> tuple[Tensor, "Binding | None"]:
        """Tensors go by their names in a plan. `weights` stand for the `packed` ones, of which only the form counts."""
        last, handle = self.geometry.channels_last, resolved(self.settings.handle)
        arrays = {name: as_laid_out(tensor, last) for name, tensor in tensors.items()}
        forms = {name: as_laid_out(tensor, last) for name, tensor in (packed or {}).items()} | arrays
        if reorders := "w" in tensors and self.reorders(tensors["w"]):
            arrays["w"] = tensors["w"]
        key = self._key({name: (each.shape, each.dtype) for name, each in forms.items()}, weights, reorders)
        backend = handle._backend_of(arrays[OPERANDS[self.kind][0]])
        call = prepared(backend, key, handle.workspace_limit, weights, may_defer=True)
        if "moments" in tensors:
            arrays["moments"], device = tensors["moments"], arrays[OPERANDS[self.kind][0]].device
            is_in_place = device.type == "cuda" or backend.engine.device.is_cpu
            moments.check(arrays["moments"], call.problem.shape_of("moments"), device, is_in_place)
        if any(name in tensors and tensors[name].shape != call.problem.shape_of(name) for name in INPUT_TERMS):
            raise BadParameterError(f"the input's scale and shift must be {call.problem.shape_of('input_scale')}")
        event = f"miopy::convolution_{self.kind}"
        with compat.profiler_event(event, [*tensors.values()]) if compat.is_profiling() else contextlib.nullcontext():
            result = as_result(backend.run(call, arrays, None, None), last)
        if observing.observer:
            first, second = ({**(packed or {}), **tensors}[name] for name in OPERANDS[self.kind])
            observing.observer.convolution(first, second, call.executable.solver or "a universal kernel")
        if observing.observer or not result.numel():
            return result, None

        def ask(tensor: Tensor) -> tuple[PreparedCall, bool]:
            call = prepared(handle._backend_of(tensor), key, handle.workspace_limit, weights, may_defer=True)
            return call, backend.engine.calls.settled.get(key) is call

        is_settled = backend.engine.calls.settled.get(key) is call
        form = (result.shape, result.stride(), result.dtype)
        return result, Binding(backend, weakref.ref(call), event, last, form, None if is_settled else ask)

    def result_channels(self, w_shape: Sequence[int]) -> int:
        return w_shape[1] * self.geometry.groups if self.kind == "transpose" else w_shape[0]

    def reorders(self, w: Tensor) -> bool:
        """Whether the plan puts these weights' channels last, which takes the host less time than PyTorch's copy."""
        is_first = self.geometry.channels_last and w.is_contiguous() and not w.movedim(1, -1).is_contiguous()
        return is_first and w.is_cuda and w.dtype.is_floating_point and w.itemsize <= 4

    def _key(self, specs: Mapping[str, Any], weights: Weights | None, reorders: bool) -> CallKey:
        first, second = (specs[name] for name in OPERANDS[self.kind])
        target = self.target
        if target is not None and self.kind == "backward_weights":
            target = in_memory_order(target, self.geometry.channels_last)
        math, deterministic, _ = self.settings
        options = self.geometry.options(padding_mode=self.padding_mode, math=math, deterministic=deterministic)
        epilogue = (specs.get("bias"), specs.get("residual"), None, self.activation)
        layer = None if weights is None else weights.number
        rest: dict[str, Any] = {
            "layer": layer,
            "scale": specs.get("scale"),
            "extras": self._extras(specs, first[1], reorders),
        }
        return CallKey(self.kind, first, second, target, *epilogue, options, **rest)

    def _extras(self, specs: Mapping[str, Any], dtype: torch.dtype, reorders: bool) -> Extras:
        if "addend" in specs and specs["addend"] != specs.get("residual"):
            raise BadParameterError(f"the addend is {specs['addend']}; it must be like the residual")
        bias_dtype = NARROW_BIASES.get(specs["bias"][1]) if "bias" in specs and dtype.is_floating_point else None
        extras = Extras(bias_dtype, self.input_activation, "addend" in specs, self.factor, reorders)
        if "input_scale" in specs:
            activation = as_activation(self.input_activation)
            extras = extras._replace(input_activation=activation, input_terms=_scope(specs["input_scale"]))
        return extras._replace(moments=_scope(specs["moments"])) if "moments" in specs else extras


def _scope(spec: Spec) -> Literal["image", "batch"]:
    return "batch" if spec[0][0] == 1 else "image"


@dataclass(frozen=True)
class Binding:
    """It holds its call weakly: once the cache lets that go, the shortcut no longer serves."""

    backend: ArrayBackend
    call: weakref.ref[PreparedCall]
    event: str
    channels_last: bool
    # The result's shape, strides and type.
    form: tuple[torch.Size, tuple[int, ...], torch.dtype]
    # While a better kernel may still come: gives the call to run now on such a tensor, and whether that one will stay.
    ask: Callable[[Tensor], tuple[PreparedCall, bool]] | None = None

    def shortcut(self, names: Sequence[str], offsets: Mapping[str, int] | None = None) -> Shortcut:
        """For dense tensors with these names. On CUDA a name may stand for its tensor from a byte's offset on."""
        if self.ask:
            return straight_line.of(_Following(self.ask, lambda call: self._launching(call, names, offsets)))
        return self._launching(call, names, offsets) if (call := self.call()) else _refusing

    def _launching(self, call: PreparedCall, names: Sequence[str], offsets: Mapping[str, int] | None) -> Shortcut:
        if self.backend.engine.device.launcher == "cuda":
            from miopy.torch import cuda

            return cuda.shortcut(self.backend, call, names, offsets or {}, self.form, self.event)
        if self.backend.engine.device.is_cpu:
            return straight_line.of(host.shortcut(self.backend, call, names, self.channels_last), self.event)
        alive = weakref.ref(call)

        def run(*tensors: Tensor) -> Tensor | None:
            environment.refuse_if_forked()
            if (kept := alive()) is None:
                return None
            arrays = {name: as_laid_out(each, self.channels_last) for name, each in zip(names, tensors, strict=True)}
            return as_result(self.backend.run(kept, arrays, None, None), self.channels_last)

        return straight_line.of(run, self.event)


class _Following:
    """It follows a swap of kernels itself. To refuse would have a graph record the steps before it twice."""

    def __init__(
        self, ask: Callable[[Tensor], tuple[PreparedCall, bool]], launching: Callable[[PreparedCall], Shortcut]
    ) -> None:
        self._ask, self._launching = ask, launching
        self._bound: tuple[PreparedCall | None, Shortcut] = None, _refusing
        self.final: Shortcut | None = None

    def __call__(self, *tensors: Tensor) -> Any:
        if self.final is not None:
            return self.final(*tensors)
        (call, is_settled), (bound, run) = self._ask(tensors[0]), self._bound
        run = run if call is bound else self._launching(call)
        self._bound, self.final = (None if is_settled else call, run), run if is_settled else None
        return run(*tensors)


def _refusing(*tensors: Tensor) -> None:
    return None


def adapter(tensor: Tensor, dtype: torch.dtype, channels_last: bool) -> Adapter | None:
    """What makes such a tensor dense in that type and format; None if it is already."""
    if channels_last and tensor.dim() == 3:  # PyTorch has no name for this format.
        adapt = adapter(tensor.mT, dtype, False)
        return adapt and (lambda each: adapt(each.mT).mT)
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if channels_last else {}
    wanted = formats.get(tensor.dim(), torch.contiguous_format)
    if tensor.dtype != dtype:
        return lambda each: each.to(dtype, memory_format=wanted)
    return None if tensor.is_contiguous(memory_format=wanted) else lambda each: each.contiguous(memory_format=wanted)
