"""A step's tensors as a convolution takes them, where its graph has their axes otherwise."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from miopy.torch import settings
from miopy.torch.live import Bound

if TYPE_CHECKING:
    from miopy.torch.fusion.steps import Fused


def differ(fused: "Fused") -> bool:
    return fused.is_linear or fused.gain_axes is not None


def exist(fused: "Fused", given: Mapping[str, Tensor]) -> bool:
    if fused.gain_axes is not None:
        shape, ones = tuple(given["gain"].shape), fused.gain_axes
        if not ones < len(shape) <= fused.rank + 2 or shape[-1 - ones] != given["gain"].numel():
            return False
    images = [each for role, each in given.items() if role in ("x", "residual", "addend")]
    return not fused.is_linear or ({each.dim() for each in images}, given["w"].dim()) == ({4}, 2)


def linear_pays(x: Tensor, w: Tensor) -> bool:
    """Only where miopy's kernels have been measured to beat PyTorch's matrix product and what follows it."""
    dtypes = (torch.float16, torch.bfloat16) if x.is_cuda else (torch.float32,)
    return settings.autocast_type(x) in dtypes and x.shape[-1] == w.shape[1]


def of_operands(fused: "Fused", given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    viewed = dict(given)
    if fused.gain_axes is not None:
        viewed["gain"] = given["gain"].flatten()
    if fused.is_linear:
        moved = given.keys() & ({"x"} if fused.gives_images else {"x", "residual", "addend"})
        viewed |= {role: given[role].movedim(-1, 1) for role in moved} | {"w": given["w"].detach()[..., None, None]}
    return viewed


def of_result(fused: "Fused", result: Any) -> Any:
    is_moved = fused.is_linear and not fused.gives_images and result is not None
    return result.movedim(1, -1).detach() if is_moved else result


def dropped(fused: "Fused", bound: Bound, result: Tensor) -> Bound | None:
    """The shortcut for the tensors as they come, if it only takes their addresses. `result` is the step's."""
    binding = bound.binding
    device = binding.backend.engine.device
    if not (device.is_cpu or device.launcher == "cuda") or any(map(callable, bound.operands.values())):
        return None
    last = binding.channels_last and (fused.gives_images or not fused.is_linear)
    form = (result.shape, result.stride(), result.dtype)
    return replace(bound, binding=replace(binding, channels_last=last, form=form))
