"""Tells whether tensors have changed, without reading them.

A tensor's version misses writes through `.data`, and inference tensors have none. So its storage is also marked as
copy-on-write, with no second owner: PyTorch then clears the mark at the next write, and copies nothing. Fused
optimisers on CUDA get past both, so every optimiser's step counts as a change too.
"""

import functools
import operator
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)

_has_mark = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_version, _is_over = operator.attrgetter("_version"), operator.attrgetter("is_over")


@dataclass
class _Period:
    """The time between two writes to a storage. Shared, as one watch's new mark would hide a write from the rest."""

    is_marked: bool
    is_over: bool = False


_periods: weakref.WeakKeyDictionary[torch.UntypedStorage, _Period] = weakref.WeakKeyDictionary()


class Watch:
    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        _listen_to_optimisers()
        self._tensors, self._present = tensors, [tensor for tensor in tensors if tensor is not None]
        self._views = [tensor.data for tensor in self._present]
        self._periods = [_period_of(tensor) for tensor in self._present]
        pairs = list(zip(self._present, self._periods, strict=True))
        self._marked = [tensor for tensor, period in pairs if period.is_marked]
        self._counted = [tensor for tensor in self._present if not tensor.is_inference()]
        self._versions = list(map(_version, self._counted))
        # Nothing tells of writes to these, so they are taken as changed in every call.
        self._is_blind = any(
            not period.is_marked and (tensor.is_inference() or (tensor.is_cpu and tensor.untyped_storage().is_shared()))
            for tensor, period in pairs
        )

    def is_unchanged(self, tensors: Sequence[Tensor | None]) -> bool:
        """Whether these are the watched tensors, with the values that they had."""
        return (
            not self._is_blind
            and all(map(operator.is_, tensors, self._tensors))
            and all(map(Tensor.is_set_to, self._present, self._views))
            and all(map(_has_mark, self._marked))
            and not any(map(_is_over, self._periods))
            and list(map(_version, self._counted)) == self._versions
        )


def assume_changed(tensor: Tensor | None) -> None:
    if tensor is None or not _periods or type(tensor) not in PLAIN_TENSORS or tensor.layout != torch.strided:
        return
    if period := _periods.pop(tensor.untyped_storage(), None):
        period.is_over = True


def _period_of(tensor: Tensor) -> _Period:
    storage = tensor.untyped_storage()
    period = _periods.get(storage)
    if period is None or (period.is_marked and not _has_mark(tensor)):
        assume_changed(tensor)
        period = _periods[storage] = _Period(_mark(tensor))
    return period


def _mark(tensor: Tensor) -> bool:
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:  # The memory is not PyTorch's own: NumPy's, a mapped file's, or shared between processes.
        return False
    return True


@functools.cache
def _listen_to_optimisers() -> None:
    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_compiling():  # A compiled step raises the versions.
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        assume_changed(parameter)

    register_optimizer_step_post_hook(after_step)
