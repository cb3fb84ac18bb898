"""A step's nodes in a graph, and the rules by which it may take over another."""

from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from miopy.torch.fusion import norm_patterns
from miopy.torch.fusion.nodes import (
    are_nodes,
    is_call,
    is_quiet,
    name_of,
    switches_modes,
)
from miopy.torch.fusion.normed import Normed
from miopy.torch.fusion.rank_checks import passed_check


@dataclass(frozen=True)
class Match:
    # A Fused or a Normed.
    fused: Any
    # By role, as its step takes them.
    operands: dict[str, fx.Node]
    # All that it stands for. Nothing else reads any of them but `result`.
    nodes: tuple[fx.Node, ...]
    result: fx.Node
    # The last of them to read an operand, and so where it must run.
    anchor: fx.Node
    # With a residual: the match up to the addition, which serves where the residual has another shape or type.
    before_addition: "Match | None" = None

    @property
    def ending(self) -> str:
        """Why it takes over no more."""
        users = [name_of(each) or ("the output" if each.op == "output" else "a module") for each in self.result.users]
        if len(users) > 1:
            return f"its result has several readers: {', '.join(users)}"
        return f"next comes {users[0]}" if users else "nothing reads its result"


class Taken:
    """A call is taken over only if it is the one reader of the value before it, so nobody can miss that value."""

    def __init__(self, convolutions: set[fx.Node]) -> None:
        # The nodes of all matches. They write to nothing but their own values.
        self.nodes = convolutions
        # But batch norms in training write their running statistics too, which are known by where they are read from.
        self._writers: dict[Any, set[fx.Node]] = {}

    def statistics(self, node: fx.Node) -> Match | None:
        if (found := norm_patterns.statistics_norm(node)) is None:
            return None
        normed, (operands, nodes, _) = found
        if len(nodes) > 1 and not is_quiet(nodes[0], nodes[-1], nodes):
            return None
        self.nodes.update(nodes)
        if "mean" in operands:
            self._writers.setdefault(_origin(operands["mean"]), set()).update(nodes)
        return Match(normed, operands, tuple(nodes), nodes[-1], nodes[-1])

    def is_only_for(self, node: fx.Node, match: Match) -> bool:
        """Whether the match alone reads it, and could as well read its source where it runs."""
        is_alone = len(node.users) == 1 and [*match.operands.values()].count(node) == 1
        return is_alone and not switches_modes(node, match.anchor) and is_quiet(node, match.anchor, self.nodes)

    def extended(
        self, match: Match, reader: fx.Node, others: list[fx.Node], operands: dict[str, Any], **changes: Any
    ) -> Match:
        """To read further operands the convolution moves down to the reader, and its own must be the same there."""
        if match.result in operands.values() or not are_nodes(operands) or switches_modes(match.anchor, reader):
            return match
        if operands and not is_quiet(match.anchor, reader, self.nodes - self._sharing_statistics(match)):
            return match
        self.nodes.add(reader)
        return replace(
            match,
            fused=replace(match.fused, **changes),
            operands=match.operands | operands,
            nodes=(*match.nodes, *others, reader),
            result=reader,
            anchor=reader if operands else match.anchor,
        )

    def _sharing_statistics(self, match: Match) -> set[fx.Node]:
        return self._writers.get(_origin(match.operands["mean"]), set()) if "mean" in match.operands else set()


def is_held(node: Any) -> bool:
    """Whether it is a tensor that the graph is given or looks up, and does not compute."""
    return isinstance(node, fx.Node) and (node.op in ("placeholder", "get_attr") or _origin(node) is not node)


def _origin(node: fx.Node) -> Any:
    return node.args if is_call(node, "getitem", 2) and isinstance(node.args[1], str) else node


def reader_of(match: Match) -> tuple[fx.Node | None, list[fx.Node]]:
    """The one reader of its result, apart from checks of the rank that a fused call is sure to pass."""
    readers, checks = [], []
    for user in match.result.users:
        check = [] if isinstance(match.fused, Normed) else passed_check(user, match.fused.rank + 2)
        checks += check
        readers += [] if check else [user]
    return readers[0] if len(readers) == 1 else None, checks
