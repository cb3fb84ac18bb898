"""All that follows from a config of the TMA kernel (kernels/nvidia/gemm_tma.cl): its rings, its stores, its launch."""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from miopy import dtypes
from miopy.device import Device
from miopy.plan import Plan
from miopy.problem import INPUT_TERMS, ConvProblem, extras_of
from miopy.solvers.common import input_activation, moments, split_k
from miopy.solvers.common.direct_general import border_plan
from miopy.solvers.common.grid import balanced, ceil_div, round_up
from miopy.solvers.nvidia import specialised, tma_boxes, tma_cost, tma_extras, tma_operands
from miopy.solvers.nvidia.specialised import Roles, Store
from miopy.solvers.nvidia.tma_boxes import LONG_PIECE, SHORT_PIECE, Box
from miopy.solvers.nvidia.tma_operands import Source, Weights
from miopy.solvers.nvidia.tma_tiles import box_of, store_of
from miopy.solvers.nvidia.tma_work import work_of
from miopy.solvers.space import Config

# Of one wgmma.
MOST_COLUMNS = 256
_MOST_STAGES, _MOST_STATIONARY_STAGES = 8, 32
# A slot of weights takes several taps while it stays this small, and their instructions this few.
_MOST_SLOT_BYTES, _MOST_UNROLLED = 24 * 1024, 100
# Of a transposing work-item, beside its piece.
_OTHER_REGISTERS = 24


class Rings(NamedTuple):
    # The taps in one slot of weights.
    slot_h: int
    slot_w: int
    pixel_stages: int
    weight_stages: int
    joint: bool = False
    stationary: bool = False


@dataclass(frozen=True)
class Pipeline:
    problem: ConvProblem
    device: Device
    config: Config
    source: Source
    weights: Weights
    box: Box
    roles: Roles
    store: Store
    # Whether it applies the activation before the convolution.
    activates: bool = False

    @property
    def column_tiles(self) -> int:
        return ceil_div(self.source.columns, self.config.tile_n) * self.source.window.groups

    @property
    def walkers(self) -> int:
        """For moments, each keeps its columns."""
        if self.source.rolled_taps > 1:
            return ceil_div(max(self.tiles - self.source.preparing_tiles, 0), self.run)
        return specialised.walkers_of(
            self.device, self.roles, self.tiles, self.column_tiles if self.store.moments else 1
        )

    @property
    def run(self) -> int:
        """The tiles that one work-group stores."""
        stored = max(self.tiles - self.source.preparing_tiles, 1)
        return ceil_div(stored, self.device.compute_units * self.config.resident)

    @property
    def product_columns(self) -> int:
        return self.config.tile_n * self.source.rolled_taps

    @property
    def sums(self) -> int:
        """Those of the product that one work-item holds."""
        return self.config.tile_m * self.product_columns // (32 * self.config.warps_m)

    @property
    def box_bytes(self) -> int:
        return (self.config.tile_m if self.source.in_planes else self.box.lines) * self.config.line_bytes

    @functools.cached_property
    def tiles(self) -> int:
        window = self.source.window
        batch, depth, *plane = tma_boxes.extents_of(window)
        boxes = self.box.count((batch, depth + self.source.preparing_tiles, *plane))
        return boxes * self.column_tiles * window.phases * self.config.splits

    @property
    def pixel_bytes(self) -> int:
        return round_up(self.box.read_lines(self.config.tile_m) * self.config.line_bytes, 1024)

    @property
    def tap_bytes(self) -> int:
        return round_up(self.product_columns, 64 if self.weights.transposed else 8) * self.config.line_bytes

    @property
    def promotes(self) -> bool:
        """Whether each tap's sums leave the tensor cores, which keep too few bits of them."""
        return self.problem.dtype == dtypes.FLOAT8

    @property
    def chunks(self) -> int:
        return ceil_div(self.source.window.channels * dtypes.size_of(self.problem.dtype), self.config.line_bytes)

    @property
    def piece_w(self) -> int:
        """The pixels that a warp transposes at once, in its registers (kernels/nvidia/pixel_transposition.cl)."""
        fits = LONG_PIECE * self.config.line_bytes // 128 + _OTHER_REGISTERS <= self.roles.loading_registers
        piece = LONG_PIECE if fits and self.box.loaded_w % LONG_PIECE == 0 else SHORT_PIECE
        return piece * self.source.is_transposed_locally

    @property
    def room(self) -> int:
        return specialised.room_for_slots(self.device, self.roles, self.store, self.config.tile_n)

    def holding_residual(self) -> "Pipeline | None":
        """With the tile's residual in local memory, if there is one that can be copied there in the background."""
        size, config = dtypes.size_of(self.problem.dtype_of("residual")), self.config
        if not self.problem.residual or config.splits > 1 or size * self.store.width not in (4, 8, 16):
            return None
        count = 1 + extras_of(self.problem).addend
        return replace(self, store=self.store._replace(residual_bytes=config.tile_m * config.tile_n * size * count))

    @functools.cached_property
    def rings(self) -> Rings | None:
        """The deepest that fit."""
        config, window, room = self.config, self.source.window, self.room
        inner_h, inner_w = (max(window.slides[3 - axes].most_taps, 1) if config.halo >= axes else 1 for axes in (2, 1))
        is_even = [len({phase.taps for phase in slide.phases} - {0}) <= 1 for slide in window.slides]
        # A box's instructions for one tap, in one warp.
        each = config.tile_m // (16 * config.warps_m) * config.line_bytes // 32
        slots = [(inner_h, inner_w)] * (is_even[1] and is_even[2]) + [(1, inner_w)] * is_even[2]
        slots = [(h, w) for h, w in slots if h * w * each <= _MOST_UNROLLED and not self.promotes] + [(1, 1)]
        pixels, tap = self.pixel_bytes, self.tap_bytes

        keeps_columns = self.device.compute_units * config.resident % self.column_tiles == 0
        if window.phases == config.splits == 1 and keeps_columns and window.mean_taps:
            (h, w), taps = slots[0], self.chunks * round(window.mean_taps)
            stages = min((room - taps // (h * w) * round_up(h * w * tap, 1024)) // pixels, _MOST_STAGES)
            if stages >= (2 if inner_h * inner_w > 2 else 4) and taps // (h * w) <= _MOST_STATIONARY_STAGES:
                return Rings(h, w, stages, taps // (h * w), stationary=True)

        for h, w in slots:
            weights, steps = round_up(h * w * tap, 1024), inner_h * inner_w // (h * w)
            if weights > _MOST_SLOT_BYTES and h * w > 1:
                continue
            if steps == 1 and (stages := min(room // (pixels + weights), _MOST_STAGES)) >= 3 - (h * w == 1):
                return Rings(h, w, stages, stages, joint=True)
            for pixel_stages, least in ((3, max(2 * steps, 5)), (2, 3)) if steps > 1 else ():
                if (stages := (room - pixel_stages * pixels) // weights) >= least:
                    return Rings(h, w, pixel_stages, min(stages, 2 * _MOST_STAGES))
        return None

    @functools.cached_property
    def gathering(self) -> dict[str, int]:
        """The constants of kernels/nvidia/pixel_gather.cl, and the pieces of a box."""
        window, box, size = self.source.window, self.box, dtypes.size_of(self.problem.dtype)
        along_w = window.slides[2]
        origins = {phase.origin % 2 for phase in along_w.phases}
        in_pairs = (
            (size, window.padding_mode, along_w.source_stride, along_w.step, len(origins)) == (2, "zeros", 1, 1, 1)
            and along_w.source_size % 2 == box.w % 2 == 0
            and (self.config.halo > 0 or along_w.most_taps == 1 or along_w.tap_step % 2 == 0)
        )
        width, lead = (2, origins.pop()) if in_pairs else (1, 0)
        pieces = ceil_div(lead + box.loaded_w, width) * (box.lines // box.loaded_w) * self.config.line_bytes // 16
        warps = self.source.gathering_warps
        items = 32 * (warps if self.device.architecture.inline_ptx else min(warps, self.config.warps_m))
        most = min((self.roles.loading_registers - 36) // (16 // size + 2), 12)
        batch = balanced(ceil_div(pieces, items), most)
        return {"GATHERERS": items, "GATHER_WIDTH": width, "LEAD": lead, "GATHER_BATCH": batch, "pieces": pieces}

    def kernel_seconds(self, rings: Rings) -> float:
        work = work_of(self, rings)
        return tma_extras.kernel_seconds(self, tma_cost.seconds(work, self.device), work.boxes)

    def seconds(self, rings: Rings | None = None) -> float:
        """Of the whole plan, without making it."""
        rings = rings or self.rings
        assert rings is not None
        packing = () if self.problem.packed_weights else self.weights.plan.packing
        summing = split_k.seconds(self.device, self.source.results, self.config.splits)
        around = self.source.plan.seconds + sum(launch.seconds for launch in packing) + summing
        return self.kernel_seconds(rings) + around + tma_extras.shared_seconds(self)

    def plan(self, rings: Rings) -> Plan:
        problem, config, source, weights = self.problem, self.config, self.source, self.weights
        window, size = source.window, dtypes.size_of(problem.dtype)
        constants = {name: value for name, value in window.filter_constants().items() if not name.startswith("TAPS")}
        constants |= {name.upper(): config[name] for name in ("tile_m", "tile_n", "line_bytes", "halo", "splits")}
        constants |= self.box.constants() | {name.upper(): value for name, value in rings._asdict().items()}
        constants |= dict(zip(("KERNEL_D", "KERNEL_H", "KERNEL_W"), source.kernel, strict=True))
        constants |= self.gathering if source.gathering_warps else {"GATHERERS": 0}
        constants.pop("pieces", None)
        constants |= tma_extras.constants(self) | {
            "ELEMENT_BYTES": size,
            "BOX_BYTES": self.box_bytes,
            "PROMOTES": self.promotes,
            "PIXEL_BYTES": self.pixel_bytes,
            "TAP_BYTES": self.tap_bytes,
            "WEIGHT_BYTES": round_up(rings.slot_h * rings.slot_w * self.tap_bytes, 1024),
            "PIECE_W": self.piece_w,
            "SKIPPED_LINES": source.skipped_lines,
            "ROLLED_TAPS": source.rolled_taps,
            "COLUMN_PHASES": source.column_phases,
            "PIXELS_TRANSPOSED": source.in_planes,
            "WEIGHTS_TRANSPOSED": weights.transposed,
        }
        sizes = {name: value for name, value in window.sizes().items() if not name.startswith("W_")}
        sizes |= {"W_FILTER": weights.filter, "W_TAP": weights.tap, "W_CHANNEL": weights.channel}
        sizes["SPLIT_STRIDE"] = problem.elements_of(problem.result) * (config.splits > 1)
        for axis, name in enumerate("DHW"):
            sizes[f"FIRST_TAP_{name}"] = window.on_axis(axis, lambda phase: phase.first_tap)
            sizes[f"FILTER_STEP_{name}"] = window.slides[axis].filter_step
        if self.store.moments:
            sizes["IMAGES"] = problem.shape_of("moments")[0]
        activation = input_activation.context(problem) if self.activates else {input_activation.VARIABLE: None}
        multiplying = specialised.plan(
            "gemm_tma",
            (source.buffer, weights.buffer, *INPUT_TERMS * constants["INPUT_TERMS"]),
            problem.dtype,
            self.device,
            self.roles,
            self.store,
            split_k.epilogue_for(problem, config.splits),
            tiles=self.tiles,
            transposed=(source.in_planes, weights.transposed),
            constants=constants,
            sizes=sizes,
            context={"padding_mode": window.padding_mode, "wgmma_n": self.product_columns, **activation},
            wide=window.wide,
            seconds=self.kernel_seconds(rings),
            walkers=self.walkers,
        )
        if self.store.moments:
            multiplying += Plan(scratch={moments.PARTS: tma_extras.parts_bytes(self)})
        whole = split_k.reduced(weights.plan + source.plan + multiplying, problem, self.device, config.splits)
        return whole + border_plan(problem, self.device)


def pipeline_of(problem: ConvProblem, device: Device, source: Source, config: Config) -> Pipeline | None:
    """None if the config cannot be built, its rings aside."""
    size, line = dtypes.size_of(problem.dtype), config.line_bytes
    columns = config.tile_n * source.rolled_taps
    accumulators = config.tile_m * columns // (32 * config.warps_m) * (2 if size == 1 else 1)
    wishes = specialised.MANY_REGISTERS if source.is_transposed_locally else ()
    roles = specialised.roles_of(config.warps_m, source.gathering_warps, config.resident, accumulators, columns, wishes)
    if roles is None or config.tile_m % (16 * config.warps_m) or config.tile_n % source.column_phases:
        return None
    if source.window.groups > 1 and source.window.channels * size % line:  # It would end in the next group's channels.
        return None
    if config.pack:
        weights = tma_operands.packed_weights(source, problem.dtype, line, device)
    else:
        weights = tma_operands.weights_in_place(source, problem.dtype)
    box = box_of(source, device.shapes_vary, config.tile_m, config.halo, config.square)
    if weights is None or box is None:
        return None
    is_one_product = source.columns <= config.tile_n and columns <= MOST_COLUMNS and not weights.transposed
    if source.rolled_taps > 1 and (not is_one_product or config.splits > 1 or size == 1):
        return None
    result_size = 4 if config.splits > 1 else source.result_size
    is_rows = weights.filter == math.prod(source.kernel) * weights.tap or source.kernel == (1, 1, 1)
    can_deal = not weights.transposed and is_rows and (config.pack or source.window.channels * size % line == 0)
    store = store_of(source, box, config, result_size, bool(can_deal), problem.residual)
    return Pipeline(problem, device, config, source, weights, box, roles, store)
