"""Weights for inference, with a batch norm folded in and packed once.

PyTorch gives no reliable sign of a write. So a packed copy serves only while the whole content of its tensors is
found unchanged, or while the user's promise of that holds.
"""

import ctypes
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor

from miopy.activation import as_activation
from miopy.api.weights import Weights
from miopy.dispatch.arrays.torch_cpu import as_numpy
from miopy.dispatch.prepared import remember
from miopy.torch import channel_terms, compat, live
from miopy.torch.binding import Convolving
from miopy.torch.geometry import as_laid_out
from miopy.torch.live import Bound

_MOST_PACKS = 4
# Weights that were new in this many calls in a row are not worth packing.
_RESTLESS_CALLS = 3


@dataclass
class _Pack:
    fingerprint: Hashable
    # In how many calls in a row the weights were new.
    streak: int
    weights: Weights | None = None
    # The packed tensors' shapes and types, on the meta device.
    forms: dict[str, Tensor] | None = None


class Packs:
    """One step's packed copies, one for each type, format and device that it has run in."""

    def __init__(self, is_frozen: bool) -> None:
        self._is_frozen = is_frozen
        self._packs: dict[Hashable, _Pack] = {}

    def run(
        self, convolving: Convolving, given: Mapping[str, Tensor], dtype: torch.dtype, eps: float
    ) -> tuple[Tensor, Bound | None]:
        """As `live.run`, which it falls back on."""
        packed = {name: each for name, each in given.items() if name == "w" or name in channel_terms.ROLES}
        w, tensors = given["w"], [*given.values()]
        # Comparing a GPU's weights would make the host wait, and a graph could not record it.
        if not (self._is_frozen or (w.is_cpu and _is_dense(w))):
            return live.run(convolving, given, dtype, eps)
        operands = live.sources(convolving, given, dtype, convolving.result_channels(w.shape))
        del operands["w"]
        # Inductor builds a short frozen vector anew in each call, so only the filters' address tells anything.
        watched = ("w",) if self._is_frozen else packed
        read = live.getter([place for place, name in enumerate(given) if name in watched])
        fingerprint_of = _addresses if self._is_frozen else _contents
        fingerprint = fingerprint_of(read(tensors))
        key = (
            dtype,
            convolving.geometry.channels_last,
            *((t.shape, t.stride(), t.dtype, t.device) for t in packed.values()),
        )
        pack = self._packs.get(key)
        if pack is None or pack.fingerprint != fingerprint:
            pack = _Pack(fingerprint, 0 if pack is None else pack.streak + 1)
            remember(self._packs, key, pack, _MOST_PACKS)
        else:
            pack.streak = 0
        if pack.weights is None:
            # The two ways round differently. And packing passes through the host, which a graph cannot record.
            is_restless = pack.streak >= _RESTLESS_CALLS and not convolving.settings.deterministic
            if is_restless or (w.is_cuda and compat.is_capturing()):
                return live.run(convolving, given, dtype, eps)[0], None
            _fill(pack, convolving, packed, dtype, eps)
        result, binding = convolving.run(live.operands_of(operands, tensors), pack.forms, pack.weights)
        if binding is None or pack.streak:  # The next call must come this way, to end the streak.
            return result, None
        return result, Bound(binding, operands, lambda tensors: fingerprint_of(read(tensors)) == fingerprint)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.movedim(1, -1).is_contiguous()


def _addresses(tensors: Sequence[Tensor]) -> Hashable:
    return tuple(map(Tensor.data_ptr, tensors))


def _contents(tensors: Sequence[Tensor]) -> Hashable:
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        if not (address := tensor.data_ptr()):
            return None
        digest.update((ctypes.c_char * tensor.nbytes).from_address(address))
    return digest.digest()


def _fill(pack: _Pack, convolving: Convolving, given: Mapping[str, Tensor], dtype: torch.dtype, eps: float) -> None:
    scale, shift = channel_terms.by_operators(given, eps, live.wide_type(dtype))
    w, geometry = given["w"].detach(), convolving.geometry
    if scale is not None:
        ones = [1] * len(geometry.stride)
        if convolving.kind == "transpose":
            w = (w.unflatten(0, (geometry.groups, -1)) * scale.view(geometry.groups, 1, -1, *ones)).flatten(0, 1)  # type: ignore[no-untyped-call]
        else:
            w = w * scale.view(-1, 1, *ones)
    tensors = {"w": w.to(dtype)} | ({} if shift is None else {"bias": shift})
    arrays = {name: as_numpy(as_laid_out(each, geometry.channels_last)).copy() for name, each in tensors.items()}
    pack.forms = {name: each.to("meta") for name, each in tensors.items()}
    pack.weights = Weights(arrays, as_activation(convolving.activation))
