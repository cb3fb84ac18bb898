"""A convolution that reads its weights, bias and batch norm as they are at each call."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from miopy.api.handle import resolved
from miopy.api.running import OPERANDS
from miopy.dispatch.arrays.torch_cpu import refuse_if_freed
from miopy.problem import INPUT_TERMS
from miopy.solvers.common.epilogue import PARAMETERS
from miopy.torch import casting, channel_terms
from miopy.torch.binding import NARROW_BIASES, Adapter, Binding, Convolving, adapter
from miopy.torch.channel_terms import Terms
from miopy.torch.sites import Shortcut
from miopy.torch.straight_line import Recorder, StraightLine, Value

# Makes one operand of a launch from all of a call's tensors.
Source = Callable[[Sequence[Tensor]], Tensor]
_TERMS = ("scale", "bias")


@dataclass(frozen=True)
class _Adapted:
    """A Source that reads one tensor."""

    place: int
    adapt: Adapter
    # The same, for warm calls.
    shortcut: Shortcut

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor:
        return self.adapt(tensors[self.place])


@dataclass(frozen=True)
class Bound:
    """A shortcut in parts, so that a chain can work out the terms of many layers in one launch."""

    binding: Binding
    # By their names in the plan: which of the call's tensors each operand is, or how it is made from them.
    operands: Mapping[str, int | Source]
    # Whether what was packed still holds for the call's tensors.
    is_current: Callable[[Sequence[Tensor]], bool] | None = None
    # What a launch before it must work out, and from which of the call's tensors.
    terms: Terms | None = None
    term_places: Sequence[int] = field(default=())

    def __call__(self, *tensors: Tensor) -> Any:
        return self.alone(*tensors)

    @property
    def final(self) -> Shortcut | None:
        return self.alone.final

    @cached_property
    def alone(self) -> StraightLine:
        if self.terms is None:
            return self.reading(None)
        folder, places = channel_terms.on_cuda(self.binding.backend, [self.terms]), self.term_places
        convolve = self.reading(folder.offsets(0))

        def body(record: Recorder, *values: Value) -> Any:
            return record(convolve, *values, record(folder.shortcut, *[values[at] for at in places]))

        return StraightLine(body)

    def reading(self, offsets: Mapping[str, int] | None) -> StraightLine:
        """With the offsets of its terms, the shortcut takes the tensor that holds them last."""
        operands = {**self.operands, **dict.fromkeys(_TERMS if self.terms else (), -1)}
        launch, is_current = self.binding.shortcut([*operands], offsets), self.is_current

        def body(record: Recorder, *values: Value) -> Any:
            # Only the kernel reads these, so they need not exist as tensors.
            direct = {each % len(values) for each in operands.values() if isinstance(each, int)}
            others = [None if place in direct else value for place, value in enumerate(values)]
            if is_current is not None:
                record.check(lambda *tensors: is_current(tensors) or None, *others)

            def ready(each: int | Source) -> Any:
                if isinstance(each, _Adapted):
                    return record(each.shortcut, values[each.place])
                return values[each] if isinstance(each, int) else record(lambda *tensors: each(tensors), *others)

            return record(launch, *map(ready, operands.values()))

        return StraightLine(body)


def getter(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    return operator.itemgetter(*places) if len(places) > 1 else lambda values: [values[place] for place in places]


def run(
    convolving: Convolving, given: Mapping[str, Tensor], dtype: torch.dtype, eps: float = 0
) -> tuple[Tensor, Bound | None]:
    """`given` has a call's tensors in order: by their names in a plan, a batch norm's roles, and "slopes"."""
    first, second = (given[name] for name in OPERANDS[convolving.kind])
    channels = convolving.result_channels(second.shape)
    operands, tensors = sources(convolving, given, dtype, channels), [*given.values()]
    wide, places = wide_type(dtype), {name: place for place, name in enumerate(given)}
    roles, terms, made = [role for role in channel_terms.ROLES if role in given], None, {}
    if "w" in given and _needs_only_cast(convolving, given["w"], dtype):
        operands["w"] = _Adapted(places["w"], casting.BY_PYTORCH[dtype], casting.shortcut(given["w"], dtype))
    if roles == ["bias"]:
        bias = given["bias"]
        read_as = bias.dtype if bias.dtype in NARROW_BIASES and wide == torch.float32 else wide
        operands["bias"] = _source(places["bias"], adapter(bias, read_as, False) if dtype.is_floating_point else None)
    elif roles and first.is_cuda and wide == torch.float32:
        terms = Terms.of(given, channels, eps)
        made = _terms_on_cuda(convolving, terms, [given[role] for role in roles])
    elif roles:

        def term(which: int) -> Source:
            def source(tensors: Sequence[Tensor]) -> Any:
                return channel_terms.by_operators({role: tensors[places[role]] for role in roles}, eps, wide)[which]

            return source

        operands |= {"scale": term(0), "bias": term(1)}
    result, binding = convolving.run(operands_of(operands, tensors) | made)
    return result, Bound(binding, operands, None, terms, [places[role] for role in roles]) if binding else None


def sources(
    convolving: Convolving, given: Mapping[str, Tensor], dtype: torch.dtype, channels: int
) -> dict[str, int | Source]:
    """For all but the bias and the batch norm."""
    found: dict[str, int | Source] = {}
    for place, (name, tensor) in enumerate(given.items()):
        refuse_if_freed(tensor)
        if name == "slopes":
            found[PARAMETERS] = _source(place, lambda slopes: slopes.to(wide_type(dtype)).expand(channels).contiguous())
        elif name == "moments" or (name == "w" and tensor.dtype == dtype and convolving.reorders(tensor)):
            found[name] = place
        elif name in INPUT_TERMS:
            found[name] = _source(place, adapter(tensor, torch.float32, False))
        elif name not in channel_terms.ROLES:
            found[name] = _source(place, adapter(tensor, dtype, convolving.geometry.channels_last))
    return found


def operands_of(operands: Mapping[str, int | Source], tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {name: tensors[each] if isinstance(each, int) else each(tensors) for name, each in operands.items()}


def wide_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def _source(place: int, adapt: Adapter | None) -> int | Source:
    return place if adapt is None else _Adapted(place, adapt, adapt)


def _needs_only_cast(convolving: Convolving, w: Tensor, dtype: torch.dtype) -> bool:
    if w.dtype == dtype or not dtype.is_floating_point:
        return False
    return convolving.reorders(w) or adapter(w, w.dtype, convolving.geometry.channels_last) is None


def _terms_on_cuda(convolving: Convolving, terms: Terms, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    folder = channel_terms.on_cuda(resolved(convolving.settings.handle)._backend_of(tensors[0]), [terms])
    with torch.cuda.device(tensors[0].device):
        values = folder.shortcut(*tensors)
    return {name: values[folder.offsets(0)[name] // 4 :][: terms.channels] for name in _TERMS}
