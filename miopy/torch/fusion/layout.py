"""Channels last inside a run of steps whose tensors PyTorch would keep channels first, which tensor cores dislike.

A value is *turned* if PyTorch's would be contiguous, and ours is not. It is turned back for whatever could tell.
"""

import contextlib
import itertools
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from miopy.activation import Activation
from miopy.errors import NotFoundError
from miopy.torch import moments, settings
from miopy.torch.fusion import chains
from miopy.torch.fusion.chains import Chain, Link, Runnable
from miopy.torch.fusion.parts import Part, Variant
from miopy.torch.fusion.reordering import Reorder, lies
from miopy.torch.fusion.written import Call
from miopy.torch.geometry import as_laid_out, is_channels_last
from miopy.torch.sites import Shortcut, Site


def pays(x: Tensor) -> bool:
    dtype = settings.autocast_type(x)
    if x.is_cpu:  # Measured only for inference on images.
        return dtype == torch.float32 and x.dim() == 4 and not torch.is_grad_enabled()
    is_narrow = dtype == torch.float32 and settings.current(dtype, x.is_cuda).math in ("tf32", "bf16")
    return x.is_cuda and (is_narrow or dtype in (torch.float16, torch.bfloat16))


def chain_of(parts: Sequence[Part], outputs: list[int], inputs: int) -> Site:
    chain, turning = Chain([part.link for part in parts], outputs), _worth_turning(parts, outputs, inputs)
    return _Turning(chain, parts, outputs, turning) if turning else chain


def _worth_turning(parts: Sequence[Part], outputs: Sequence[int], inputs: int) -> set[int]:
    """The places of the parts in each connected region that saves more transpositions than it has edges."""
    regions: dict[int, set[int]] = {}
    for place, part in enumerate(parts, inputs):
        if part.kind != "other":
            region = {place}.union(*(regions.get(at, ()) for at in part.images))
            regions |= dict.fromkeys(region, region)
    leaving = {*outputs, *(at for part in parts if part.kind == "other" for at in part.link.reads)}
    gains: Counter[int] = Counter()
    for place, region in regions.items():
        gains[id(region)] += (parts[place - inputs].kind == "convolution") - (place in leaving)
    return {place for place, region in regions.items() if gains[id(region)] > 1}


class _Turning(Site):
    """It chooses its links as it first runs on tensors of some form, and then is a chain of them."""

    def __init__(self, plain: Chain, parts: Sequence[Part], outputs: Sequence[int], turning: set[int]) -> None:
        super().__init__()
        self._plain, self._parts, self._outputs, self._turning = plain, parts, outputs, turning
        self._reorders: dict[tuple[int, bool], Reorder] = {}
        # The values that are more than a convolution's input, so that more than their format shows.
        self._shown = {*outputs}.union(*(part.link.reads[part.kind == "convolution" :] for part in parts))
        self._measured = {part.link.reads[0] for part in parts if part.is_group_norm}

    def _checked(self, tensors: tuple[Any, ...]) -> tuple[Any, Shortcut | None]:
        if any(each is None for each in tensors) or not settings.is_unobserved(tensors) or not pays(tensors[0]):
            return self._plain.run(*tensors), self._plain.shortcut_for(*tensors)
        run = _FirstRun(tensors, self._reorders)
        for place, (part, reader) in enumerate(itertools.zip_longest(self._parts, self._parts[1:]), len(tensors)):
            applier = reader if reader and reader.could_apply(part, place) else None
            run.add(place, part, _Uses(place in self._turning, place in self._shown, place in self._measured, applier))
        outputs = [run.stock(place) for place in self._outputs]
        shortcut = chains.joined(self, run.links(outputs), run.shortcuts, outputs, len(tensors))
        return [run.tensors[at] for at in outputs], shortcut


def _has_gradient_to_turn(w: Tensor) -> bool:
    """Such weights are turned like an image, so that their gradient is turned back."""
    return settings.wants_gradient([w]) and not as_laid_out(w, True).is_contiguous()


class _Uses(NamedTuple):
    """What the other parts make of one's result."""

    may_turn: bool
    is_shown: bool
    # A group norm wants its moments.
    is_measured: bool
    # The convolution that could apply it, if it is a norm.
    applier: Part | None


@dataclass
class _Copies:
    """Where one value is among a run's tensors: with PyTorch's strides, turned, or both."""

    stock: int | None = None
    turned: int | None = None
    moments: int | None = None
    # With these, the copies are of a norm's input, and its reader is to apply that scale, shift and activation.
    terms: tuple[int, ...] = ()
    activation: Activation | None = None


class _FirstRun:
    """Its tensors are numbered as a chain's values, and the parts' values apart from those."""

    def __init__(self, inputs: Sequence[Tensor], reorders: dict[tuple[int, bool], Reorder]) -> None:
        self.tensors, self._inputs, self._reorders = dict(enumerate(inputs)), len(inputs), reorders
        self._values = {place: _Copies(place) for place in self.tensors}
        self._calls: list[tuple[Runnable, tuple[int, ...]]] = []
        self.shortcuts: list[Shortcut | None] = []

    def add(self, place: int, part: Part, uses: _Uses) -> None:
        (_, reads, drops), made = part.link, None
        if uses.may_turn and self._can_turn(part, uses.is_shown):
            rank = max(self._any_copy(at).dim() for at in part.images)
            images = [at for at in part.images if self._any_copy(at).dim() == rank]
            images += [
                at for at in reads[1:2] if part.kind == "convolution" and _has_gradient_to_turn(self._any_copy(at))
            ]
            operands = [self._turned(at) if at in images else self.stock(at) for at in reads]
            # The find mode "frozen" may have records only for channels first.
            with contextlib.suppress(NotFoundError):
                made = self._run(part, operands, True, uses)
        if made is None:
            made = self._run(part, operands := [self.stock(at) for at in reads], False, uses)
        is_same = not made.terms and self._tensor_of(made) is self.tensors[operands[0]]
        self._values[place] = self._values[reads[0]] if is_same else made
        for copies in self._values.values() if part.writes else ():
            copies.turned, copies.moments = copies.turned if copies.stock is None else None, None
        for at in drops:
            del self._values[at]
        alive = {
            at
            for copies in self._values.values()
            for at in (copies.stock, copies.turned, copies.moments, *copies.terms)
        }
        self.tensors = {at: each for at, each in self.tensors.items() if at in alive}

    def stock(self, value: int) -> int:
        copies = self._values[value]
        if copies.stock is None:
            copies.stock = self._reordered(value, False)
        return copies.stock

    def links(self, outputs: Sequence[int]) -> list[Link]:
        last_reader = {self._inputs + place: place for place in range(len(self._calls))}
        last_reader |= {at: place for place, (_, reads) in enumerate(self._calls) for at in reads}
        freed = {at: place for at, place in last_reader.items() if at >= self._inputs and at not in outputs}
        return [
            Link(step, reads, tuple({at for at in (*reads, self._inputs + place) if freed.get(at) == place}))
            for place, (step, reads) in enumerate(self._calls)
        ]

    def _run(self, part: Part, operands: list[int], is_turned: bool, uses: _Uses) -> _Copies:
        source, step = self._values[part.link.reads[0]], part.link.step
        is_deferred, room = self._is_deferred(operands, uses.applier), None
        if part.step_of:
            variant = Variant(is_turned, is_deferred or bool(source.terms), source.activation)
            operands = [*operands, *source.terms]
            if part.kind == "convolution" and uses.is_measured:
                room = self._room_for_moments(part.step_of(variant), operands, part.fused.groups)
            gathered = source.moments if part.is_group_norm else room
            step = part.step_of(variant._replace(has_moments=gathered is not None))
            operands += [] if gathered is None else [gathered]
        made, copies = self._call(step, operands), _Copies(moments=room)
        if is_deferred:
            terms = tuple(self._call(Call(operator.itemgetter(which)), [made]) for which in range(2))
            made, copies = operands[0], _Copies(terms=terms, activation=part.fused.activation)
        is_turned = is_turned and not lies(self.tensors[made], False)
        return replace(copies, turned=made) if is_turned else replace(copies, stock=made)

    def _is_deferred(self, operands: Sequence[int], applier: Part | None) -> bool:
        if applier is None:
            return False
        x, theirs = self.tensors[operands[0]], [*map(self._any_copy, applier.link.reads[1:])]
        if settings.wants_gradient([*theirs, *(self.tensors[at] for at in operands)]) or settings.is_autocast(x):
            return False
        return lies(x, True) and x.dim() == theirs[0].dim() and moments.deferring_pays(x, theirs[0])

    def _room_for_moments(self, step: Any, operands: Sequence[int], groups: Any) -> int | None:
        tensors = [self.tensors[at] for at in operands]
        if (form := step.result_form(*tensors)) is None:
            return None
        shape, dtype, last = form
        if not moments.pay(shape, dtype, tensors[0].device, last, groups, shape[0]):
            return None
        return self._call(Call(lambda x: x.new_empty((shape[0], 1, shape[1], 4), dtype=torch.float32)), operands[:1])

    def _can_turn(self, part: Part, is_shown: bool) -> bool:
        """Whether PyTorch's result would be contiguous, or nothing could tell that it is not."""
        reads, first = part.link.reads, self._values[part.link.reads[0]]
        if part.kind == "indifferent":
            has_turned = any(self._values[at].stock is None for at in reads[: 1 if part.writes else None])
            return has_turned and all(map(self._is_contiguous, reads))
        x, others = self._any_copy(reads[0]), part.images[1:]
        if not all(map(self._is_contiguous, others)) or x.dim() < 3:
            return False
        is_first = first.stock is None or not is_channels_last(x, x)
        if part.kind == "norm":
            return self._is_contiguous(reads[0]) or (is_first and not is_shown)
        w = self._any_copy(reads[1])
        # The operators that have gradients know no signals with channels last.
        has_format = x.dim() > 3 or not settings.wants_gradient(map(self._any_copy, reads))
        return is_first and x.dim() == w.dim() and has_format and not is_channels_last(w, w)

    def _any_copy(self, value: int) -> Tensor:
        return self._tensor_of(self._values[value])

    def _tensor_of(self, copies: Any) -> Tensor:
        return self.tensors[copies.turned if copies.stock is None else copies.stock]

    def _is_contiguous(self, value: int) -> bool:
        x = self._any_copy(value)
        return self._values[value].stock is None or (x.is_contiguous() and not is_channels_last(x, x))

    def _turned(self, value: int) -> int:
        copies = self._values[value]
        if copies.turned is None:
            if lies(x := self._any_copy(value), True) or (x.shape[2:].numel() == 1 and x.is_contiguous()):
                return self.stock(value)
            copies.turned = self._reordered(value, True)
        return copies.turned

    def _reordered(self, value: int, channels_last: bool) -> int:
        copies: Any = self._values[value]
        reorder = self._reorders.setdefault((value, channels_last), Reorder(channels_last))
        return self._call(reorder, [copies.stock if channels_last else copies.turned])

    def _call(self, step: Runnable, reads: Sequence[int]) -> int:
        operands, place = [self.tensors[at] for at in reads], self._inputs + len(self._calls)
        self.tensors[place] = step.run(*operands)
        self._calls.append((step, tuple(reads)))
        self.shortcuts.append(step.shortcut_for(*operands))
        return place
