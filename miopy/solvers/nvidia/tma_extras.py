"""The extras that the TMA kernel takes over from shared launches, and what they cost it.

They are in kernels/nvidia/pixel_activation.cl and tile_moments.cl. No config depends on them: where one leaves no room,
or a launch of their own is quicker, the kernel goes without.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from miopy import dtypes
from miopy.problem import extras_of
from miopy.solvers.common import input_activation, moments
from miopy.solvers.common.cost import smooth_max
from miopy.solvers.common.direct_general import has_border_pass
from miopy.solvers.common.grid import balanced, ceil_div
from miopy.solvers.nvidia import specialised, tensor_cores

if TYPE_CHECKING:
    from miopy.solvers.nvidia.tma_pipeline import Pipeline

# A warp's cycles for each element of a lane: of the activations that only compare and multiply, and of the others.
_PLAIN_CYCLES, _CURVED_CYCLES = 8.0, 16.0
_PLAIN = ("identity", "relu", "leaky_relu", "clip", "hswish")
# What the multiplying loses for each 128 bytes that are rewritten, and what more with a curve and with terms.
_REWRITING_CYCLES, _MORE_IF_CURVED, _MORE_WITH_TERMS = 2.0, 1.0, 4.0
# For the moments: of a result, in a lane with few accumulators and with many; of a column, whenever they are written.
_RESULT_CYCLES, _CROWDED_RESULT_CYCLES, _COLUMN_CYCLES = 0.07, 0.11, 8.0


def activating(pipeline: "Pipeline") -> "Pipeline | None":
    problem, extras = pipeline.problem, extras_of(pipeline.problem)
    if not extras.input_activation or problem.dtype == dtypes.FLOAT8 or has_border_pass(problem):
        return None
    is_possible = (
        _knows_channels(pipeline) if extras.input_terms else input_activation.keeps_zeros(extras.input_activation)
    )
    return _with_roles(replace(pipeline, activates=True)) if is_possible else None


def _knows_channels(pipeline: "Pipeline") -> bool:
    """Whether a box is lines of whole pieces of the input's own channels, all with the same terms."""
    source, (images, channels) = pipeline.source, pipeline.problem.shape_of("input_scale")
    is_in_lines = not (source.in_planes or source.reads_rows) and source.window.channels == channels
    is_one_image = images == 1 or (source.window.batch, pipeline.box.n) == (images, 1)
    return is_in_lines and is_one_image and channels * dtypes.size_of(pipeline.problem.dtype) % 16 == 0


def measuring(pipeline: "Pipeline") -> "Pipeline | None":
    problem, config, store, window = pipeline.problem, pipeline.config, pipeline.store, pipeline.source.window
    if not extras_of(problem).moments or config.splits > 1 or problem.out_dtype not in dtypes.HALVES:
        return None
    is_in_chunks = store.across_channels and store.width == 8 and config.tile_n % 32 == 0
    if has_border_pass(problem) or window.groups > 1 or not is_in_chunks:
        return None
    # A work-group must keep its columns, and meet the images one at a time and in order.
    images = problem.shape_of("moments")[0]
    if pipeline.column_tiles > pipeline.device.compute_units * config.resident:
        return None
    if images > 1 and (window.batch, window.phases, pipeline.box.n) != (images, 1, 1):
        return None
    return _with_roles(replace(pipeline, store=store._replace(moments=True)))


def _with_roles(pipeline: "Pipeline") -> "Pipeline | None":
    config, gathering = pipeline.config, pipeline.source.gathering_warps
    blocks = config.tile_m // (16 * config.warps_m)
    carried = pipeline.store.moments * (config.tile_n // 32 * 3 + 4 * blocks + 12)
    held = pipeline.sums * (1 + pipeline.promotes) + carried
    holds_much = extras_of(pipeline.problem).input_terms or pipeline.source.is_transposed_locally
    wishes = (specialised.MANY_REGISTERS if holds_much else specialised.FEW_REGISTERS) if _rewrites(pipeline) else ()
    roles = specialised.roles_of(config.warps_m, gathering, config.resident, held, pipeline.product_columns, wishes)
    return roles and replace(pipeline, roles=roles)


def _rewrites(pipeline: "Pipeline") -> bool:
    return pipeline.source.is_transposed_locally or (pipeline.activates and not pipeline.source.gathering_warps)


def constants(pipeline: "Pipeline") -> dict[str, int]:
    rewriters = 32 * specialised.REWRITING_WARPS * _rewrites(pipeline)
    if pipeline.source.is_transposed_locally and not pipeline.device.architecture.inline_ptx:
        rewriters = 32 * pipeline.config.warps_m
    terms = pipeline.activates and extras_of(pipeline.problem).input_terms
    wishes = specialised.MANY_REGISTERS if terms else specialised.FEW_REGISTERS
    most = 2 if pipeline.roles.loading_registers < wishes[0] else 4
    batch = balanced(ceil_div(pipeline.box_bytes, 16 * rewriters), most) if rewriters else 0
    return {"REWRITERS": rewriters, "REWRITER_BATCH": batch} | {
        "INPUT_TERMS": bool(terms),
        "TERMS_OF_IMAGES": terms == "image" and pipeline.problem.x_extents.outer > 1,
    }


def kernel_seconds(pipeline: "Pipeline", plain: float, boxes: float) -> float:
    """From its seconds without them, and the boxes of a tile."""
    problem, config, units = pipeline.problem, pipeline.config, pipeline.device.compute_units
    tiles, clock = ceil_div(pipeline.tiles, units), tensor_cores.CYCLES_PER_SECOND
    seconds = plain
    if pipeline.activates and (activation := extras_of(problem).input_activation):
        elements = tiles * boxes * pipeline.box_bytes / dtypes.size_of(problem.dtype)
        lanes = 32 * (pipeline.source.gathering_warps or specialised.REWRITING_WARPS) * min(config.resident, tiles)
        is_curved, has_terms = activation.name not in _PLAIN, bool(extras_of(problem).input_terms)
        working = elements / lanes * (_CURVED_CYCLES if is_curved else _PLAIN_CYCLES) / clock
        rewriting = _REWRITING_CYCLES + is_curved * _MORE_IF_CURVED + has_terms * _MORE_WITH_TERMS
        if pipeline.source.gathering_warps:
            seconds += working
        else:
            seconds = smooth_max(plain + tiles * boxes * pipeline.box_bytes / 128 * rewriting / clock, working)
    if pipeline.store.moments:
        seconds *= ceil_div(pipeline.tiles, pipeline.walkers) / ceil_div(pipeline.tiles, units * config.resident)
        writings = min(problem.shape_of("moments")[0], tiles)
        is_crowded = config.tile_m * config.tile_n > 96 * 32 * config.warps_m
        each = _CROWDED_RESULT_CYCLES if is_crowded else _RESULT_CYCLES
        seconds += config.tile_n * (tiles * config.tile_m * each + writings * _COLUMN_CYCLES) / clock
    return seconds


def shared_seconds(pipeline: "Pipeline") -> float:
    """Of the launches that do what the kernel leaves."""
    problem, device, extras = pipeline.problem, pipeline.device, extras_of(pipeline.problem)
    seconds = input_activation.seconds(problem, device) if extras.input_activation and not pipeline.activates else 0.0
    if pipeline.store.moments:
        return seconds + 2 * parts_bytes(pipeline) / device.nominal_bandwidth
    return seconds + (moments.pass_seconds(problem, device) if extras.moments else 0.0)


def parts_bytes(pipeline: "Pipeline") -> int:
    return pipeline.walkers // pipeline.column_tiles * pipeline.problem.bytes_of("moments")
