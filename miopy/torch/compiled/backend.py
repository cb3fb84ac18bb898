"""The backend "miopy": we take the convolutions and what fuses with them, and Inductor takes the rest."""

import uuid
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from miopy.errors import MiopyWarning
from miopy.solvers.generic.pooling import Window
from miopy.torch import compat, routing, stock
from miopy.torch.compiled import convolutions, layouts, links, norms, pools, weights
from miopy.torch.fusion import matcher
from miopy.torch.fusion.match import Match
from miopy.torch.fusion.nodes import name_of
from miopy.torch.fusion.norm_biases import hand_over_biases
from miopy.torch.fusion.normed import Normed
from miopy.torch.fusion.steps import PASSING, Fused
from miopy.torch.fusion.written import AsWritten, replace_by_calls
from miopy.torch.geometry import is_channels_last


def backend(
    module: fx.GraphModule, inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Any:
    """`mode` and `options` are Inductor's."""
    options, graph, is_frozen = compat.inductor_options(mode, options), module.graph, compat.is_freezing()
    if options.pop("freezing", False) and not is_frozen and not torch.is_grad_enabled():
        advice = "set torch._inductor.config.freezing or TORCHINDUCTOR_FREEZING=1 instead"
        warnings.warn(f"as an option, freezing comes too late for Dynamo and is ignored; {advice}", MiopyWarning, 1)
    for node in reversed(graph.nodes):  # Dynamo leaves these behind, and they would count as readers.
        if not node.users and name_of(node) in ("size", "getitem"):
            graph.erase_node(node)
    ranks = _ranks_with_channels_last(graph)
    if torch.is_grad_enabled():
        weights.cast_together(graph, ranks)
        hand_over_biases(graph)
    found = [each for each in matcher.matches(graph, is_compiled=True) if _is_ours(each)]
    found += pools.matches(graph, found) if 2 in ranks else []
    name = uuid.uuid4().hex[:12] if is_frozen else ""
    calls = [(each, _call_of(each, ranks, f"{name}{place}", is_frozen)) for place, each in enumerate(found)]
    ours = dict(zip(replace_by_calls(graph, calls), found, strict=True))
    layouts.restore_strides(graph, ours)
    links.link(graph, ours)
    for each in module.modules():  # Checkpoints and conditions have graphs of their own.
        if isinstance(each, fx.GraphModule):
            routing.retarget(each.graph, routing.STAND_INS)
            each.recompile()
    return compat.compile_with_inductor(module, inputs, options)


backend.reset = compat.reset_inductor  # type: ignore[attr-defined]


def _is_ours(match: Match) -> bool:
    fused, result = match.fused, layouts.example_of(match.result)
    if isinstance(fused, Normed):
        return norms.is_ours(fused, result)
    return not (fused.is_linear and (result.requires_grad or matcher.is_plain_linear(match)))


def _ranks_with_channels_last(graph: fx.Graph) -> set[int]:
    """One convolution alone would not repay two changes of layout. Signals gain only in a GPU's dense inference."""
    images = signals = 0
    for node in (each for each in graph.nodes if each.target in routing.FUNCTIONS):
        given, result = routing.named(node.target, node.args, node.kwargs) or {"rank": 0}, layouts.example_of(node)
        images += given["rank"] > 1
        signals += given["rank"] == 1 and given["groups"] == 1 and result.is_cuda and not result.requires_grad
    return {rank for rank, count in ((1, signals), (2, images), (3, images)) if count > 1}


def _call_of(match: Match, ranks: set[int], site: str, is_frozen: bool) -> Callable[..., Any]:
    """It runs while the graph is traced for its gradients. Only then are autocast and the need of a gradient known."""
    fused, roles, before = match.fused, [*match.operands], match.before_addition
    as_written = AsWritten(match, _call_of(before, ranks, f"{site}-head", is_frozen) if before else None)
    core = next((node for node in match.nodes if node.target in routing.FUNCTIONS), match.result)
    options: dict[str, Any] = {"ending": match.ending, "name": compat.module_path(core)}
    dtype = layouts.example_of(match.result).dtype
    packed = [node for role, node in match.operands.items() if role not in PASSING]
    if is_frozen and all(map(compat.is_model_tensor, packed)):
        options |= {"site": site, "is_frozen": True}
    elif isinstance(fused, Fused) and compat.is_model_tensor(packed[0]) and layouts.example_of(packed[0]).is_cpu:
        options |= {"site": site}

    def fused_call(first: Any, *others: Any, measures: str = "", **linked: Any) -> Any:
        deferred = first if isinstance(first, norms.Deferred) else None
        tensors = (x := deferred.x if deferred else first, *others)
        is_plain = all(isinstance(each, Tensor) and compat.is_plain_when_traced(each) for each in tensors)
        if is_plain and not (stock.must_run(x, None, None) or x.is_meta or compat.is_transformed()):
            given, last = dict(zip(roles, tensors, strict=True)), x.dim() - 2 in ranks
            if isinstance(fused, Normed):
                result = norms.call(fused, given, dtype, last or is_channels_last(x, x), **linked)
            elif isinstance(fused, Window):
                result = pools.call(fused, x, as_written)
            else:
                chosen = options | ({"measures": measures} if measures else {})
                result = convolutions.call(fused, given, last, chosen, deferred)
            if result is not None:
                return result
            if last and isinstance(fused, Fused) and not fused.is_linear and 1 < fused.rank == x.dim() - 2:
                x = layouts.plainly_channels_last(x)
        return as_written(deferred.applied() if deferred else x, *others)

    return fused_call
