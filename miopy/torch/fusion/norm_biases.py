"""Hands a convolution's bias to the norm after it, whose sums then give that bias's gradient without another pass."""

from torch import fx

from miopy.torch import routing
from miopy.torch.fusion import norm_patterns
from miopy.torch.fusion.nodes import is_quiet, switches_modes
from miopy.torch.fusion.rank_checks import passed_check


def hand_over_biases(graph: fx.Graph) -> None:
    """Before matching. The graph computes what it did, but where no kernel of ours takes the norm, less quickly."""
    for node in list(graph.nodes):
        normed, found = norm_patterns.statistics_norm(node) or (None, None)
        if not normed or not found or normed.kind not in ("batch", "group"):
            continue
        source = found.operands["x"]
        given = routing.named(source.target, source.args, source.kwargs) if source.target in routing.FUNCTIONS else None
        if not given or not isinstance(bias := given["bias"], fx.Node) or [*found.operands.values()].count(source) > 1:
            continue
        others = [each for each in source.users if each is not node]
        if not all(passed_check(each, given["rank"] + 2) for each in others):
            continue
        if not is_quiet(source, node, found.nodes) or switches_modes(source, node):
            continue
        if "bias" in source.kwargs:
            source.update_kwarg("bias", None)
        else:
            source.update_arg(2, None)
        with graph.inserting_before(found.nodes[0]):
            biased = graph.call_function(norm_patterns.with_bias, (source, bias, given["rank"]))
        biased.meta = dict(source.meta)
        node.replace_input_with(source, biased)
