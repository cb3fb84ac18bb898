"""The gradient of depthwise weights, in one pass over x and dy."""

import itertools

from miopy import dtypes, layouts
from miopy.device import Device
from miopy.plan import Launch, Plan, RunTime
from miopy.problem import ConvProblem
from miopy.solvers.base import Solver
from miopy.solvers.common import split_k
from miopy.solvers.common.cost import compute_seconds, least_bytes, traffic_seconds
from miopy.solvers.common.geometry import geometry_of
from miopy.solvers.common.grid import ceil_div, widest
from miopy.solvers.common.sliding_window import SlidingWindow, sliding_window_of
from miopy.solvers.generic import depthwise_reduction_cost
from miopy.solvers.generic.depthwise_cost import touched
from miopy.solvers.generic.group_sums import (
    WORD_TYPES,
    adding_seconds,
    group_sizes,
    meeting_constants,
    resident_groups,
    split_choices,
)
from miopy.solvers.space import Config, Space, at_most, covering

_MOST_TAPS = 81
_MOST_SPAN = 64
_MOST_MULTIPLIER = 4
# The rows and columns of the tiles that the default is chosen from.
_IMAGE_TILES, _SEQUENCE_TILES = ((2, 2), (4, 2), (7, 2)), ((1, 8), (1, 16))
_SMALL_TILES, _FEW_PIXELS, _NARROW = ((2, 2), (2, 4)), 2048, 8
_PLANE_TILES = ((7, 1), (4, 1), (7, 2), (4, 2), (2, 2), (4, 4), (2, 4), (1, 4))


class DepthwiseReduction(Solver):
    """A work-group takes `columns` channels, `width` to a work-item, and one of `splits` shares of the pixels."""

    name = "DepthwiseReduction"

    def why_not(self, problem: ConvProblem, device: Device) -> str | None:
        geometry, (depth, *plane) = geometry_of(problem), sliding_window_of(problem).slides
        if problem.result != "w":
            return "it computes backward-weights"
        if geometry.channels > 1 or geometry.filters > _MOST_MULTIPLIER:
            return f"it needs one input channel per group, and at most {_MOST_MULTIPLIER} output channels"
        if problem.layout == layouts.QUADS:
            return "it does not read NCHW4"
        if problem.dtype not in WORD_TYPES or problem.w_dtype != problem.dtype:
            return "it takes x and dy of one type: float16, bfloat16 or float32"
        if not depth.is_pointwise:
            return "it slides along two axes at most"
        if geometry.taps > _MOST_TAPS or max(slide.span(1) for slide in plane) > _MOST_SPAN:
            return f"it keeps its sums in registers, and so takes {_MOST_TAPS} taps over a span of {_MOST_SPAN} at most"
        return None

    def space(self, problem: ConvProblem, device: Device) -> Space:
        window, is_last = sliding_window_of(problem), geometry_of(problem).channels_last
        (_, height, along_w), in_vectors = window.slides, is_last and window.filters == 1
        choices = {
            "width": [width for width in (1, 2, 4) if window.groups % width == 0] if in_vectors else (1,),
            "columns": covering((8, 16, 32, 64, 128, 256), window.result_channels) if is_last else (1,),
            "item_h": covering((1, 2, 4, 7), height.count),
            "item_w": covering((1, 2, 4, 7, 8, 16), along_w.count),
            "group_size": group_sizes(device),
            "splits": split_choices(problem, window.pixels // 16),
        }
        return Space(choices, lambda config: _allows(problem, window, device, config))

    def default_config(self, problem: ConvProblem, device: Device) -> Config:
        if device.is_cpu:
            return self.space(problem, device).first_legal({"group_size": 256}, {"group_size": 64})
        return min(self.shortlist(problem, device), key=lambda each: each[0])[1]

    def shortlist(self, problem: ConvProblem, device: Device) -> list[tuple[float, Config]]:
        """The configs that a GPU's default is chosen from, with the cost model's seconds for each."""
        space, window = self.space(problem, device), sliding_window_of(problem)
        least, configs = space.first_legal({"group_size": 256}, {"group_size": 64}), []
        if geometry_of(problem).channels_last:
            # Tuning all but always ends at pairs of channels, and a few work-groups for each compute unit.
            tiles = _IMAGE_TILES if window.slides[1].count > 1 else _SEQUENCE_TILES
            wishes = [*itertools.product(tiles, (32, 64), (256,))]
            # With few pixels, many narrow work-groups fill the device without splits.
            wishes += itertools.product(_SMALL_TILES * (window.pixels <= _FEW_PIXELS), (_NARROW,), (128, 256))
        else:
            wishes = [*itertools.product(_PLANE_TILES, (1,), (64, 128, 256))]
        for (item_h, item_w), columns, size in wishes:
            wish = {"group_size": size, "columns": columns, "item_h": item_h, "item_w": item_w}
            wish["width"] = 2 if columns > _NARROW else 1
            shape = space.first_legal(wish, {"item_h": 2}, {"item_h": 1}, {"item_w": 4 if item_w > 4 else 1}, least)
            per_unit = device.compute_units * 256 / size / ceil_div(window.result_channels, shape.columns)
            configs += [Config(shape, splits=at_most(space.choices["splits"], count * per_unit)) for count in range(5)]
        return [
            (self._seconds(problem, device, each) + adding_seconds(problem, device, each.splits), each)
            for each in dict.fromkeys(configs)
        ]

    def work(self, problem: ConvProblem, device: Device, config: Config) -> depthwise_reduction_cost.Work:
        window, size = sliding_window_of(problem), dtypes.size_of(problem.dtype)
        (depth, height, along_w), slices = window.slides, config.group_size * config.width // config.columns
        row_tiles, loads = ceil_div(along_w.count, config.item_w), _loads(problem, window, device, config)
        tiles = window.batch * depth.count * ceil_div(height.count, config.item_h) * row_tiles
        if geometry_of(problem).channels_last:
            run_bytes = config.columns * size
            lines = 32 * config.width * size / min(run_bytes, 128)
        else:
            run_bytes, gap = window.result.channel * size, config.item_h * height.step * along_w.source_size * size
            lines = touched(128, config.item_w * along_w.step * size, row_tiles, gap)
        return depthwise_reduction_cost.Work(
            ceil_div(window.result_channels, config.columns) * config.splits,
            config.group_size,
            resident_groups(device, config.group_size, _registers(problem, window, device, config)),
            ceil_div(tiles, config.splits * slices),
            config.item_h * config.item_w * window.patch * config.width,
            (config.item_h * config.item_w + height.span(config.item_h) * along_w.span(config.item_w)) * config.width,
            loads,
            loads * lines,
            window.patch * config.width,
            ceil_div(window.patch * config.columns, config.group_size) * slices,
            least_bytes(problem),
            run_bytes,
        )

    def _seconds(self, problem: ConvProblem, device: Device, config: Config) -> float:
        if device.is_cpu:
            return compute_seconds(device, problem.flops, 0.02) + traffic_seconds(problem, device)
        return depthwise_reduction_cost.seconds(self.work(problem, device, config), device)

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        window, epilogue = sliding_window_of(problem), split_k.epilogue_for(problem, config.splits)
        sizes, run = window.sizes(), _run(problem, window, device, config)
        planes = window.slides[0].count
        shared = (
            "SOURCE_STRIDE_C",
            "RESULT_STRIDE_C",
            *(f"{name}_{axis}" for name in ("SOURCE", "RESULT", "ORIGIN") for axis in "HW"),
        )
        launch = Launch(
            "depthwise_reduction",
            (*problem.operands, *epilogue.buffers),
            ceil_div(window.result_channels, config.columns) * config.splits,
            config.group_size,
            window.filter_constants()
            | meeting_constants(device, window.patch, config.group_size, config.width, config.columns)
            | {"LOAD": config.width * run, "ITEM_H": config.item_h, "ITEM_W": config.item_w}
            | {
                "MULTIPLIER": window.filters,
                "CHANNELS_FIRST": not geometry_of(problem).channels_last,
                "LEAD": window.slides[2].phases[0].origin % run,
            },
            {name: sizes[name] for name in (*shared, "W_STRIDE_W")}
            | {"GROUPS": window.result_channels, "W_STRIDE_GROUP": window.w_filter}
            | {"BATCH": window.batch * planes, "PLANES": planes, "SPLITS": RunTime(config.splits)},
            window.context(problem) | {"epilogue": epilogue},
            # A CPU's offsets are always wide: see solvers/cpu/cores.py.
            wide=window.wide or device.is_cpu,
            seconds=self._seconds(problem, device, config),
        )
        return split_k.reduced(Plan((launch,)), problem, device, config.splits)


def _run(problem: ConvProblem, window: SlidingWindow, device: Device, config: Config) -> int:
    """The neighbours along W in one aligned load."""
    along_w = window.slides[2]
    if geometry_of(problem).channels_last or device.shapes_vary or window.padding_mode != "zeros":
        return 1
    return widest(4, along_w.source_size, along_w.result_size, config.item_w)


def _loads(problem: ConvProblem, window: SlidingWindow, device: Device, config: Config) -> int:
    """For one tile."""
    (_, height, along_w), run = window.slides, _run(problem, window, device, config)
    source_runs = ceil_div(along_w.phases[0].origin % run + along_w.span(config.item_w), run)
    return config.item_h * config.item_w // run + height.span(config.item_h) * source_runs


def _registers(problem: ConvProblem, window: SlidingWindow, device: Device, config: Config) -> float:
    words = ceil_div(config.width * _run(problem, window, device, config) * dtypes.size_of(problem.dtype), 4)
    return 24 + config.width * window.patch + 1.3 * words * _loads(problem, window, device, config)


def _allows(problem: ConvProblem, window: SlidingWindow, device: Device, config: Config) -> bool:
    """Keeps a tile within the registers, and unrolled code within what compiles quickly."""
    meeting_bytes = 4 * (config.group_size * config.width + config.columns)
    if config.group_size % (config.columns // config.width) or meeting_bytes > device.local_bytes - 64:
        return False
    products = config.item_h * config.item_w * config.width
    return products == 1 or (
        _registers(problem, window, device, config) <= min(255, 65536 // config.group_size)
        and products * window.patch <= (128 if device.is_cpu else 1200)
    )
