"""A bias and a batch norm as they are now, as the float32 scale and shift that an epilogue takes."""

import itertools
import struct
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from miopy.dispatch.arrays.backend import ArrayBackend
from miopy.dispatch.engine import Engine
from miopy.dispatch.prepared import remember
from miopy.plan import Launch, PerPhase, RunTime
from miopy.solvers.common.grid import ceil_div, round_up

ROLES = ("bias", "mean", "variance", "gain", "shift")
# As many as keep the kernel's arguments within the 4 KiB that CUDA takes.
MOST_LAYERS = 64
_KINDS = {None: 0, torch.float32: 1, torch.float16: 2, torch.bfloat16: 3}
_GROUP_SIZE = 128
# In floats. Each vector starts where any kernel may read it with wide loads.
_ALIGNMENT = 64

_made: weakref.WeakKeyDictionary[Engine, dict[tuple["Terms", ...], "OnCuda"]] = weakref.WeakKeyDictionary()


class Terms(NamedTuple):
    """One layer's."""

    channels: int
    # By role; None where it has no such tensor.
    dtypes: tuple[torch.dtype | None, ...]
    eps: float

    @staticmethod
    def of(tensors: Mapping[str, Tensor], channels: int, eps: float) -> "Terms":
        dtypes = tuple(tensors[role].dtype if role in tensors else None for role in ROLES)
        return Terms(channels, dtypes, eps if "variance" in tensors else 0.0)

    @property
    def roles(self) -> list[str]:
        return [role for role, dtype in zip(ROLES, self.dtypes, strict=True) if dtype is not None]


def by_operators(tensors: Mapping[str, Tensor], eps: float, wide: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
    """The scale and the shift, by PyTorch's operators. Either is None where there is nothing to do."""
    bias, mean, variance, gain, shift = (tensors[role].detach().to(wide) if role in tensors else None for role in ROLES)
    if mean is None or variance is None:
        return gain, bias if gain is None else gain * (0 if bias is None else bias)
    scale = (variance + eps).rsqrt() * (1 if gain is None else gain)
    return scale, ((0 if bias is None else bias) - mean) * scale + (0 if shift is None else shift)


def places_of(layers: Sequence[Terms]) -> list[int]:
    """In floats: where each layer's scale and then its shift begin, and at last where they all end."""
    return [0, *itertools.accumulate(round_up(each.channels, _ALIGNMENT) for each in layers for _ in range(2))]


def launch_of(layers: Sequence[Terms], most: int = MOST_LAYERS) -> Launch:
    def table(values: Sequence[int]) -> PerPhase:
        return PerPhase((*values, *[0] * (most - len(values))), run_time=True)

    present = {f"{role}{place}" for place, each in enumerate(layers) for role in each.roles}
    names = (f"{role}{place}" for place in range(most) for role in ROLES)
    blocks, places = ceil_div(max(each.channels for each in layers), _GROUP_SIZE), places_of(layers)
    kinds = [sum(_KINDS[dtype] << 2 * role for role, dtype in enumerate(each.dtypes)) for each in layers]
    return Launch(
        "channel_terms",
        ("terms", *(name if name in present else "terms" for name in names)),
        len(layers) * blocks,
        _GROUP_SIZE,
        constants={"LAYERS": most, "ALIGNMENT": _ALIGNMENT},
        sizes={
            "BLOCKS": RunTime(blocks),
            "CHANNELS": table([each.channels for each in layers]),
            "KINDS": table(kinds),
            "EPS_BITS": table([struct.unpack("i", struct.pack("f", each.eps))[0] for each in layers]),
            "START": table(places[:-1:2]),
        },
        context={"roles": ROLES},
        wide=False,
    )


def on_cuda(backend: ArrayBackend, layers: Sequence[Terms]) -> "OnCuda":
    """Layers and shapes with the same terms share one."""
    known = _made.setdefault(backend.engine, {})
    if (found := known.get(key := tuple(layers))) is None:
        remember(known, key, found := OnCuda(backend, layers))
    return found


class OnCuda:
    """Works the terms of up to MOST_LAYERS layers out in one launch, which a graph replays with the rest."""

    def __init__(self, backend: ArrayBackend, layers: Sequence[Terms]) -> None:
        from miopy.runtime.cuda_launcher import Operand
        from miopy.torch import cuda

        self._executable = backend.engine.utility(tuple(layers), lambda: launch_of(layers))
        self._places = places_of(layers)
        tensors = (Operand(f"{role}{at}", alignment=2) for at, each in enumerate(layers) for role in each.roles)
        form = ((self._places[-1],), (1,), torch.float32)
        # It takes each layer's tensors in turn.
        self.shortcut = cuda.launching(backend, self, self._executable, [Operand("terms"), *tensors], {}, form)

    def offsets(self, layer: int) -> dict[str, int]:
        """In bytes, by the epilogue's names."""
        return {"scale": 4 * self._places[2 * layer], "bias": 4 * self._places[2 * layer + 1]}
