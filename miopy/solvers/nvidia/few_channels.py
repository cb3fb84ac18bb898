"""Tensor cores for inputs of few channels, whose patches are read from a staged tile."""

from miopy import dtypes
from miopy.device import Device
from miopy.plan import Plan
from miopy.problem import ConvProblem
from miopy.solvers.base import Solver, Traits
from miopy.solvers.common.cost import traffic_seconds
from miopy.solvers.common.grid import balanced, ceil_div, widest
from miopy.solvers.common.sliding_window import SlidingWindow, sliding_window_of
from miopy.solvers.nvidia import staged_tiles, tensor_cores
from miopy.solvers.nvidia.staged_tiles import tile_count, tile_of
from miopy.solvers.space import Config, Space, covering

_MOST_CHANNELS = 8
_SMALLEST = Config(tile_h=1, tile_w=16, filter_block=8, warps=4, warp_m=1, resident=1)


class FewChannels(Solver):
    """A network's first layer, in 16-bit floats."""

    name = "FewChannels"

    def why_not(self, problem: ConvProblem, device: Device) -> str | None:
        if reason := tensor_cores.why_not(problem, device):
            return reason
        if problem.direction != "forward" or problem.groups > 1 or problem.x_extents.channels > _MOST_CHANNELS:
            return f"it computes forward, in one group of at most {_MOST_CHANNELS} input channels"
        if _operand_type(problem) not in dtypes.HALVES:
            return "it multiplies 16-bit floats"
        if _local_bytes(sliding_window_of(problem), _SMALLEST) > device.static_local_bytes:
            return "the filter and the input under it must fit in local memory"
        return None

    def traits(self, problem: ConvProblem) -> Traits:
        return tensor_cores.traits(problem)

    def space(self, problem: ConvProblem, device: Device) -> Space:
        window = sliding_window_of(problem)
        _, height, width = window.slides

        def allows(config: Config) -> bool:
            return (
                _local_bytes(window, config) * config.resident <= device.static_local_bytes
                and device.architecture.lanes * config.warps <= device.max_group_size
                and _spare_registers(device, config) >= 0
            )

        choices = {
            "tile_h": covering((1, 2, 4, 8, 16), height.count),
            "tile_w": covering((16, 32, 64, 128, 256, 1024), width.count),
            "filter_block": covering((8, 16, 32, 64), window.filters),
            "warps": (4, 7, 8),
            "warp_m": (1, 2, 4),
            "resident": (1, 2, 3, 4),
        }
        return Space(choices, allows)

    def default_config(self, problem: ConvProblem, device: Device) -> Config:
        window, space = sliding_window_of(problem), self.space(problem, device)
        widest_block = max(config.filter_block for config in space)
        configs = [config for config in space if config.filter_block == widest_block]
        if device.is_untried:  # At the very limit of the registers, another assembler may spill.
            configs = [config for config in configs if _spare_registers(device, config) > 16] or configs
        return min(configs, key=lambda config: _compute_seconds(window, device, config))

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        window = sliding_window_of(problem)
        blocks, group_size = ceil_div(window.filters, config.filter_block), device.architecture.lanes * config.warps
        walkers = min(max(device.compute_units * config.resident // blocks, 1), tile_count(window, config))
        most_width = min(16 // dtypes.size_of(problem.out_dtype), config.filter_block // 4, 8)
        loads = ceil_div(_patch_quads(window, config), group_size)
        constants = {
            "FILTER_BLOCK": config.filter_block,
            "WARP_M": config.warp_m,
            "STORE_WIDTH": widest(most_width, window.filters) if window.result.channel == 1 else 1,
            "LOAD_BATCH": balanced(loads, 12),
            "UNROLLING": _steps(window) <= 40,
        }
        times = (_compute_seconds(window, device, config), traffic_seconds(problem, device))
        # With channels first it stores runs of eight pixels, which may straddle two sectors.
        slowness = 1 if window.result.channel == 1 else 4.5 if window.slides[2].count % 8 else 2.6
        launch = staged_tiles.launch(
            "few_channels",
            problem,
            device,
            config,
            groups=walkers * blocks,
            group_size=group_size,
            constants=constants,
            sizes={"TILES": tile_count(window, config), "WALKERS": walkers},
            seconds=device.launch_seconds + (max(times) + 0.3 * min(times)) * slowness,
        )
        return Plan((launch,))


def _operand_type(problem: ConvProblem) -> str:
    return (tensor_cores.operand_types(problem) or {})["x"]


def _spare_registers(device: Device, config: Config) -> int:
    most = tensor_cores.most_registers(device.architecture.lanes * config.warps, config.resident)
    return most - config.warp_m * (config.filter_block // 2 + 6) - 36


def _steps(window: SlidingWindow) -> int:
    return ceil_div(round(window.mean_taps) * ceil_div(window.channels, 4), 4)


def _patch_quads(window: SlidingWindow, config: Config) -> int:
    return staged_tiles.patch_elements(window, config) * ceil_div(window.channels, 4)


def _local_bytes(window: SlidingWindow, config: Config) -> int:
    return 8 * _patch_quads(window, config) + _steps(window) * (32 * config.filter_block + 16) + 1024


def _compute_seconds(window: SlidingWindow, device: Device, config: Config) -> float:
    tile_h, tile_w = tile_of(window, config)
    tiles = tile_count(window, config) * ceil_div(window.filters, config.filter_block)
    turns = ceil_div(tile_h * tile_w, 16 * config.warp_m)
    # In cycles: a warp's turn multiplies or reads local memory, whichever is slower, and then stores.
    step = max(config.warp_m * config.filter_block / 5, 4 * config.warp_m + config.filter_block / 4 + 1)
    turn = _steps(window) * step + config.warp_m * config.filter_block / 2
    staging = _patch_quads(window, config) / 4
    alone = 1500 + 2 * staging + ceil_div(turns, config.warps) * (4 * turn + 300) * max(config.warps / 6, 1)
    busy = config.resident * (staging + turns * turn)
    weights = 2000 + _steps(window) * config.filter_block * config.resident * 2
    cycles = weights + ceil_div(tiles, device.compute_units * config.resident) * (alone**2 + busy**2) ** 0.5
    return float(cycles / tensor_cores.CYCLES_PER_SECOND)
