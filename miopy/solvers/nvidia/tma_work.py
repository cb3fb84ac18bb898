"""What a launch of the TMA kernel does, counted for its cost model."""

import functools
import math
from typing import TYPE_CHECKING

from miopy import dtypes
from miopy.problem import extras_of
from miopy.solvers.common.cost import activation_slots, least_bytes
from miopy.solvers.common.grid import ceil_div
from miopy.solvers.nvidia import tma_cost
from miopy.solvers.nvidia.tma_boxes import SECTOR_HALVES

if TYPE_CHECKING:
    from miopy.solvers.nvidia.tma_pipeline import Pipeline, Rings

_least_bytes = functools.lru_cache(maxsize=64)(least_bytes)


def work_of(pipeline: "Pipeline", rings: "Rings") -> tma_cost.Work:
    config, source, box, store = pipeline.config, pipeline.source, pipeline.box, pipeline.store
    window, size = source.window, dtypes.size_of(pipeline.problem.dtype)
    means = [sum(phase.taps for phase in slide.phases) / len(slide.phases) for slide in window.slides]
    taps = max(math.prod(means[3 - config.halo :]), 1)
    steps = taps / (rings.slot_h * rings.slot_w)
    weight_taps = taps / pipeline.run if rings.stationary else taps
    weight_line = 128 if pipeline.weights.transposed else config.line_bytes
    lines = 0 if source.gathering_warps else box.lines
    exposed = 0 if source.gathering_warps else 1 / (rings.pixel_stages - 1)
    result_size = 4 if config.splits > 1 else source.result_size
    if store.along_rows:
        run = min(box.w, 64 if box.group_lines == 8 else 8)
    elif window.result.channel == 1:
        run = min(4 * store.width, window.filters) if store.width > 1 else 2
    else:
        run = 8 * source.column_phases if len(window.slides[2].phases) == 1 else 2
    pitch = window.source.channel if source.in_planes else window.slides[2].source_stride
    group_bytes = window.channels * size * (window.groups > 1)
    pixel_share = tma_cost.straddling_share(config.line_bytes, pitch * size, group_bytes * (not source.in_planes))
    starts = (pipeline.weights.channel, config.tile_n) if pipeline.weights.transposed else (pipeline.weights.filter,)
    weight_share = tma_cost.straddling_share(weight_line, *(start * size for start in starts))
    work = tma_cost.Work(
        pipeline.roles,
        store,
        pipeline.tiles if source.rolled_taps == 1 else pipeline.walkers * (pipeline.run + source.preparing_tiles),
        _least_bytes(pipeline.problem)
        + (pipeline.problem.residual + extras_of(pipeline.problem).addend) * pipeline.problem.bytes_of("residual")
        + 4 * (config.splits - 1) * source.results,
        config.tile_m * config.tile_n,
        result_size,
        run * result_size,
        boxes=pipeline.chunks * window.mean_taps / taps / config.splits,
        instructions=taps * config.tile_m // 64 * config.line_bytes / 32,
        columns=pipeline.product_columns,
        steps=steps,
        copies=(config.tile_m // 64 if source.in_planes else 1)
        + weight_taps * (ceil_div(config.tile_n, 64) if pipeline.weights.transposed else source.rolled_taps),
        lines=lines + weight_taps * pipeline.tap_bytes / weight_line,
        copied_bytes=lines * config.line_bytes + weight_taps * pipeline.tap_bytes,
        exposed=exposed if rings.stationary else max(exposed, steps / (rings.weight_stages - 1)),
        straddling=lines * pixel_share + weight_taps * pipeline.tap_bytes / weight_line * weight_share,
        unaligned_runs=tma_cost.straddling_share(32, window.filters * result_size) * store.across_channels,
        longest=window.patch / window.channels / max(window.mean_taps, 1e-3),
        promotes=pipeline.promotes,
        halo_bytes=_halo_bytes(pipeline) if source.rolled_taps > 1 else 0,
        activation=activation_slots(pipeline.problem) * (config.splits == 1),
        awaits_residual=pipeline.problem.residual and config.splits == 1 and not store.residual_bytes,
    )
    if source.is_transposed_locally:
        pieces = box.lines // pipeline.piece_w
        return work._replace(
            copies=work.copies + pieces - 1,
            lines=work.lines - lines + pieces * config.line_bytes / size,
            straddling=work.straddling - lines * pixel_share,
            transposed_bytes=pipeline.box_bytes,
        )
    if not source.gathering_warps:
        return work
    gathering, step = pipeline.gathering, window.slides[2].step * window.slides[2].source_stride
    each = gathering["pieces"] / gathering["GATHERERS"]
    row_sectors = min((box.loaded_w * step * size + 24) / 32, box.loaded_w)
    return work._replace(
        rounds=math.ceil(each / gathering["GATHER_BATCH"]),
        pieces=math.ceil(each),
        loads=gathering["pieces"] / 2 / size,
        sectors=row_sectors * box.lines / box.loaded_w * min(config.line_bytes / size, window.channels),
    )


def _halo_bytes(pipeline: "Pipeline") -> float:
    """What all boxes together read beyond the source. A gathered row costs the rest of its sectors too."""
    box, row = pipeline.box, pipeline.box.loaded_w + SECTOR_HALVES * bool(pipeline.source.gathering_warps)
    return pipeline.problem.bytes_of(pipeline.problem.operands[0]) * (box.loaded_h * row / (box.h * box.w) - 1)
