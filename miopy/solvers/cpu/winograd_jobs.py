"""Winograd's algorithm for CPUs in one kernel (kernels/cpu/winograd_fused.cl), for tiles of any form."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar

from miopy import layouts
from miopy.device import Device
from miopy.plan import Launch, Plan
from miopy.problem import ConvProblem
from miopy.solvers.base import Solver, Traits
from miopy.solvers.common.cost import cpu_seconds, memory_seconds
from miopy.solvers.common.cpu_limits import MOST_PRIVATE_BYTES
from miopy.solvers.common.direct_general import border_plan
from miopy.solvers.common.grid import ceil_div, round_up
from miopy.solvers.common.packing import PACKED
from miopy.solvers.common.winograd_tiles import SCRATCH, zero_floats
from miopy.solvers.cpu import cores, register_tile
from miopy.solvers.cpu.register_tile import FLOAT32, panel_of
from miopy.solvers.space import Config, Space, covering


class Jobs(cores.Work, ABC):
    """A problem cut into tiles of one form, and those into jobs."""

    # It names the form's two templates.
    form: ClassVar[str]
    tile_sizes: ClassVar[tuple[int, ...]]

    @abstractmethod
    def tiles(self, tile: int) -> int: ...

    @abstractmethod
    def points(self, config: Config) -> int: ...

    @property
    def repeats(self) -> int:
        """How many times GEMM K runs over the channels."""
        return 1

    def products(self, config: Config) -> int:
        """The multiplications for one tile, channel and filter."""
        return self.points(config)

    @property
    def constants(self) -> dict[str, int]:
        return {}

    @property
    def context(self) -> dict[str, Any]:
        return {"form": self.form}

    @property
    def transposing_cost(self) -> float:
        """How much longer the transforms take with the channels first."""
        return 1.8

    @cached_property
    def _register_tiles(self) -> Space:
        space = register_tile.tile_space(self.device, FLOAT32, self.tiles(self.tile_sizes[0]), self.window.filters)
        # Channels that are first are transposed four at a time.
        return space.extended({"width": [width for width in space.choices["width"] if width >= 4]})

    @cached_property
    def space(self) -> Space:
        choices = {
            "tile": self.tile_sizes,
            "block_m": covering((6, 12, 18, 24, 36, 48, 64, 96), self.tiles(self.tile_sizes[0])),
            "filter_splits": covering((1, 2, 4, 8, 16), ceil_div(self.window.filters, 2 * self.device.vector_width)),
            "items_per_core": (1, 2, 4),
            "pack": (0, 1),
        }

        def allows(config: Config) -> bool:
            return 4 * self.points(config) * _most_tiles(config) * panel_of(config) <= MOST_PRIVATE_BYTES

        return self._register_tiles.extended(choices, allows)

    def default_config(self) -> Config:
        choices, packed_once = self.space.choices, self.problem.packed_weights

        def product_cycles(registers: Config) -> float:
            count = ceil_div(self.tiles(4), registers.tile_m) * ceil_div(self.window.filters, panel_of(registers))
            return count * register_tile.step_cycles(FLOAT32, registers)

        def seconds(config: Config) -> float:
            return self._seconds(config) + (config.pack and not packed_once) * self._packing_seconds(config)

        likely = register_tile.likely_tiles(self._register_tiles, self.window.filters)
        configs = [
            Config(registers, tile=tile, block_m=block_m, filter_splits=splits, items_per_core=1, pack=pack)
            for registers in sorted(likely, key=product_cycles)[:3]
            for tile in self.tile_sizes
            for block_m in choices["block_m"]
            for splits in choices["filter_splits"]
            if splits == 1 or splits * self.tiles(tile) <= 4 * block_m * self.device.compute_units
            for pack in ((1,) if packed_once else (0, 1))
        ]
        return min(filter(self.space.allows, configs), key=seconds)

    def plan(self, config: Config) -> Plan:
        problem, window, points, gemm_k = self.problem, self.window, self.points(config), self._gemm_k(config)
        block_m, block_n, jobs = self._blocks(config)
        items = min(jobs, config.items_per_core * self.device.compute_units)
        zeros, panel_floats = zero_floats(window.channels), points * (gemm_k * panel_of(config) + 16)
        scratch = round_up(
            zeros + points * (_most_tiles(config) * gemm_k + 16) + (not config.pack) * panel_floats, 1024
        )
        of_weights = self.constants | {
            "TILE": config.tile,
            "WIDTH": config.width,
            "TILE_VECTORS": config.tile_vectors,
            "ADJACENT_FILTERS": window.w_filter == 1,
        }
        constants = {
            "MOST_TILES": _most_tiles(config),
            "CHANNELS_LAST": layouts.is_channels_last(problem.layout),
            "PACKED": config.pack,
            "LINES_AHEAD": ceil_div(config.width * panel_of(config) * config.tile_m, 16 * _most_tiles(config)),
        }
        sizes = {"TILES": self.tiles(config.tile), "BLOCK_M": block_m, "BLOCK_N": block_n, "JOBS": jobs}
        launch = cores.window_launch(
            "winograd_fused",
            problem,
            window,
            (PACKED if config.pack else "w", SCRATCH),
            items,
            constants=register_tile.tile_constants(config) | of_weights | constants,
            sizes=sizes | {"SCRATCH": scratch, "ZEROS": zeros},
            context=self.context | {"arithmetic": FLOAT32},
            seconds=self._seconds(config),
            activates_late=self.form == "squares" and layouts.is_channels_last(problem.layout),
        )
        plan = Plan((launch,), {SCRATCH: 4 * scratch * items})
        if not config.pack:
            return plan
        panels = window.groups * ceil_div(window.filters, panel_of(config))
        packing = Launch(
            "winograd_panels",
            ("w", PACKED),
            panels,
            group_size=1,
            constants=of_weights,
            sizes=cores.as_arguments(window.weight_sizes()),
            context=self.context | {"w_dtype": problem.w_dtype},
            seconds=self._packing_seconds(config),
        )
        return plan + Plan(packing=(packing,), packed={PACKED: 4 * panels * panel_floats})

    def _gemm_k(self, config: Config) -> int:
        return self.repeats * round_up(self.window.channels, config.width)

    def _blocks(self, config: Config) -> tuple[int, int, int]:
        """The tiles and the filters of a job, and how many jobs there are."""
        window, tiles = self.window, self.tiles(config.tile)
        block_n = round_up(ceil_div(window.filters, config.filter_splits), panel_of(config))
        others = window.groups * ceil_div(window.filters, block_n)
        block_m = cores.balanced_block(tiles, config.block_m, config.tile_m, self.device, others)
        return block_m, block_n, others * ceil_div(tiles, block_m)

    def _weight_cycles(self, config: Config) -> float:
        """To transform all the weights once."""
        points = self.points(config)
        per_vector = 2.5 * points + points / 4 * (1.5 if self.window.w_filter == 1 else 1.5 * config.width) + 10
        return self.window.result_channels / config.width * self._gemm_k(config) * per_vector

    def _weight_bytes(self, config: Config) -> int:
        return 4 * self.points(config) * self.window.result_channels * self._gemm_k(config)

    def _packing_seconds(self, config: Config) -> float:
        computing = cpu_seconds(self.device, self._weight_cycles(config), 8 * self.device.compute_units)
        return computing + memory_seconds(self.device, self._weight_bytes(config))

    def _seconds(self, config: Config) -> float:
        window, points, gemm_k, panel = self.window, self.points(config), self._gemm_k(config), panel_of(config)
        block_m, block_n, jobs = self._blocks(config)
        tiles, cache = self.tiles(config.tile), 2 * self.device.block_bytes
        rows = window.groups * round_up(tiles, config.tile_m)
        spilled = min(4 * points * block_m * (gemm_k + panel) / cache, 2) / 2
        per_tile = self.products(config) * gemm_k / self.repeats * register_tile.step_cycles(FLOAT32, config)
        per_tile *= 1.05 if config.tile_m * config.tile_vectors < 12 else 1  # Too few to hide a late load.
        per_tile += points * (10 + config.tile_m * config.tile_vectors)
        multiplying = rows / config.tile_m * ceil_div(window.filters, panel) * per_tile * (1 + 0.08 * spilled)

        # The last few channels and filters go one by one.
        inputs = gemm_k / config.width + 4 * self.repeats * (window.channels % config.width > 0)
        outputs = ceil_div(window.filters, config.width) + (window.filters % config.width > 0)
        # A panel's products are read back from the first cache only if they fit it.
        per_output = 3 + 4 * min(4 * points * block_m * panel / 65536, 1)
        transforming = (5 + 3 * spilled) * inputs * ceil_div(window.filters, block_n) + per_output * outputs
        transforming *= rows * points
        transforming *= 1 if layouts.is_channels_last(self.problem.layout) else self.transposing_cost
        passes, weight_bytes = ceil_div(tiles, block_m), self._weight_bytes(config)
        if config.pack:
            # Weights come from the last cache, or from memory, while the products run.
            streaming = passes * weight_bytes / (10 if weight_bytes < 12e6 else 7.5)
            exposed = 0.1 if weight_bytes < 3e6 else 0.3
            multiplying = max(multiplying, streaming) + exposed * min(multiplying, streaming)
        else:
            transforming += passes * (self._weight_cycles(config) + weight_bytes / 24)
        return cpu_seconds(self.device, multiplying + transforming, jobs, self.traffic)


class JobsSolver(Solver):
    """A solver that leaves its configs and its plan to the jobs of its form."""

    @abstractmethod
    def jobs(self, problem: ConvProblem, device: Device) -> Jobs: ...

    def traits(self, problem: ConvProblem) -> Traits:
        return Traits(winograd=True)

    def space(self, problem: ConvProblem, device: Device) -> Space:
        return self.jobs(problem, device).space

    def default_config(self, problem: ConvProblem, device: Device) -> Config:
        return self.jobs(problem, device).default_config()

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        return self.jobs(problem, device).plan(config) + border_plan(problem, device)


def _most_tiles(config: Config) -> int:
    return round_up(config.block_m, config.tile_m)
