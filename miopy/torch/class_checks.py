"""Finds the classes that a model's code asks for as in `type(layer) is Block`, which no subclass could pass for."""

import dis
import inspect
import itertools
import types
from collections.abc import Iterator
from typing import Any

from torch import nn

from miopy.torch.callers import is_beyond_suspicion, nested_codes


def asked_by_identity(modules: list[nn.Module]) -> set[str]:
    """Their names. The question may stand in a `forward`, or in the methods and functions that it names."""
    asked = {kind: [*_asked_by(kind)] for kind in dict.fromkeys(map(type, modules))}
    found = set()
    for module in modules:
        for name, outer_names in asked[type(module)]:
            aliased = (outer_names.get(name), inspect.getattr_static(module, name, None))
            found |= {name, *(each.__name__ for each in aliased if isinstance(each, type))}
    return found


def _asked_by(kind: type) -> Iterator[tuple[str, dict[str, object]]]:
    """The last name before each `is`, with the globals of its function."""
    members, reached = [vars(owner) for owner in kind.__mro__], set()
    ahead = [each["forward"] for each in members if "forward" in each]
    while ahead:
        function: Any = ahead.pop()
        if type(function) in (types.FunctionType, staticmethod, classmethod):
            function = inspect.unwrap(function)
        if type(function) is not types.FunctionType or function in reached or is_beyond_suspicion(function):
            continue
        reached.add(function)
        for code in nested_codes(function.__code__):
            ahead += [each[name] for each in (function.__globals__, *members) for name in code.co_names if name in each]
            if "type" in code.co_names or "__class__" in code.co_names:
                for before, step in itertools.pairwise(dis.get_instructions(code)):
                    if step.opname == "IS_OP" and isinstance(before.argval, str):
                        yield before.argval, function.__globals__
