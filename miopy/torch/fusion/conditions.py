"""What must still be so for a trace to stand for its module."""

import functools
import itertools
import operator
import types
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any

from torch import nn

from miopy.torch.fusion.forms import Inputs

ABSENT = object()


class Cell:
    """A closure's variable, read as a mapping's entry is."""

    def __init__(self, cell: types.CellType) -> None:
        self.get = lambda *_: cell.cell_contents


class Attributes:
    """An object's attributes, read as a mapping's entries are."""

    def __init__(self, owner: object) -> None:
        self.get = functools.partial(getattr, owner)


class Conditions:
    """Filled while tracing, and checked before every call."""

    def __init__(self) -> None:
        # The module's own attributes are kept apart, since holding its dictionary would make a cycle.
        self.own: dict[str, object] = {}
        self.entries: dict[tuple[int, str], tuple[Mapping[str, Any], str, object]] = {}
        self.sizes: dict[int, tuple[Sized, int]] = {}
        self.classes: dict[int, tuple[nn.Module, type]] = {}
        # Lists, each with a copy.
        self.lists: list[tuple[list[Any], list[Any]]] = []
        # Tables of children that were run through, each with its names in order.
        self.orders: list[tuple[Mapping[str, Any], list[str]]] = []
        # These may hold any tensor.
        self.tensors: list[tuple[Mapping[str, Any], str]] = []
        # Each is a function of the inputs' forms, a view of its value, and what that must give.
        self.facts: list[tuple[Callable[..., Any], Callable[[Any], Any], Any]] = []

    def fit(self, inputs: Sequence[Any]) -> bool:
        if not self.facts:
            return True
        try:
            inputs = Inputs(inputs)
            return all(view(fact(inputs)) == answer for fact, view, answer in self.facts)
        except Exception:  # As for an axis that these inputs lack.
            return False

    def hold(self, module: nn.Module) -> bool:
        # A large model has thousands, so no line of Python runs for each.
        getters, names, values, containers, sizes, modules, classes, tables, orders, *tensors = self._columns
        absent, nothing = itertools.repeat(ABSENT), itertools.repeat(None)
        return (
            all(map(operator.is_, map(module.__dict__.get, self.own, absent), self.own.values()))
            and all(map(operator.is_, map(operator.call, getters, names, absent), values))
            and [*map(len, containers)] == sizes
            and all(map(operator.is_, map(type, modules), classes))
            and all(itertools.starmap(operator.eq, self.lists))
            and all(map(operator.eq, map(list, tables), orders))
            and all(map(operator.is_not, map(operator.call, *tensors), nothing))
        )

    @functools.cached_property
    def _columns(self) -> tuple[list[Any], ...]:
        entries, sizes = self.entries.values(), self.sizes.values()
        return (
            [mapping.get for mapping, _, _ in entries],
            [name for _, name, _ in entries],
            [value for _, _, value in entries],
            [container for container, _ in sizes],
            [size for _, size in sizes],
            [module for module, _ in self.classes.values()],
            [kind for _, kind in self.classes.values()],
            [table for table, _ in self.orders],
            [order for _, order in self.orders],
            [mapping.get for mapping, _ in self.tensors],
            [name for _, name in self.tensors],
        )
