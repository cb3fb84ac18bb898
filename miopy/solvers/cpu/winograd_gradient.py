"""Winograd's algorithm for the weights' gradient on CPUs (kernels/cpu/winograd_gradient.cl)."""

from miopy.device import Device
from miopy.plan import Launch, Plan
from miopy.problem import ConvProblem
from miopy.solvers.base import Solver, Traits
from miopy.solvers.common import split_k
from miopy.solvers.common.cost import cpu_seconds
from miopy.solvers.common.epilogue import Epilogue
from miopy.solvers.common.grid import balanced, ceil_div, round_up
from miopy.solvers.common.sliding_window import sliding_window_of
from miopy.solvers.common.winograd_tiles import SCRATCH, points_of, tile_count, why_no_transform, zero_floats
from miopy.solvers.cpu import cores, register_tile
from miopy.solvers.cpu.register_tile import FLOAT32, panel_of
from miopy.solvers.space import Config, Space, covering

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)


class WinogradGradient(Solver):
    """Backward-weights of 3x3 filters at stride 1, in either layout."""

    name = "WinogradGradient"

    def why_not(self, problem: ConvProblem, device: Device) -> str | None:
        if problem.direction != "backward_weights":
            return "it computes backward-weights"
        return cores.why_not_cpu(problem, device) or why_no_transform(problem)

    def traits(self, problem: ConvProblem) -> Traits:
        return Traits(winograd=True)

    def space(self, problem: ConvProblem, device: Device) -> Space:
        window, width = sliding_window_of(problem), device.vector_width
        choices = {
            "width": (width,),
            "tile_m": [rows for rows in (4, 8) if rows <= width],
            "tile_vectors": covering((1, 2, 3, 4), ceil_div(window.channels, width)),
            "tile": (2, 4),
            "block_m": covering((32, 48, 64, 96, 128, 192), tile_count(window, 2)),
            "filter_splits": covering(_SPLITS, ceil_div(window.filters, width)),
            "splits": [
                splits
                for splits in _SPLITS
                if splits <= tile_count(window, 4) and split_k.fit(problem.elements_of("w"), splits)
            ],
        }
        return Space(choices, lambda config: (config.tile_m + 1) * config.tile_vectors < device.vector_registers)

    def default_config(self, problem: ConvProblem, device: Device) -> Config:
        space = self.space(problem, device)
        few = {name: covering(space.choices[name], 2 * device.compute_units) for name in ("splits", "filter_splits")}
        few["block_m"] = covering(space.choices["block_m"], 64)
        gradient = _Gradient(problem, device)
        registers = min(space.extended(dict.fromkeys(few, (1,)) | {"tile": (4,)}), key=gradient.seconds)
        shape = {name: (registers[name],) for name in ("tile_m", "tile_vectors")}
        return min(space.extended(few | shape), key=gradient.seconds)

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        gradient = _Gradient(problem, device)
        window, (block_m, block_n, items) = gradient.window, gradient.blocks(config)
        zeros = zero_floats(max(block_n, panel_of(config)))
        vectors = block_n // config.width
        scratch = zeros + points_of(config) * (config.block_m * (panel_of(config) + block_n) + 16 + 16 * vectors)
        is_split = config.splits > 1 or problem.out_dtype != "float32"
        constants = {"TILE": config.tile, "MOST_TILES": config.block_m, "CHANNELS_LAST": problem.layout == "NHWC"}
        sizes = {
            "TILES": tile_count(window, config.tile),
            "BLOCK_M": block_m,
            "BLOCK_N": block_n,
            "SPLITS": config.splits,
            "SPLIT_STRIDE": problem.elements_of("w"),
            "ZEROS": zeros,
            "SCRATCH": scratch,
        }
        epilogue = Epilogue.raw(split_k.BUFFER if is_split else "w", "float32")
        context = {"source_dtype": problem.w_dtype, "dy_dtype": problem.dtype, "arithmetic": FLOAT32}
        launch = Launch(
            "winograd_gradient",
            ("y", "x", SCRATCH, epilogue.buffer),
            items,
            group_size=1,
            constants=register_tile.tile_constants(config) | constants,
            sizes=window.sizes() | sizes,
            context=window.context(problem) | context | {"epilogue": epilogue},
            seconds=gradient.product_seconds(config),
        )
        plan = Plan((launch,), {SCRATCH: 4 * scratch * items})
        return split_k.reduced(plan, problem, device, config.splits)


class _Gradient(cores.Work):
    def blocks(self, config: Config) -> tuple[int, int, int]:
        """The tiles that a work-item takes at a time, its filters, and how many items there are."""
        window = self.window
        block_m = balanced(ceil_div(tile_count(window, config.tile), config.splits), config.block_m)
        block_n = round_up(ceil_div(window.filters, config.filter_splits), config.width)
        return block_m, block_n, config.splits * window.groups * ceil_div(window.filters, block_n)

    def seconds(self, config: Config) -> float:
        elements = self.window.result_channels * self.window.patch
        return self.product_seconds(config) + split_k.seconds(self.device, elements, config.splits)

    def product_seconds(self, config: Config) -> float:
        window, points, width = self.window, points_of(config), config.width
        (block_m, block_n, items), tiles = self.blocks(config), tile_count(window, config.tile)
        filters, vectors = round_up(window.filters, width), ceil_div(window.channels, width)
        spilled = min(4 * points * block_m * panel_of(config) / self.device.block_bytes, 2) / 2
        per_tile = register_tile.step_cycles(FLOAT32, config) * (1 + 0.15 * spilled**2) + 25 / block_m
        multiplying = points * filters / config.tile_m * ceil_div(vectors, config.tile_vectors) * per_tile
        reading = 7 if self.problem.layout == "NHWC" else 11
        partial = width * ((window.channels % width > 0) + (window.filters % width > 0))
        transforming = reading * points * (filters / width + ceil_div(window.filters, block_n) * vectors + partial / 2)
        adding = filters * vectors * (2.5 * points + (15 if window.w_channel == 1 else 12 * width)) / block_m
        return cpu_seconds(
            self.device, window.groups * tiles * (multiplying + transforming + adding), items, self.traffic
        )
