"""A module's `forward`, traced and fused, as a function."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, fx, nn

from miopy.torch import routing
from miopy.torch.fusion import matcher, pooling_patterns
from miopy.torch.fusion.chains import Chain, Link
from miopy.torch.fusion.matcher import Match
from miopy.torch.fusion.norms import Normed, NormStep
from miopy.torch.fusion.pooling import Pooled, PoolStep
from miopy.torch.fusion.steps import PASSING, Step
from miopy.torch.fusion.tracing import Trace
from miopy.torch.fusion.written import AsWritten, replace_by_calls
from miopy.torch.sites import Site


class Program:
    """Unless it has a `failure`, it stands for such calls of the module for as long as `conditions` hold."""

    def __init__(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], on_cpu: bool) -> None:
        trace = Trace(module, args, kwargs)
        self.conditions, self.failure = trace.conditions, trace.failure
        if not self.failure:
            graph, found = trace.graph, matcher.matches(trace.graph, with_linear=on_cpu)
            steps = _replace_by_steps(trace, found + pooling_patterns.matches(graph, found))
            # Reading a module's tensor does not end a run of steps.
            nodes = [node for node in graph.nodes if node not in trace.slots]
            for run in [list(run) for are_steps, run in itertools.groupby(nodes, steps.__contains__) if are_steps]:
                _replace_by_chain(trace, run, steps)
            routing.retarget(graph, routing.STAND_INS)
            self._held = [trace.held[node] for node in graph.nodes if node in trace.held]
            self._forward = fx.GraphModule(nn.Module(), graph).forward
        # A graph is a cycle, and must not keep the model's memory until it is collected.
        trace.forget_objects()

    def __call__(self, *inputs: Tensor) -> Any:
        return self._forward(*self._held, *inputs)


def _step_of(match: Match, slots: Mapping[fx.Node, bool]) -> Site:
    head = _step_of(match.before_addition, slots).run if match.before_addition else None
    if isinstance(match.fused, Normed):
        return NormStep(match.fused, [*match.operands], AsWritten(match, head))
    if isinstance(match.fused, Pooled):
        return PoolStep(match.fused, AsWritten(match, None))
    is_frozen = all(slots.get(node) for role, node in match.operands.items() if role not in PASSING)
    return Step(match.fused, [*match.operands], AsWritten(match, head), is_frozen, match.ending)


def _replace_by_steps(trace: Trace, matches: Sequence[Match]) -> dict[fx.Node, Site]:
    """Each new node's arguments are its step's tensors."""
    steps = [_step_of(match, trace.slots) for match in matches]
    return dict(zip(replace_by_calls(trace.graph, [(match, operator.call) for match in matches]), steps, strict=True))


def _replace_by_chain(trace: Trace, run: list[fx.Node], steps: dict[fx.Node, Site]) -> None:
    graph, inside = trace.graph, set(run)
    reads: dict[fx.Node, Any] = {node: node.args for node in run}
    inputs = list(dict.fromkeys(value for node in run for value in reads[node] if value not in inside))
    outputs = [node for node in run if not inside.issuperset(node.users)]
    places = {value: place for place, value in enumerate(inputs + run)}
    last_reader = {value: node for node in run for value in reads[node] if value in inside and value not in outputs}
    links = [
        Link(
            steps[node],
            tuple(places[value] for value in reads[node]),
            tuple(places[value] for value in reads[node] if last_reader.get(value) is node),
        )
        for node in run
    ]
    chain = trace.hold(Chain(links, [places[node] for node in outputs]).run).node
    with graph.inserting_before(run[-1]):
        results = graph.call_function(operator.call, (chain, *inputs))
        for place, node in enumerate(outputs):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (results, place)))
    for node in reversed(run):
        graph.erase_node(node)
