"""Tensor cores for large depthwise filters: each row of a filter becomes a banded matrix."""

import math

from miopy.device import Device
from miopy.plan import Plan
from miopy.problem import ConvProblem
from miopy.solvers.base import Solver, Traits
from miopy.solvers.common.grid import balanced, ceil_div, widest
from miopy.solvers.common.sliding_window import SlidingWindow, sliding_window_of
from miopy.solvers.nvidia import staged_tiles, tensor_cores
from miopy.solvers.nvidia.staged_tiles import tile_count, tile_of
from miopy.solvers.space import Config, Space, covering

_MOST_TAPS = 65


class DepthwiseToeplitz(Solver):
    """16-bit floats at stride 1, in either layout, though it reads channels first far faster."""

    name = "DepthwiseToeplitz"

    def why_not(self, problem: ConvProblem, device: Device) -> str | None:
        return why_not_banded(problem, device, _MOST_TAPS)

    def traits(self, problem: ConvProblem) -> Traits:
        return Traits(padded_filters=True)

    def space(self, problem: ConvProblem, device: Device) -> Space:
        window = sliding_window_of(problem)
        _, height, width = window.slides
        choices = {
            "tile_h": covering((1, 16, 32, 64), height.count),
            "tile_w": covering((16, 32, 64), width.count),
            "images": covering((1, 2, 4, 8, 16, 32), window.batch),
            "warps": [warps for warps in (2, 4, 7, 8) if device.architecture.lanes * warps <= device.max_group_size],
        }
        return Space(choices, lambda config: _local_bytes(window, config) <= device.static_local_bytes)

    def default_config(self, problem: ConvProblem, device: Device) -> Config:
        window = sliding_window_of(problem)
        return min(self.space(problem, device), key=lambda config: _seconds(window, device, config))

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        window = sliding_window_of(problem)
        (copy_h, copy_w), width = _copied(window, config), window.slides[2]
        loads = ceil_div(config.images * copy_h * copy_w, device.architecture.lanes * config.warps)
        constants = {"IMAGES": config.images, "COPY_H": copy_h, "COPY_W": copy_w}
        constants["LOAD_BATCH"] = balanced(loads, 16)
        constants["STORE_WIDTH"] = (
            widest(2, width.result_size, tile_of(window, config)[1]) if width.result_stride == 1 else 1
        )
        launch = staged_tiles.launch(
            "depthwise_toeplitz",
            problem,
            device,
            config,
            groups=_groups(window, config),
            group_size=device.architecture.lanes * config.warps,
            constants=constants,
            sizes={},
            seconds=_seconds(window, device, config),
        )
        return Plan((launch,))


def why_not_banded(problem: ConvProblem, device: Device, most_taps: int) -> str | None:
    if reason := staged_tiles.why_not_planar_halves(problem, device):
        return reason
    window = sliding_window_of(problem)
    if window.channels > 1 or window.filters > 1 or problem.padding_mode != "zeros":
        return "it needs one channel and one filter in a group, and zeros for padding"
    if any(slide.step > 1 or slide.tap_step > 1 or slide.most_taps > most_taps for slide in window.slides):
        return f"it needs a stride and a dilation of 1, and at most {most_taps} taps on an axis"
    return None


def _groups(window: SlidingWindow, config: Config) -> int:
    return tile_count(window, config) // window.batch * ceil_div(window.batch, config.images) * window.groups


def _copied(window: SlidingWindow, config: Config) -> tuple[int, int]:
    (_, height, width), (tile_h, tile_w) = window.slides, tile_of(window, config)
    return min(height.span(tile_h), height.source_size), min(width.span(tile_w), width.source_size)


def _steps(window: SlidingWindow) -> int:
    return ceil_div(window.slides[2].most_taps + 15, 16)


def _local_bytes(window: SlidingWindow, config: Config) -> int:
    height, (tile_h, tile_w) = window.slides[1], tile_of(window, config)
    pitch = 16 * (ceil_div(tile_w, 16) + _steps(window) - 1) + 8
    return 2 * config.images * height.span(tile_h) * pitch + 64 * height.most_taps * (_steps(window) + 1) + 1024


def _seconds(window: SlidingWindow, device: Device, config: Config) -> float:
    """In cycles: a compute unit's busy time, beside one work-group's chain of loads and rounds."""
    (_, height, width), (tile_h, tile_w) = window.slides, tile_of(window, config)
    (copy_h, copy_w), rounds = _copied(window, config), ceil_div(config.images * tile_h, 16)
    per_round = height.most_taps * (1.6 * ceil_div(tile_w, 8) * _steps(window) + 2 * _steps(window) + 2)
    elements = config.images * (copy_h * copy_w + tile_h * tile_w) * (0.2 if width.source_stride == 1 else 1.5)
    work = rounds * per_round + elements + _local_bytes(window, config) / 128 + 6 * height.most_taps * _steps(window)
    per_unit = ceil_div(_groups(window, config), device.compute_units)
    resident = min(device.static_local_bytes // _local_bytes(window, config), 24 // config.warps, per_unit)
    chain = ceil_div(per_unit, resident) * (
        2500 + 6 * elements / config.warps + 5 * ceil_div(rounds, config.warps) * per_round
    )
    return device.launch_seconds + math.hypot(per_unit * work, chain) / tensor_cores.CYCLES_PER_SECOND
