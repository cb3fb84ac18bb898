"""Tensor cores for small groups and small depthwise filters, several groups to an instruction."""

import math

from miopy.device import Device
from miopy.plan import Plan
from miopy.problem import ConvProblem
from miopy.solvers.base import Solver, Traits
from miopy.solvers.common.direct_general import border_plan
from miopy.solvers.common.grid import balanced, ceil_div, round_up
from miopy.solvers.common.sliding_window import SlidingWindow, sliding_window_of
from miopy.solvers.nvidia import staged_tiles, tensor_cores
from miopy.solvers.nvidia.staged_tiles import tile_count, tile_of
from miopy.solvers.space import Config, Space, covering

# Instructions per 16 pixels; each takes four registers of weights.
_MOST_STEPS = 27
_SLABS = (16, 32, 48, 64, 96, 128)
_SMALLEST = Config(tile_h=1, tile_w=16, slab=32, buffers=1)


class SmallGroups(Solver):
    """Channels last and 16-bit floats, with 1 to 32 channels and as many filters in a group."""

    name = "SmallGroups"

    def why_not(self, problem: ConvProblem, device: Device) -> str | None:
        if reason := staged_tiles.why_not_planar_halves(problem, device):
            return reason
        window = sliding_window_of(problem)
        if window.channels != window.filters or 32 % window.channels or window.result_channels % 8:
            return "it needs as many filters as channels in a group, 1, 2, 4, 8, 16 or 32, and a multiple of 8 in all"
        if not window.source.channel == window.result.channel == 1:
            return "it needs channels last"
        if _steps(window) > _MOST_STEPS or _local_bytes(window, _SMALLEST) > device.static_local_bytes:
            return "the filter must fit in registers, and the input under it in local memory"
        return None

    def traits(self, problem: ConvProblem) -> Traits:
        return Traits(padded_filters=problem.w_extents.channels < 16)

    def space(self, problem: ConvProblem, device: Device) -> Space:
        window = sliding_window_of(problem)
        _, height, width = window.slides

        def allows(config: Config) -> bool:
            return (
                64 <= _group_size(config) <= min(device.max_group_size, 512)
                and _local_bytes(window, config) * config.resident <= device.static_local_bytes
                and 4 * _steps(window) + 44 <= tensor_cores.most_registers(_group_size(config), config.resident)
            )

        # The last slab may be short, by a little of the whole.
        most = 1.15 * round_up(window.result_channels, 16)
        slabs = [
            slab for slab in _SLABS if slab % window.channels == 0 and round_up(window.result_channels, slab) <= most
        ]
        choices = {
            "tile_h": covering((1, 2, 4, 8, 16), height.count),
            "tile_w": covering((16, 32, 64), width.count),
            "slab": slabs,
            "warps_m": (1, 2, 4),
            "buffers": (1, 2),
            "resident": (1, 2, 3, 4, 6),
        }
        return Space(choices, allows)

    def default_config(self, problem: ConvProblem, device: Device) -> Config:
        window = sliding_window_of(problem)
        return min(self.space(problem, device), key=lambda config: _seconds(window, device, config))

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        window = sliding_window_of(problem)
        slabs, walkers = _slabs(window, config), _walkers(window, device, config)
        is_whole = window.result_channels % config.slab == 0
        launch = staged_tiles.launch(
            "small_groups",
            problem,
            device,
            config,
            groups=walkers * slabs,
            group_size=_group_size(config),
            constants={"SLAB": config.slab, "WHOLE_SLABS": is_whole, "BUFFERS": config.buffers, "STORE_WIDTH": 4},
            sizes={"TILES": tile_count(window, config), "WALKERS": walkers},
            seconds=_seconds(window, device, config),
        )
        return Plan((launch,)) + border_plan(problem, device)


def _steps(window: SlidingWindow) -> int:
    return round(window.mean_taps) * ceil_div(window.channels, 16)


def _slabs(window: SlidingWindow, config: Config) -> int:
    return ceil_div(window.result_channels, config.slab)


def _group_size(config: Config) -> int:
    return 2 * config.slab * config.warps_m


def _local_bytes(window: SlidingWindow, config: Config) -> int:
    return config.buffers * staged_tiles.patch_elements(window, config) * (2 * config.slab + 16) + 1024


def _walkers(window: SlidingWindow, device: Device, config: Config) -> int:
    """The work-groups that share one slab's tiles, each taking the same number."""
    most = max(device.compute_units * config.resident // _slabs(window, config), 1)
    return balanced(tile_count(window, config), most)


def _seconds(window: SlidingWindow, device: Device, config: Config) -> float:
    """In cycles: a compute unit's busy time, beside one work-group's chain of loads and rounds."""
    (tile_h, tile_w), walkers = tile_of(window, config), _walkers(window, device, config)
    rounds, warps_n = ceil_div(tile_h * tile_w, 16), config.slab // 16
    together = ceil_div(walkers * _slabs(window, config), device.compute_units)
    turns = ceil_div(tile_count(window, config), walkers)
    moved = staged_tiles.patch_elements(window, config) + tile_h * tile_w
    working = rounds * warps_n * (4 * _steps(window) * window.slides[2].step + 24)
    busy = together * (
        turns * max(working, moved * (config.slab + 16) / 10) + 30 * _steps(window) * warps_n * config.warps_m
    )
    chain = 1500 + turns * (1200 / config.buffers**2 + ceil_div(rounds, config.warps_m) * (20 * _steps(window) + 120))
    slowness = 1.5 if window.channels == 1 else 1.2
    return device.launch_seconds + slowness * math.hypot(busy, chain) / tensor_cores.CYCLES_PER_SECOND
