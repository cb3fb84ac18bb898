"""A norm as our operators, while a graph is traced for its gradients."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from miopy.activation import Activation
from miopy.torch import activations, settings
from miopy.torch.compiled import operator
from miopy.torch.fusion.norm_gradients import Gradients
from miopy.torch.fusion.norm_launches import dense
from miopy.torch.fusion.normed import RUNNING, WHOLE, Normed
from miopy.torch.fusion.norms import pays
from miopy.torch.settings import backend_of


@dataclass(frozen=True)
class Deferred:
    """A norm's result, for the convolution that reads it to work out. The terms are for each image and channel."""

    x: Tensor
    scale: Tensor
    shift: Tensor
    activation: Activation | None

    def applied(self) -> Tensor:
        shape = (*self.scale.shape, *[1] * (self.x.dim() - 2))
        normed = self.x * self.scale.view(shape) + self.shift.view(shape)
        return activations.activated(normed, *activations.spelled(self.activation)).to(self.x.dtype)


def is_ours(normed: Normed, result: Tensor) -> bool:
    """Whether to keep a match, going by Dynamo's example of its result."""
    # Inductor fuses a norm over channels with its neighbours, which a kernel of ours would prevent.
    if normed.kind not in ("group", "batch") or not (result.is_cuda or result.is_cpu):
        return False
    # Between its passes, a graph could not turn back to PyTorch's operators if a kernel failed its trial.
    trains = normed.kind == "batch" or torch.is_grad_enabled() or result.requires_grad
    return not (trains and backend_of(torch.empty(0, device=result.device)).engine.device.is_untried)


def call(
    normed: Normed,
    given: Mapping[str, Tensor],
    dtype: torch.dtype,
    last: bool,
    moments: Tensor | None = None,
    forks: bool = False,
    defers: bool = False,
) -> Any:
    """`dtype` is that of PyTorch's result. It gives None where Inductor should do the work."""
    x, normed = given["x"], replace(normed, channels_last=last)
    trains = normed.kind == "batch" or "bias" in given or settings.wants_gradient(given.values())
    if not (normed.suits(given) and pays(normed, x, trains)):
        return None
    if normed.feeds_convolutions and "residual" not in given and settings.is_autocast(x):
        dtype = settings.autocast_type(x)
    elif {dtype, given.get("residual", x).dtype} != {x.dtype}:  # Inductor would fuse the casts with what comes next.
        return None
    given = given if moments is None else {**given, "moments": moments}
    roles = sorted(given, key=RUNNING.__contains__)
    tensors = [dense(given[role], last) if role in WHOLE else given[role] for role in roles]
    if trains:
        return _Training.apply(normed, roles, dtype, forks, *tensors)  # type: ignore[no-untyped-call]
    normed = replace(normed, gives_terms=defers and last and dtype == x.dtype)
    result = torch.ops.miopy.fused.default(tensors, operator.spelled(normed, roles, dtype=operator.name_of_type(dtype)))
    return Deferred(tensors[0], result[0], result[1], normed.activation) if normed.gives_terms else result


class _Training(torch.autograd.Function):
    """If it `forks`, it gives its result twice. The two gradients are then added as they are read, in no extra pass."""

    @staticmethod
    def forward(ctx: Any, normed: Normed, roles: list[str], dtype: torch.dtype, forks: bool, *tensors: Tensor) -> Any:
        read = sum(role not in RUNNING for role in roles)
        spelling = operator.spelled(normed, roles, dtype=operator.name_of_type(dtype))
        y, terms = torch.ops.miopy.norm.default(tensors[:read], tensors[read:], spelling)
        ctx.normed, ctx.roles = normed, roles
        known = dict(zip(roles, tensors, strict=True)) | {"y": y, "terms": terms}
        ctx.save_for_backward(*(known[name] for name in Gradients(normed, roles, False).reads[1:]))
        return (y, y.detach()) if forks else y

    @staticmethod
    def backward(ctx: Any, *parts: Tensor) -> Any:
        normed, roles = ctx.normed, ctx.roles
        dy, *more = (dense(each, normed.channels_last) for each in parts)
        spelling = operator.spelled(normed, roles, has_more_dy=bool(more))
        gradients = torch.ops.miopy.norm_gradients.default([dy, *ctx.saved_tensors, *more], spelling)
        found = {"residual": dy} | dict(zip(Gradients(normed, roles, False, bool(more)).gives, gradients, strict=True))
        return None, None, None, None, *map(found.get, roles)
