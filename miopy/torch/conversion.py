"""convert: gives a model's modules classes that run on miopy, and leaves all else about them as it was."""

import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeGuard, TypeVar, cast

import torch
from torch import fx, nn
from torch.nn.utils import parametrize

from miopy import arguments
from miopy.errors import BadParameterError, MiopyWarning
from miopy.torch import compat, layers, routing
from miopy.torch.anticipation import anticipate
from miopy.torch.cache import ACTIVATED, FROZEN, clear_cache
from miopy.torch.callers import Callers
from miopy.torch.class_checks import asked_by_identity
from miopy.torch.fusion import blocks, call_sites, stock_modules
from miopy.torch.layers import MADE_FROM, stock_class

Model = TypeVar("Model", bound=nn.Module)

_PLAIN = (None, False, ())
_promises = itertools.count(1)


def convert(model: Model, *, fuse: bool = True, freeze: bool = False) -> Model:
    """Makes miopy run the model's convolutions, in place, and returns the model.

    Parameters, buffers, hooks and `state_dict` keys stay as they are. With `fuse`, in inference, a padding, a batch
    norm, a residual and an activation run in their convolution's kernel, and other norms with their activation.
    Those norms fuse in training too, and channels lie last inside where that is faster.

    Each call uses the weights as they then are. `freeze` is the caller's promise that they stay as they are until
    `convert` is called again, which spares reading or checking them.
    """
    fuse, freeze = arguments.flag("fuse", fuse), arguments.flag("freeze", freeze)
    modules, promise = list(revert(model).modules()), (next(_promises),)
    callers, convolving, kept = Callers(), set(), asked_by_identity(modules)
    for module in modules:
        if not _is_quantised(module) and not _is_scripted(module) and _convert_alone(module, callers, kept):
            convolving.add(id(module))
        if freeze:
            module.__dict__[FROZEN] = promise
    if any("Conv" in module.original_name for module in modules if _is_scripted(module)):
        warnings.warn("the model has scripted convolutions, which stay with PyTorch", MiopyWarning, stacklevel=2)
    anticipate(module for module in modules if isinstance(module, layers.Layer))
    if fuse:
        around = [module for module in modules if not convolving.isdisjoint(map(id, module.modules()))]
        _fuse(around + [module for module in modules if around and blocks.is_lone_norm(module)], kept)
    return model


def revert(model: Model) -> Model:
    """Gives a converted model's modules their own classes again, in place, and returns the model."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise BadParameterError(f"model is {type(model).__name__}; it must be a torch.nn.Module that is not scripted")
    for module in model.modules():
        attributes = module.__dict__
        for name in (FROZEN, ACTIVATED, "__module__"):
            attributes.pop(name, None)
        _retarget(module, routing.ORIGINALS)
        if isinstance(module, layers.Converted):
            clear_cache(module)
            _change_class(module, stock_class)
        routing.release(module)
    return model


def _convert_alone(module: nn.Module, callers: Callers, kept: set[str]) -> bool:
    """Tells whether it runs a convolution itself. `kept` names the classes that must stay."""
    is_graph, is_layer = _retarget(module, routing.STAND_INS), isinstance(module, tuple(layers.REPLACEMENTS))
    methods = () if isinstance(module, fx.GraphModule) else callers.methods(type(module))
    held = callers.attributes(module)
    if type(module).__name__ not in kept and (is_layer or (methods and _can_derive(module))):
        _change_class(module, lambda own: _class_for(own, False, methods))
    else:
        held += [name for name in dict.fromkeys(methods + ("forward",) * is_layer) if name not in module.__dict__]
    routing.hold(module, held)
    if is_layer:  # By this, torch.fx keeps PyTorch's layers whole in its graphs.
        module.__dict__["__module__"] = stock_class(type(module)).__module__
    return is_layer or is_graph or bool(methods or held)


def _retarget(module: nn.Module, targets: Mapping[Any, Any]) -> bool:
    """If it is made from a graph, as by torch.export or torch.fx."""
    graph = module.graph if isinstance(module, fx.GraphModule) else module.__dict__.get("graph")
    if not isinstance(graph, fx.Graph) or not routing.retarget(graph, targets):
        return False
    for each in (module, module.__dict__.get("graph_module")):
        if isinstance(each, fx.GraphModule):
            each.recompile()
    return True


def _fuse(modules: list[nn.Module], kept: set[str]) -> None:
    """As they would in eval mode. Inner blocks count too, since they can be called alone, or be given a hook."""
    modes = [(each, each.training) for module in modules[:1] for each in module.modules()]
    try:
        for module, _ in modes:
            module.training = False
        free = (module for module in modules if type(module).__name__ not in kept)
        fusing = [module for module in free if _can_be_block(module) and blocks.may_fuse(module)]
    finally:
        for module, mode in modes:
            module.training = mode
    for module in fusing:
        _change_class(module, lambda own: _class_for(stock_class(own), True, vars(own).get(MADE_FROM, _PLAIN)[2]))
    for module in modules:
        for name in call_sites.activated_children(module):
            if isinstance(child := module._modules.get(name), layers.Forward):
                child.__dict__[ACTIVATED] = name


def _is_scripted(module: nn.Module) -> TypeGuard[Any]:
    return isinstance(module, torch.jit.ScriptModule)


def _is_quantised(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.ao.")


def _change_class(module: nn.Module, change: Callable[[Any], type[nn.Module]]) -> None:
    own, called = type(module), stock_modules.called_method(module)
    if parametrize.is_parametrized(module):
        # Its class was made for it alone, and removing the parametrization goes back to that class's first base.
        module.__class__ = type(own.__name__, (change(own.__bases__[0]),), dict(vars(own)))
    else:
        module.__class__ = change(own)
    if called not in (None, "forward"):
        module.__dict__["forward"] = getattr(module, called)


@functools.cache
def _class_for(original: Any, fuses: bool, routed: tuple[str, ...]) -> type[nn.Module]:
    """A subclass of a layer keeps its own methods. miopy's come next, ahead of PyTorch's."""
    if original in layers.REPLACEMENTS or issubclass(original, layers.Converted):
        return layers.REPLACEMENTS.get(original) or cast(type[nn.Module], original)
    ours = next((ours for stock, ours in layers.REPLACEMENTS.items() if issubclass(original, stock)), layers.Converted)
    members: dict[str, Any] = {name: _routed(original, name) for name in routed}
    if fuses:
        members |= {name: _fusing(original, name, members.get(name)) for name in _forwards(original)}
    if ours is not layers.Converted and (later := getattr(original, "cls_to_become", None)):
        members["cls_to_become"] = _class_for(later, False, ())

    def reduce(self: Any, protocol: int) -> Any:
        return restore, (original, fuses, routed), self.__getstate__()

    # Libraries store these names with a model, and import its class by them when they load it.
    members |= {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"__reduce_ex__": reduce, MADE_FROM: (original, fuses, routed)}
    own = type(original)
    metaclass: Any = layers.EqualToStock if own is type else type("Metaclass", (own, layers.EqualToStock), {})
    made: type[nn.Module] = metaclass(original.__name__, (original, ours), members)
    return made


def _forwards(original: type[nn.Module]) -> list[str]:
    """Users call such methods as `forward_features` too, and some classes put one in the place of `forward`."""
    named = (name for name in dir(original) if name.startswith("forward_"))
    return ["forward", *(name for name in named if inspect.isfunction(inspect.getattr_static(original, name)))]


def _routed(original: type[nn.Module], name: str) -> Callable[..., Any]:
    @layers.standing_in
    @functools.wraps(getattr(original, name))
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with routing.Routing():
            return getattr(original, name)(self, *args, **kwargs)

    return method


def _fusing(original: type[nn.Module], name: str, routed: Callable[..., Any] | None) -> Callable[..., Any]:
    @layers.standing_in
    @functools.wraps(getattr(original, name))
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (found := blocks.program_for(self, name, args, kwargs)):
            return found[0](*found[1])
        return (routed or getattr(original, name))(self, *args, **kwargs)

    return forward


def restore(original: Any, fuses: bool | None = None, routed: tuple[str, ...] = ()) -> nn.Module:
    """A blank module of the converted class. Pickles name this function, since that class's name is another's."""
    if fuses is None:
        fuses = not issubclass(original, tuple(layers.REPLACEMENTS))
    converted = _class_for(original, fuses, tuple(name for name in routed if hasattr(original, name)))
    return converted.__new__(converted)


def _can_be_block(module: nn.Module) -> bool:
    """A layer can, if it has a `forward` of its own, which may pad."""
    kind = stock_class(type(module).__bases__[0] if parametrize.is_parametrized(module) else type(module))
    if issubclass(kind, layers.Converted) or not _can_derive(module):
        return False
    return not isinstance(module, layers.Layer) or not compat.is_pytorchs_own(kind.forward)


def _can_derive(module: nn.Module) -> bool:
    """Its class takes no interest in how it is copied, nor in its subclasses, unless to decorate their `forward`."""
    classes = map(stock_class, type(module).__mro__[parametrize.is_parametrized(module) : -1])
    for members in (vars(owner) for owner in classes if not owner.__module__.startswith("miopy.")):
        if not members.keys().isdisjoint(("__reduce__", "__reduce_ex__", "__deepcopy__")):
            return False
        if hook := members.get("__init_subclass__"):
            code = getattr(getattr(hook, "__func__", None), "__code__", None)
            if code is None or not {"super", "__init_subclass__", "forward", "functools", "wraps"} >= {*code.co_names}:
                return False
    return True
