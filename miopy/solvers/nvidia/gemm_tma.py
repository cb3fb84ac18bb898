"""The implicit GEMM on Hopper, with warps that only load and warps that only multiply."""

import functools
import operator
from collections.abc import Callable

from miopy import dtypes, layouts
from miopy.device import Device
from miopy.plan import Plan
from miopy.problem import ConvProblem
from miopy.solvers.base import Solver, Traits
from miopy.solvers.common import split_k
from miopy.solvers.common.cost import tensor_bytes
from miopy.solvers.common.grid import round_up
from miopy.solvers.common.sliding_window import sliding_window_of, why_no_single_window, why_not_sliding
from miopy.solvers.nvidia import specialised, tensor_cores, tma_cost, tma_extras, tma_operands
from miopy.solvers.nvidia.tma_boxes import halos_of
from miopy.solvers.nvidia.tma_configs import (
    LINES,
    ROLLING,
    likely_configs,
    packs_of,
    rolls_in_vain,
    source_for,
    tiles_n_of,
)
from miopy.solvers.nvidia.tma_operands import MOST_STEP, Reading
from miopy.solvers.nvidia.tma_pipeline import Pipeline, Rings, pipeline_of
from miopy.solvers.nvidia.tma_work import work_of
from miopy.solvers.space import Config, Space, covering

_TILES_M = (64, 128, 192, 256, 384, 512)
# A larger copy of the source, with the weights, would pass the usual limit on the workspace.
_MOST_COPIED_BYTES = 200 << 20


class ImplicitGemmHalo(Solver):
    """Loads a box of pixels once for all its taps, in either layout, and takes strides, split-K and narrow layers."""

    name = "ImplicitGemmHalo"

    def why_not(self, problem: ConvProblem, device: Device) -> str | None:
        if reason := specialised.why_not(device) or why_not_sliding(problem):
            return reason
        if problem.dtype != problem.w_dtype or problem.dtype not in (*dtypes.HALVES, "float32", dtypes.FLOAT8):
            return "it needs both operands in one type: float16, bfloat16, float8, or a float32 that may be rounded"
        window = sliding_window_of(problem)
        if any(slide.span(slide.count) >= 2**30 for slide in window.slides):
            return "it needs axes shorter than 2^30"
        if window.groups > 1 and (window.channels % 16 or window.filters % 8 or problem.dtype == dtypes.FLOAT8):
            return "a group needs a multiple of 16 channels in and of 8 out, and another type than float8"
        if not (sources := tma_operands.sources_of(problem, device)):
            return f"in float8 it needs zeros for padding, and strides of at most {MOST_STEP}"
        if window.groups > 1 and not packs_of(problem, device, next(iter(sources.values()))):
            return "it cannot read these groups' weights in this layout"
        return None

    def traits(self, problem: ConvProblem) -> Traits:
        along_w = sliding_window_of(problem).slides[2]
        return Traits(
            padded_filters=tma_operands.column_phases(problem) > 1 and tma_operands.merging_pads(along_w),
            reduced_precision="tf32" if problem.dtype == "float32" else None,
            short_sums=problem.dtype == dtypes.FLOAT8,
        )

    def space(self, problem: ConvProblem, device: Device) -> Space:
        sources, window = tma_operands.sources_of(problem, device), sliding_window_of(problem)
        phases, elements = tma_operands.column_phases(problem), problem.elements_of(problem.result)
        depth = window.patch * dtypes.size_of(problem.dtype)
        # Merged phases may have more taps than any one of them.
        halos = {halo for each in (window, *(each.window for each in sources.values())) for halo in halos_of(each)}
        halos |= {ROLLING for source in sources.values() if source_for(source, ROLLING)}
        choices = {
            "tile_m": _TILES_M,
            "tile_n": covering(tiles_n_of(phases), window.filters * phases),
            "warps_m": (4, 8, 12),
            "resident": (1, 2),
            "line_bytes": LINES,
            "halo": sorted(halos),
            "square": (0, 1),
            "reading": sorted(sources),
            "pack": (0, 1),
            "splits": [
                count
                for count in split_k.SPLITS
                if count == 1 or (count * 256 <= depth and split_k.fit(elements, count))
            ],
        }
        return Space(choices, lambda config: self.pipeline(problem, device, config) is not None)

    def default_config(self, problem: ConvProblem, device: Device) -> Config:
        return _default(self, problem, device)

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        pipeline = self.pipeline(problem, device, config)
        assert pipeline is not None
        return Pipeline.plan(*_with_extras(pipeline))

    def pipeline(self, problem: ConvProblem, device: Device, config: Config) -> Pipeline | None:
        source = source_for(tma_operands.sources_of(problem, device)[config.reading], config.halo)
        if source is None or (config.halo and config.reading == Reading.UNFOLDED):
            return None
        pipeline = pipeline_of(problem, device, source, config)
        return next(
            (each for each in (pipeline and pipeline.holding_residual(), pipeline) if each and each.rings), None
        )

    def work(self, problem: ConvProblem, device: Device, config: Config) -> tma_cost.Work:
        pipeline = self.pipeline(problem, device, config)
        assert pipeline is not None and pipeline.rings is not None
        return work_of(pipeline, pipeline.rings)

    def shortlist(self, problem: ConvProblem, device: Device) -> list[tuple[float, Config]]:
        """The legal configs that the cost model could favour, with its seconds for each."""
        splits = self.space(problem, device).choices["splits"]
        room = tensor_bytes(problem)
        copy_bytes = 4 * max(problem.elements_of(problem.result), 1)
        found, sources = [], tma_operands.sources_of(problem, device)
        for reading, source in sources.items():
            if source.plan.workspace_bytes > _MOST_COPIED_BYTES and Reading.GATHERED in sources:
                continue
            spare = room - source.plan.workspace_bytes
            for config in likely_configs(problem, device, reading, source):
                whole = self.pipeline(problem, device, config)
                # A box that is still to be transposed takes a slot more, so shorter lines may be needed.
                is_deep = whole and whole.rings and whole.rings.pixel_stages > 2
                if source.is_transposed_locally and config.line_bytes > 64 and not is_deep:
                    config = Config(config, line_bytes=64)
                    whole = self.pipeline(problem, device, config)
                if whole is None or rolls_in_vain(whole):
                    continue
                found.append((Pipeline.seconds(*_with_extras(whole)), config))
                # Of the splits, the one that just fills the device, if its copies leave the workspace modest.
                copies = (spare - sum(whole.weights.plan.packed.values())) // copy_bytes
                most = min(device.compute_units * config.resident // whole.tiles, copies)
                if most > 1 and (count := max(each for each in splits if each <= most)) > 1:
                    split = self.pipeline(problem, device, Config(config, splits=count))
                    found += [(Pipeline.seconds(*_with_extras(split)), split.config)] if split else []
        return found


@functools.lru_cache(maxsize=64)
def _default(solver: ImplicitGemmHalo, problem: ConvProblem, device: Device) -> Config:
    found = solver.shortlist(problem, device)
    return min(found, key=lambda each: each[0])[1] if found else next(iter(solver.space(problem, device)))


def _with_extras(
    pipeline: Pipeline, rings_of: Callable[[Pipeline], Rings | None] = operator.attrgetter("rings")
) -> tuple[Pipeline, Rings]:
    """With those that the kernel can take, and sooner than launches of their own."""
    rings = rings_of(pipeline)
    assert rings is not None
    for widen in (tma_extras.activating, tma_extras.measuring):
        wider = widen(pipeline)
        if wider and (its := rings_of(wider)) and wider.seconds(its) < pipeline.seconds(rings):
            pipeline, rings = wider, its
    return pipeline, rings


class ImplicitGemmTma(Solver):
    """The same kernel on whole lines of channels last, with one ring whose depth the config sets."""

    name = "ImplicitGemmTma"

    def why_not(self, problem: ConvProblem, device: Device) -> str | None:
        if reason := specialised.why_not(device) or why_no_single_window(problem):
            return reason
        is_half = problem.dtype == problem.w_dtype and problem.dtype in dtypes.HALVES
        if not is_half or not layouts.is_channels_last(problem.layout):
            return "it needs channels last, and both operands in one 16-bit float type"
        window = sliding_window_of(problem)
        if window.groups > 1 or window.channels % 64 or window.filters % 32 or window.padding_mode != "zeros":
            return "it needs one group, a multiple of 64 channels in and of 32 out, and zeros for padding"
        if any(slide.step > MOST_STEP or slide.span(slide.count) >= 2**30 for slide in window.slides):
            return f"it needs strides of at most {MOST_STEP}, and axes shorter than 2^30"
        return None

    def space(self, problem: ConvProblem, device: Device) -> Space:
        window = sliding_window_of(problem)
        along_w = window.slides[2]

        def allows(config: Config) -> bool:
            accumulators = config.tile_m * config.tile_n // (32 * config.warps_m)
            reach = (config.slot_taps - 1) * along_w.tap_step
            lines = round_up(config.tile_m // 8 * (8 + reach) + config.slot_taps * config.tile_n, 8)
            return (
                config.tile_m % (16 * config.warps_m) == 0
                and accumulators + 30 <= tensor_cores.most_registers(32 * (config.warps_m + 1), config.resident)
                and (config.stages * lines * 128 + 1536) * config.resident <= device.static_local_bytes
            )

        choices = {
            "tile_m": (64, 128, 192, 256),
            "tile_n": covering((32, 64, 96, 128, 192, 256), window.filters),
            "warps_m": (4, 8, 12, 16),
            "stages": (2, 3, 4, 5, 6, 8),
            "resident": (1, 2, 3),
            "slot_taps": sorted({1, along_w.most_taps if along_w.step == 1 and along_w.span(1) <= 17 else 1}),
        }
        return Space(choices, allows)

    def default_config(self, problem: ConvProblem, device: Device) -> Config:
        # The space ascends, so this keeps the deepest ring of each.
        deepest = {Config(each, stages=0): each for each in self.space(problem, device) if each.warps_m < 16}
        return min(deepest.values(), key=lambda each: Pipeline.seconds(*_with_one_ring(problem, device, each)))

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        return Pipeline.plan(*_with_one_ring(problem, device, config))

    def work(self, problem: ConvProblem, device: Device, config: Config) -> tma_cost.Work:
        return work_of(*_with_one_ring(problem, device, config))


def _with_one_ring(problem: ConvProblem, device: Device, config: Config) -> tuple[Pipeline, Rings]:
    source, halo = tma_operands.sources_of(problem, device)[Reading.IN_PLACE], int(config.slot_taps > 1)
    ready = tma_operands.weights_in_place(source, problem.dtype)
    is_ready = ready is not None and not ready.transposed
    whole = Config(config, line_bytes=128, halo=halo, square=halo, pack=int(not is_ready), splits=1)
    pipeline = pipeline_of(problem, device, source, whole)
    assert pipeline is not None

    def stages(each: Pipeline) -> int:
        """The epilogue's share of local memory may cost some."""
        return min(each.room // (each.pixel_bytes + config.slot_taps * each.tap_bytes), config.stages)

    if (holding := pipeline.holding_residual()) and stages(holding) >= min(config.stages, 3):
        pipeline = holding

    def rings_of(each: Pipeline) -> Rings | None:
        count = max(stages(each), 2)
        return None if each.store.moments and stages(each) < 2 else Rings(1, config.slot_taps, count, count, joint=True)

    return _with_extras(pipeline, rings_of)
