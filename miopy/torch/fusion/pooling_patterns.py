"""Recognises in a torch.fx graph the pooling of a step's result, and the gate of squeeze-and-excite."""

from collections.abc import Container, Sequence
from typing import Any

from torch import fx

from miopy.torch.fusion.matcher import Match
from miopy.torch.fusion.nodes import are_constants, arguments, is_call, is_quiet, name_of, only_user, switches_modes
from miopy.torch.fusion.pooling import Pooled

# The kernel unrolls a window.
_MOST_TAPS = 25


def matches(graph: fx.Graph, found: Sequence[Match]) -> list[Match]:
    """Those that read what `found` give. Elsewhere PyTorch's operator interrupts nothing."""
    results, taken = {each.result for each in found}, {node for each in found for node in each.nodes}
    gates = {each.result for each in found if _ends_in_hard_sigmoid(each)}
    pools = []
    for node in graph.nodes:
        if node not in taken and (match := _pool(node, results) or _gate(node, results, gates)):
            pools.append(match)
            results.add(node)
    return pools


def _ends_in_hard_sigmoid(match: Match) -> bool:
    return getattr(getattr(match.fused, "activation", None), "name", None) == "hard_sigmoid"


def _pool(node: fx.Node, results: Container[fx.Node]) -> Match | None:
    x = node.args[0] if node.args else None
    if not isinstance(x, fx.Node) or x not in results:
        return None
    if not are_constants({"others": node.args[1:], **node.kwargs}) or (pooled := _pooled(node)) is None:
        return None
    return Match(pooled, {"x": x}, (node,), node, node)


def _pooled(node: fx.Node) -> Pooled | None:
    name = name_of(node)
    if name == "mean":
        given = arguments(node, ("input", "dim", "keepdim"))
        axes = _pair(given.get("dim")) or ()
        is_spatial = given.keys() <= {"input", "dim", "keepdim"} and {axis % 4 for axis in axes} == {2, 3}
        return Pooled("mean") if is_spatial else None
    if name == "adaptive_avg_pool2d":
        return Pooled("mean") if _pair(arguments(node, ("input", "size")).get("size")) == (1, 1) else None
    if name != "max_pool2d":
        return None
    given = arguments(node, ("input", "kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices"))
    taps, padding = _pair(given.get("kernel_size")), _pair(given.get("padding", 0))
    stride = _pair(given.get("stride") or taps)
    if not (taps and stride and padding) or _pair(given.get("dilation", 1)) != (1, 1) or given.get("return_indices"):
        return None
    return Pooled("max", taps, stride, padding) if taps[0] * taps[1] <= _MOST_TAPS else None


def _pair(given: Any) -> tuple[int, int] | None:
    sizes = given if isinstance(given, tuple | list) else (given, given)
    return (sizes[0], sizes[1]) if len(sizes) == 2 and all(type(each) is int for each in sizes) else None


def _gate(node: fx.Node, results: Container[fx.Node], gates: Container[fx.Node]) -> Match | None:
    if not is_call(node, "mul", 2):
        return None
    factors: Any = node.args
    for x, gate in (factors, factors[::-1]):
        if not isinstance(x, fx.Node) or not isinstance(gate, fx.Node) or x not in results or x is gate:
            continue
        if gate in gates:
            return Match(Pooled("gate"), {"gated": x, "gate": gate}, (node,), node, node)
        logits: Any = gate.args[0] if is_call(gate, "sigmoid", 1) else None
        if logits not in results or logits is x or not only_user(gate):
            continue
        if is_quiet(gate, node) and not switches_modes(gate, node):
            return Match(Pooled("gate", has_sigmoid=True), {"gated": x, "gate": logits}, (gate, node), node, node)
    return None
