"""Sends calls of PyTorch's own convolution functions to miopy: in a stretch of code, or in a torch.fx graph."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from miopy.errors import BadParameterError
from miopy.torch import compat
from miopy.torch.functional import convolve

_FORWARD = {"input": None, "weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_TRANSPOSED = dict(list(_FORWARD.items())[:5]) | {"output_padding": 0, "groups": 1, "dilation": 1}
_GENERAL = (*list(_FORWARD)[:6], "transposed", "output_padding", "groups")
_REPLICATE, _PREPARE_SCRIPT = "_replicate_for_data_parallel", "__prepare_scriptable__"
NAMES = [f"{name}{rank}d" for name in ("conv", "conv_transpose") for rank in (1, 2, 3)]
# Each with its rank, and its parameters in order with their defaults.
FUNCTIONS: dict[Any, tuple[int, dict[str, Any]]] = {
    getattr(torch, name): (int(name[-2]), _TRANSPOSED if "transpose" in name else _FORWARD) for name in NAMES
}


def named(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
    """The arguments of `convolve` for a call of one of the six functions; None if they are not the function's."""
    rank, defaults = FUNCTIONS[function]
    given = dict(zip(defaults, args, strict=False))
    if len(args) > len(given) or not kwargs.keys() <= defaults.keys() - given.keys():
        return None
    return {"rank": rank, **defaults, **given, **kwargs}


def _on_miopy(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if function in FUNCTIONS:
        given = named(function, args, kwargs)
    else:
        given = dict(zip(_GENERAL, args, strict=False)) | dict(kwargs)
        given |= {"rank": given["weight"].dim() - 2} | ({} if given.pop("transposed") else {"output_padding": None})
    if given is None or given["rank"] not in (1, 2, 3):
        return function(*args, **kwargs)
    for name in ("stride", "padding", "dilation", "output_padding"):  # PyTorch takes a list of one for all axes.
        if isinstance(given.get(name), list | tuple):
            given[name] = tuple(given[name]) * (given["rank"] if len(given[name]) == 1 else 1)
    return convolve(**given, for_stock=True)


def _stand_in(name: str, function: Any) -> Callable[..., Any]:
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        # An unpickled graph is traced again from its code, and must come out the same.
        if proxies := [each for each in (*args, *kwargs.values()) if isinstance(each, fx.Proxy)]:
            return proxies[0].tracer.create_proxy("call_function", stand_in, args, kwargs)
        return _on_miopy(function, args, kwargs)

    stand_in.__name__ = stand_in.__qualname__ = name
    globals()[name] = stand_in  # Pickles of converted graphs name it.
    return stand_in


def _spellings(name: str) -> dict[str, Any]:
    packet = getattr(torch.ops.aten, name)
    overloads = {
        f"aten_{name}_{each}": getattr(packet, each) for each in ("default", "padding") if each in packet.overloads()
    }
    return {f"torch_{name}": getattr(torch, name), f"aten_{name}": packet, **overloads}


# By every spelling of every convolution: a function that takes the same arguments.
STAND_INS: dict[Any, Callable[..., Any]] = {
    target: _stand_in(spelling, getattr(torch, name))
    for name in (*NAMES, "convolution")
    for spelling, target in _spellings(name).items()
}
ORIGINALS = {stand_in: target for target, stand_in in STAND_INS.items()}


class Routing(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._outer_checkpoint = _checkpoint()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in STAND_INS or is_overridden():
            return func(*args, **kwargs or {})
        # A checkpoint that began within this stretch is recomputed outside it, and must save the same tensors then.
        if (frame := _checkpoint()) and frame is not self._outer_checkpoint and not is_routed(frame.recompute_fn):
            frame.recompute_fn = functools.partial(call, frame.recompute_fn)
        return STAND_INS[func](*args, **kwargs or {})


def _checkpoint() -> Any:
    return None if torch.compiler.is_compiling() else compat.checkpoint_frame()


def is_overridden() -> bool:
    """Whether a user's own function mode is at work. It may change what PyTorch's functions do, so must see them."""
    return compat.is_eager() and compat.has_function_modes(Routing)


def call(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with Routing():
        return method(*args, **kwargs)


def is_routed(value: Any) -> bool:
    return type(value) is functools.partial and value.func is call


def hold(module: nn.Module, names: Sequence[str]) -> None:
    """Routes those of its functions and methods, by attributes of its own."""
    attributes = module.__dict__
    if methods := tuple(name for name in names if name not in attributes):
        attributes[_REPLICATE] = functools.partial(_replica, module, methods)
    for name in names:
        attributes[name] = functools.partial(call, getattr(module, name))
        attributes[_PREPARE_SCRIPT] = refuse_scripting


def release(module: nn.Module) -> None:
    attributes = module.__dict__
    if getattr(attributes.get(_REPLICATE), "func", None) is _replica:
        del attributes[_REPLICATE]
    if attributes.get(_PREPARE_SCRIPT) is refuse_scripting:
        del attributes[_PREPARE_SCRIPT]
    for name in [name for name, each in attributes.items() if is_routed(each)]:
        attributes[name] = inner = attributes[name].args[0]
        if isinstance(inner, MethodType) and inner.__func__ is getattr(type(module), name, None):
            del attributes[name]


def refuse_scripting() -> NoReturn:
    raise BadParameterError("torch.jit.script cannot compile a converted model; call miopy.torch.revert(model) first")


def _replica(module: nn.Module, methods: tuple[str, ...]) -> nn.Module:
    """DataParallel copies a module's attributes, among which these methods are bound to the original."""
    replica: nn.Module = getattr(type(module), _REPLICATE)(module)
    still_routed = [name for name in methods if is_routed(replica.__dict__.get(name))]
    for name in (*still_routed, _REPLICATE):
        replica.__dict__.pop(name, None)
    hold(replica, still_routed)
    return replica


def retarget(graph: fx.Graph, targets: Mapping[Any, Any]) -> bool:
    """With STAND_INS or ORIGINALS. Tells whether anything changed."""
    nodes = [node for node in graph.nodes if node.op == "call_function" and node.target in targets]
    for node in nodes:
        node.target = targets[node.target]
    return bool(nodes)
