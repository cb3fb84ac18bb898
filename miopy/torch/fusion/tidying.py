"""Rewrites a graph so that it computes what it did, and more of it can be matched."""

from torch import fx
from torch.nn import functional

from miopy.torch.fusion.nodes import TRANSPOSITIONS, activation_of, arguments, name_of, only_user, switches_modes


def tidy(graph: fx.Graph) -> None:
    _drop_idle_dropouts(graph)
    _activate_before_transposing(graph)


def _drop_idle_dropouts(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if name_of(node).startswith("dropout") and node.op == "call_function":
            given = arguments(node, ("input", "p", "training", "inplace"))
            if given.get("training") is False and node.target in vars(functional).values():
                node.replace_all_uses_with(given["input"])
                graph.erase_node(node)


def _activate_before_transposing(graph: fx.Graph) -> None:
    """A layer norm over channels stands between two transpositions, with its activation behind the second."""
    for norm in [node for node in graph.nodes if name_of(node) in ("layer_norm", "rms_norm")]:
        view = only_user(norm)
        if view is None or name_of(view) not in TRANSPOSITIONS or view.args[:1] != (norm,):
            continue
        after = only_user(view)
        if after is not None and activation_of(after) and not switches_modes(view, after):
            after.replace_all_uses_with(view)
            view.prepend(after)
            after.replace_input_with(view, norm)
            view.update_arg(0, after)
            after.meta = dict(norm.meta)
