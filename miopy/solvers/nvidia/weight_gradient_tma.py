"""The gradient of the weights on Hopper, fed by TMA (kernels/nvidia/weight_gradient_tma.cl)."""

import functools
import itertools
import math
from dataclasses import dataclass

from miopy import dtypes
from miopy.device import Device
from miopy.plan import Plan, renamed
from miopy.problem import ConvProblem
from miopy.solvers.base import Solver, Traits
from miopy.solvers.common import split_k
from miopy.solvers.common.cost import tensor_bytes
from miopy.solvers.common.epilogue import Epilogue
from miopy.solvers.common.grid import ceil_div, fill_zero, joined, round_up, widest
from miopy.solvers.common.sliding_window import sliding_window_of
from miopy.solvers.nvidia import specialised, tma_boxes, tma_cost
from miopy.solvers.nvidia.gradient_operands import OHWI, Operands, operands_of
from miopy.solvers.nvidia.specialised import Roles, Store
from miopy.solvers.nvidia.tma_operands import MOST_STEP
from miopy.solvers.space import Config, Space, covering

_TILES_N = (16, 32, 64, 96, 128, 160, 192, 256)
_SPLITS = sorted({*range(1, 23), 24, 26, 29, 33, 37, 44, 52, 66, 88, 132, 264})


class WeightGradientTma(Solver):
    name = "WeightGradientTma"

    def why_not(self, problem: ConvProblem, device: Device) -> str | None:
        if reason := specialised.why_not(device):
            return reason
        if (
            problem.direction != "backward_weights"
            or problem.dtype != problem.w_dtype
            or problem.dtype not in dtypes.HALVES
        ):
            return "it computes backward-weights, from two operands of one 16-bit float type"
        window = sliding_window_of(problem)
        if (window.groups > 1 and window.channels == 1) or window.padding_mode != "zeros":
            return "it needs zeros for padding, and is not for depthwise filters"
        if any(slide.step > MOST_STEP or slide.span(slide.count) >= 2**30 for slide in window.slides):
            return f"it needs strides of at most {MOST_STEP}, and axes shorter than 2^30"
        return None

    def traits(self, problem: ConvProblem) -> Traits:
        # Here dy is the filter, and its last boxes are filled up with zeros.
        return Traits(padded_filters=True)

    def space(self, problem: ConvProblem, device: Device) -> Space:
        operands = operands_of(problem, device)
        window = operands.window
        choices = {
            "blocks": (1, 2, 3, 4, 5, 7),
            "tile_n": covering(_TILES_N, operands.band.filters),
            "warps_m": (4, 8, 12),
            "resident": (1, 2),
            "line_bytes": (64, 128),
            "halo": tma_boxes.halos_of(window, 3),
            "pixels": (64, 128, 256),
            "splits": [
                n for n in _SPLITS if n == 1 or (128 * n <= window.pixels and split_k.fit(operands.elements, n))
            ],
        }
        return Space(choices, lambda config: _tiling(problem, device, config) is not None)

    def default_config(self, problem: ConvProblem, device: Device) -> Config:
        return min(self.shortlist(problem, device), key=lambda each: each[0])[1]

    def shortlist(self, problem: ConvProblem, device: Device) -> list[tuple[float, Config]]:
        """The legal configs that the cost model could favour, with its seconds for each."""
        choices, operands = dict(self.space(problem, device).choices), operands_of(problem, device)
        splits, band, found = choices.pop("splits"), operands.band, []
        choices["line_bytes"] = (128 if round_up(band.channels, 64) <= 1.15 * round_up(band.channels, 32) else 64,)
        choices["tile_n"] = [tile for tile in choices["tile_n"] if tile >= min(band.filters, 64)]
        # The copies leave the workspace no larger than the tensors.
        copies = max(tensor_bytes(problem) // (4 * operands.elements), 1)
        for values in itertools.product(*choices.values()):
            config = Config(dict(zip(choices, values, strict=True)), splits=1)
            if (whole := _tiling(problem, device, config)) is None:
                continue
            filling = (min(laps * device.compute_units * config.resident // whole.tiles, copies) for laps in (1, 2))
            for count in {max(each for each in splits if each <= max(most, 1)) for most in filling}:
                if split := _tiling(problem, device, Config(config, splits=count)):
                    summing = split_k.seconds(device, operands.elements, count)
                    found.append((len(operands.parts) * tma_cost.seconds(split.work(), device) + summing, split.config))
        return found

    def work(self, problem: ConvProblem, device: Device, config: Config) -> tma_cost.Work:
        tiling = _tiling(problem, device, config)
        assert tiling is not None
        return tiling.work()

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        operands, tiling = operands_of(problem, device), _tiling(problem, device, config)
        assert tiling is not None
        window = operands.window
        constants = window.filter_constants() | {name.upper(): config[name] for name in ("tile_n", "line_bytes")}
        for prefix, values in (("BOX", tiling.box), ("LOADED", tiling.loaded), ("INNER", (1, *tiling.inner))):
            constants |= {f"{prefix}_{name}": value for name, value in zip("NDHW", values, strict=True)}
        constants |= {
            "ELEMENT_BYTES": 2,
            "BANDED": operands.band.channels > window.channels,
            "TILE_M": 16 * config.warps_m * config.blocks,
            "DY_LINE_BYTES": tiling.dy_line_bytes,
            "X_BOXES": tiling.x_boxes,
            "X_BOX_BYTES": tiling.x_box_bytes,
            "SLOT_BYTES": tiling.slot_bytes,
            "STAGES": tiling.stages,
        }
        counts = {"CHANNELS": operands.band.channels, "FILTERS": operands.band.filters}
        counts |= {"GROUP_CHANNELS": window.channels, "GROUP_FILTERS": window.filters}
        counts |= {"ALL_CHANNELS": window.groups * window.channels, "ALL_FILTERS": window.result_channels}
        counts |= {"SPLITS": config.splits, "SPLIT_STRIDE": operands.elements}
        # Parts add their sums to those of the parts before.
        in_parts, seconds = len(operands.parts) > 1, tma_cost.seconds(tiling.work(), device)
        adding = Epilogue.raw(split_k.BUFFER, problem.accumulator, adding=True)
        multiplying = joined(
            part.copying
            + specialised.plan(
                "weight_gradient_tma",
                part.buffers,
                problem.dtype,
                device,
                tiling.roles,
                tiling.store,
                adding if in_parts else split_k.epilogue_for(problem, config.splits),
                tiles=tiling.tiles,
                transposed=(True, True),
                constants=constants,
                sizes=part.window.sizes() | counts | dict(zip(("DY_FIRST", "X_FIRST"), part.firsts, strict=True)),
                context={},
                wide=window.wide,
                seconds=seconds * (part.window.pixels / window.pixels if in_parts else 1),
            )
            for part in operands.parts
        )
        if in_parts:
            clearing = fill_zero(split_k.BUFFER, problem.accumulator, config.splits * operands.elements, device)
            multiplying = Plan((clearing,)) + _sharing_kernels(multiplying)
        summing = split_k.reduced(multiplying, problem, device, config.splits)
        return (renamed(summing, "w", OHWI) if operands.after.launches else summing) + operands.after


def _sharing_kernels(plan: Plan) -> Plan:
    """The sizes in which launches on the same buffers differ arrive at run time."""
    firsts = {launch.buffers: launch for launch in reversed(plan.launches)}
    return plan.with_run_time_sizes(
        {
            (launch.kernel, name)
            for launch in plan.launches
            for name, size in launch.sizes.items()
            if size != firsts[launch.buffers].sizes[name]
        }
    )


@dataclass(frozen=True)
class _Tiling:
    operands: Operands
    config: Config
    roles: Roles
    store: Store
    result_size: int
    room: int
    # Along N, D, H and W: the pixels of one step, and those of x that are loaded for them.
    box: tuple[int, ...]
    loaded: tuple[int, ...]
    # Along D, H and W: the taps that one box of x serves.
    inner: tuple[int, ...]
    x_boxes: int
    all_x_boxes: int

    @property
    def dy_line_bytes(self) -> int:
        return 64 if self.config.tile_n <= 32 else 128

    @property
    def dy_boxes(self) -> int:
        return ceil_div(2 * self.config.tile_n, self.dy_line_bytes)

    @property
    def x_box_bytes(self) -> int:
        return round_up(math.prod(self.loaded) * self.config.line_bytes, 1024)

    @functools.cached_property
    def slot_bytes(self) -> int:
        return self.x_boxes * self.x_box_bytes + self.dy_boxes * math.prod(self.box) * self.dy_line_bytes

    @property
    def stages(self) -> int:
        return min(self.room // self.slot_bytes, 8)

    @property
    def tiles(self) -> int:
        columns = ceil_div(self.operands.band.filters, self.config.tile_n) * self.operands.band.number
        return ceil_div(self.all_x_boxes, self.x_boxes) * columns * self.config.splits

    def work(self) -> tma_cost.Work:
        config, pixels = self.config, math.prod(self.box)
        steps = math.prod(map(ceil_div, tma_boxes.extents_of(self.operands.window), self.box))
        blocks = config.warps_m // 4 * config.blocks
        along_w, band = self.operands.window.slides[2], self.operands.band
        x_start, dy_start = (2 * band.channels, 2 * band.filters) if band.number > 1 else (0, 0)
        x_share = tma_cost.straddling_share(config.line_bytes, 2 * along_w.source_stride, x_start)
        dy_share = tma_cost.straddling_share(self.dy_line_bytes, 2 * along_w.result_stride, 2 * config.tile_n, dy_start)
        return tma_cost.Work(
            self.roles,
            self.store,
            self.tiles,
            self.operands.moved_bytes + 4 * (config.splits - 1) * self.operands.elements,
            64 * blocks * config.tile_n,
            self.result_size,
            (min(config.line_bytes // 2, self.operands.window.channels) if self.store.staged else 8) * self.result_size,
            boxes=ceil_div(steps, config.splits),
            instructions=blocks * pixels / 16,
            columns=config.tile_n,
            steps=1,
            copies=self.x_boxes + self.dy_boxes,
            lines=self.x_boxes * math.prod(self.loaded) + self.dy_boxes * pixels,
            copied_bytes=self.slot_bytes,
            exposed=1 / (self.stages - 1),
            straddling=self.x_boxes * math.prod(self.loaded) * x_share + self.dy_boxes * pixels * dy_share,
        )


def _tiling(problem: ConvProblem, device: Device, config: Config) -> _Tiling | None:
    roles = specialised.roles_of(config.warps_m, 0, config.resident, config.blocks * config.tile_n // 2, config.tile_n)
    if roles is None:
        return None
    operands = operands_of(problem, device)
    window = operands.window
    inner = tuple(slide.most_taps if axis >= 3 - config.halo else 1 for axis, slide in enumerate(window.slides))
    atoms, per_block = config.warps_m // 4 * config.blocks * 128 // config.line_bytes, 128 // config.line_bytes
    all_x_boxes = ceil_div(2 * operands.band.channels, config.line_bytes) * round(window.mean_taps) // math.prod(inner)
    x_boxes = min(atoms // math.prod(inner), all_x_boxes)
    # No tile is so high that each group of warps could do with a block less.
    if not x_boxes or x_boxes * math.prod(inner) <= atoms - config.warps_m // 4 * per_block:
        return None
    reaches = (0, *tma_boxes.reaches_of(window, config.halo))
    limits = tuple(tma_boxes.MOST_BOX_ELEMENTS // step for step in (1, *(slide.step for slide in window.slides)))
    if (box := _box(tma_boxes.extents_of(window, device.shapes_vary), limits, reaches, config.pixels)) is None:
        return None
    size = 4 if config.splits > 1 or len(operands.parts) > 1 else dtypes.size_of(problem.out_dtype)
    width = widest(min(16 // size, 8), window.channels)
    store = specialised.store_along_rows(width, size)
    room, loaded = (
        specialised.room_for_slots(device, roles, store, config.tile_n),
        tuple(map(sum, zip(box, reaches, strict=True))),
    )
    tiling = _Tiling(operands, config, roles, store, size, room, box, loaded, inner, x_boxes, all_x_boxes)
    return tiling if tiling.stages >= 2 and x_boxes + tiling.dy_boxes <= 32 else None


@functools.lru_cache(maxsize=256)
def _box(
    extents: tuple[int, ...], limits: tuple[int, ...], reaches: tuple[int, ...], most: int
) -> tuple[int, ...] | None:
    """At most so many pixels, in whole instructions of 16, with the least padding and halo."""
    lengths = [
        tma_boxes.lengths_of(extent, min(most, limit - reach), 8 if axis == 3 and any(reaches) else 1)
        for axis, (extent, limit, reach) in enumerate(zip(extents, limits, reaches, strict=True))
    ]
    boxes = []
    for spatial in itertools.product(*lengths[1:]):
        # With a halo, the second eight pixels of an instruction must always lie equally far from the first.
        is_regular = (
            not any(reaches)
            or spatial[2] % 16 == 0
            or (spatial[2] == 8 and (spatial[1] % 2 == 0 or not any(reaches[:3])))
        )
        if is_regular and (pixels := math.prod(spatial)) <= most:
            step = 16 // math.gcd(16, pixels)
            images = tma_boxes.lengths_of(extents[0], most // pixels, step)[-3:]
            boxes += [(n, *spatial) for n in images]

    def cost(box: tuple[int, ...]) -> tuple[float, int]:
        loaded = math.prod(map(sum, zip(box, reaches, strict=True)))
        return math.prod(map(ceil_div, extents, box)) * (math.prod(box) + 0.1 * loaded + 16), -box[3]

    return min(boxes, key=cost, default=None)
