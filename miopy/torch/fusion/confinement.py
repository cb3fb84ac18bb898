"""Copies of Python functions that can reach nothing but a trace's stand-ins."""

import dis
import functools
import itertools
import operator
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import fx, nn

from miopy.torch import compat
from miopy.torch.fusion import stand_ins
from miopy.torch.fusion.conditions import Cell
from miopy.torch.fusion.forms import UntraceableError

if TYPE_CHECKING:
    from miopy.torch.fusion.tracing import Trace

_SIDE_EFFECTS = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "IMPORT_NAME", "PUSH_EXC_INFO"}


def call(trace: "Trace", function: types.FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    """An untraced child may give None, or the very tensor that it was given. No stand-in can notice an `is`."""
    calls = trace.ordinary_calls
    result = _confined(trace, function)(*args, **kwargs)
    tests_parameters, tests_others = _identity_tests(function.__code__)
    is_given_one = holds_unknown((args, kwargs))
    if (tests_others and trace.ordinary_calls > calls) or (is_given_one and (tests_parameters or tests_others)):
        raise UntraceableError(f"{function.__qualname__} may ask whether an untraced child gave None")
    return result


def holds_unknown(given: Any) -> bool:
    """Whether the result of an untraced child is among these."""
    values: list[Any] = []
    fx.node.map_aggregate(given, values.append)
    return any(type(each) is stand_ins.Value and _may_be_anything(each.node) for each in values)


def _may_be_anything(node: Any) -> bool:
    return node.target is operator.call or (node.target is operator.getitem and _may_be_anything(node.args[0]))


@functools.lru_cache(maxsize=4096)
def _identity_tests(code: types.CodeType) -> tuple[bool, bool]:
    """Whether it uses `is` on a parameter as it was given, and on anything else but an attribute."""
    steps = [each for each in dis.get_instructions(code) if each.opname not in ("LOAD_CONST", "EXTENDED_ARG")]
    stored = {each.argval for each in steps if each.opname.startswith("STORE_")}
    given = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - stored
    are_parameters = {
        step.opname.endswith("_NONE") and before.opname.startswith("LOAD_FAST") and before.argval in given
        for before, step in itertools.pairwise(steps)
        if (step.opname == "IS_OP" or step.opname.endswith("_NONE")) and before.opname != "LOAD_ATTR"
    }
    is_nested = any(any(_identity_tests(each)) for each in code.co_consts if isinstance(each, types.CodeType))
    return True in are_parameters, False in are_parameters or is_nested


@functools.lru_cache(maxsize=4096)
def _compares_own_variables(code: types.CodeType) -> bool:
    """Whether it uses `is` on two variables, one of which it has set."""
    steps = [*dis.get_instructions(code)]
    stored = {each.argval for each in steps if each.opname == "STORE_FAST"}
    return any(
        test.opname == "IS_OP"
        and first.opname == second.opname == "LOAD_FAST"
        and {first.argval, second.argval} & stored
        for first, second, test in zip(steps, steps[1:], steps[2:], strict=False)
    )


def _confined(trace: "Trace", function: types.FunctionType) -> Callable[..., Any]:
    code = function.__code__
    if _has_side_effects(code, code.co_freevars):
        raise UntraceableError(f"{function.__qualname__} has side effects, or enters a context")
    if _compares_own_variables(code):
        raise UntraceableError(f"{function.__qualname__} may ask whether a call gave back the tensor that it took")
    closure = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    owner = closure["__class__"].cell_contents if "__class__" in closure else None
    names, cells = (
        stand_ins.Globals(trace, function.__globals__, owner),
        tuple(_cell(trace, each) for each in closure.values()),
    )
    copy = types.FunctionType(code, names, None, tuple(map(trace.stand_in, function.__defaults__ or ())), cells)
    copy.__kwdefaults__ = {name: trace.stand_in(each) for name, each in (function.__kwdefaults__ or {}).items()}
    return copy


def _cell(trace: "Trace", cell: types.CellType) -> types.CellType:
    """Only what decorators and imports leave there is taken from a closure. Reading any other variable fails."""
    if not isinstance(cell.cell_contents, (type, types.ModuleType, types.FunctionType)):
        return types.CellType()
    view: Any = Cell(cell)
    return types.CellType(trace.follow(view, ""))


@functools.lru_cache(maxsize=4096)
def _has_side_effects(code: types.CodeType, outer_names: tuple[str, ...]) -> bool:
    """Also true if it handles exceptions or enters a context, which a graph cannot say."""
    return any(
        step.opname in _SIDE_EFFECTS or (step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in outer_names)
        for step in dis.get_instructions(code)
    ) or any(_has_side_effects(each, outer_names) for each in code.co_consts if isinstance(each, types.CodeType))


def is_unreplaced(function: types.FunctionType) -> bool:
    """Whether it is PyTorch's own, and still goes by its name. A replacement may have copied that name."""
    named = getattr(sys.modules.get(function.__module__), function.__name__, function)
    return compat.is_pytorchs_own(function) and named is function


# Taken now, since one may happen to be replaced when PyTorch lists them.
_FUNCTIONAL = [each for each in vars(nn.functional).values() if isinstance(each, types.FunctionType)]


@functools.cache
def tensor_functions() -> frozenset[int]:
    groups = torch.overrides.get_overridable_functions()
    functions = (
        function for owner, group in groups.items() if isinstance(owner, types.ModuleType) for function in group
    )
    early = (each for each in _FUNCTIONAL if "handle_torch_function" in each.__code__.co_names)
    return frozenset(map(id, (*functions, *early, torch._assert, nn.functional.hardswish, nn.functional.hardsigmoid)))
