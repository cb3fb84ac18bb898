"""Plans for norms that take statistics of their input, and for their gradients (kernels/generic/norm_*.cl).

Every size arrives at run time, so a network's norms share a few kernels, and a new shape compiles nothing.
"""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from miopy import dtypes
from miopy.activation import Activation, activation_name, as_activation
from miopy.device import Device
from miopy.plan import Launch, Plan, RunTime
from miopy.solvers.common.epilogue import Epilogue
from miopy.solvers.common.grid import ceil_div, widest

# Those with a number for each channel.
VECTORS = ("bias", "gain", "shift", "mean", "variance")

# Work-items in a GPU's work-group, for kernels over planes and over channels.
_PLANES_GROUP, _CHANNELS_GROUP = 256, 128
# Measured on an H100: what a unit holds at once of every kernel over planes, and the loads that keep memory busy.
_GROUPS_PER_UNIT, _LOADS_AT_ONCE = 2, 4
# In elements. Larger tensors gain more from long rows than from the fewer partial results of short ones.
_LEAST_FOR_LONG_ROWS = 1 << 22
# In vectors. A longer run's sums would lose accuracy if its first element were an outlier.
_LONGEST_RUN = 128
# In vectors: as much as hides a CPU's cost of starting a work-group.
_CPU_WORK = 1024
# In floats.
_LOCAL_SUMS = 6144


@dataclass(frozen=True)
class NormProblem:
    """y = activation(norm(x + bias) * gain + shift + residual), all in one layout. The buffers have these names."""

    # Over the channels of a position: "layer", "rms", or "unit", which divides by their length or by eps if that is
    # more. Over planes: "group" takes a group of channels in one image, and "batch" one channel in all images.
    kind: str
    batch: int
    channels: int
    positions: int
    channels_last: bool
    eps: float
    dtype: str = "float32"
    out_dtype: str = "float32"
    # The names and types of the VECTORS that it has. "mean" and "variance" are a batch norm's running statistics.
    vectors: tuple[tuple[str, str], ...] = ()
    groups: int = 1
    # What a "unit" norm's result is multiplied by.
    factor: float = 1.0
    # Any but prelu.
    activation: Activation | None = None
    # Whether "terms", which the gradients read, is a result too.
    keeps_terms: bool = False

    # The rest is only for norms over planes.
    has_residual: bool = False
    momentum: float = 0.0
    # Whether it adds one to the int64 in "count".
    counts: bool = False
    # If "moments" is given, as norm_moments.cl writes it: its number of parts for all images together.
    given_parts: int = 0
    # Whether "y" is only float32[2][batch][channels]: the scales and shifts that make the norm x * scale + shift.
    only_terms: bool = False

    @property
    def is_over_planes(self) -> bool:
        return self.kind in ("group", "batch")

    @property
    def terms_shape(self) -> tuple[int, int]:
        if self.is_over_planes:
            return 5, self.channels * (1 if self.kind == "batch" else self.batch)
        return 3 if self.kind == "layer" else 1, self.batch * self.positions

    @property
    def kept(self) -> str | None:
        return kept_for_gradients(self.has_residual, activation_name(self.activation))

    def buffer(self, vector: str, otherwise: str, prefix: str = "") -> str:
        return prefix + vector if vector in dict(self.vectors) else otherwise


class _Grid(NamedTuple):
    groups: int
    group_size: int
    width: int
    sizes: Mapping[str, int]


def plan(norm: NormProblem, device: Device) -> Plan:
    if not norm.is_over_planes:
        grid, affine = _columns(norm, device), [norm.buffer(name, "x") for name in ("gain", "shift")]
        buffers = ("x", *affine, "y", "terms" if norm.keeps_terms else "y")
        return Plan((_launch("norm_channels", buffers, grid, norm, device, KEEPS_TERMS=norm.keeps_terms),))
    grid, parts = _planes(norm, device)
    scratch = {} if norm.keeps_terms or norm.only_terms else {"terms": 20 * norm.terms_shape[1]}
    launches = []
    vectors = [norm.buffer(name, "moments") for name in VECTORS]
    buffers = ("moments", *vectors, "count" if norm.counts else "moments", "y" if norm.only_terms else "terms")
    sets = _sets(norm, norm.given_parts or parts, device)
    launches.append(_launch("norm_terms", buffers, sets, _bare(norm), device))
    buffers = ("x", "terms", "residual" if norm.has_residual else "y", "y")
    grid = _backwards(grid, device) if norm.given_parts else grid
    if not norm.only_terms:
        launches.append(_launch("norm_apply", buffers, grid, norm, device, HAS_RESIDUAL=norm.has_residual))
    return (Plan() if norm.given_parts else moments_plan(norm, device)) + Plan(tuple(launches), scratch)


def moments_plan(norm: NormProblem, device: Device) -> Plan:
    """The first pass of a norm over planes, from "x" to the scratch "moments"."""
    grid, parts = _planes(norm, device)
    launch = _launch("norm_moments", ("x", "moments"), _backwards(grid, device), _bare(norm), device)
    return Plan((launch,), {"moments": 16 * parts * norm.channels})


def kept_for_gradients(has_residual: bool, activation: str | None) -> str | None:
    """What they read to tell the activation's slope, where x and the terms do not."""
    return None if not (has_residual and activation) else "y" if activation == "relu" else "residual"


def gradient_plan(norm: NormProblem, device: Device, has_more_dy: bool = False) -> Plan:
    """From "dy", "x", "terms", what is `kept`, and over channels the gain and the shift.

    It gives "dx", "dbias", "dgain", "dshift", and "dresidual" unless that is dy. With a residual, "more_dy" may be
    added to "dy".
    """
    results = [norm.buffer(name, "sums", "d") for name in VECTORS[:3]]
    if not norm.is_over_planes:
        grid, affine = _gathering_columns(norm, device), [norm.buffer(name, "x") for name in ("gain", "shift")]
        local = 0 if device.is_cpu or 2 * norm.channels > _LOCAL_SUMS else _LOCAL_SUMS
        buffers = ("x", "terms", *affine, "dy", "dx", "sums")
        first = _launch("norm_channels_gradient", buffers, grid, norm, device, LOCAL_SUMS=local)
        return Plan((first, _parameters(norm, grid.groups, results, device)), {"sums": 8 * grid.groups * norm.channels})
    (grid, parts), stores = _planes(norm, device, whole_vectors=True), has_more_dy or norm.kept is not None
    flags = {"KEEPS_RESULT": norm.kept == "y", "KEEPS_RESIDUAL": norm.kept == "residual", "HAS_MORE_DY": has_more_dy}
    flags |= {"STORES_GRADIENT": stores, "SUMS_GAPS": _has_bias_gradient(norm)}
    gradient, is_whole = "dresidual" if stores else "dy", norm.kind == "batch"
    buffers = ("x", "terms", "dy", "more_dy" if has_more_dy else "dy", norm.kept or "dy", gradient, "sums")
    merging, sets = ("sums", "terms", *results, "corrections"), _sets(norm, parts, device)
    launches = [
        _launch("norm_sums", buffers, _backwards(grid, device), norm, device, **flags),
        _launch("norm_gradient_terms", merging, sets, _bare(norm), device, IS_WHOLE_CHANNEL=is_whole),
        *([] if is_whole else [_parameters(norm, parts, results, device)]),
        _launch(
            "norm_gradient",
            ("x", "terms", "corrections", gradient, "dx"),
            grid,
            _bare(norm) if stores else norm,
            device,
        ),
    ]
    return Plan(tuple(launches), {"sums": 16 * parts * norm.channels, "corrections": 8 * norm.terms_shape[1]})


def _planes(norm: NormProblem, device: Device, whole_vectors: bool = False) -> tuple[_Grid, int]:
    """With the number of partial results that a channel has in all images."""
    size, width = _group_size(_PLANES_GROUP, device), _width(norm, device, whole_vectors)
    images, positions = norm.batch, norm.positions
    if norm.channels_last:
        images, positions = (1, images * positions) if norm.kind == "batch" else (images, positions)
        columns = 32 if images * positions * norm.channels >= _LEAST_FOR_LONG_ROWS else 8
        slices = size // min(size, columns, _power_of_two(norm.channels // width))
        vectors, blocks = positions, ceil_div(norm.channels // width, size // slices)
        tiles = images * blocks
    else:
        vectors, blocks = positions // width, 1
        slices = min(size, _power_of_two(ceil_div(vectors, 4)))
        tiles = ceil_div(images * norm.channels, size // slices)
    # A GPU gets as many work-groups as it runs at once, if each then has a few batches of loads.
    wanted = max((16 if device.is_cpu else _GROUPS_PER_UNIT) * device.compute_units // tiles, 1)
    run = min(max(ceil_div(vectors, slices * wanted), 8 if device.is_cpu else 4), _LONGEST_RUN)
    splits = ceil_div(vectors, slices * run)
    steps = (slices * run, slices) if device.is_cpu else (slices, slices * splits)
    sizes = {"PLANES": images * norm.channels, "POSITIONS": positions, "SLICES": slices, "RUN": run, "SPLITS": splits}
    sizes |= {"BLOCKS": blocks, "GROUPS": tiles * splits, "SPLIT_STEP": steps[0], "RUN_STEP": steps[1], "BACKWARDS": 0}
    return _Grid(tiles * splits, size, width, sizes), images * splits


def _backwards(grid: _Grid, device: Device) -> _Grid:
    return grid._replace(sizes={**grid.sizes, "BACKWARDS": int(not device.is_cpu)})


def _merging(count: int, entries: int, device: Device, **sizes: int) -> _Grid:
    """For so many results, each merged from so many entries."""
    size = _group_size(_PLANES_GROUP, device)
    slices = min(size, _power_of_two(ceil_div(entries, 4)))
    return _Grid(ceil_div(count, size // slices), size, 1, {"SLICES": slices, **sizes})


def _sets(norm: NormProblem, parts: int, device: Device) -> _Grid:
    images, members = (1, 1) if norm.kind == "batch" else (norm.batch, norm.channels // norm.groups)
    sizes = {"PARTS": parts // images, "GROUP_CHANNELS": members, "COUNTS": int(norm.counts)}
    sizes["ONLY_TERMS"] = int(norm.only_terms)
    sizes["SHARE_BITS"] = _bits(images / (norm.batch * norm.positions * members))
    return _merging(images * norm.channels // members, parts // images * members, device, **sizes)


def _parameters(norm: NormProblem, parts: int, results: Sequence[str], device: Device) -> Launch:
    grid = _merging(norm.channels, parts, device, PARTS=parts, SPLITS=parts // norm.batch)
    grid = grid._replace(groups=grid.groups if norm.vectors else 0)
    buffers = ("sums", "terms", "corrections" if norm.is_over_planes else "terms", *results)
    return _launch("norm_parameters", buffers, grid, _bare(norm), device, SUMS_GAPS=_has_bias_gradient(norm))


def _has_bias_gradient(norm: NormProblem) -> bool:
    """Where a channel has statistics of its own, it is zero."""
    return "bias" in dict(norm.vectors) and norm.kind == "group" and norm.groups < norm.channels


def _columns(norm: NormProblem, device: Device, whole_vectors: bool = False) -> _Grid:
    size, width = _group_size(_CHANNELS_GROUP, device), _width(norm, device, whole_vectors)
    if norm.channels_last:
        columns, vectors = norm.batch * norm.positions, norm.channels // width
        slices = min(size, 32, _power_of_two(ceil_div(vectors, 4)))
    else:
        columns, vectors = norm.batch * ceil_div(norm.positions, width), norm.channels
        slices = min(size, 16)
    run = ceil_div(_CPU_WORK, vectors) if device.is_cpu else 1
    sizes = {"SLICES": slices, "RUN": run, "ALL_COLUMNS": columns, "POSITIONS": norm.positions}
    return _Grid(ceil_div(columns, size // slices * run), size, width, sizes)


def _gathering_columns(norm: NormProblem, device: Device) -> _Grid:
    """Few work-groups, since each leaves sums for every channel, and few enough columns for theirs to fit."""
    _, size, width, sizes = _columns(norm, device, whole_vectors=True)
    columns = min(size // sizes["SLICES"], _power_of_two(max(_LOCAL_SUMS // (2 * norm.channels), 1) + 1) // 2)
    turns = ceil_div(sizes["ALL_COLUMNS"], columns)
    run = ceil_div(turns, 8 * device.compute_units)
    return _Grid(ceil_div(turns, run), size, width, {**sizes, "SLICES": size // columns, "RUN": run})


def _bare(norm: NormProblem) -> NormProblem:
    """For kernels that are the same whatever the activation."""
    return replace(norm, activation=None)


def _launch(
    kernel: str, buffers: tuple[str, ...], grid: _Grid, norm: NormProblem, device: Device, **constants: int
) -> Launch:
    activation, types = as_activation(norm.activation), dict(norm.vectors)
    first, second = (*activation.parameters.values(), 0.0, 0.0)[:2]
    floats = {"EPS": norm.eps, "FACTOR": norm.factor, "MOMENTUM": norm.momentum}
    floats |= {"FIRST_PARAMETER": first, "SECOND_PARAMETER": second}
    sizes = {**grid.sizes, "CHANNELS": norm.channels, "TERMS": norm.terms_shape[1]}
    sizes |= {f"{name}_BITS": _bits(value) for name, value in floats.items()}
    is_sweep = "RUN_STEP" in sizes
    return Launch(
        kernel,
        buffers,
        grid.groups,
        grid.group_size,
        constants={"WIDTH": grid.width, "AT_ONCE": 1 if device.is_cpu else _LOADS_AT_ONCE, **constants},
        sizes={name: 1 if device.is_cpu and name == "SLICES" else RunTime(size) for name, size in sizes.items()},
        context={
            "norm": norm,
            "channels_last": norm.channels_last,
            "vectors": {} if is_sweep else {name: types.get(name) for name in VECTORS},
            "epilogue": Epilogue("y", norm.out_dtype, "float32", "float32", activation=activation.name),
            "aligned": not device.is_cpu,
            "affine_width": grid.width if norm.channels_last else 1,
        },
        wide=device.is_cpu or norm.batch * norm.channels * norm.positions >= 2**29,
    )


def _bits(value: float) -> int:
    return int(struct.unpack("i", struct.pack("f", value))[0])


def _group_size(wanted: int, device: Device) -> int:
    return 1 if device.is_cpu else widest(wanted, _power_of_two(device.max_group_size + 1) // 2)


def _width(norm: NormProblem, device: Device, whole_vectors: bool) -> int:
    """A GPU's vectors are aligned. A CPU's need only fit, unless they must be whole."""
    extent = norm.channels if norm.channels_last else norm.positions
    if not device.is_cpu:
        return widest(16 // dtypes.size_of(norm.dtype), extent)
    return widest(16, extent) if norm.channels_last or whole_vectors else 16 if extent >= 16 else 1


def _power_of_two(count: int) -> int:
    """The least that is no smaller."""
    return 1 << max(count - 1, 0).bit_length()
