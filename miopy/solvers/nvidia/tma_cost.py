"""The cost model of the warp-specialised kernels."""

import math
from typing import NamedTuple

from miopy.device import Device
from miopy.solvers.common.cost import memory_bytes
from miopy.solvers.common.grid import ceil_div
from miopy.solvers.nvidia import tensor_cores
from miopy.solvers.nvidia.specialised import Roles, Store


class Work(NamedTuple):
    """What a launch does. A tile takes `boxes` turns of the pixels' ring, and the fields below it are for one."""

    roles: Roles
    store: Store
    tiles: int
    moved_bytes: float
    # A tile's results, the bytes of one, and how many of those bytes a warp writes in a row.
    results: int
    result_size: int
    run_bytes: int
    boxes: float
    # wgmma instructions and their columns; the waits between them.
    instructions: float
    columns: int
    steps: float
    # What TMA copies.
    copies: float
    lines: float
    copied_bytes: float
    # The part of a copy's latency that the rings do not hide.
    exposed: float
    # The lines that straddle two of the cache's.
    straddling: float = 0
    # The runs of results that start inside a sector.
    unaligned_runs: float = 0
    # What is gathered: the rounds of loads, a work-item's pieces, and all the loads and their sectors.
    rounds: int = 0
    pieces: float = 0
    loads: float = 0
    sectors: float = 0
    # What is transposed in local memory.
    transposed_bytes: int = 0
    # The longest stride phase's boxes over the mean.
    longest: float = 1
    promotes: bool = False
    # The halos of all boxes, if taps roll: neighbours then read them at different times.
    halo_bytes: float = 0
    awaits_residual: bool = False
    # The issue slots of one result's activation.
    activation: int = 0


class Cycles(NamedTuple):
    """The coefficients, which tools/fit.py fits to timings on an H100."""

    # Of wgmma: for each column; and for each line that it reads from local memory, and each 128 bytes written there.
    column: float = 0.499
    line_read: float = 0.232
    line_written: float = 0.0204
    # Of TMA: for each copy, line, 128 bytes and straddling line, when all compute units are busy; and its latency.
    copy: float = 4.17
    line: float = 0.773
    copied: float = 1.91
    straddling: float = 2.01
    latency: float = 1550.0
    # Of one group of four warps: a step, an instruction, and adding a float8 product's column.
    step: float = 16.1
    instruction: float = 0.74
    promotion: float = 1.3
    # Of gathering.
    round: float = 81.0
    piece: float = 218.0
    load: float = 7.66
    sector: float = 0.466
    # For each 128 bytes that TMA copies beside it.
    beside: float = 0.0729
    # What a round takes longer if it comes from memory.
    far_round: float = 824.0
    # For each 128 bytes that are transposed in local memory: what the multiplying loses, and the warps' own time.
    transposed: float = 1.95
    transposing: float = 6.5
    # Of storing: each byte, each run of them, each store of a lane, each staged result, and each tile.
    stored_byte: float = 0.02
    stored_run: float = 0.522
    store: float = 0.152
    staging: float = 0.073
    tile: float = 40.6
    # For each result that is staged once it is rounded.
    rounded_staging: float = 0.025
    # For each result whose residual is read only when it is needed.
    residual: float = 0.81
    # For each byte in half a sector, of a result that leaves the cache.
    partial_byte: float = 0.165
    # The share of the storing that another work-group's multiplying does not hide.
    unhidden: float = 1.27
    # What it costs each further work-group on a compute unit to start, and to fill a slot for the first time.
    crowded_start: float = 956.0
    first_fill: float = 0.0164
    # For each result that is stored alone.
    lone_store: float = 0.0402
    # For each slot of a result's activation, with warps enough to hide its latencies.
    activation: float = 0.00565
    # The share that counts of what the longest stride phase takes beyond the mean.
    imbalance: float = 0.824
    launch: float = 2800.0
    # For each byte and compute unit, from memory.
    byte: float = 0.0792
    # What a byte of such a halo counts for.
    reread: float = 1.3
    # The order of the norm that stands for the largest of overlapping times.
    sharpness: float = 4.8


CYCLES = Cycles()


def straddling_share(line_bytes: int, *strides: int) -> float:
    """Of lines that start at multiples of these bytes."""
    return 1 - math.gcd(line_bytes, *strides) / line_bytes


def seconds(work: Work, device: Device, cost: Cycles = CYCLES) -> float:
    """The slowest of three: the compute units' busy time, one work-group's chain of waits, and the memory."""
    order = cost.sharpness

    def largest(first: float, second: float, third: float = 0.0) -> float:
        return float((first**order + second**order + third**order) ** (1 / order))

    roles, store, units = work.roles, work.store, device.compute_units
    per_unit = ceil_div(work.tiles, units)
    crowding = 0.5 + 0.5 * min(work.tiles / units, 1)
    local = work.instructions * (64 + work.columns) * cost.line_read + work.copied_bytes / 128 * cost.line_written
    loading = (
        work.lines * cost.line
        + work.straddling * cost.straddling
        + (work.copied_bytes / 128 * cost.copied + work.sectors * cost.sector) * crowding
    )
    multiplying = work.instructions * work.columns * cost.column
    local += work.loads * cost.load + (work.rounds > 0) * work.copied_bytes / 128 * cost.beside
    busy = largest(multiplying, local, loading) + work.transposed_bytes / 128 * cost.transposed

    groups = roles.multiplying_warps // 4
    promoting = work.promotes * work.steps * work.results / groups / 64 * cost.promotion
    issuing = work.steps * cost.step + (work.instructions * cost.instruction + multiplying) / groups + promoting
    gathering = work.rounds * (cost.round + cost.far_round * min(work.moved_bytes / 1e8, 1)) + work.pieces * cost.piece
    transposing = work.transposed_bytes / 128 * cost.transposing
    waiting = largest(work.exposed * cost.latency + work.copies * cost.copy, gathering + transposing, issuing)
    spills = min(work.tiles * work.results * work.result_size / 5e7, 1)
    spills *= 1 if work.run_bytes < 32 else work.unaligned_runs * 32 / work.run_bytes
    each_byte = cost.stored_byte + cost.stored_run / work.run_bytes + spills * cost.partial_byte
    staging = cost.rounded_staging if store.rounded else cost.staging * store.staged
    storing = work.results * (work.result_size * each_byte + cost.store / store.width + staging)

    storing += work.results * (work.awaits_residual * cost.residual + (store.width == 1) * cost.lone_store)
    storing += work.results * work.activation * cost.activation * max(3 / (groups * roles.resident), 1)

    unhidden = cost.unhidden if min(roles.resident, per_unit) > 1 else 1
    throughput = (
        per_unit * (work.boxes * busy + storing * unhidden) + work.boxes * busy * (work.longest - 1) * cost.imbalance
    )
    chain = ceil_div(per_unit, roles.resident) * (work.boxes * waiting + storing + cost.tile)
    memory = memory_bytes(work.moved_bytes + work.halo_bytes * cost.reread) * cost.byte / units
    starting = (
        cost.launch + cost.crowded_start * (roles.resident - 1) + cost.first_fill * work.copied_bytes / work.steps
    )
    return (starting + transposing + largest(throughput, chain, memory)) / tensor_cores.CYCLES_PER_SECOND
