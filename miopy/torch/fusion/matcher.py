"""Finds in a torch.fx graph each convolution and norm, with all around it that its kernel can take over.

It goes by the functions that the graph calls, and knows nothing of modules or of how the graph was made.
"""

from dataclasses import replace
from typing import Any

from torch import fx
from torch.nn import functional

from miopy.torch import routing
from miopy.torch.fusion import epilogues, prologues
from miopy.torch.fusion.match import Match, Taken
from miopy.torch.fusion.nodes import (
    TRANSPOSITIONS,
    activation_of,
    are_constants,
    are_nodes,
    name_of,
    only_user,
)
from miopy.torch.fusion.norms import Normed
from miopy.torch.fusion.steps import Fused
from miopy.torch.fusion.tidying import tidy

# Taken now, so that a function which is put in its place is not mistaken for it.
_LINEAR = functional.linear
_BEFORE_ADDITION = (epilogues.norm, epilogues.scale, epilogues.images, epilogues.scale, epilogues.activation)


def matches(graph: fx.Graph, is_compiled: bool = False) -> list[Match]:
    """Every convolution whose arguments, but for its tensors, are constants; linear layers; and the norms beside them.

    The graph is tidied first, and computes what it did. If it `is_compiled`, what the compiler can fuse with the
    calls before is left to it.
    """
    tidy(graph)
    found = [match for node in graph.nodes if (match := _convolution(node) or _linear(node))]
    taken = Taken({match.result for match in found})
    norms = [epilogues.activation(taken, match) for node in graph.nodes if (match := taken.statistics(node))]
    for extend in (prologues.padding, prologues.upsampling, *_BEFORE_ADDITION):
        found = [extend(taken, match) for match in found]
    # Latest first: of two results that are added, the later has nothing between it and the addition.
    ordered = sorted(found + norms, key=lambda match: match.result, reverse=True)
    found = [epilogues.factor(taken, epilogues.addition(taken, match)) for match in ordered][::-1]
    return _beside([prologues.input_activation(taken, match, is_compiled) for match in found])


def is_plain_linear(match: Match) -> bool:
    """Whether it is a linear layer that takes nothing over, or that stands in no network of convolutions."""
    if not (isinstance(match.fused, Fused) and match.fused.is_linear):
        return False
    source = match.operands["x"]
    while source.all_input_nodes and (source.target not in routing.FUNCTIONS):
        if name_of(source) not in (*TRANSPOSITIONS, "layer_norm", "linear") and not activation_of(source):
            return True
        source = source.all_input_nodes[0]
    return len(match.nodes) == 1 or source.target not in routing.FUNCTIONS


def _beside(found: list[Match]) -> list[Match]:
    """Less the layer, RMS and batch norms with no activation or convolution beside them, which PyTorch does well."""
    convolutions = [match for match in found if isinstance(match.fused, Fused)]
    results = {match.result for match in convolutions if not match.fused.is_linear}
    inputs = {match.nodes[0]: match.operands["x"] for match in convolutions if not match.fused.is_linear}
    kept = []
    for match in (each for each in found if isinstance(each.fused, Normed)):
        source: Any = match.operands["x"]
        source = source.args[0] if name_of(source) in TRANSPOSITIONS and source.args else source
        feeds = all(inputs.get(user) is match.result for user in match.result.users)
        view = only_user(match.result)
        precedes = view is not None and name_of(view) in TRANSPOSITIONS and view in inputs.values()
        if feeds or precedes or source in results or match.fused.activation or match.fused.kind in ("group", "unit"):
            kept.append(
                replace(match, fused=replace(match.fused, feeds_convolutions=feeds and match.fused.kind == "group"))
            )
    hidden = {match.result for match in kept if match.fused.feeds_convolutions}
    return kept + [
        replace(match, fused=replace(match.fused, follows_group_norm=match.operands["x"] in hidden))
        for match in convolutions
    ]


def _convolution(node: fx.Node) -> Match | None:
    if node.op != "call_function" or node.target not in routing.FUNCTIONS:
        return None
    given = routing.named(node.target, node.args, node.kwargs) or {}
    roles = {"input": "x", "weight": "w", "bias": "bias"}
    operands = {role: each for name, role in roles.items() if (each := given.pop(name, None)) is not None}
    if not operands.keys() >= {"x", "w"} or not are_constants(given) or not are_nodes(operands):
        return None
    return Match(Fused(**given), operands, (node,), node, node)


def _linear(node: fx.Node) -> Match | None:
    if node.target is not _LINEAR or node.kwargs:
        return None
    operands: Any = {role: each for role, each in zip(("x", "w", "bias"), node.args, strict=False) if each is not None}
    return Match(Fused(2, is_linear=True), operands, (node,), node, node) if are_nodes(operands) else None
