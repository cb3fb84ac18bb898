"""Tensor cores for depthwise filters of up to 9x9, channels last (kernels/nvidia/depthwise_rolling.cl)."""

from typing import NamedTuple

from miopy import dtypes
from miopy.device import Device
from miopy.plan import Launch, Plan
from miopy.problem import ConvProblem
from miopy.solvers.base import Solver, Traits
from miopy.solvers.common.cost import activation_slots, least_bytes, memory_bytes, smooth_max
from miopy.solvers.common.epilogue import epilogue_of
from miopy.solvers.common.grid import balanced, ceil_div
from miopy.solvers.common.sliding_window import SlidingWindow, sliding_window_of
from miopy.solvers.nvidia import tensor_cores
from miopy.solvers.nvidia.depthwise_toeplitz import why_not_banded
from miopy.solvers.space import Config, Space, covering

_MOST_TAPS = 9


class Work(NamedTuple):
    groups: int
    resident: int
    slab: int
    # The source rows that a work-group multiplies, and the rows of the filter.
    turns: float
    taps: int
    # For each turn, in rows of 128 pixels.
    loaded: float
    stored: float
    activation: float
    moved_bytes: float


class Cycles(NamedTuple):
    """The cost model's coefficients, which tools/fit.py fits to timings on an H100."""

    # What a compute unit is busy for in one turn: for each channel, and each of its taps, loads and stores.
    channel: float = 8.15
    tap: float = 0.902
    load: float = 1.74
    store: float = 7.31
    activation: float = 0.464
    # For each 128 pixels that it moves, whatever their channels; and to read a row of a channel's filter.
    pixels: float = 107.0
    band: float = 22.3
    # A lone work-group's turn, and its start.
    turn: float = 580.0
    ramp: float = 447.0
    launch: float = 650.0
    byte: float = 0.117


CYCLES = Cycles()


class DepthwiseRolling(Solver):
    """A work-group takes `slab` channels of strips that are `blocks` times 8 pixels wide and `rows` high."""

    name = "DepthwiseRolling"

    def why_not(self, problem: ConvProblem, device: Device) -> str | None:
        if reason := why_not_banded(problem, device, _MOST_TAPS):
            return reason
        window = sliding_window_of(problem)
        if not window.across_channels or window.groups % 8 or problem.out_dtype not in dtypes.HALVES:
            return "it needs channels last, in multiples of 8, and a 16-bit result"
        return None

    def traits(self, problem: ConvProblem) -> Traits:
        return Traits(padded_filters=True)

    def space(self, problem: ConvProblem, device: Device) -> Space:
        window = sliding_window_of(problem)
        _, height, width = window.slides

        def allows(config: Config) -> bool:
            return (
                16 * config.slab <= device.max_group_size
                and _local_bytes(config) <= device.static_local_bytes
                and _registers(window, device, config) <= tensor_cores.most_registers(16 * config.slab, 1)
            )

        choices = {
            "slab": (16, 32),
            "blocks": covering((1, 2, 4, 8, 16), ceil_div(width.count, 8)),
            "rows": covering((4, 7, 10, 14, 20, 28, 40, 56, 112), height.count),
        }
        return Space(choices, allows)

    def default_config(self, problem: ConvProblem, device: Device) -> Config:
        return min(self.shortlist(problem, device), key=lambda each: each[0])[1]

    def shortlist(self, problem: ConvProblem, device: Device) -> list[tuple[float, Config]]:
        return [(seconds(self.work(problem, device, each), device), each) for each in self.space(problem, device)]

    def work(self, problem: ConvProblem, device: Device, config: Config) -> Work:
        window = sliding_window_of(problem)
        _, height, width = window.slides
        rows, lines = balanced(height.count, config.rows), 16 // config.blocks
        strips = window.batch * ceil_div(width.count, 8 * config.blocks)
        bands, used = ceil_div(height.count, rows), min(strips, lines)
        skipped = min(max(-height.phases[0].origin, 0), height.most_taps - 1) if bands <= 2 else 0
        turns = rows + height.most_taps - skipped / bands
        groups = ceil_div(window.groups, config.slab) * bands * ceil_div(strips, lines)
        return Work(
            groups,
            1 if groups <= device.compute_units and not device.shapes_vary else _resident(window, device, config),
            config.slab,
            turns,
            height.most_taps,
            used * _copied(window, device, config) / 128 * min(height.source_size / turns, 1),
            used * min(8 * config.blocks, width.count) / 128 * rows / turns,
            activation_slots(problem),
            least_bytes(problem),
        )

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        window, epilogue, work = sliding_window_of(problem), epilogue_of(problem), self.work(problem, device, config)
        constants = window.filter_constants() | {"SLAB": config.slab, "BLOCKS": config.blocks}
        constants |= {"COPY_W": _copied(window, device, config), "STORE_WIDTH": 2}
        sizes = {name: size for name, size in window.sizes().items() if name not in constants}
        launch = Launch(
            "depthwise_rolling",
            (*problem.operands, *epilogue.buffers),
            work.groups,
            16 * config.slab,
            constants,
            sizes | {"ROWS": balanced(window.slides[1].count, config.rows)},
            tensor_cores.warp_context(device, "mma", problem.dtype, problem.dtype) | {"epilogue": epilogue},
            wide=window.wide,
            seconds=seconds(work, device),
            max_registers=tensor_cores.most_registers(16 * config.slab, work.resident),
        )
        return Plan((launch,))


def _copied(window: SlidingWindow, device: Device, config: Config) -> int:
    """The most pixels of a source row that lie under one strip."""
    width = window.slides[2]
    return (
        width.span(8 * config.blocks) if device.shapes_vary else min(width.span(8 * config.blocks), width.source_size)
    )


def _local_bytes(config: Config) -> int:
    return 4 * config.slab * (256 + 128 // config.blocks) + 1024


def _registers(window: SlidingWindow, device: Device, config: Config) -> int:
    pieces = ceil_div(16 // config.blocks * _copied(window, device, config), 128)
    return 12 * window.slides[1].most_taps + 12 * pieces + 28


def _resident(window: SlidingWindow, device: Device, config: Config) -> int:
    needed, most = _registers(window, device, config), device.unit_local_bytes // (_local_bytes(config) + 1024)
    counts = range(1, min(most, 64 // config.slab) + 1)
    return max((each for each in counts if tensor_cores.most_registers(16 * config.slab, each) >= needed), default=1)


def seconds(work: Work, device: Device, cost: Cycles = CYCLES) -> float:
    """The slowest of three: the compute units' busy time, one work-group's chain of waits, and the memory."""
    per_unit = ceil_div(work.groups, device.compute_units)
    storing = work.stored * cost.store + work.activation * cost.activation
    busy = work.slab * (cost.channel + work.taps * cost.tap + work.loaded * cost.load + storing)
    busy += (work.loaded + work.stored) * cost.pixels
    throughput = per_unit * (work.turns * busy + work.slab * work.taps * cost.band)
    chain = ceil_div(per_unit, work.resident) * (cost.ramp + work.turns * cost.turn)
    memory = memory_bytes(work.moved_bytes) * cost.byte / device.compute_units
    return (cost.launch + smooth_max(throughput, chain, memory)) / tensor_cores.CYCLES_PER_SECOND
