"""Tells whether a tensor has changed, without reading it.

A tensor's version misses writes through `.data`, and inference tensors have none. So its storage is also marked as
copy-on-write, with no second owner: PyTorch then clears the mark at the next write of any kind, and copies nothing.
"""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class _Period:
    """The time between two writes to a storage."""

    is_marked: bool


_periods: weakref.WeakKeyDictionary[torch.UntypedStorage, _Period] = weakref.WeakKeyDictionary()


def state_of(tensor: Tensor) -> object:
    """Two states are equal only if the tensor is known to hold the same values."""
    storage = tensor.untyped_storage()
    period = _periods.get(storage)
    if period is None or (period.is_marked and not torch._C._is_cow_tensor(tensor)):  # type: ignore[attr-defined]
        period = _periods[storage] = _Period(_mark(tensor))
    version = None if tensor.is_inference() else tensor._version
    if not period.is_marked and (version is None or (tensor.is_cpu and storage.is_shared())):
        return object()
    return period, version, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def assume_changed(tensor: Tensor) -> None:
    _periods.pop(tensor.untyped_storage(), None)


def _mark(tensor: Tensor) -> bool:
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:  # The memory is not PyTorch's own: NumPy's, a mapped file's, or shared between processes.
        return False
    return True
