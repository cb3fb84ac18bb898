"""A match's calls one by one, apart from its graph, for tensors that do not suit its kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import fx

from miopy.torch import routing
from miopy.torch.fusion.match import Match
from miopy.torch.live import getter


def function_of(node: fx.Node) -> Callable[..., Any]:
    """The node's call, as a function of its `all_input_nodes`."""
    target, operands, inner = routing.STAND_INS.get(node.target, node.target), node.all_input_nodes, set[fx.Node]()

    def method(first: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(first, str(target))(*args, **kwargs)

    function = method if isinstance(target, str) else target
    rest, kwargs = node.args[len(operands) :], dict(node.kwargs)
    fx.node.map_arg((rest, kwargs), inner.add)
    if not inner and [*node.args[: len(operands)]] == operands:
        return (lambda *values: function(*values, *rest, **kwargs)) if rest or kwargs else function
    spelled = fx.node.map_arg((node.args, node.kwargs), lambda each: _Value(operands.index(each)))  # type: ignore[arg-type, return-value]

    def call(*values: Any) -> Any:
        args, named = ([*map(partial(_resolved, values), each)] for each in (spelled[0], spelled[1].values()))
        return function(*args, **dict(zip(spelled[1], named, strict=True)))

    return call


@dataclass(frozen=True)
class _Value:
    place: int


def _resolved(values: Sequence[Any], given: Any) -> Any:
    if type(given) is _Value:
        return values[given.place]
    is_sequence = type(given) is tuple or isinstance(given, list)
    return type(given)(_resolved(values, each) for each in given) if is_sequence else given


class Call:
    """One of PyTorch's calls, as a link of a chain."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def run(self, *tensors: Any) -> Any:
        return self._function(*tensors)

    def shortcut_for(self, *tensors: Any) -> Callable[..., Any]:
        return self._function


class AsWritten:
    """Values are numbered: the operands, then each call's result. `head` runs the match up to its addition."""

    def __init__(self, match: Match, head: Callable[..., Any] | None) -> None:
        places = {node: place for place, node in enumerate(match.operands.values())}
        self._calls: list[tuple[Callable[..., Any], Callable[..., Any]]] = []
        before, count = match.before_addition if head else None, len(match.operands)
        if before and head:
            self._calls.append((head, getter([places[node] for node in before.operands.values()])))
            places[before.result] = count
        for node in match.nodes[len(before.nodes) if before else 0 :]:
            places[node] = count + len(self._calls)
            self._calls.append((function_of(node), getter([places[each] for each in node.all_input_nodes])))

    def __call__(self, *operands: Any) -> Any:
        values = list(operands)
        for function, read in self._calls:
            values.append(function(*read(values)))
        return values[-1]


def replace_by_calls(graph: fx.Graph, calls: list[tuple[Match, Callable[..., Any]]]) -> list[fx.Node]:
    """Each new node's arguments are its match's operands."""
    made = []
    for match, function in calls:
        with graph.inserting_before(match.anchor):
            made.append(graph.call_function(function, tuple(match.operands.values())))
    for node, (match, _) in zip(made, calls, strict=True):
        node.meta = dict(match.result.meta)
        match.result.replace_all_uses_with(node)
    for match, _ in calls:
        for node in reversed(match.nodes):
            graph.erase_node(node)
    return made
