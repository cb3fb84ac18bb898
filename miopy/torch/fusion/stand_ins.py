"""What traced code sees in the place of tensors, modules, classes, its globals and the builtins."""

import builtins
import dis
import functools
import math
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, fx, nn

from miopy.torch.fusion.forms import UntraceableError

if TYPE_CHECKING:
    from miopy.torch.fusion.tracing import Trace

_CONSTANTS = (types.NoneType, bool, int, float, str, torch.dtype, torch.device, torch.memory_format)
_CONTAINERS = (nn.Sequential, nn.ModuleList)
_IN_PLACE = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor", "lshift", "rshift")
_PLAIN_BUILTINS = ("all", "any", "enumerate", "len", "list", "range", "reversed", "sum", "tuple", "zip")


def is_constant(value: Any) -> bool:
    return all(map(is_constant, value)) if type(value) in (tuple, torch.Size) else type(value) in _CONSTANTS


def constant(value: Any) -> Any:
    if not is_constant(tuple(value) if type(value) is List else value):
        raise UntraceableError(f"it needs the value of a {type(value).__name__}")
    return value


class Value(fx.Proxy):
    tracer: "Trace"

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim"):
            return self.tracer.create_proxy("call_function", getattr, (self, name), {})
        # These are often tested with `is`, which no stand-in can notice, so they are settled at once.
        if name in ("dtype", "device"):
            return self.tracer.settled(self.tracer.create_proxy("call_function", getattr, (self, name), {}))
        if name in ("is_cuda", "is_cpu"):
            return self.device.type == name.removeprefix("is_")
        if name.startswith("_") or not callable(getattr(Tensor, name, None)):
            raise AttributeError(name)
        return lambda *args, **kwargs: self.tracer.create_proxy("call_method", name, (self, *args), kwargs)

    def __repr__(self, *_: str) -> str:
        frame = sys._getframe(1)
        if type(frame.f_globals) is Globals and "_assert" not in frame.f_code.co_names:  # That only takes a message.
            raise UntraceableError("it spells a tensor or a size out")
        return super().__repr__()

    __format__ = __repr__

    def __hash__(self) -> NoReturn:
        raise UntraceableError("it looks a size up in a set or a dictionary")

    def __len__(self) -> int:
        return int(self.tracer.settled(self, len))

    def __ceil__(self) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", math.ceil, (self,), {})

    def __floor__(self) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", math.floor, (self,), {})


def _in_place(function: Callable[..., Any]) -> Callable[[Value, Any], fx.Proxy]:
    # Wrapped, since torch.fx would write the operator itself as `x += y`, which rebinds x if it is a number.
    def apply(first: Any, second: Any) -> Any:
        return function(first, second)

    apply.__name__ = function.__name__
    return lambda value, other: value.tracer.create_proxy("call_function", apply, (value, other), {})


# torch.fx would record `x += y` as `x = x + y`, which other names for x would not see.
for _name in _IN_PLACE:
    setattr(Value, f"__i{_name}__", _in_place(getattr(operator, f"i{_name}")))


class List(tuple[Any, ...]):
    """A list from outside the trace. It cannot be changed, and must not pass for a tuple."""

    def __eq__(self, other: object) -> NoReturn:
        raise UntraceableError("a list is compared or extended")

    def __getitem__(self, index: Any) -> Any:
        return List(super().__getitem__(index)) if type(index) is slice else super().__getitem__(index)

    def __add__(self, other: Any) -> Any:
        return List(super().__add__(other))

    def __mul__(self, count: Any) -> Any:
        return List(super().__mul__(count))

    __ne__ = __iadd__ = __imul__ = __eq__
    __hash__ = None  # type: ignore[assignment]


class _Hiding:
    """Traced code must not take a stand-in's own `__class__` or `__dict__` for those of what it stands for."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__") and type(sys._getframe(1).f_globals) is Globals:
            raise UntraceableError(f"it reads {name}")
        return super().__getattribute__(name)


class Class(_Hiding):
    """It can be named in `isinstance` and `super`. Only Python's numbers and strings can be made."""

    def __init__(self, kind: type) -> None:
        self._miopy_kind = kind

    def __call__(self, *given: Any) -> Any:
        if self._miopy_kind is int and len(given) == 1 and type(given[0]) is Value:
            return given[0].tracer.create_proxy("call_function", int, given, {})
        if self._miopy_kind not in (bool, int, float, str) or not is_constant(given):
            raise UntraceableError(f"it makes a {self._miopy_kind.__name__}")
        return self._miopy_kind(*given)


class Module(_Hiding):
    def __init__(self, trace: "Trace", module: nn.Module, after: type | None = None) -> None:
        """With `after`, it is what `super` gives in a method of that class."""
        self.__trace, self._miopy_module, self.__after = trace, module, after

    def __getattr__(self, name: str) -> Any:
        trace, module = self.__trace, self._miopy_module
        if name in ("children", "named_children") and trace.inherits(module, "children", "named_children"):
            return functools.partial(self.__distinct_children, name == "named_children")
        return trace.attribute(module, name, self.__after)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__trace.call(self._miopy_module, args, kwargs)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__children("__iter__"))

    def __len__(self) -> int:
        return len(self.__children("__len__"))

    def __getitem__(self, index: Any) -> Any:
        children = self.__children("__getitem__")
        if type(index) is not slice:
            return children[operator.index(index)]
        constant((index.start, index.stop, index.step))
        return _Slice(children[index])

    def __bool__(self) -> bool:
        return not hasattr(self._miopy_module, "__len__") or len(self) > 0

    def __eq__(self, other: object) -> NoReturn:
        raise UntraceableError("modules are compared")

    def __children(self, method: str) -> list[Any]:
        if not any(getattr(type(self._miopy_module), method, None) is getattr(stock, method) for stock in _CONTAINERS):
            raise UntraceableError(f"it calls {method} of a {type(self._miopy_module).__name__}")
        return [*self.__by_name().values()]

    def __distinct_children(self, with_names: bool) -> Iterator[Any]:
        distinct: dict[int, tuple[str, Any]] = {}
        for name, child in self.__by_name().items():
            distinct.setdefault(id(child), (name, child))
        pairs = [pair for pair in distinct.values() if pair[1] is not None]
        return iter(pairs if with_names else [each for _, each in pairs])

    def __by_name(self) -> dict[str, Any]:
        trace = self.__trace
        children = trace.read(self._miopy_module.__dict__, "_modules")
        trace.conditions.orders.append((children, list(children)))
        return {name: trace.stand_in(trace.read(children, name)) for name in children}


class _Slice(_Hiding):
    """Some of a container's children, to be run through."""

    def __init__(self, children: list[Any]) -> None:
        self.__children = children

    def __iter__(self) -> Iterator[Any]:
        return iter(self.__children)

    def __len__(self) -> int:
        return len(self.__children)


class _Methods(_Hiding):
    """A module's class, for reading its members."""

    def __init__(self, trace: "Trace", module: nn.Module) -> None:
        self.__trace, self.__module = trace, module

    def __getattr__(self, name: str) -> Any:
        return self.__trace.follow(self.__trace.members_with(self.__module, name) or {}, name)


class Settings(_Hiding):
    """Any other object, such as a model's configuration. Only the constants that it holds itself can be read."""

    def __init__(self, trace: "Trace", held: object) -> None:
        self.__trace, self.__held = trace, held

    def __getattr__(self, name: str) -> Any:
        value = vars(self.__held).get(name, self)
        if self.__trace.has_called_others or not is_constant(value) or getattr(self.__held, name) is not value:
            raise UntraceableError(f"it reads {name} of a {type(self.__held).__name__}")
        self.__trace.conditions.facts.append((lambda _, held=self.__held: getattr(held, name), repr, repr(value)))
        return value

    def __eq__(self, *_: object) -> NoReturn:
        raise UntraceableError(f"it uses a {type(self.__held).__name__}")

    __bool__ = __hash__ = __repr__ = __call__ = __eq__


class Namespace(_Hiding):
    def __init__(self, trace: "Trace", module: types.ModuleType) -> None:
        self.__trace, self.__names = trace, vars(module)

    def __getattr__(self, name: str) -> Any:
        return self.__trace.follow(self.__names, name)


class Globals(dict[str, Any]):
    def __init__(self, trace: "Trace", names: dict[str, Any], owner: type | None) -> None:
        """`owner` is the class that the function was written in."""
        super().__init__(__builtins__={})
        self._trace, self._names, self._owner = trace, names, owner

    def __missing__(self, name: str) -> Any:
        if name in self._names:
            if self._trace.has_called_others and (is_constant(value := self._names[name]) or type(value) is list):
                raise UntraceableError(f"{name} may be set by an earlier call")
            return self._trace.follow(self._names, name)
        if name in _PLAIN_BUILTINS:
            return getattr(builtins, name)
        if name in ("abs", "max", "min", "pow"):
            return lambda *given: self._arithmetic(getattr(builtins, name), given)
        if name in ("bool", "dict", "float", "int", "str"):
            return self._trace.stand_in(getattr(builtins, name))
        if name in ("getattr", "hasattr", "isinstance", "super", "type"):
            return getattr(self, f"_{name}")
        raise UntraceableError(f"it uses {name}")

    def _arithmetic(self, function: Callable[..., Any], given: tuple[Any, ...]) -> Any:
        is_symbolic = any(isinstance(each, Value) for each in given)
        return self._trace.create_proxy("call_function", function, given, {}) if is_symbolic else function(*given)

    def _getattr(self, module: Any, name: Any, *default: Any) -> Any:
        return module.__getattr__(name) if self._hasattr(module, name) or not default else default[0]

    def _hasattr(self, module: Any, name: Any) -> bool:
        if type(module) is not Module:
            raise UntraceableError("it looks for an attribute of something else than a module")
        return self._trace.has_attribute(module._miopy_module, constant(name))

    def _type(self, module: Any) -> "_Methods":
        frame = sys._getframe(1)
        after = next(step for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti)
        if type(module) is not Module or after.opname != "LOAD_ATTR":  # No stand-in could notice an `is`.
            raise UntraceableError("it uses type")
        return _Methods(self._trace, module._miopy_module)

    def _super(self, owner: Any = None, module: Any = None) -> Module:
        if owner is None:
            frame = sys._getframe(1)
            module = frame.f_locals[frame.f_code.co_varnames[0]]
        after: Any = self._owner if owner is None else owner._miopy_kind
        if type(module) is not Module or after is None:
            raise UntraceableError("it uses super outside a module's method")
        return Module(self._trace, module._miopy_module, after)

    def _isinstance(self, value: Any, given: Any) -> bool:
        named = given if type(given) is tuple else (given,)
        classes = tuple(each._miopy_kind if type(each) is Class else each for each in named)
        if type(value) is Module:
            return isinstance(self._trace.with_fixed_class(value._miopy_module), classes)
        if type(value) in (tuple, list, List):
            return isinstance(() if type(value) is tuple else [], classes)
        if type(value) is not Value:
            return isinstance(constant(value), classes)
        if any(each is not Tensor and issubclass(each, Tensor) for each in classes):
            raise UntraceableError("it asks for a tensor's class")
        return issubclass(self._trace.class_of(value), classes)
