"""Channels last inside a run of steps whose tensors PyTorch would keep channels first, which tensor cores dislike.

A value is *turned* if PyTorch's would be contiguous, and ours is not. It is turned back for whatever could tell.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from miopy.errors import NotFoundError
from miopy.torch import moments, settings
from miopy.torch.fusion import chains
from miopy.torch.fusion.chains import Chain, Link, Runnable
from miopy.torch.fusion.reordering import Reorder, lies
from miopy.torch.fusion.written import Call
from miopy.torch.geometry import is_channels_last
from miopy.torch.sites import Shortcut, Site

# An "indifferent" call reads its operands however they lie, and of contiguous ones makes a contiguous result.
Kind = Literal["convolution", "norm", "indifferent", "other"]
# Takes whether the result is to be channels last, and whether the step has the role "moments" after its others.
Variant = Callable[[bool, bool], Any]
_IMAGES = ("x", "residual", "addend")


class Part(NamedTuple):
    link: Link
    kind: Kind
    # Of a convolution or a norm: its operands' roles, and what makes its variants.
    roles: Sequence[str] = ()
    variant: Variant | None = None
    # Whether it is a norm that can take each image's moments from the convolution before it.
    takes_moments: bool = False
    # Whether it writes to its first operand.
    writes: bool = False

    @property
    def images(self) -> Sequence[int]:
        """The values whose layout it cares for."""
        reads = self.link.reads
        return [at for at, role in zip(reads, self.roles, strict=True) if role in _IMAGES] if self.roles else reads


def pays(x: Tensor) -> bool:
    dtype = settings.autocast_type(x)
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
        self._measured = {part.link.reads[0] for part in parts if part.takes_moments}

    def _checked(self, tensors: tuple[Any, ...]) -> tuple[Any, Shortcut | None]:
        if any(each is None for each in tensors) or not settings.is_unobserved(tensors) or not pays(tensors[0]):
            return self._plain.run(*tensors), self._plain.shortcut_for(*tensors)
        run = _FirstRun(tensors, self._reorders)
        for place, part in enumerate(self._parts, len(tensors)):
            run.add(place, part, place in self._turning, place in self._shown, place in self._measured)
        outputs = [run.stock(place) for place in self._outputs]
        shortcut = chains.joined(self, run.links(outputs), run.shortcuts, outputs, len(tensors))
        return [run.tensors[at] for at in outputs], shortcut


@dataclass
class _Copies:
    """Where one value is among a run's tensors: with PyTorch's strides, turned, or both."""

    stock: int | None = None
    turned: int | None = None
    moments: int | None = None


class _FirstRun:
    """Its tensors are numbered as a chain's values, and the parts' values apart from those."""

    def __init__(self, inputs: Sequence[Tensor], reorders: dict[tuple[int, bool], Reorder]) -> None:
        self.tensors, self._inputs, self._reorders = dict(enumerate(inputs)), len(inputs), reorders
        self._values = {place: _Copies(place) for place in self.tensors}
        self._calls: list[tuple[Runnable, tuple[int, ...]]] = []
        self.shortcuts: list[Shortcut | None] = []

    def add(self, place: int, part: Part, may_turn: bool, is_shown: bool, is_measured: bool) -> None:
        (_, reads, drops), made = part.link, None
        if may_turn and self._can_turn(part, is_shown):
            rank = max(self._any_copy(at).dim() for at in part.images)
            images = [at for at in part.images if self._any_copy(at).dim() == rank]
            operands = [self._turned(at) if at in images else self.stock(at) for at in reads]
            # The find mode "frozen" may have records only for channels first.
            with contextlib.suppress(NotFoundError):
                made = self._run(part, operands, True, is_measured)
        if made is None:
            made = self._run(part, operands := [self.stock(at) for at in reads], False, is_measured)
        is_same = self._tensor_of(made) is self.tensors[operands[0]]
        self._values[place] = self._values[reads[0]] if is_same else made
        for copies in self._values.values() if part.writes else ():
            copies.turned, copies.moments = copies.turned if copies.stock is None else None, None
        for at in drops:
            del self._values[at]
        alive = {at for copies in self._values.values() for at in (copies.stock, copies.turned, copies.moments)}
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

    def _run(self, part: Part, operands: list[int], is_turned: bool, is_measured: bool) -> _Copies:
        step, gathered = part.variant(is_turned, False) if part.variant else part.link.step, None
        if part.takes_moments:
            gathered = self._values[part.link.reads[0]].moments
        elif is_measured and part.kind == "convolution":
            gathered = self._room_for_moments(step, operands)
        if gathered is not None and part.variant:
            step, operands = part.variant(is_turned, True), [*operands, gathered]
        made, kept = self._call(step, operands), None if part.takes_moments else gathered
        is_turned = is_turned and not lies(self.tensors[made], False)
        return _Copies(None, made, kept) if is_turned else _Copies(made, None, kept)

    def _room_for_moments(self, step: Any, operands: Sequence[int]) -> int | None:
        tensors = [self.tensors[at] for at in operands]
        if (form := step.result_form(*tensors)) is None:
            return None
        shape, dtype, last = form
        if not moments.pay(shape, dtype, tensors[0].device, last, step.groups, shape[0]):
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
            if lies(self._any_copy(value), True):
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
