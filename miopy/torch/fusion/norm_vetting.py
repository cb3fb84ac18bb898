"""On a kind of device that they were never tested on, a norm's kernels must first agree with PyTorch's operators."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from miopy.solvers.common.grid import widest
from miopy.solvers.generic import norms
from miopy.torch import settings
from miopy.torch.fusion.norm_gradients import Gradients, by_operators, forward_launches
from miopy.torch.fusion.norm_launches import dense
from miopy.torch.fusion.normed import WHOLE, Normed
from miopy.torch.settings import backend_of

_TOLERANCE = 0.03


def is_trusted(normed: Normed, given: Mapping[str, Tensor], dtype: torch.dtype, last: bool) -> bool:
    """For training."""
    engine, problem = backend_of(given["x"]).engine, normed.problem(given, dtype, last)
    if not engine.device.is_untried:
        return True
    plan = norms.plan(replace(problem, keeps_terms=True), engine.device)
    if settings.wants_gradient(given.values()):
        plan += norms.gradient_plan(problem, engine.device)
    return engine.finder.vetting.accepts(f"the {normed.kind} norm", plan, lambda: agrees(normed, given, dtype, last))


def agrees(normed: Normed, given: Mapping[str, Tensor], dtype: torch.dtype, last: bool) -> bool:
    """On data of its own, and in its gradients too if these tensors want any."""
    normed, x, trains = replace(normed, gives_terms=False), given["x"], settings.wants_gradient(given.values())
    # The hooks hide the trial from a checkpoint, which counts what is saved.
    hidden = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(x.device.type, enabled=False), hidden:
        pairs = _trial(normed, _samples(normed, given, last), dtype, last, trains)
        return all((ours - theirs.float()).norm() <= _TOLERANCE * theirs.float().norm() for ours, theirs in pairs)


def _samples(normed: Normed, given: Mapping[str, Tensor], last: bool) -> dict[str, Tensor]:
    """Small ones, for which the vectors are as wide."""
    generator, channels = torch.Generator().manual_seed(0), given["x"].shape[normed.axis]
    positions = 37 * widest(16, given["x"][0].numel() // channels)
    whole = (2, channels, positions) if normed.axis == 1 else (2, positions, channels)
    shapes = dict.fromkeys(WHOLE, whole) | {"count": ()}
    along = (channels, 1) if normed.kind == "unit" else (channels,)
    return {
        role: dense(
            torch.rand(shapes.get(role, along), generator=generator, device="cpu").to(like), last and role in WHOLE
        )
        for role, like in given.items()
        if role != "moments"
    }


def _trial(
    normed: Normed, given: dict[str, Tensor], dtype: torch.dtype, last: bool, trains: bool
) -> list[tuple[Tensor, Tensor]]:
    """Each of our results, beside PyTorch's."""
    pairs = [(given[role], given[role].float().clone()) for role in ("mean", "variance") if role in given]
    if pairs:
        seen = given["x"].float() + (given["bias"][:, None] if "bias" in given else 0)
        functional.batch_norm(seen, pairs[0][1], pairs[1][1], training=True, momentum=normed.momentum)
    y, terms = forward_launches(normed, given, dtype, last)(*given.values())
    pairs.append((y, normed.by_operators(given)))
    if trains:
        gradients = Gradients(normed, [*given], last)
        known = given | {"y": y, "terms": terms, "dy": given["x"].flip(0).sin().to(dtype)}
        read = {name: known[name] for name in gradients.reads}
        found = zip(gradients.run(*read.values()), by_operators(normed, read, gradients.gives), strict=True)
        # A bias's gradient may be nothing but PyTorch's rounding.
        pairs += [pair for role, pair in zip(gradients.gives, found, strict=True) if role != "bias"]
    return pairs
