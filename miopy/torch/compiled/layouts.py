"""Channels last inside a graph, and PyTorch's own strides wherever anything could tell the difference."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, fx

from miopy.torch.fusion.nodes import is_in_place, is_indifferent, name_of
from miopy.torch.fusion.norm_launches import dense

# These read a tensor however it lies, as do the indifferent calls.
_ALSO_INDIFFERENT = ("size", "dim", "with_bias")


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def plainly_channels_last(x: Tensor) -> Tensor:
    """One channel lies both first and last. These strides tell a convolution which to take it for."""
    return x.squeeze(1).contiguous().unsqueeze(-1).movedim(-1, 1) if x.shape[1] == 1 else dense(x, True)


def in_order(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Dense, with its axes in this order in memory."""
    if list(order) == sorted(order):
        return tensor.contiguous()
    return tensor.permute(*order).contiguous().permute(*map(list(order).index, range(len(order))))


def restore_strides(graph: fx.Graph, ours: Collection[fx.Node]) -> None:
    """Our nodes take any strides and give their own. Those spread, for as long as only indifferent calls read them."""
    is_free: dict[fx.Node, bool] = {}
    for node in reversed(graph.nodes):
        is_free[node] = all(
            user in ours
            or (
                (is_indifferent(user) or name_of(user) in _ALSO_INDIFFERENT)
                and (is_free[user] or not _is_changed_by(node, user))
            )
            for user in node.users
        )
    changed: set[fx.Node] = set()
    for node in list(graph.nodes):
        sources = [each for each in node.all_input_nodes if each in changed]
        if node not in ours and (
            not sources or (node.args and _is_changed_by(node.args[0], node) and node.args[0] not in changed)
        ):
            continue
        example = example_of(node)
        if not isinstance(example, Tensor) or example.dim() < 2:
            continue
        if is_free[node]:
            changed.add(node)
            continue
        with graph.inserting_after(node):
            restored = graph.call_function(in_order, (node, example.dim_order()))
        restored.meta = dict(node.meta)
        node.replace_all_uses_with(restored)
        restored.update_arg(0, node)


def _is_changed_by(value: Any, user: fx.Node) -> bool:
    return user.args[:1] == (value,) and is_in_place(user)
