"""What a norm that takes statistics computes, apart from its tensors.

Those go by roles: "x", and any of "bias", "gain", "shift" and "residual", as in a NormProblem. A batch norm may have
the running "mean" and "variance", and a "count" of batches. "moments" are partial ones of x, which save a pass over it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from miopy import dtypes
from miopy.activation import Activation
from miopy.solvers.generic.norms import VECTORS, NormProblem
from miopy.torch import activations
from miopy.torch.kernel_calls import TYPES

# The roles that it writes to, and those that have gradients.
RUNNING, DIFFERENTIABLE = ("mean", "variance", "count"), ("x", "bias", "gain", "shift", "residual")
# Those that have the result's shape, with their gradients'.
WHOLE = ("x", "residual", "y", "dy", "more_dy")


@dataclass(frozen=True)
class Normed:
    """The kinds "layer" and "rms" are over the last axis. "unit", "group" and "batch" have their channels second."""

    kind: str
    eps: float
    # None gives each channel its own.
    groups: Any = None
    # How many the input must have, if the function was told.
    channels: Any = None
    # How many axes it must have for the bias to lie along the second.
    dimensions: int | None = None
    factor: float = 1.0
    activation: Activation | None = None
    # Only convolutions read it, so nobody can tell how it lies in memory, or in which type under autocast.
    feeds_convolutions: bool = False
    # How far a "batch" norm moves its running statistics.
    momentum: float = 0.0
    # The residual is the sum's first term, so PyTorch's result lies as it does.
    residual_leads: bool = False
    # How the result lies, unless that follows PyTorch. It does not bear on norms over the last axis.
    channels_last: bool | None = None
    # In place of its result it gives float32 [2, N, C]: the scales and shifts that make it x * scale + shift, less the
    # activation. Only for a "group" norm with no bias, residual or gradient.
    gives_terms: bool = False

    @property
    def axis(self) -> int:
        return -1 if self.kind in ("layer", "rms") else 1

    def suits(self, given: Mapping[str, Tensor]) -> bool:
        """Whether the kernels take these tensors. The sizes may be symbols."""
        x, typed = given["x"], [each for role, each in given.items() if role != "count"]
        if x.dim() < 3 or self.dimensions not in (None, x.dim()) or any(each.dtype not in TYPES for each in typed):
            return False
        if any(each.device != x.device for each in given.values()):
            return False
        if self.kind not in ("group", "batch") and given.keys() - {"x", "gain", "shift"}:
            return False
        channels, groups = x.shape[self.axis], 1 if self.groups is None else self.groups
        along = (channels, *[1] * (x.dim() - 2)) if self.kind == "unit" else (channels,)
        shapes = dict.fromkeys(VECTORS, along) | {"residual": tuple(x.shape), "count": ()}
        if any(tuple(given[role].shape) != shape for role, shape in shapes.items() if role in given):
            return False
        if any(given[role].requires_grad or not given[role].is_contiguous() for role in RUNNING if role in given):
            return False
        if ("count" in given and given["count"].dtype != torch.int64) or self.channels not in (None, channels):
            return False
        return type(groups) is int and groups > 0 and channels % groups == 0 and x.numel() > x.shape[0] * channels

    def problem(self, given: Mapping[str, Tensor], dtype: torch.dtype, last: bool) -> NormProblem:
        """With `last`, the second axis is the fastest in memory."""
        x, channels = given["x"], given["x"].shape[self.axis]
        return NormProblem(
            self.kind,
            x.shape[0],
            channels,
            x.numel() // (x.shape[0] * channels),
            last or self.axis == -1,
            self.eps,
            dtypes.dtype_name("x", x.dtype),
            dtypes.dtype_name("result", dtype),
            tuple((role, dtypes.dtype_name(role, given[role].dtype)) for role in VECTORS if role in given),
            self.groups or channels,
            self.factor,
            self.activation,
            has_residual="residual" in given,
            momentum=self.momentum,
            counts="count" in given,
            given_parts=given["moments"].numel() // (4 * channels) if "moments" in given else 0,
            only_terms=self.gives_terms,
        )

    def by_operators(self, given: Mapping[str, Tensor]) -> Tensor:
        """In float32 or better. It leaves running statistics as they are."""
        wide = torch.promote_types(given["x"].dtype, torch.float32)
        x, bias, gain, shift, residual = (given[role].to(wide) if role in given else None for role in DIFFERENTIABLE)
        assert x is not None
        if self.gives_terms:
            groups = self.groups or x.shape[1]
            spread = torch.var_mean(x.reshape(len(x), groups, -1), 2, correction=0)
            variance, mean = (each.repeat_interleave(x.shape[1] // groups, 1) for each in spread)
            scale = (variance + self.eps).rsqrt() * (1 if gain is None else gain)
            return torch.stack([scale, (0 if shift is None else shift) - mean * scale])
        x = x.contiguous() if bias is None else x.contiguous() + bias.view(-1, *[1] * (x.dim() - 2))
        if self.kind == "batch":
            y = functional.batch_norm(x, None, None, gain, shift, True, 0, self.eps)
        elif self.kind == "group":
            y = functional.group_norm(x, self.groups or x.shape[1], gain, shift, self.eps)
        elif self.kind == "layer":
            y = functional.layer_norm(x, x.shape[-1:], gain, shift, self.eps)
        elif self.kind == "rms":
            y = functional.rms_norm(x, x.shape[-1:], gain, self.eps)
        else:
            y = functional.normalize(x, dim=1, eps=self.eps) * self.factor * (1 if gain is None else gain)
        return activations.activated(y if residual is None else y + residual, *activations.spelled(self.activation))
