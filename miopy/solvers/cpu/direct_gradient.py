"""The CPU's gradient of dense weights with the channels last (kernels/cpu/direct_gradient.cl)."""

from miopy import dtypes, layouts
from miopy.device import Device
from miopy.plan import Launch, Plan
from miopy.problem import ConvProblem
from miopy.solvers.base import Solver
from miopy.solvers.common import split_k
from miopy.solvers.common.cost import cpu_seconds
from miopy.solvers.common.cpu_limits import MOST_PRIVATE_BYTES, native_width
from miopy.solvers.common.grid import balanced, ceil_div, round_up
from miopy.solvers.common.sliding_window import SlidingWindow, sliding_window_of
from miopy.solvers.cpu import cores
from miopy.solvers.space import Config, Space, at_most, covering

_BLOCKS = (48, 96, 192, 384)


class DirectGradient(Solver):
    """Backward-weights. It copies only x, and so suits layers whose time goes to memory as much as to arithmetic."""

    name = "DirectGradient"

    def why_not(self, problem: ConvProblem, device: Device) -> str | None:
        if reason := cores.why_not_cpu(problem, device):
            return reason
        if problem.direction != "backward_weights" or not layouts.is_channels_last(problem.layout):
            return "it computes backward-weights with the channels last"
        return None if problem.groups == 1 else "it takes one group"

    def space(self, problem: ConvProblem, device: Device) -> Space:
        window, width = sliding_window_of(problem), native_width(device, problem.accumulator)
        splits = covering((1, 2, 4, 8, 16, 32, 64, 128), ceil_div(window.pixels, 64))
        choices = {
            "width": (width,),
            "tile_m": [rows for rows in (1, 2, 4, 6, 8, 12) if rows <= window.filters],
            "tile_vectors": covering((1, 2, 3, 4), ceil_div(window.patch, width)),
            "block_m": covering(_BLOCKS, window.filters),
            "block_n": covering(_BLOCKS, window.patch),
            "block_k": (32, 64, 128),
            "splits": [count for count in splits if split_k.fit(problem.elements_of("w"), count)],
        }

        def allows(config: Config) -> bool:
            block_m, block_n = _block(window, config)
            private = (block_m * block_n + config.block_k * _pitch(window, config)) * dtypes.size_of(
                problem.accumulator
            )
            return (config.tile_m + 1) * config.tile_vectors < device.vector_registers and private <= MOST_PRIVATE_BYTES

        return Space(choices, allows)

    def default_config(self, problem: ConvProblem, device: Device) -> Config:
        space, work = self.space(problem, device), cores.Work(problem, device)
        window, choices = sliding_window_of(problem), space.choices
        first = {name: values[0] for name, values in choices.items()}
        tiles = (
            Config(first, tile_m=rows, tile_vectors=vectors)
            for vectors in choices["tile_vectors"]
            for rows in choices["tile_m"]
            if (rows + 1) * vectors < device.vector_registers
        )
        tile = min(tiles, key=lambda config: _tile_cycles(window, config))
        likely = (
            Config(tile, block_m=block_m, block_n=at_most(choices["block_n"], block_n), block_k=block_k, splits=splits)
            for block_m in choices["block_m"][-2:]
            # A larger block's totals lie in the second-level cache, and so are visited less often.
            for block_n in (96, 192)
            for block_k in [32 if block_m * min(block_n, window.patch) <= 96 * 192 else 64]
            for splits in choices["splits"]
        )

        def seconds(config: Config) -> float:
            summing = split_k.seconds(device, problem.elements_of("w"), config.splits)
            return _seconds(work, window, config) + summing

        return min(likely, key=seconds)

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        window, epilogue = sliding_window_of(problem), split_k.epilogue_for(problem, config.splits)
        block_m, block_n = _block(window, config)
        constants = {
            "WIDTH": config.width,
            "TILE_M": config.tile_m,
            "TILE_VECTORS": config.tile_vectors,
            "BLOCK_M": block_m,
            "BLOCK_N": block_n,
            "BLOCK_K": config.block_k,
            "PITCH": _pitch(window, config),
            "ONE_BLOCK_N": block_n >= window.patch,
            "IN_PATCH_ORDER": _is_in_patch_order(problem),
        }
        sizes = {
            "SPLITS": config.splits,
            "SPLIT_STRIDE": problem.elements_of("w"),
            "SOURCE_ELEMENTS": problem.elements_of("x"),
        }
        context = {"source_dtype": problem.w_dtype, "dy_dtype": problem.dtype, "epilogue": epilogue}
        launch = Launch(
            "direct_gradient",
            ("y", "x", *epilogue.buffers),
            _items(window, config),
            group_size=1,
            constants=constants,
            sizes=window.sizes() | sizes,
            context=window.context(problem) | context,
            seconds=_seconds(cores.Work(problem, device), window, config),
        )
        return split_k.reduced(Plan((launch,)), problem, device, config.splits)


def _is_in_patch_order(problem: ConvProblem) -> bool:
    layout = problem.weight_layout
    return layout[0] == "O" and (layout[-1] == "I" or max(problem.w_extents.spatial) == 1)


def _block(window: SlidingWindow, config: Config) -> tuple[int, int]:
    block_m = round_up(balanced(window.filters, config.block_m), config.tile_m)
    return block_m, round_up(balanced(window.patch, config.block_n), config.tile_vectors * config.width)


def _pitch(window: SlidingWindow, config: Config) -> int:
    """A patch's part and a vector of slack, in an odd number of cache lines."""
    return (ceil_div(_block(window, config)[1] + config.width, 16) | 1) * 16


def _items(window: SlidingWindow, config: Config) -> int:
    block_m, block_n = _block(window, config)
    return config.splits * ceil_div(window.filters, block_m) * ceil_div(window.patch, block_n)


def _tile_cycles(window: SlidingWindow, config: Config) -> float:
    """Of all tiles, for one pixel: bound by multiply-adds, by loads, or by latency."""
    tiles = ceil_div(window.filters, config.tile_m) * ceil_div(window.patch, config.tile_vectors * config.width)
    loads = config.tile_m + config.tile_vectors
    return tiles * (max(config.tile_m * config.tile_vectors / 2, loads / 2, 4) + 0.08 * loads)


def _seconds(work: cores.Work, window: SlidingWindow, config: Config) -> float:
    problem, (block_m, block_n) = work.problem, _block(window, config)
    row_blocks, column_blocks = ceil_div(window.filters, block_m), ceil_div(window.patch, block_n)
    runs = window.patch / window.channels / window.slides[2].most_taps
    copying = row_blocks * (2 * window.patch / config.width + 6 * (runs + column_blocks))
    # A dy of another type is converted again for every panel.
    slowness = (1 if dtypes.is_float(problem.accumulator) else 2) * (1 if problem.dtype == problem.accumulator else 1.7)
    # Rows of dy that lie whole pages apart all fall in one set of the cache.
    slowness *= 1.3 if window.filters * dtypes.size_of(problem.dtype) % 4096 == 0 else 1
    per_pixel = (
        _tile_cycles(window, config) * (slowness + 2 / config.block_k) + copying + column_blocks * window.filters / 8
    )
    storing = config.splits * window.filters * window.patch * (4 / config.width if _is_in_patch_order(problem) else 4)
    return cpu_seconds(work.device, window.pixels * per_pixel + storing, _items(window, config), work.traffic)
