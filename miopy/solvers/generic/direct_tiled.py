"""Direct convolution on tiles of the result, with the halo in local memory or in the caches."""

import math

from miopy import dtypes, layouts
from miopy.device import Device
from miopy.plan import Launch, Plan
from miopy.problem import ConvProblem
from miopy.solvers.base import Solver
from miopy.solvers.common.cost import LONE_STORE_CYCLES, compute_seconds, gpu_cycle_seconds, traffic_seconds
from miopy.solvers.common.direct_general import border_plan
from miopy.solvers.common.epilogue import epilogue_of
from miopy.solvers.common.grid import balanced, ceil_div, round_up
from miopy.solvers.common.sliding_window import SlidingWindow, sliding_window_of, why_no_single_window
from miopy.solvers.space import Config, Space, covering

NO_STAGING, SAME_ITEMS, EXTRA_ITEMS = range(3)
# Multiply-adds in one unrolled body; more would take long to compile.
_MOST_UNROLLED = 4096
# A GPU's compute unit's, for each element that it stages, and each result of a vector that is not aligned.
_STAGING_CYCLES, _UNALIGNED_CYCLES = 0.28, 0.4


class DirectTiled(Solver):
    """At its best on few channels: image filters, first layers, and depthwise filters with channels first."""

    name = "DirectTiled"

    def why_not(self, problem: ConvProblem, device: Device) -> str | None:
        if problem.layout == layouts.QUADS:
            return "it does not read NCHW4"
        if max(slide.span(1024) for slide in sliding_window_of(problem).slides) >= 2**30:
            return "its strides and dilations must keep a tile within 2^30 cells"
        return why_no_single_window(problem)

    def space(self, problem: ConvProblem, device: Device) -> Space:
        window = sliding_window_of(problem)
        _, height, width = window.slides
        choices = {
            "items_h": covering((1, 2, 4, 8, 16), height.count),
            "items_w": covering((1, 4, 8, 16, 32, 64, 128), width.count),
            "item_h": covering((1, 2, 4, 8), height.count),
            "item_w": covering((1, 2, 4), width.count),
            "width": covering((1, 2, 4, 8, 16), width.count),
            "filter_block": covering((1, 2, 4, 8), window.filters),
            "staging": (NO_STAGING, SAME_ITEMS, EXTRA_ITEMS),
            "bank_padding": (0, 1, 4),
            "unrolling": (0, 1, 2),
        }
        return Space(choices, lambda config: _allows(window, device, problem.accumulator, config))

    def default_config(self, problem: ConvProblem, device: Device) -> Config:
        window = sliding_window_of(problem)
        _, height, width = window.slides
        filter_block = min(window.filters, 4)
        if device.is_cpu:
            wish = {"items_h": 2, "items_w": 16, "item_h": 8 // filter_block // 2, "item_w": 2}
            wish |= {"width": min(device.vector_width, width.count), "staging": NO_STAGING, "unrolling": 1}
        else:
            lanes = 4 if width.count >= 64 else 2 if width.count >= 16 else 1
            wish = {"items_h": 8 if height.count > 1 else 1, "items_w": 16 if height.count > 1 else 128}
            wish |= {
                "item_h": 4 if height.count >= 32 else 1,
                "width": lanes,
                "staging": SAME_ITEMS,
                "unrolling": 1 if device.architecture.item_registers else 2,
            }
        fallbacks = (
            {"unrolling": 1},
            {"unrolling": 0},
            {"staging": NO_STAGING},
            {"items_h": 1, "items_w": 1},
        )
        return self.space(problem, device).first_legal(wish | {"filter_block": filter_block}, *fallbacks)

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        window, epilogue = sliding_window_of(problem), epilogue_of(problem)
        depth, height, width = window.slides
        tile_h, tile_w = _tile(config)
        groups = window.batch * depth.count * window.groups * ceil_div(window.filters, config.filter_block)
        groups *= ceil_div(height.count, tile_h) * ceil_div(width.count, tile_w)
        constants = {name.upper(): value for name, value in config.items()} | window.filter_constants()
        constants["PITCH"] = _pitch(window, config)
        loads = ceil_div(height.span(tile_h) * width.span(tile_w), _group_size(window, device, config))
        constants["LOAD_BATCH"] = 1 if device.is_cpu else balanced(loads, 12)
        constants["ALIGNED_STORES"] = not device.is_cpu and config.width <= 4 and width.result_size % config.width == 0
        constants["ROWS_ADJACENT"] = width.source_stride == 1
        launch = Launch(
            "direct_tiled",
            (*problem.operands, *epilogue.buffers),
            groups,
            _group_size(window, device, config),
            constants=constants,
            sizes={name: size for name, size in window.sizes().items() if name not in constants},
            context=window.context(problem) | {"epilogue": epilogue},
            wide=window.wide,
            seconds=_seconds(problem, window, device, config, groups),
        )
        return Plan((launch,)) + border_plan(problem, device)


def _tile(config: Config) -> tuple[int, int]:
    return config.items_h * config.item_h, config.items_w * config.item_w * config.width


def _pitch(window: SlidingWindow, config: Config) -> int:
    return round_up(window.slides[2].span(_tile(config)[1]), 4) + config.bank_padding


def _group_size(window: SlidingWindow, device: Device, config: Config) -> int:
    items = config.items_h * config.items_w
    if config.staging != EXTRA_ITEMS:
        return items
    # The extra items take the halo's share of the loads, at most doubling the group.
    _, height, width = window.slides
    tile_h, tile_w = _tile(config)
    halo = height.span(tile_h) * width.span(tile_w) / (tile_h * height.step * tile_w * width.step) - 1
    return items + min(round_up(max(math.ceil(items * halo), 1), device.architecture.lanes), items)


def _allows(window: SlidingWindow, device: Device, accumulator: str, config: Config) -> bool:
    _, height, width = window.slides
    vectors = config.filter_block * config.item_h * config.item_w
    unrolled = vectors * (1, width.most_taps, height.most_taps * width.most_taps)[config.unrolling]
    group_size = _group_size(window, device, config)
    if group_size > min(device.max_group_size, 512) or vectors * config.width > (256 if device.is_cpu else 64):
        return False
    if vectors > 32 or unrolled * (1 if device.is_cpu else config.width) > _MOST_UNROLLED // (
        8 if device.is_cpu else 1
    ):
        return False
    if config.staging == NO_STAGING:
        return config.bank_padding == 0
    tile_h, _ = _tile(config)
    size = dtypes.size_of(accumulator)
    # Across a barrier, a CPU runtime keeps every item's accumulators on one thread's stack.
    saved_bytes = group_size * vectors * config.width * size
    halo_bytes = height.span(tile_h) * _pitch(window, config) * size
    return halo_bytes <= min(device.local_bytes, 65536) - 64 and saved_bytes <= 131072


def _seconds(problem: ConvProblem, window: SlidingWindow, device: Device, config: Config, groups: int) -> float:
    (depth, height, width), traffic = window.slides, traffic_seconds(problem, device)
    flops = 2 * groups * math.prod(_tile(config)) * config.filter_block * window.channels * window.mean_taps
    if device.is_cpu:
        return compute_seconds(device, flops, _efficiency(window, device, config)) + traffic
    # Too few work-groups leave compute units idle, and too few work-items lanes.
    flops *= max(device.compute_units / groups, 1) * max(
        device.architecture.lanes / _group_size(window, device, config), 1
    )
    # A work-group waits for each channel's loads in turn, and then for its weights.
    (tile_h, tile_w), cycle = _tile(config), gpu_cycle_seconds(device) / device.compute_units
    staged = depth.most_taps * height.span(tile_h) * width.span(tile_w)
    loads = max(staged / _group_size(window, device, config), depth.most_taps)
    waiting = window.channels * (9e-8 * loads + 1e-8 * window.mean_taps * config.filter_block)
    waiting = max(waiting, groups * window.channels * staged * _STAGING_CYCLES * cycle)
    # With channels last it uses only its own group's part of a sector.
    traffic *= max(min(width.source_stride, 8) / window.channels, 1)
    storing = LONE_STORE_CYCLES if width.result_stride > 1 else _UNALIGNED_CYCLES * bool(width.count % config.width)
    traffic += window.pixels * window.result_channels * storing * cycle
    return max(compute_seconds(device, flops, _efficiency(window, device, config)), waiting) + traffic + 8e-7


def _efficiency(window: SlidingWindow, device: Device, config: Config) -> float:
    _, height, width = window.slides
    scattered = 1 if width.source_stride == 1 else 3
    if not device.is_cpu:
        reuse = config.filter_block * config.item_h * config.item_w * config.width
        return min(0.05 * reuse, 0.4) * math.sqrt(min(window.mean_taps / 25, 1)) / scattered
    # Items that touch the padding read one element at a time.
    rows, columns = height.span(config.item_h), width.span(config.item_w * config.width)
    interior = max(1 - rows / height.source_size, 0) * max(1 - columns / width.source_size, 0)
    fast = 0.4 * config.width / device.vector_width / (1 if width.step * width.source_stride == 1 else 4)
    return 1 / (interior / fast + (1 - interior) * scattered / (0.012 * config.filter_block))
