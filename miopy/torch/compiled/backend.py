"""The backend "miopy": we take the convolutions and what fuses with them, and Inductor takes the rest."""

import uuid
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from miopy.errors import MiopyWarning
from miopy.torch import compat, routing, settings, stock
from miopy.torch.compiled import layouts, operator
from miopy.torch.fusion import matcher, upsampling
from miopy.torch.fusion.matcher import Match
from miopy.torch.fusion.nodes import name_of
from miopy.torch.fusion.norms import Normed, pays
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
    found = matcher.matches(graph, with_linear=False)
    # Inductor fuses a norm over channels with its neighbours, which a kernel of ours would prevent.
    found = [each for each in found if isinstance(each.fused, Fused) or each.fused.kind == "group"]
    # One convolution alone would not repay two changes of layout.
    last = sum(isinstance(each.fused, Fused) and each.fused.rank > 1 for each in found) > 1
    name = uuid.uuid4().hex[:12] if is_frozen else ""
    calls = [(each, _call_of(each, last, f"{name}{place}", is_frozen)) for place, each in enumerate(found)]
    layouts.restore_strides(graph, set(replace_by_calls(graph, calls)))
    for each in module.modules():  # Checkpoints and conditions have graphs of their own.
        if isinstance(each, fx.GraphModule):
            routing.retarget(each.graph, routing.STAND_INS)
            each.recompile()
    return compat.compile_with_inductor(module, inputs, options)


backend.reset = compat.reset_inductor  # type: ignore[attr-defined]


def _call_of(match: Match, last: bool, site: str, is_frozen: bool) -> Callable[..., Any]:
    """It runs while the graph is traced for its gradients. Only then are autocast and the need of a gradient known."""
    fused, roles, before = match.fused, [*match.operands], match.before_addition
    as_written = AsWritten(match, _call_of(before, last, f"{site}-head", is_frozen) if before else None)
    core = next((node for node in match.nodes if node.target in routing.FUNCTIONS), match.result)
    options: dict[str, Any] = {"ending": match.ending, "name": compat.module_path(core)}
    packed = [node for role, node in match.operands.items() if role not in PASSING]
    if is_frozen and all(map(compat.is_model_tensor, packed)):
        options |= {"site": site, "is_frozen": True}
    elif isinstance(fused, Fused) and compat.is_model_tensor(packed[0]) and layouts.example_of(packed[0]).is_cpu:
        options |= {"site": site}

    def fused_call(*tensors: Any) -> Any:
        if not all(isinstance(each, Tensor) and compat.is_plain_when_traced(each) for each in tensors):
            return as_written(*tensors)
        given, x = dict(zip(roles, tensors, strict=True)), tensors[0]
        if stock.must_run(x, None, None) or x.is_meta or compat.is_transformed():
            return as_written(*tensors)
        if not settings.wants_gradient(tensors):
            is_norm = isinstance(fused, Normed)
            result = _norm(fused, given, last) if is_norm else _convolution(fused, given, last, options)
            if result is not None:
                return result
        is_image = last and isinstance(fused, Fused) and 1 < fused.rank == x.dim() - 2
        return as_written(layouts.channels_last(x) if is_image else x, *tensors[1:])

    return fused_call


def _convolution(fused: Fused, given: dict[str, Tensor], last: bool, options: dict[str, Any]) -> Any:
    x, w, dtype = given["x"], given["w"], settings.autocast_type(given["x"])
    if not fused.suits(given, dtype):
        return None
    last = fused.rank > 1 and (last or is_channels_last(x, w))
    fused, factors = replace(fused, channels_last=last, follows_group_norm=False), fused.upsampling
    if factors:
        fused = fused.without_upsampling(x, w)
        if fused.extra:
            given["w"] = upsampling.summed_taps(w, factors, fused.groups, last)
        else:
            given["x"] = upsampling.upsampled(x, factors)
    # Inductor fuses these copies with what comes before them. Weights that get packed need none.
    for role in ("x", "residual", *(() if "site" in options else ("w",))):
        if role in given:
            cast = given[role].to(dtype)
            given[role] = layouts.channels_last(cast) if last else cast.contiguous()
    return torch.ops.miopy.fused.default([*given.values()], operator.spelled(fused, [*given], **options))


def _norm(normed: Normed, given: dict[str, Tensor], last: bool) -> Any:
    x = given["x"]
    # Under autocast, PyTorch's result may be float32.
    if not (normed.suits(given) and pays(normed, x)) or (settings.is_autocast(x) and not normed.feeds_convolutions):
        return None
    last = x.dim() in (4, 5) and (last or is_channels_last(x, x))
    given["x"] = layouts.channels_last(x) if last else x.contiguous()
    return torch.ops.miopy.fused.default(
        [*given.values()], operator.spelled(replace(normed, channels_last=last), [*given])
    )
