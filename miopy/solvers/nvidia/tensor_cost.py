"""The cost model of the tensor-core main loops."""

import functools
import math
from typing import NamedTuple

from miopy import dtypes
from miopy.device import Device
from miopy.solvers.common import split_k
from miopy.solvers.common.cost import activation_slots, memory_bytes, smooth_max
from miopy.solvers.common.grid import ceil_div
from miopy.solvers.common.matrix import Matrix, largest
from miopy.solvers.nvidia import tensor_cores
from miopy.solvers.nvidia.tensor_product import LINE_BYTES, LoadMode, Product, Variant
from miopy.solvers.nvidia.tma_cost import straddling_share
from miopy.solvers.space import Config

# The sizes of a working set at which the cache begins to lose it, and keeps none of it.
_CACHED_BYTES, _UNCACHED_BYTES = 28e6, 48e6


class Cycles(NamedTuple):
    """The cost model's coefficients, which tools/fit.py fits to timings on an H100."""

    # Per 32 results and step.
    wgmma: float = 0.257
    mma: float = 1.55
    # Per line of a tile: read from local memory; copied in pieces of 16, 8 or 4 bytes; gathered; or rounded.
    local_read: float = 1.28
    copy16: float = 0.269
    copy8: float = 0.123
    copy4: float = 1.13
    steady_gather: float = 3.92
    other_gather: float = 12.2
    rounding: float = 3.67
    # Further, for each sector that is read when all compute units are busy; and for each copied line that straddles
    # two of the cache's, or starts inside a sector.
    sector: float = 0.472
    straddling: float = 2.03
    unaligned: float = 0.903
    # For each request for a line that all work-groups want at once.
    request: float = 0.143
    # Of one step in one work-group: a copy's wait, a gather's wait, the barriers and each item's share, and a load.
    copy_latency: float = 979.0
    gather_latency: float = 790.0
    step: float = 257.0
    barrier: float = 0.106
    issue: float = 0.0687
    # Per result: for each of its bytes, for a direct store, and for staging it at a store width of 1 and of any.
    stored_byte: float = 0.0332
    direct_store: float = 0.27
    narrow_store: float = 0.23
    staged_store: float = 0.000917
    # For each sector that its stores touch beyond its bytes, and each slot of its activation.
    partial_sector: float = 2.76
    activation: float = 0.00582
    # Per work-group: what it keeps a compute unit busy for, and how long it takes to start and end.
    group: float = 599.0
    ramp: float = 15.7
    spill: float = 0.292
    launch: float = 1040.0
    # Per result whose residual is awaited between the stores; and per step whose place in GEMM K takes divisions.
    residual: float = 0.683
    unsteady: float = 65.8
    # The share that counts of what the longest stride phase takes beyond the mean.
    imbalance: float = 1.81
    # Per byte and compute unit, from memory.
    byte: float = 0.0736


CYCLES = Cycles()


class Work(NamedTuple):
    """What a launch does, apart from the coefficients."""

    blocks: int
    resident: int
    group_size: int
    steps: float
    results: int
    wgmma: bool
    # For each operand: its tile's lines, the name of the coefficient for one, and a work-item's loads.
    operands: tuple[tuple[int, str, float], ...]
    # Of a step's lines, as in Traffic; and the most requests that all work-groups make for one line of the cache.
    sectors: float
    straddling: float
    unaligned: float
    requests: float
    read_lines: float
    # The lines that wgmma's work-items round to tf32 in place.
    rounded_lines: int
    registers: int
    stages: int
    gathered: int
    result_size: int
    # The width of a direct store; 0 if it goes through local memory, in `staged_width`.
    direct_width: int
    staged_width: int
    # A tile's, and the issue slots of one result's activation.
    partial_sectors: float
    activation: int
    moved_bytes: float
    has_residual: bool
    is_steady: bool
    # The longest stride phase's steps over the mean.
    longest: float


class Traffic(NamedTuple):
    """Of one line of an operand's tile."""

    sectors: float
    # The chances that a copied one straddles two of the cache's lines, and that it starts inside a sector.
    straddling: float = 0
    unaligned: float = 0
    # How many such lines lie in one of the cache's.
    requests: float = 0


def work_of(product: Product, config: Config) -> Work:
    variant, (warps_m, warps_n), size = product.variant(config), product.warps(config), product.group_size(config)
    view, tile_m, tile_n = variant.view, config.tile_m, config.tile_n
    operands, rounded, has_residual = [], 0, product.problem.residual and config.splits == 1
    for mode, tile in ((variant.a, tile_m), (variant.b, tile_n)):
        gathering = "steady_gather" if mode.steady_chunk and mode.gathers_along_outer else "other_gather"
        loads = LINE_BYTES / mode.piece if mode.piece else product.tile_k * (0.4 if gathering[0] == "s" else 0.7)
        operands.append((tile, f"copy{mode.piece}" if mode.piece else gathering, tile / size * loads))
        rounded += tile * (product.wgmma and mode.piece > 0 and mode.dtype == "float32")
    rows, columns = min(tile_m, view.most_m), min(tile_n, view.most_n)
    a, b = _line_traffic(variant, product.tile_k)
    blocks, resident = view.blocks(tile_m, tile_n) * config.splits, product.resident(config)
    return Work(
        blocks,
        resident,
        size,
        view.mean_k / max(view.most_k, 1) * product.steps(config),
        tile_m * tile_n,
        product.wgmma,
        tuple(operands),
        rows * a.sectors + columns * b.sectors,
        rows * a.straddling + columns * b.straddling,
        rows * a.unaligned + columns * b.unaligned,
        max(ceil_div(view.most_n, tile_n) * a.requests, ceil_div(view.most_m, tile_m) * b.requests),
        tile_m / 64 * (64 + tile_n) if product.wgmma else tile_m * warps_n + tile_n * warps_m,
        rounded,
        product.registers(config),
        config.stages,
        sum(not mode.piece for mode in (variant.a, variant.b)),
        product.result_size(config),
        product.direct_width(config),
        min(variant.store_width, 4),
        rows * columns * _partial_sectors(product.view.out, product.result_size(config)),
        activation_slots(product.problem) * (config.splits == 1),
        product.least_bytes
        + _reread_bytes(product, config, blocks, resident)
        + view.result_elements * (4 * (config.splits - 1) + has_residual * product.result_size(config)),
        has_residual,
        view.a.inner.is_steady(product.tile_k) and view.b.inner.is_steady(product.tile_k),
        view.most_k / max(view.mean_k, 1),
    )


def _reread_bytes(product: Product, config: Config, blocks: int, resident: int) -> float:
    """With packed weights, all channels pass between two taps. Then the cache may have lost their common sectors."""
    problem, variant = product.problem, product.variant(config)
    if not config.pack or problem.result == "w" or (variant.a.piece and variant.b.piece):
        return 0
    source = problem.bytes_of(problem.operands[0])
    in_use = source * min(product.device.compute_units * resident / max(blocks, 1), 1)
    lost = min(max(in_use - _CACHED_BYTES, 0) / (_UNCACHED_BYTES - _CACHED_BYTES), 1)
    return source * lost * (problem.w_extents.spatial[-1] - 1)


@functools.lru_cache(maxsize=16)
def _line_traffic(variant: Variant, tile_k: int) -> list[Traffic]:
    def traffic(matrix: Matrix, mode: LoadMode) -> Traffic:
        size, view = dtypes.size_of(matrix.dtype), variant.view
        elements = view.most_k / max(ceil_div(view.most_k, tile_k), 1)
        nearest = matrix.index(matrix.nearest_side).fastest
        sectors = elements * min(abs(nearest.stride) * size / 32, 1)
        if view.groups > 1 and view.channels_last and matrix.buffer in ("x", "y"):  # The rest is other groups'.
            sectors = max(sectors, elements / largest(nearest.extent))
        if not mode.piece:
            return Traffic(sectors)
        strides = (
            matrix.group_stride * (view.groups > 1),
            *(each.stride for each in matrix.outer.axes + matrix.inner.axes),
        )
        starts = [stride * size for stride in strides if stride != 1]
        pitch = abs(matrix.index("inner" if mode.transposed else "outer").fastest.stride) * size or LINE_BYTES
        shares = (straddling_share(unit, *starts) for unit in (LINE_BYTES, 32))
        return Traffic(sectors, next(shares), next(shares), max(LINE_BYTES / pitch, 1))

    return [traffic(variant.view.a, variant.a), traffic(variant.view.b, variant.b)]


def _partial_sectors(out: Matrix, size: int) -> float:
    """For each result: neighbours in the tile may lie apart in memory, or in short runs that start inside a sector."""
    along, across = out.inner.fastest, out.outer.fastest
    if abs(along.stride) > 1:
        return min(abs(along.stride) * size / 32, 1) - size / 32
    return straddling_share(32, across.stride * size) / min(largest(along.extent), 32)


def seconds(work: Work, device: Device, cost: Cycles = CYCLES) -> float:
    """The slowest of three: the compute units' busy time, one work-group's chain of waits, and the memory."""
    per_unit, size = ceil_div(work.blocks, device.compute_units), work.group_size
    (a_lines, a_price, a_loads), (b_lines, b_price, b_loads) = work.operands
    loading, loads = a_lines * getattr(cost, a_price) + b_lines * getattr(cost, b_price), a_loads + b_loads
    loading += work.sectors * cost.sector * min(work.blocks / device.compute_units, 1)
    loading += work.straddling * cost.straddling + work.unaligned * cost.unaligned
    multiplying = work.results / 32 * (cost.wgmma if work.wgmma else cost.mma)
    pressure = (work.registers + loads) / tensor_cores.most_registers(size, work.resident)
    busy = smooth_max(multiplying, work.read_lines * cost.local_read + work.rounded_lines * cost.rounding, loading)
    busy *= 1 + cost.spill * max(pressure - 0.8, 0)
    ahead = min(max(work.stages - 1, 1), 1.2 if work.rounded_lines else math.inf)
    waiting = (work.gathered < 2) * cost.copy_latency / ahead**2
    waiting = math.hypot(waiting, (work.gathered > 0) * cost.gather_latency)
    step = smooth_max(busy * max(128 / size, 1), waiting + cost.step + loads * cost.issue)
    step += size * cost.barrier + (0 if work.is_steady else cost.unsteady)

    staging = cost.staged_store + cost.narrow_store / work.staged_width
    staging = cost.direct_store / work.direct_width if work.direct_width else staging
    storing = work.results * (work.result_size * cost.stored_byte + staging)
    storing += work.partial_sectors * cost.partial_sector + work.results * work.activation * cost.activation
    waited = work.has_residual * work.results * cost.residual * 256 / size
    longer = work.steps * step * max(work.longest - 1, 0) * cost.imbalance
    throughput = per_unit * (work.steps * busy + storing + cost.group)
    chain = (
        ceil_div(per_unit, work.resident) * (work.steps * step + storing * math.sqrt(256 / size) + waited + cost.ramp)
        + longer
    )
    memory = memory_bytes(work.moved_bytes) * cost.byte / device.compute_units
    queueing = work.requests * work.steps * cost.request
    return (cost.launch + queueing + smooth_max(throughput, chain, memory)) / tensor_cores.CYCLES_PER_SECOND


def total_seconds(product: Product, config: Config) -> float:
    packing = () if product.problem.packed_weights else product.variant(config).packing.packing
    summing = split_k.seconds(product.device, product.view.result_elements, config.splits)
    return seconds(work_of(product, config), product.device) + summing + sum(launch.seconds for launch in packing)
