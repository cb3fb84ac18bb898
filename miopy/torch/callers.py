"""Finds the code in a model that calls PyTorch's convolution functions itself, by reading it.

Only that code then runs under `routing`, which would slow every other call of PyTorch's a little.
"""

import contextlib
import dis
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from miopy.torch import compat, routing

_NAMES = frozenset((*routing.NAMES, "convolution"))
_NAMESPACES = ("torch", "functional", "F", "aten")
_OWN = (torch, nn, nn.functional)
_TARGETS = frozenset(map(id, routing.STAND_INS))
# How many helpers may lie between a method and the convolution.
_DEPTH = 4
_FUNCTIONS = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial)
# A table of functions by rank is small. Anything larger is some other registry.
_LARGEST_TABLE = 8
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


class Callers:
    """It remembers what it has read, and so serves for one conversion."""

    def __init__(self) -> None:
        self._functions: dict[tuple[types.FunctionType, int], bool] = {}
        self._classes: dict[type, tuple[str, ...]] = {}

    def methods(self, kind: type) -> tuple[str, ...]:
        """Those that call one, other than through another method or a module."""
        if kind not in self._classes:
            owners = [owner for owner in kind.__mro__[:-1] if not owner.__module__.startswith(("torch.", "miopy."))]
            members = [
                (name, each) for owner in owners for name, each in vars(owner).items() if not name.startswith("__")
            ]
            found = {name for name, each in members if self._reaches(each, _DEPTH)}
            # What is no plain method cannot be wrapped as one, so the methods that name it are.
            indirect = found.intersection(name for name, each in members if not isinstance(each, types.FunctionType))
            for name, each in members if indirect else ():
                if isinstance(each, types.FunctionType) and not indirect.isdisjoint(each.__code__.co_names):
                    found.add(name)
            self._classes[kind] = tuple(sorted(found - indirect))
        return self._classes[kind]

    def attributes(self, module: nn.Module) -> list[str]:
        """The names of the functions that it holds itself, and that are or call one."""
        held = vars(module)
        names = [name for name in held.keys() - _MODULE_ATTRIBUTES if isinstance(held[name], _FUNCTIONS)]
        return [name for name in names if self._reaches(held[name], _DEPTH)]

    def _reaches(self, value: Any, depth: int) -> bool:
        kind = type(value)
        if id(value) in _TARGETS:
            return True
        if kind in (types.MethodType, staticmethod, classmethod, functools.partial):
            return self._reaches(value.func if kind is functools.partial else value.__func__, depth)
        if kind in (dict, list, tuple) and len(value) <= _LARGEST_TABLE:
            return any(id(each) in _TARGETS for each in (value.values() if kind is dict else value))
        if issubclass(kind, type) and issubclass(value, torch.autograd.Function):
            return self._reaches(value.forward, depth)
        if kind is not types.FunctionType:  # A function may have been wrapped in an object.
            is_object = callable(value) and not issubclass(kind, type) and depth >= 0
            method = (
                inspect.getattr_static(kind, "forward" if isinstance(value, nn.Module) else "__call__", None)
                if is_object
                else None
            )
            return type(method) in (types.FunctionType, staticmethod) and self._reaches(method, depth - 1)
        if depth < 0 or is_beyond_suspicion(value):
            return False
        if (value, depth) not in self._functions:
            self._functions[value, depth] = False
            self._functions[value, depth] = self._function_reaches(value, depth)
        return self._functions[value, depth]

    def _function_reaches(self, function: types.FunctionType, depth: int) -> bool:
        codes = [*nested_codes(function.__code__)]
        if any(map(_names_one, codes)):
            return True
        # A decorator keeps what it wraps in its closure.
        held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):
                held.append(cell.cell_contents)
        names = {name for code in codes for name in code.co_names}
        used = [function.__globals__[name] for name in names if name in function.__globals__]
        if "getattr" in names and ("functional" in names or any(each is nn.functional for each in used)):
            texts = (each for code in codes for each in code.co_consts if isinstance(each, str))
            if any(each.startswith("conv") for each in texts):
                return True
        for each in [each for each in (*held, *used) if isinstance(each, types.ModuleType) and each not in _OWN]:
            used += [vars(each)[name] for name in names if name in vars(each)]
        return any(self._reaches(each, depth) for each in held) or any(self._reaches(each, depth - 1) for each in used)


def is_beyond_suspicion(function: types.FunctionType) -> bool:
    """PyTorch's decorators, such as no_grad, are read for what they wrap."""
    package = (function.__globals__.get("__name__") or "").partition(".")[0]
    is_library = package == "miopy" or package in sys.stdlib_module_names or compat.is_pytorchs_own(function)
    return is_library and not hasattr(function, "__wrapped__")


def nested_codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from nested_codes(each)


def _names_one(code: types.CodeType) -> bool:
    """Layers are often called `self.conv1d` or `block.convolution`, and do not count."""
    return not _NAMES.isdisjoint(code.co_names) and any(
        step.opname == "IMPORT_FROM" or before.opname == "LOAD_GLOBAL" or before.argval in _NAMESPACES
        for before, step in itertools.pairwise(dis.get_instructions(code))
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM") and step.argval in _NAMES
    )
