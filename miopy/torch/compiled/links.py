"""What one of our calls leaves to the next, to spare a pass over memory. Each link is a keyword of the calls.

A call may be unable to do as it is asked, and then gives its plain result.
"""

from collections.abc import Mapping
from typing import Any

from torch import fx

from miopy.torch import compat, moments
from miopy.torch.compiled.layouts import example_of
from miopy.torch.fusion.match import Match
from miopy.torch.fusion.nodes import is_quiet, only_user, switches_modes
from miopy.torch.fusion.normed import Normed
from miopy.torch.fusion.steps import Fused


def link(graph: fx.Graph, ours: Mapping[fx.Node, Match]) -> None:
    norms = {node: match for node, match in ours.items() if isinstance(match.fused, Normed)}
    measured = {node.all_input_nodes[0]: node for node in norms if _takes_moments(node, ours)}
    for node, match in norms.items():
        if _is_deferred(node, ours):
            node.update_kwarg("defers", True)
        elif "residual" in match.operands and len(node.users) == 2 and all(each in ours for each in node.users):
            _fork(graph, node)
    for convolution, norm in measured.items():
        convolution.update_kwarg("measures", norms[norm].fused.kind)
        readers = list(convolution.users)
        with graph.inserting_after(convolution):
            result = graph.call_function(_branch, (convolution, 0))
            norm.update_kwarg("moments", graph.call_function(_moments_in, (convolution,)))
        for reader in readers:
            reader.replace_input_with(convolution, result)


def _takes_moments(norm: fx.Node, ours: Mapping[fx.Node, Match]) -> bool:
    """Whether the convolution before it should gather them as it stores its result."""
    source = norm.all_input_nodes[0]
    if (fused := _plain_convolution(source, ours)) is None or not is_quiet(source, norm, ours):
        return False
    y = example_of(source)
    shape = compat.likely_shape(y)
    images = 1 if ours[norm].fused.kind == "batch" else shape[0]
    return len(shape) > 3 and moments.pay(shape, y.dtype, y.device, True, fused.groups, images)


def _is_deferred(norm: fx.Node, ours: Mapping[fx.Node, Match]) -> bool:
    """Whether the convolution after it should apply it as it loads its input."""
    reader, match = only_user(norm), ours[norm]
    if reader is None or (fused := _plain_convolution(reader, ours)) is None or fused.input_activation:
        return False
    if match.fused.kind != "group" or "residual" in match.operands or norm in reader.args[1:]:
        return False
    # That one then reads the norm's input, and does so later.
    if example_of(reader).requires_grad or not is_quiet(norm, reader, ours) or switches_modes(norm, reader):
        return False
    filters = example_of(reader.all_input_nodes[1])
    return (
        fused.groups == 1
        and filters is not None
        and moments.deferring_pays(example_of(norm.all_input_nodes[0]), filters)
    )


def _plain_convolution(node: fx.Node, ours: Mapping[fx.Node, Match]) -> Fused | None:
    fused = ours[node].fused if node in ours else None
    is_plain = isinstance(fused, Fused) and not (fused.is_linear or fused.upsampling) and fused.output_padding is None
    return fused if is_plain else None


def _fork(graph: fx.Graph, node: fx.Node) -> None:
    """Each of a residual norm's two readers gets a result of its own. Ours are known not to write to it."""
    node.update_kwarg("forks", True)
    for place, reader in enumerate(list(node.users)):
        with graph.inserting_after(node):
            reader.replace_input_with(node, graph.call_function(_branch, (node, place)))


def _branch(results: Any, place: int) -> Any:
    return results[place] if isinstance(results, tuple) else results


def _moments_in(results: Any) -> Any:
    return results[1] if isinstance(results, tuple) else None
