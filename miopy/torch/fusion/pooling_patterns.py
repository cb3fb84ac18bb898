"""Recognises in a torch.fx graph the pooling of a step's result, and the gate of squeeze-and-excite."""

import math
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from miopy.activation import Activation
from miopy.solvers.generic.pooling import Gate, Mean, Window
from miopy.torch.fusion.match import Match
from miopy.torch.fusion.nodes import (
    activation_of,
    are_constants,
    arguments,
    is_call,
    is_quiet,
    name_of,
    only_user,
    switches_modes,
)
from miopy.torch.fusion.pooling import Pooled

# The kernel unrolls a window.
_MOST_TAPS = 25
# Their arguments after the padding.
_WINDOWS = {
    "max_pool2d": ("dilation", "ceil_mode", "return_indices"),
    "avg_pool2d": ("ceil_mode", "count_include_pad", "divisor_override"),
}


def matches(graph: fx.Graph, found: Sequence[Match]) -> list[Match]:
    """Those that read what `found` give. Elsewhere PyTorch's operator interrupts nothing."""
    results, taken = {each.result for each in found}, {node for each in found for node in each.nodes}
    gates = {each.result for each in found if _ends_in_hard_sigmoid(each)}
    pools = []
    for node in graph.nodes:
        if node not in taken and (match := _pool(node, results) or _gate(node, results, gates)):
            pools.append(match := _with_residual(match, taken) if isinstance(match.fused, Gate) else match)
            results.add(match.result)
            taken.update(match.nodes)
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
        return Mean() if is_spatial else None
    if name == "adaptive_avg_pool2d":
        return Mean() if _pair(arguments(node, ("input", "size")).get("size")) == (1, 1) else None
    if name not in _WINDOWS:
        return None
    given = arguments(node, ("input", "kernel_size", "stride", "padding", *_WINDOWS[name]))
    taps, padding = _pair(given.get("kernel_size")), _pair(given.get("padding", 0))
    stride = _pair(given.get("stride") or taps)
    if not (taps and stride and padding) or _pair(given.get("dilation", 1)) != (1, 1) or math.prod(taps) > _MOST_TAPS:
        return None
    if given.get("return_indices") or given.get("divisor_override") is not None:
        return None
    kind: Any = "max" if name == "max_pool2d" else "average"
    return Window(kind, taps, stride, padding, bool(given.get("count_include_pad", True)))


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
            return Match(Gate(), {"gated": x, "gate": gate}, (node,), node, node)
        logits: Any = gate.args[0] if is_call(gate, "sigmoid", 1) else None
        if logits not in results or logits is x or not only_user(gate):
            continue
        if is_quiet(gate, node) and not switches_modes(gate, node):
            return Match(Gate(has_sigmoid=True), {"gated": x, "gate": logits}, (gate, node), node, node)
    return None


def _with_residual(match: Match, taken: Container[fx.Node]) -> Match:
    """A gate that ends a residual block takes over the addition, and a ReLU after that."""
    total = only_user(match.result)
    if total is None or total in taken or not any(is_call(total, name, 2) for name in ("add", "add_", "iadd")):
        return match
    others = [each for each in total.args if each is not match.result]
    # Adding in place to the other value changes it for all who hold it.
    is_own = name_of(total) == "add" or total.args[0] is match.result
    if len(others) != 1 or not isinstance(others[0], fx.Node) or not is_own:
        return match
    if not is_quiet(match.anchor, total, taken) or switches_modes(match.anchor, total):
        return match
    after, nodes = only_user(total), (*match.nodes, total)
    if after is not None and after not in taken and activation_of(after) == Activation("relu"):
        nodes += () if switches_modes(total, after) else (after,)
    gate = replace(match.fused, has_residual=True, has_relu=nodes[-1] is not total)
    return Match(gate, match.operands | {"residual": others[0]}, nodes, nodes[-1], total)
