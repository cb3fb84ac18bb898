"""A module's `forward`, traced and fused, as a function."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from miopy.torch import routing
from miopy.torch.fusion import forms, layout, matcher, pooling_patterns
from miopy.torch.fusion.chains import Link
from miopy.torch.fusion.nodes import TRANSPOSITIONS, is_in_place, is_indifferent, name_of
from miopy.torch.fusion.norm_biases import hand_over_biases
from miopy.torch.fusion.norm_pairs import paired
from miopy.torch.fusion.parts import Part, part_of
from miopy.torch.fusion.tracing import Trace
from miopy.torch.fusion.written import Call, function_of, replace_by_calls

# With the indifferent calls, these give one tensor, whose form follows from their operands' forms.
_VIEWS = {*TRANSPOSITIONS, "view", "reshape", "reshape_as", "flatten", "squeeze", "unsqueeze", "contiguous", "dropout"}
_PREDICTABLE = {*_VIEWS, "layer_norm", "linear"}


class Program:
    """Unless it has a `failure`, it stands for such calls of the module for as long as `conditions` hold."""

    def __init__(
        self, module: nn.Module, method: str, args: Sequence[Any], kwargs: Mapping[str, Any], on_cpu: bool
    ) -> None:
        trace = Trace(module, method, args, kwargs)
        self.conditions, self.failure = trace.conditions, trace.failure
        if not self.failure:
            if (trains := module.training and torch.is_grad_enabled()) and not on_cpu:
                hand_over_biases(trace.graph)
            graph, found = trace.graph, matcher.matches(trace.graph)
            found = [each for each in found if on_cpu or not matcher.is_plain_linear(each)]
            found += pooling_patterns.matches(graph, found)
            made = paired(found, trace.slots) if trains else [(each, part_of(each, trace.slots)) for each in found]
            calls = replace_by_calls(graph, [(match, operator.call) for match, _ in made])
            parts = {call: part for call, (_, part) in zip(calls, made, strict=True)}
            for run in list(_runs(trace, parts)):
                _replace_by_chain(trace, run, parts)
            routing.retarget(graph, routing.STAND_INS)
            self._held = [trace.held[node] for node in graph.nodes if node in trace.held]
            self._forward = fx.GraphModule(nn.Module(), graph).forward
        # A graph is a cycle, and must not keep the model's memory until it is collected.
        trace.forget_objects()

    def __call__(self, *inputs: Tensor) -> Any:
        return self._forward(*self._held, *inputs)


def _runs(trace: Trace, steps: Mapping[fx.Node, Part]) -> Iterator[list[fx.Node]]:
    """Each stretch of the graph that can be one chain, and has a step."""
    run: dict[fx.Node, None] = {}
    for node in trace.graph.nodes:
        is_lookup = node in trace.slots or name_of(node) == "normed_weight" or forms.is_question(node)
        if is_lookup and run.keys().isdisjoint(node.all_input_nodes):
            continue  # It can come before the chain.
        if node in steps or (run and _can_join(node, run)):
            run[node] = None
        elif run:
            yield [*run]
            run = {}


def _can_join(node: fx.Node, run: Mapping[fx.Node, None]) -> bool:
    operands, name = node.all_input_nodes, name_of(node)
    if not (is_indifferent(node) or name in _PREDICTABLE) or any(map(forms.is_question, operands)):
        return False
    if "pool" in name and (node.kwargs.get("return_indices") or any(node.args[6:])):
        return False
    # A chain works its batch norms' terms out first, so it must not write to a module's tensor.
    return not is_in_place(node) or (node.args[:1] == (operands[0],) and _is_new(operands[0], run))


def _is_new(node: fx.Node, run: Mapping[fx.Node, None]) -> bool:
    is_alias = name_of(node) in (*_VIEWS, "require_rank")
    return node in run and (not is_alias or _is_new(node.all_input_nodes[0], run))


def _replace_by_chain(trace: Trace, run: list[fx.Node], steps: Mapping[fx.Node, Part]) -> None:
    graph, inside = trace.graph, set(run)
    reads: dict[fx.Node, Any] = {node: node.args if node in steps else node.all_input_nodes for node in run}
    inputs = list(dict.fromkeys(value for node in run for value in reads[node] if value not in inside))
    outputs = [node for node in run if not inside.issuperset(node.users)]
    places = {value: place for place, value in enumerate(inputs + run)}
    last_reader = {value: node for node in run for value in reads[node] if value in inside and value not in outputs}
    parts = []
    for node in run:
        read = tuple(places[value] for value in reads[node])
        drops = tuple({places[value] for value in reads[node] if last_reader.get(value) is node})
        drops += () if node.users or node in steps else (places[node],)
        if node in steps:
            parts.append(steps[node]._replace(link=Link(steps[node].link.step, read, drops)))
        else:
            link = Link(Call(function_of(node)), read, drops)
            parts.append(Part(link, "indifferent" if is_indifferent(node) else "other", writes=is_in_place(node)))
    chain = trace.hold(layout.chain_of(parts, [places[node] for node in outputs], len(inputs)).run).node
    with graph.inserting_before(run[-1]):
        results = graph.call_function(operator.call, (chain, *inputs))
        for place, node in enumerate(outputs):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (results, place)))
    for node in reversed(run):
        graph.erase_node(node)
