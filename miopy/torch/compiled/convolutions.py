"""A convolution as our operators, while a graph is traced for its gradients."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from miopy.torch import settings
from miopy.torch.compiled import operator
from miopy.torch.compiled.norms import Deferred
from miopy.torch.fusion import upsampling, views
from miopy.torch.fusion.norm_launches import dense
from miopy.torch.fusion.steps import Fused
from miopy.torch.geometry import is_channels_last
from miopy.torch.gradients import Direction


def call(
    fused: Fused, given: dict[str, Tensor], last: bool, options: Mapping[str, Any], deferred: Deferred | None
) -> Any:
    """None where it must run as written. With the option `measures`, it may give the moments beside its result."""
    x, w, dtype = given["x"], given["w"], settings.autocast_type(given["x"])
    if not views.exist(fused, given) or (fused.is_linear and not views.linear_pays(x, w)):
        return None
    last = last or fused.is_linear or is_channels_last(x, w)
    measures, trains = last and "measures" in options, settings.wants_gradient(given.values())
    if (trains and not (measures and not fused.parts([*given]))) or (deferred and (trains or x.dtype != dtype)):
        return None
    if not fused.suits(views.of_operands(fused, given), dtype):
        return None
    fused, factors = replace(fused, channels_last=last, follows_group_norm=False), fused.upsampling
    if factors:
        fused = fused.without_upsampling(x, w)
        if fused.extra:
            given["w"] = upsampling.summed_taps(w, factors, fused.groups, last)
        else:
            given["x"] = upsampling.upsampled(x, factors)
    options = {name: each for name, each in options.items() if not (trains and name == "site")}
    # Inductor fuses these copies with what comes before them. Weights that get packed need none.
    for role in ("x", "residual", "addend", *(() if "site" in options else ("w",))):
        if role in given:
            is_image = not fused.is_linear or (fused.gives_images and role not in ("x", "w"))
            given[role] = dense(given[role].to(dtype), last and is_image)
    if deferred:
        fused = replace(fused, input_activation=deferred.activation)
        given |= {"input_scale": deferred.scale, "input_shift": deferred.shift}
    spelling = operator.spelled(fused, [*given, *["moments"] * measures], **options)
    if trains:
        return _Measuring.apply(fused, spelling, *given.values())  # type: ignore[no-untyped-call]
    return (torch.ops.miopy.fused_with_moments if measures else torch.ops.miopy.fused).default(
        [*given.values()], spelling
    )


class _Measuring(torch.autograd.Function):
    """A convolution that takes over nothing but the moments."""

    @staticmethod
    def forward(ctx: Any, fused: Fused, spelling: str, *tensors: Tensor) -> Any:
        y, moments = torch.ops.miopy.fused_with_moments.default(tensors, spelling)
        ctx.direction = Direction("forward", (), fused.geometry(*tensors[:2]))
        ctx.save_for_backward(*tensors[:2])
        ctx.mark_non_differentiable(moments)
        return y, moments

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        site = ctx.direction.gradients(ctx.needs_input_grad[2:])
        return None, None, *site.run(dense(gradients[0], True), *ctx.saved_tensors)
