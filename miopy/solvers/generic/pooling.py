"""Plans for what stands between convolutions, with the channels last (kernels/generic/pool_*.cl).

Every size but a window's arrives at run time, so a network's layers share a few kernels.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from miopy import dtypes
from miopy.device import Device
from miopy.plan import Launch, Plan, RunTime, Size
from miopy.solvers.common.cost import memory_seconds
from miopy.solvers.common.grid import balanced, ceil_div, item_launch, widest

_GPU_GROUP_SIZE = 256
# The positions that one work-item of a GPU adds up, before a second launch is worth its while.
_LONGEST_RUN = 96
# A CPU's item walks down each column of this many bytes, which must stay in the first cache.
_CPU_RUN_BYTES = 16384

Pair = tuple[int, int]


@dataclass(frozen=True)
class Images:
    """Dense, N x H x W x C."""

    batch: int
    height: int
    width: int
    channels: int
    dtype: str

    @property
    def positions(self) -> int:
        return self.height * self.width

    @property
    def elements(self) -> int:
        return self.batch * self.positions * self.channels


@dataclass(frozen=True)
class Mean:
    """Over each whole image."""

    kind: ClassVar = "mean"


@dataclass(frozen=True)
class Window:
    kind: Literal["max", "average"]
    taps: Pair
    stride: Pair
    padding: Pair
    counts_padding: bool = False


@dataclass(frozen=True)
class Gate:
    """A factor for each image and channel."""

    kind: ClassVar = "gate"
    has_sigmoid: bool = False
    has_residual: bool = False
    has_relu: bool = False


def mean(images: Images, device: Device) -> Plan:
    """From "x" to "y", which has one position to an image."""
    run = _cpu_run(images) if device.is_cpu else _LONGEST_RUN
    shares = _shares(images, device, 8, run)
    if shares["SPLITS"] == 1:
        return Plan((_over_images("pool_mean", ("x", "y"), images, device, shares | {"DIVISOR": images.positions}),))
    if not device.is_cpu:
        shares = _shares(images, device, 8, run // 3)
    first = _over_images("pool_mean", ("x", "parts"), images, device, shares | {"DIVISOR": images.positions}, "float32")
    parts = replace(images, height=shares["SPLITS"], width=1, dtype="float32")
    sizes = _shares(parts, device, 8, parts.positions) | {"DIVISOR": 1}
    second = _over_images("pool_mean", ("parts", "y"), parts, device, sizes, images.dtype)
    return Plan((first, second), {"parts": 4 * parts.elements})


def gate(images: Images, gating: Gate, device: Device) -> Plan:
    """From "gated", "gate" with one position to an image, and any "residual", to "y", which may be either large one."""
    sizes = _shares(images, device, 32, _cpu_run(images) if device.is_cpu else 4) | {"HAS_SIGMOID": gating.has_sigmoid}
    buffers = ("gated", "gate", "residual" if gating.has_residual else "gated", "y")
    launch = _over_images("pool_gate", buffers, images, device, sizes)
    flags = {"HAS_RESIDUAL": gating.has_residual, "HAS_RELU": gating.has_relu}
    return Plan((replace(launch, constants={**launch.constants, **flags}),))


def over_windows(images: Images, window: Window, result: Pair, device: Device, keeps_winners: bool = False) -> Plan:
    """From "x" to "y", and to "winners" if they are kept: a byte for each maximum. Each window must reach the image."""
    buffers = ("x", "y", "winners") if keeps_winners else ("x", "y")
    flags = {"AVERAGES": window.kind == "average", "KEEPS_WINNERS": keeps_winners}
    return _windowed("pool_window", buffers, images, window, result, result[0] * result[1], device, flags)


def max_gradient(images: Images, window: Window, result: Pair, device: Device) -> Plan:
    """From "dy" and "winners" to "dx"."""
    return _windowed("pool_max_gradient", ("dy", "winners", "dx"), images, window, result, images.positions, device, {})


def _windowed(
    kernel: str,
    buffers: tuple[str, ...],
    images: Images,
    window: Window,
    result: Pair,
    positions: int,
    device: Device,
    flags: Mapping[str, int],
) -> Plan:
    """It writes so many `positions` of each image."""

    def by_axis(**pairs: Pair) -> dict[str, int]:
        return {f"{name}_{axis}": pair[at] for name, pair in pairs.items() for at, axis in enumerate("HW")}

    width = _width(images, device)
    vectors = images.channels // width
    items = images.batch * positions * (1 if device.is_cpu else vectors)
    sizes = by_axis(SOURCE=(images.height, images.width), RESULT=result, PAD=window.padding)
    sizes |= {"VECTORS": vectors, "ITEMS": items, "COUNTS_PADDING": int(window.counts_padding)}
    launch = item_launch(
        kernel,
        buffers,
        device,
        items,
        constants={"WIDTH": width, **by_axis(TAPS=window.taps, STRIDE=window.stride), **flags},
        sizes={name: RunTime(size) for name, size in sizes.items()},
        context={"dtype": images.dtype, "out_dtype": images.dtype},
        wide=_is_wide(images, device),
        seconds=memory_seconds(device, images.elements * dtypes.size_of(images.dtype)),
    )
    return Plan((launch,))


def _shares(images: Images, device: Device, most_columns: int, most_run: int) -> dict[str, int]:
    vectors, size = images.channels // _width(images, device), _group_size(device)
    columns = balanced(vectors, min(most_columns, size))
    slices = min(size // columns, images.positions)
    run = balanced(ceil_div(images.positions, slices), most_run)
    sizes = {"VECTORS": vectors, "POSITIONS": images.positions, "COLUMNS": columns, "SLICES": slices, "RUN": run}
    blocks = 1 if device.is_cpu else ceil_div(vectors, columns)
    return sizes | {"BLOCKS": blocks, "SPLITS": ceil_div(images.positions, slices * run)}


def _over_images(
    kernel: str, buffers: tuple[str, ...], images: Images, device: Device, sizes: Mapping[str, int], out_dtype: str = ""
) -> Launch:
    ones: dict[str, Size] = dict.fromkeys(("COLUMNS", "SLICES", "BLOCKS") if device.is_cpu else (), 1)
    return Launch(
        kernel,
        buffers,
        images.batch * sizes["SPLITS"] * sizes["BLOCKS"],
        _group_size(device),
        constants={"WIDTH": _width(images, device), "AT_ONCE": 8 if kernel == "pool_mean" and not device.is_cpu else 4},
        sizes={name: RunTime(int(size)) for name, size in sizes.items()} | ones,
        context={"dtype": images.dtype, "out_dtype": out_dtype or images.dtype},
        wide=_is_wide(images, device),
    )


def _cpu_run(images: Images) -> int:
    return max(_CPU_RUN_BYTES // (images.channels * dtypes.size_of(images.dtype)), 16)


def _group_size(device: Device) -> int:
    return 1 if device.is_cpu else min(_GPU_GROUP_SIZE, device.max_group_size)


def _width(images: Images, device: Device) -> int:
    return widest(16 if device.is_cpu else 16 // dtypes.size_of(images.dtype), images.channels)


def _is_wide(images: Images, device: Device) -> bool:
    return device.is_cpu or images.elements >= 2**29
