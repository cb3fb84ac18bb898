"""A chain's steps, with what is known of each before any tensor is seen, and the variants that a chain may choose."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from torch import Tensor, fx

from miopy.activation import Activation
from miopy.torch import activations
from miopy.torch.fusion.chains import Link
from miopy.torch.fusion.match import Match
from miopy.torch.fusion.normed import Normed
from miopy.torch.fusion.norms import NormStep
from miopy.torch.fusion.pooling import Pooled, PoolStep
from miopy.torch.fusion.steps import PASSING, Step
from miopy.torch.fusion.written import AsWritten

_IMAGES = ("x", "residual", "addend")


class Variant(NamedTuple):
    channels_last: bool = False
    # A norm gives only its scale and shift. A convolution takes those two after its own tensors, and this activation.
    has_terms: bool = False
    activation: Activation | None = None
    # The last tensor holds moments, which a convolution writes and a norm reads.
    has_moments: bool = False


class Part(NamedTuple):
    link: Link
    # An "indifferent" call reads its operands however they lie, and of contiguous ones makes a contiguous result.
    kind: Literal["convolution", "norm", "indifferent", "other"]
    # Whether it writes to its first operand.
    writes: bool = False
    # Of a convolution or a norm: its Fused or Normed, its operands' roles, and what makes its steps.
    fused: Any = None
    roles: Sequence[str] = ()
    step_of: Callable[[Variant], Any] | None = None

    @property
    def images(self) -> Sequence[int]:
        """The values whose layout it cares for."""
        reads = self.link.reads
        return [at for at, role in zip(reads, self.roles, strict=True) if role in _IMAGES] if self.roles else reads

    @property
    def is_group_norm(self) -> bool:
        return self.kind == "norm" and self.fused.kind == "group"

    def could_apply(self, norm: "Part", place: int) -> bool:
        """Whether it is a convolution that alone reads the norm's result, and could make that as it loads."""
        fused, reads = self.fused, self.link.reads
        if self.kind != "convolution" or not norm.is_group_norm or {*norm.roles} - {"x", "gain", "shift"}:
            return False
        is_plain = (
            fused.groups == 1 and fused.output_padding is None and not (fused.upsampling or fused.input_activation)
        )
        return is_plain and reads[0] == place and place not in reads[1:] and place in self.link.drops


def part_of(match: Match, slots: Mapping[fx.Node, bool]) -> Part:
    """What it reads is not yet known. `slots` tell whether a module's tensor is frozen."""
    head = part_of(match.before_addition, slots).link.step.run if match.before_addition else None
    fused, roles, as_written, ending = match.fused, [*match.operands], AsWritten(match, head), match.ending
    if isinstance(fused, Pooled):
        return Part(Link(PoolStep(fused, as_written), (), ()), "indifferent")
    is_norm = isinstance(fused, Normed)
    is_frozen = all(slots.get(node) for role, node in match.operands.items() if role not in PASSING)

    @functools.cache
    def step_of(variant: Variant) -> NormStep | Step:
        own, moments = replace(fused, channels_last=variant.channels_last or None), ["moments"] * variant.has_moments
        if is_norm:
            return NormStep(replace(own, gives_terms=variant.has_terms), roles + moments, as_written)
        written: Any = as_written
        if variant.has_terms:
            own = replace(own, input_activation=variant.activation)
            written = functools.partial(_after_terms, as_written, variant.activation)
        terms = ["input_scale", "input_shift"] * variant.has_terms
        return Step(own, roles + terms + moments, None if moments else written, is_frozen, ending)

    link = Link(step_of(Variant()), (), ())
    if fused.axis != 1 if is_norm else fused.is_linear:
        return Part(link, "other")
    return Part(link, "norm" if is_norm else "convolution", False, fused, roles, step_of)


def _after_terms(as_written: AsWritten, activation: Activation | None, x: Tensor, *others: Tensor) -> Any:
    scale, shift = (each.view(*each.shape, *[1] * (x.dim() - 2)) for each in others[-2:])
    normed = activations.activated(x * scale + shift, *activations.spelled(activation))
    return as_written(normed.to(x.dtype), *others[:-2])
