"""Records what a module's `forward` does, as a graph, together with everything that the record depends on.

torch.fx alone would freeze a flag that later changes, or drop a side effect, without a word. Here the code runs on
stand-ins for its module, globals and builtins. They hand out only what can be recorded or checked again before each
call, and anything else ends the attempt. A child that cannot be followed stays in the graph as an ordinary call.
"""

import contextlib
import functools
import logging
import math
import operator
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any

import torch
from torch import Tensor, fx, nn

from miopy.torch import compat, routing
from miopy.torch.cache import FROZEN, ORIGINAL
from miopy.torch.fusion import confinement, forms, stand_ins, stock_modules
from miopy.torch.fusion.conditions import ABSENT, Attributes, Conditions
from miopy.torch.fusion.forms import Fact, UntraceableError
from miopy.torch.fusion.nodes import are_constants
from miopy.torch.fusion.stand_ins import is_constant

_HOOKS = ("_forward_hooks", "_backward_pre_hooks", "_backward_hooks", "_forward_pre_hooks")
# They read a variable of their closure, which is never set again.
_TUPLE_MAKERS = (nn.modules.utils._single, nn.modules.utils._pair, nn.modules.utils._triple)
_PAD = nn.functional.pad

_log = logging.getLogger("miopy")


class Trace(fx.proxy.GraphAppendingTracer):
    """Of a method's call with these arguments. The tensors among them are its inputs; the class Tensor stands for any.

    Objects enter the graph as placeholders ahead of its inputs, and `held` has their values.
    """

    def __init__(self, module: nn.Module, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        super().__init__(fx.Graph())
        self.conditions, self._root = Conditions(), module
        # The modules whose `forward` is running, and those that an ordinary call may have changed in mid-run.
        self._running, self._exposed = [id(module)], set[int]()
        self.ordinary_calls = 0
        self.held: dict[fx.Node, Any] = {}
        self._holders: dict[int, fx.Node] = {}
        # The nodes that read a module's tensor, and whether the user has promised that it stays.
        self.slots: dict[fx.Node, bool] = {}
        self._inputs = forms.Inputs()
        self._sources: dict[fx.Node, Fact] = {}
        # Each with what it stands for, so that `is` works on them.
        self._stand_ins: dict[int, tuple[Any, Any]] = {}
        # Why it is not complete; and whether real inputs might have taken it further.
        self.failure, self.lacked_inputs = "", False
        values, named = [*map(self._input, args)], {name: self._input(each) for name, each in kwargs.items()}
        try:
            for hooks in _HOOKS:
                if self.size(getattr(nn.modules.module, f"_global{hooks}")):
                    raise UntraceableError("a global hook must see every module")
            result = self.attribute(module, method)(*values, **named)
            if self.ordinary_calls and any(_may_be_refilled(each) for each in (*args, *kwargs.values())):
                raise UntraceableError("an untraced child could change the list that it was given")
            self.graph.output(self.create_arg(_without_lists(result)))
            for node in reversed(self.graph.nodes):
                if not node.users and forms.is_question(node):
                    self.graph.erase_node(node)
        except Exception as error:  # Whatever stopped the attempt, the module's own code still runs.
            self.failure = (
                str(error) if isinstance(error, UntraceableError) else f"it does more than compute ({error!r})"
            )
            _log.debug("%s is not traced, so only its children can fuse: %s", type(module).__name__, self.failure)
        del self._root, self._inputs, self._stand_ins, self._sources

    def _input(self, given: Any) -> Any:
        if type(given) in (tuple, list):
            return (tuple if type(given) is tuple else stand_ins.List)(map(self._input, given))
        if given is not Tensor and not isinstance(given, Tensor):
            return given
        value = self.create_proxy("placeholder", f"input{len(self._inputs)}", (), {})
        self._sources[value.node] = operator.itemgetter(len(self._inputs))
        self._inputs.append(given)
        return value

    @property
    def has_called_others(self) -> bool:
        """Whether code that is not traced runs before this point, and could have changed any object."""
        return self.ordinary_calls > 0

    def hold(self, value: object) -> fx.Proxy:
        if (node := self._holders.get(id(value))) is None:
            with self.graph.inserting_before(None):
                node = self._holders[id(value)] = self.graph.placeholder(f"held{len(self.held)}")
            self.held[node] = value
        return self.proxy(node)

    def forget_objects(self) -> None:
        self.held, self.slots, self.conditions = {}, {}, Conditions()

    def read(self, mapping: Mapping[str, Any], name: str) -> Any:
        value = mapping.get(name, ABSENT)
        if mapping is self._root.__dict__:
            self.conditions.own[name] = value
        else:
            self.conditions.entries[id(mapping), name] = (mapping, name, value)
        return value

    def size(self, container: Sized) -> int:
        self.conditions.sizes[id(container)] = (container, len(container))
        return len(container)

    def follow(self, mapping: Mapping[str, Any], name: str) -> Any:
        # A value that is refused becomes no condition, so that its changes cause no further attempts.
        stand_in = self.stand_in(mapping.get(name, ABSENT))
        self.read(mapping, name)
        return stand_in

    def settled(self, value: Any, view: Callable[[Any], Any] = lambda each: each) -> Any:
        """A view of something that follows from the forms of the inputs and weights. It becomes a condition."""
        is_guess = any(each is Tensor for each in self._inputs)
        self.lacked_inputs |= is_guess and isinstance(value, fx.Proxy) and value.node.op == "placeholder"
        fact = forms.fact_of(self.create_arg(value), self._sources)
        if is_guess:
            self.lacked_inputs = True
            raise UntraceableError("it depends on its inputs' forms")
        if not forms.is_known(answer := view(fact(self._inputs))):
            raise UntraceableError("it depends on the size or type of a value that does not exist yet")
        self.conditions.facts.append((fact, view, answer))
        return answer

    def to_bool(self, obj: fx.Proxy) -> bool:
        return bool(self.settled(obj, bool))

    def iter(self, obj: fx.Proxy) -> Iterator[Any]:
        return (obj[place] for place in range(self.settled(obj, len)))  # type: ignore[index]

    def class_of(self, value: fx.Proxy) -> type:
        if forms.is_question(value.node):
            kind: type = self.settled(value, type)
            return torch.Size if kind is tuple else kind
        form = forms.form_of(value.node, self._sources)
        if value.node in self.slots:  # A number may take the place of a module's tensor.
            self.conditions.facts.append((form, torch.is_tensor, True))
        return Tensor

    def with_fixed_class(self, module: nn.Module) -> nn.Module:
        if module is not self._root:
            self.conditions.classes[id(module)] = module, type(module)
        return module

    def attribute(self, module: nn.Module, name: str, after: type | None = None) -> Any:
        attributes, members = module.__dict__, self.members_with(module, name, after)
        is_exposed = id(module) in self._exposed
        if members is not None and (after or not (name in attributes and is_constant(members[name]))):
            if not after and self.read(attributes, name) is not ABSENT:
                raise UntraceableError(f"its {name} was replaced")
            if is_exposed and is_constant(members[name]):
                raise UntraceableError(f"{name} may be set by an earlier call")
            return self._member(module, members, name)
        for kind in () if after else (None, "_parameters", "_buffers", "_modules"):
            if name in (attributes[kind] if kind else attributes):
                if kind and type(module).__getattr__ is not nn.Module.__getattr__:
                    raise UntraceableError(f"its own __getattr__ gives {name}")
                if kind:
                    self.read(attributes, name)  # An entry put there would hide it.
                mapping = self.read(attributes, kind) if kind else attributes
                if isinstance(mapping[name], Tensor):
                    is_frozen = bool(kind) and self.read(attributes, FROZEN) is not ABSENT
                    return self._tensor(mapping, name, is_frozen, kind == "_parameters" or not is_exposed)
                if kind != "_modules" and name != "training" and is_exposed:
                    raise UntraceableError(f"{name} may be set by an earlier call")
                return self.follow(mapping, name)
        raise UntraceableError(f"it reads {name}")

    def has_attribute(self, module: nn.Module, name: str) -> bool:
        if id(module) in self._exposed or type(module).__getattr__ is not nn.Module.__getattr__:
            raise UntraceableError(f"it looks for {name}, which may come and go")
        classes = [_members_of(owner, id(owner)) for owner in type(self.with_fixed_class(module)).__mro__[:-1]]
        tables = [self.read(module.__dict__, kind) for kind in ("_parameters", "_buffers", "_modules")]
        if any(name in mapping for mapping in (module.__dict__, *tables, *classes)):
            self.attribute(module, name)  # Reading it makes its presence a condition.
            return True
        for mapping in (module.__dict__, *tables, *classes):
            self.read(mapping, name)
        return hasattr(object, name)

    def inherits(self, module: nn.Module, *names: str) -> bool:
        """Whether these methods are those that every module has."""
        members = (self.read(self.members_with(module, name) or {}, name) for name in names)
        is_own = any(self.read(module.__dict__, name) is not ABSENT for name in names)
        return not is_own and all(
            compat.is_pytorchs_own(each) and each.__module__ == nn.Module.__module__ for each in members
        )

    def _member(self, module: nn.Module, members: Mapping[str, Any], name: str) -> Any:
        member = members[name]
        if type(member) is property:
            self.read(members, name)
            if stock_modules.is_weight_normed(self, module, name):
                held = self.hold(weakref.ref(module))
                return self.create_proxy("call_function", stock_modules.normed_weight, (held, name), {})
            return self.stand_in(member.fget)(self.stand_in(module))
        value = self.follow(members, name)
        return types.MethodType(value, self.stand_in(module)) if isinstance(member, types.FunctionType) else value

    def members_with(self, module: nn.Module, name: str, after: type | None = None) -> Mapping[str, Any] | None:
        """Those of the class that defines the name, passing over miopy's own methods."""
        classes = type(self.with_fixed_class(module)).__mro__
        start = next(place + 1 for place, each in enumerate(classes) if each is after) if after else 0
        owners = [_members_of(owner, id(owner)) for owner in classes[start:]]
        for place, members in enumerate(owners):
            if name in members and not hasattr(members[name], ORIGINAL):
                for earlier in owners[:place]:  # Any of them may be given the name later.
                    self.read(earlier, name)
                return members
        return None

    def stand_in(self, value: Any) -> Any:
        if is_constant(value):
            return value
        if id(value) not in self._stand_ins:
            self._stand_ins[id(value)] = self._new_stand_in(value), value
        return self._stand_ins[id(value)][0]

    def _new_stand_in(self, value: Any) -> Any:
        if type(value) is list and is_constant(tuple(value)):
            self.conditions.lists.append((value, value.copy()))
            return stand_ins.List(value)
        if any(value is each for each in _TUPLE_MAKERS):
            return lambda given: value(stand_ins.constant(given))
        if isinstance(value, nn.Module):
            return stand_ins.Module(self, value)
        if isinstance(value, types.ModuleType):
            return stand_ins.Namespace(self, value)
        if isinstance(value, type):
            return value if value in (list, tuple) else stand_ins.Class(value)
        if id(value) in confinement.tensor_functions():
            if isinstance(value, types.FunctionType) and not confinement.is_unreplaced(value):
                raise UntraceableError(f"{value.__name__} was replaced")
            return functools.partial(self._record, value)
        if isinstance(value, types.BuiltinFunctionType) and value.__self__ is math:
            return value
        if isinstance(value, staticmethod) or routing.is_routed(value):
            return self.stand_in(value.__func__ if isinstance(value, staticmethod) else value.args[0])
        if isinstance(value, types.FunctionType):
            view: Any = Attributes(value)
            self.read(view, "__code__")  # A notebook's autoreload replaces it.
            return functools.partial(confinement.call, self, value)
        if value is torch.is_grad_enabled:
            self.conditions.facts.append((lambda _: value(), bool, value()))
            return value
        if hasattr(value, "__dict__") and not callable(value):
            return stand_ins.Settings(self, value)
        raise UntraceableError(f"it uses a {type(value).__name__}")

    def _record(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> fx.Proxy:
        if function is _PAD and len(args) > 1 and not are_constants({"pad": self.create_arg(args[1])}):
            with contextlib.suppress(UntraceableError):  # A convolution takes over only a constant padding.
                args = (args[0], self.settled(args[1]), *args[2:])
        return self.create_proxy("call_function", function, args, kwargs)

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        may_change = not _is_immutable((*args, *kwargs.values()))
        is_plain, last = self._is_plain(module), next(iter(reversed(self.graph.nodes)))
        if is_plain:
            self._running.append(id(module))
            try:
                calls, result = self.ordinary_calls, stock_modules.followed(self, module, args, kwargs)
                if self.ordinary_calls > calls + 1 and not may_change and confinement.holds_unknown((args, kwargs)):
                    raise UntraceableError("its own trace, which knows its inputs, may get further")
                return result
            except Exception:
                while (node := next(iter(reversed(self.graph.nodes)))) is not last:
                    self.graph.erase_node(node)
            finally:
                self._running.pop()
        if may_change:
            raise UntraceableError("a child could change a list that it is given")
        # Its code can set its own attributes, and a hook in it those of the model's own classes around it.
        self.ordinary_calls += 1
        self._exposed.update(map(id, module.modules()))
        if not all(map(self._is_plain, module.modules())):
            self._exposed.update(self._running)
            self._exposed.update(id(each) for each in self._root.modules() if not stock_modules.is_stock(each))
        return self.create_proxy("call_function", operator.call, (self.hold(module), *args), kwargs)

    def _is_plain(self, module: nn.Module) -> bool:
        """Whether calling it runs one of its class's methods, and nothing else but a weight norm."""
        attributes = module.__dict__
        hooks = sum(self.size(self.read(attributes, name)) for name in _HOOKS)
        hooks -= len(stock_modules.weight_norm_hooks(self, module)) if hooks else 0
        is_replaced = self.read(attributes, "forward") is not ABSENT and not stock_modules.called_method(module)
        is_compiled = self.read(attributes, "_compiled_call_impl") not in (ABSENT, None)
        call = self.read(self.members_with(module, "__call__") or {}, "__call__")
        return not (hooks or is_replaced or is_compiled) and call is compat.MODULE_CALLS[1]

    def _tensor(self, mapping: Mapping[str, Any], name: str, is_frozen: bool, keeps_form: bool) -> fx.Proxy:
        value = self.create_proxy("call_function", operator.getitem, (self.hold(mapping), name), {})
        self.slots[value.node] = is_frozen
        if keeps_form:
            self._sources[value.node] = lambda _: mapping[name]
        self.conditions.tensors.append((mapping, name))
        return value

    def create_arg(self, a: Any) -> Any:
        return super().create_arg(tuple(a) if type(a) is stand_ins.List else a)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return stand_ins.Value(node, self)


def _may_be_refilled(given: Any) -> bool:
    return type(given) is list and not is_constant(tuple(given))


def _is_immutable(given: Any) -> bool:
    return all(map(_is_immutable, given)) if type(given) is tuple else isinstance(given, fx.Proxy) or is_constant(given)


def _without_lists(result: Any) -> Any:
    if type(result) is stand_ins.List:
        raise UntraceableError("it returns a list that it did not make")
    for each in result.values() if type(result) is dict else result if isinstance(result, tuple | list) else ():
        _without_lists(each)
    if isinstance(result, dict) and type(result) is not dict:
        raise UntraceableError("it returns a dictionary of its own class")
    return result


@functools.lru_cache(maxsize=1024)
def _members_of(owner: type, _identity: int) -> Mapping[str, Any]:
    """One view for each class, so that all its instances share their conditions."""
    return vars(owner)
