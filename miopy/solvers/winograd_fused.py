"""Winograd's algorithm for CPUs, in one kernel (kernels/winograd_fused.cl)."""

from dataclasses import dataclass, replace
from functools import cached_property

from miopy.device import Device
from miopy.plan import Launch, Plan
from miopy.problem import ConvProblem
from miopy.solvers.base import Solver, Traits
from miopy.solvers.direct_general import border_plan
from miopy.solvers.space import Config, Space, covering
from miopy.solvers.steps import cpu, gemm, register_tile
from miopy.solvers.steps.geometry import WIDE_ELEMENTS
from miopy.solvers.steps.grid import ceil_div, memory_seconds, round_up, traffic_seconds
from miopy.solvers.steps.register_tile import panel_of
from miopy.solvers.steps.sweep import Sweep, sweep_of, why_no_single_sweep
from miopy.solvers.steps.winograd_tiles import FLOAT32, SCRATCH, points_of, tile_count, why_no_transform, zero_floats


class WinogradFused(Solver):
    """F(2x2, 3x3) and F(4x4, 3x3), forward and backward-data, in either layout."""

    name = "WinogradFused"

    def why_not(self, problem: ConvProblem, device: Device) -> str | None:
        return cpu.why_not_cpu(problem, device) or why_no_transform(problem) or why_no_single_sweep(problem)

    def traits(self, problem: ConvProblem) -> Traits:
        return Traits(winograd=True)

    def space(self, problem: ConvProblem, device: Device) -> Space:
        tiling = _Tiling(problem, device)
        choices = {
            "tile": (2, 4),
            "block_m": covering((6, 12, 18, 24, 36, 48, 64, 96), tiling.tiles(2)),
            "filter_splits": covering((1, 2, 4, 8, 16), ceil_div(tiling.sweep.filters, 2 * device.vector_width)),
            "items_per_core": (1, 2, 4),
            "pack": (0, 1),
        }
        return tiling.register_tiles.extended(
            choices,
            lambda config: 4 * points_of(config) * _most_tiles(config) * panel_of(config) <= cpu.MOST_PRIVATE_BYTES,
        )

    def default_config(self, problem: ConvProblem, device: Device) -> Config:
        tiling, space = _Tiling(problem, device), self.space(problem, device)
        tiles = register_tile.likely_tiles(tiling.register_tiles, tiling.sweep.filters)
        fastest = sorted(tiles, key=tiling.product_cycles)[:3]
        configs = [
            Config(registers, tile=tile, block_m=block_m, filter_splits=splits, items_per_core=1, pack=pack)
            for registers in fastest
            for tile in (2, 4)
            for block_m in space.choices["block_m"]
            for splits in space.choices["filter_splits"]
            if splits == 1 or splits * tiling.tiles(tile) <= 4 * block_m * device.compute_units
            for pack in ((1,) if problem.packed_weights else (0, 1))
        ]

        def seconds(config: Config) -> float:
            return tiling.seconds(config) + (config.pack and not problem.packed_weights) * tiling.packing_seconds(
                config
            )

        return min(filter(space.allows, configs), key=seconds)

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        tiling = _Tiling(problem, device)
        sweep, points, depth = tiling.sweep, points_of(config), tiling.depth(config)
        block_m, block_n, jobs = tiling.blocks(config)
        items = min(jobs, config.items_per_core * device.compute_units)
        scratch = zero_floats(depth) + points * (_most_tiles(config) * depth + 16)
        scratch = round_up(scratch + (not config.pack) * tiling.panel_floats(config), 1024)
        shared = {
            "TILE": config.tile,
            "WIDTH": config.width,
            "TILE_VECTORS": config.tile_vectors,
            "ADJACENT_FILTERS": sweep.w_filter == 1,
        }
        constants = {
            "MOST_TILES": _most_tiles(config),
            "CHANNELS_LAST": problem.layout == "NHWC",
            "PACKED": config.pack,
            "LINES_AHEAD": ceil_div(config.width * panel_of(config) * config.tile_m, 16 * _most_tiles(config)),
        }
        sizes = {"TILES": tiling.tiles(config.tile), "BLOCK_M": block_m, "BLOCK_N": block_n, "JOBS": jobs}
        launch = cpu.sweep_launch(
            "winograd_fused",
            problem,
            sweep,
            (gemm.PACKED if config.pack else "w", SCRATCH),
            items,
            constants=register_tile.tile_constants(config) | shared | constants,
            sizes=sizes | {"SCRATCH": scratch, "ZEROS": zero_floats(depth)},
            context={"arithmetic": FLOAT32},
            seconds=tiling.seconds(config),
        )
        launch = replace(launch, wide=launch.wide or max(scratch, tiling.panel_floats(config)) >= WIDE_ELEMENTS)
        plan = Plan((launch,), {SCRATCH: 4 * scratch * items})
        if config.pack:
            panels = sweep.groups * ceil_div(sweep.filters, panel_of(config))
            packing = Launch(
                "winograd_panels",
                ("w", gemm.PACKED),
                panels,
                group_size=1,
                constants=shared,
                sizes=cpu.as_arguments(sweep.weight_sizes()),
                context={"w_dtype": problem.w_dtype},
                seconds=tiling.packing_seconds(config),
            )
            plan += Plan(packing=(packing,), packed={gemm.PACKED: 4 * panels * tiling.panel_floats(config)})
        return plan + border_plan(problem, device)


def _most_tiles(config: Config) -> int:
    return round_up(config.block_m, config.tile_m)


@dataclass(frozen=True)
class _Tiling:
    problem: ConvProblem
    device: Device

    @cached_property
    def sweep(self) -> Sweep:
        return sweep_of(self.problem)

    @cached_property
    def traffic(self) -> float:
        return traffic_seconds(self.problem, self.device)

    @cached_property
    def register_tiles(self) -> Space:
        space = register_tile.tile_space(self.device, FLOAT32, self.tiles(2), self.sweep.filters)
        # Channels that are first are transposed four at a time.
        return space.extended({"width": [width for width in space.choices["width"] if width >= 4]})

    def tiles(self, tile: int) -> int:
        return tile_count(self.sweep, tile)

    def depth(self, config: Config) -> int:
        return round_up(self.sweep.channels, config.width)

    def panel_floats(self, config: Config) -> int:
        return points_of(config) * (self.depth(config) * panel_of(config) + 16)

    def product_cycles(self, registers: Config) -> float:
        """Grows with the cycles that this register tile takes over the whole product."""
        count = ceil_div(self.tiles(4), registers.tile_m) * ceil_div(self.sweep.filters, panel_of(registers))
        return count * register_tile.step_cycles(FLOAT32, registers)

    def blocks(self, config: Config) -> tuple[int, int, int]:
        """The tiles and the filters of a job, and how many jobs there are."""
        sweep, tiles = self.sweep, self.tiles(config.tile)
        block_n = round_up(ceil_div(sweep.filters, config.filter_splits), panel_of(config))
        others = sweep.groups * ceil_div(sweep.filters, block_n)
        block_m = cpu.even_block(tiles, config.block_m, config.tile_m, self.device, others)
        return block_m, block_n, others * ceil_div(tiles, block_m)

    def _weight_cycles(self, config: Config) -> float:
        """To transform all the weights once."""
        per_vector = 2.5 * points_of(config) + (9 if self.sweep.w_filter == 1 else 12 * config.width)
        return self.sweep.result_channels / config.width * self.depth(config) * per_vector

    def _weight_bytes(self, config: Config) -> int:
        return 4 * points_of(config) * self.sweep.result_channels * self.depth(config)

    def packing_seconds(self, config: Config) -> float:
        computing = cpu.seconds(self.device, self._weight_cycles(config), 8 * self.device.compute_units)
        return computing + memory_seconds(self.device, self._weight_bytes(config))

    def seconds(self, config: Config) -> float:
        sweep, points, depth, panel = self.sweep, points_of(config), self.depth(config), panel_of(config)
        block_m, block_n, jobs = self.blocks(config)
        tiles, cache = self.tiles(config.tile), 2 * self.device.block_bytes
        rows, transposing = sweep.groups * round_up(tiles, config.tile_m), 1 if self.problem.layout == "NHWC" else 1.8
        inputs = 4 * points * block_m * depth
        spilled = min((inputs + 4 * points * block_m * panel) / cache, 2) / 2
        per_tile = depth * register_tile.step_cycles(FLOAT32, config) + 10 + config.tile_m * config.tile_vectors
        multiplying = rows / config.tile_m * ceil_div(sweep.filters, panel) * points * per_tile * (1 + 0.08 * spilled)
        input_vectors = rows * ceil_div(sweep.filters, block_n) * depth / config.width
        lanes = 1 if sweep.channels % config.width == 0 else 1 + 4 * config.width / depth
        transforming = points * transposing * ((5 + 3 * spilled) * lanes * input_vectors)
        transforming += points * transposing * 4 * rows * ceil_div(sweep.filters, config.width)
        passes, weight_bytes = ceil_div(tiles, block_m), self._weight_bytes(config)
        if config.pack:
            # Weights come from the last cache, or from memory, while the products run.
            streaming = passes * weight_bytes / (10 if weight_bytes < 12e6 else 7.5)
            multiplying = max(multiplying, streaming) + 0.3 * min(multiplying, streaming)
        else:
            transforming += passes * (self._weight_cycles(config) + weight_bytes / 24)
        return cpu.seconds(self.device, multiplying + transforming, jobs, self.traffic)
