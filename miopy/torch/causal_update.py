"""One step of `causal_conv1d`, for decoding (kernels/generic/causal_update.cl)."""

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from miopy import dtypes
from miopy.activation import Activation, parameter_array
from miopy.device import Device
from miopy.dispatch.arrays.backend import ArrayBackend
from miopy.dispatch.arrays.torch_cpu import as_numpy, as_tensor, refuse_if_freed
from miopy.dispatch.engine import Engine
from miopy.dispatch.prepared import remember
from miopy.errors import BadParameterError
from miopy.plan import Launch, Plan, RunTime
from miopy.runtime import environment
from miopy.runtime.executable import Executable
from miopy.runtime.interface import Buffer
from miopy.runtime.opencl import OpenCLStream, as_buffer
from miopy.solvers.common.epilogue import PARAMETERS, Epilogue
from miopy.solvers.common.grid import item_launch
from miopy.torch import activations, compat, settings, stock
from miopy.torch.causal import causal_conv1d, check_operands
from miopy.torch.sites import Shortcut, Site

# By their names in the launch.
_AXES = {"x": ("N", "C"), "state": ("N", "C", "TAP"), "w": ("C", "TAP"), "bias": ("C",)}
# Elements of the state. Waking further cores would take longer than these do.
_MOST_ON_ONE_CORE = 2**14


def causal_conv1d_update(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Any = None
) -> Tensor:
    """The result of `causal_conv1d` for one more input x [N, C].

    state [N, C, taps] holds the latest inputs, oldest first. It is moved on in place, so that it ends with x.
    """
    result: Tensor
    if torch.compiler.is_compiling():
        result = _observed(x, state, weight, bias, *activations.spelled(activation))
    else:
        is_key = activation is None or isinstance(activation, (str, Activation))
        update = (_update_of if is_key else _update_of.__wrapped__)(activation)
        result = update.run(x, state, weight) if bias is None else update.run(x, state, weight, bias)
    return result


def _check(x: Any, state: Any, weight: Any, bias: Any) -> None:
    check_operands(x, "N, C", weight, bias)
    if not isinstance(state, Tensor):
        raise BadParameterError(f"state is {type(state).__name__}; it must be a torch.Tensor")
    if (state.dtype, state.device) != (x.dtype, x.device):
        raise BadParameterError(f"state is {state.dtype} on {state.device}; like x it must be {x.dtype} on {x.device}")
    if tuple(state.shape) != (wanted := (*x.shape, weight.shape[1])):
        raise BadParameterError(f"state has shape {tuple(state.shape)}; it must be [N, C, taps], which is {wanted}")


def _check_apart(state: Tensor) -> None:
    reach = 0
    for stride, size in sorted(zip(state.stride(), state.shape, strict=True)):
        if size > 1 and stride <= reach:
            raise BadParameterError(f"state has strides {state.stride()}, so its elements share memory; clone it")
        reach += stride * (size - 1)


def _observed(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, name: str, values: Any) -> Tensor:
    """Where PyTorch must see what is done."""
    _check(x, state, weight, bias)
    result: Tensor
    if settings.wants_gradient((x, state, weight, bias)) or compat.is_transformed() or stock.is_exporting_to_onnx():
        result = _composed(x, state, weight, bias, name, values)
    else:
        result = torch.ops.miopy.causal_conv1d_update.default(x, state, weight, bias, name, [*values])
    return result


def _composed(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, name: str, values: Any) -> Tensor:
    """Without the update's own kernel."""
    window = torch.cat([state[:, :, 1:], x[:, :, None]], 2)
    result = activations.activated(causal_conv1d(window, weight, bias)[:, :, -1], name, values).to(x.dtype)
    state.copy_(window)
    return result


class _Update(Site):
    """It takes x, the state, the weight, and the bias if there is one."""

    def __init__(self, activation: Any, is_operator: bool = False) -> None:
        super().__init__()
        name, values = activations.spelled(activation)
        self._activation, self._is_operator = activations.parsed(name, tuple(values)), is_operator

    def _checked(self, tensors: tuple[Any, ...]) -> tuple[Tensor, Shortcut | None]:
        (x, state, weight), bias = tensors[:3], (*tensors, None)[3]
        _check(x, state, weight, bias)
        if not self._is_operator and (settings.wants_gradient(tensors) or not settings.is_unobserved(tensors)):
            return _observed(x, state, weight, bias, *activations.spelled(self._activation)), None
        if not x.numel():
            return x.new_empty(x.shape), None
        _check_apart(state)
        for tensor in tensors:
            refuse_if_freed(tensor)
        backend = settings.backend_of(x)
        named = dict(zip(_AXES, tensors, strict=False))
        if not _is_trusted(backend, named, self._activation):
            return _composed(x, state, weight, bias, *activations.spelled(self._activation)), None
        if not x.is_cuda:
            shortcut = _on_host(backend, named, self._activation)
            return shortcut(*tensors), shortcut
        with torch.cuda.device(x.device):
            shortcut = _on_cuda(backend, named, self._activation)
            return shortcut(*tensors), shortcut


_update_of = functools.lru_cache(maxsize=256)(_Update)


def _launch(device: Device, tensors: Mapping[str, Tensor], activation: Activation, is_dense: bool) -> Launch:
    """The batch and the strides arrive at run time, so that a server's changing batch never compiles anything."""
    types = {name: dtypes.dtype_name(name, tensor.dtype) for name, tensor in tensors.items()}
    wide, (batch, channels, taps) = dtypes.accumulator_of(types["x"], types["x"]), tensors["state"].shape
    epilogue = Epilogue("y", types["x"], wide, wide, activation=activation.name)
    sizes = {"ITEMS": batch * channels, "CHANNELS": channels}
    for name, tensor in tensors.items():
        strides = (torch.empty(tensor.shape, device="meta") if is_dense else tensor).stride()
        sizes |= {f"{name.upper()}_STRIDE_{axis}": stride for axis, stride in zip(_AXES[name], strides, strict=True)}
    launch = item_launch(
        "causal_update",
        (*tensors, *epilogue.buffers),
        device,
        batch * channels,
        constants={"TAPS": taps},
        sizes={name: RunTime(size) for name, size in sizes.items()},
        context={"epilogue": epilogue, "w_dtype": types["w"], "bias_dtype": types.get("bias")},
        wide=True,
        seconds=device.launch_seconds,
    )
    if device.is_cpu and tensors["state"].numel() <= _MOST_ON_ONE_CORE:
        return replace(launch, groups=1, sizes={**launch.sizes, "SPAN": RunTime(batch * channels)})
    return launch


def _is_trusted(backend: ArrayBackend, tensors: Mapping[str, Tensor], activation: Activation) -> bool:
    """On an untried device, whether the kernel agrees with PyTorch on other data of these shapes."""
    engine, stream = backend.engine, backend.stream
    if not engine.device.is_untried:
        return True

    def is_right() -> bool:
        generator = torch.Generator().manual_seed(0)
        given = {
            name: torch.randn(each.shape, generator=generator, device="cpu").to(each.dtype)
            for name, each in tensors.items()
        }
        prepared, result = _prepared(backend, given, activation, is_dense=True), torch.zeros_like(given["x"])
        arrays = {name: as_numpy(each) for name, each in (given | {"y": result}).items()}
        buffers = {name: stream.upload(each) for name, each in arrays.items()} | {PARAMETERS: prepared.parameters}
        window = torch.cat([given["state"][:, :, 1:], given["x"][:, :, None]], 2)
        with stream.lock:
            prepared.executable.run(stream, buffers)
        for name in ("state", "y"):
            stream.download(buffers[name], arrays[name])
        sums = (window.double() * given["w"]).sum(2) + given.get("bias", 0)
        expected = activations.activated(sums, *activations.spelled(activation))
        slack = max(torch.finfo(result.dtype).eps, 1e-4)
        return torch.equal(given["state"], window) and torch.allclose(result.double(), expected, slack, slack)

    plan = Plan((_launch(engine.device, tensors, activation, is_dense=True),))
    return engine.finder.vetting.accepts("The kernel of causal_conv1d_update", plan, is_right)


@dataclass(frozen=True)
class _Prepared:
    executable: Executable
    # The activation's, on the device.
    parameters: Any


def _prepared(
    backend: ArrayBackend, tensors: Mapping[str, Tensor], activation: Activation, is_dense: bool
) -> _Prepared:
    engine, channels = backend.engine, tensors["x"].shape[1]
    key = (activation, *((each.dtype, each.shape, is_dense or each.stride()) for each in tensors.values()))
    known = _known.setdefault(engine, {})
    if (found := known.get(key)) is None:
        backend.refuse_if_capturing()
        launch = _launch(engine.device, tensors, activation, is_dense)
        parameters = parameter_array(activation, channels, launch.context["epilogue"].activation_dtype)
        found = _Prepared(engine.utility(key, lambda: launch), backend.stream.upload(parameters))
        remember(known, key, found)
    return found


_known: WeakKeyDictionary[Engine, dict[Hashable, _Prepared]] = WeakKeyDictionary()


def _on_cuda(backend: ArrayBackend, tensors: Mapping[str, Tensor], activation: Activation) -> Shortcut:
    from miopy.runtime.cuda_launcher import Operand
    from miopy.torch import cuda

    x, prepared = tensors["x"], _prepared(backend, tensors, activation, is_dense=False)
    operands = [Operand("y"), *(Operand(name, alignment=each.itemsize) for name, each in tensors.items())]
    fixed, form = {PARAMETERS: prepared.parameters.data_ptr()}, (x.shape, (x.shape[1], 1), x.dtype)
    launch = cuda.launching(backend, prepared, prepared.executable, operands, fixed, form)

    def shortcut(*given: Tensor) -> Any:
        if (result := launch(*given)) is not None:
            increment_version(given[1])
        return result

    return shortcut


def _on_host(backend: ArrayBackend, tensors: Mapping[str, Tensor], activation: Activation) -> Shortcut:
    """A CPU works on the tensors' own memory where that is dense, and any other device on copies."""
    prepared, stream, names = _prepared(backend, tensors, activation, is_dense=True), backend.stream, [*tensors, "y"]
    assert isinstance(stream, OpenCLStream)
    in_place = backend.engine.device.is_native_cpu

    def buffer_of(array: np.ndarray) -> Buffer:
        return stream.share(as_buffer(array)) if in_place else stream.upload(array)

    def shortcut(*given: Tensor) -> Tensor:
        environment.refuse_if_forked()
        x, state, *rest = map(as_numpy, given)
        arrays = [*map(np.ascontiguousarray, (x, state, *rest)), result := np.empty(x.shape, x.dtype)]
        buffers = dict(zip(names, map(buffer_of, arrays), strict=True)) | {PARAMETERS: prepared.parameters}
        try:
            with stream.lock:
                prepared.executable.run(stream, buffers)
            if not in_place:
                stream.download(buffers["y"], result)
                stream.download(buffers["state"], arrays[1])
        finally:
            stream.finish()  # Even an interrupt must not free memory under a running kernel.
        if arrays[1] is not state:
            state[...] = arrays[1]
        increment_version(given[1])
        return as_tensor(result)

    return shortcut


def _operator(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, name: str, values: list[float]) -> Any:
    update = _update_of(activations.parsed(name, tuple(values)), True)
    return update.run(x, state, weight) if bias is None else update.run(x, state, weight, bias)


_library = torch.library.Library("miopy", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    "causal_conv1d_update(Tensor x, Tensor(a!) state, Tensor weight, Tensor? bias, str activation, float[] parameters)"
    " -> Tensor"
)
_library.impl("causal_conv1d_update", _operator, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("miopy::causal_conv1d_update", lambda x, *_: x.new_empty(x.shape), lib=_library)
