"""Checks of a tensor's rank, which a fused call is sure to pass."""

import operator
from typing import Any

from torch import Tensor, fx

from miopy.torch.fusion.nodes import name_of


def require_rank(value: Tensor, ranks: tuple[int, ...]) -> Tensor:
    """A batch norm module's check of its input, as a node that can be recognised."""
    if value.dim() not in ranks:
        raise ValueError(f"expected {' or '.join(f'{rank}D' for rank in ranks)} input (got {value.dim()}D input)")
    return value


def passed_check(node: fx.Node, rank: int) -> list[fx.Node]:
    """The nodes of the check that begins with this one, if a tensor of that rank passes it."""
    if node.target is require_rank:
        ranks: Any = node.args[1]
        return [node] if rank in ranks else []
    if not (node.args[1:] == ("ndim",) if node.target is getattr else node.target == "dim") or len(node.users) != 1:
        return []
    (comparison,) = node.users
    if comparison.target is not operator.eq or comparison.args != (node, rank) or len(comparison.users) != 1:
        return []
    (assertion,) = comparison.users
    is_assertion = name_of(assertion) == "_assert" and len(assertion.all_input_nodes) == 1
    return [node, comparison, assertion] if is_assertion else []
