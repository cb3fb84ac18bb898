"""From a filter's passes to a plan. Its scratch is at most one array of the result's size, and a few counters."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from miopy import dtypes
from miopy.arguments import Shape
from miopy.device import Device
from miopy.plan import Launch, Plan
from miopy.solvers.common.filter_passes import SHORT_INTEGERS, Pass, Stage
from miopy.solvers.common.filter_sheets import sheets_of
from miopy.solvers.cpu.filter_strips import screened_launches, strips_launch
from miopy.solvers.generic.filter_general import general_launch, merge_launch, running_sum_launch
from miopy.solvers.generic.filter_tiles import tiles_launch

SOURCE, RESULT, _SPARE, _DONE = "input", "output", "spare", "done"
# A complex type's parts, and the type that a bool is filtered as.
_PLAIN_TYPES = {"complex64": "float32", "complex128": "float64", "bool": "uint8"}
# A box up to this size is faster summed afresh, in one pass over memory.
_LONGEST_PLAIN_BOX = 15


@dataclass(frozen=True)
class Filter:
    passes: tuple[Pass, ...]
    fill: complex
    # Each pass filters the one before; or all filter the input, and are added; or are two, the weights' complex parts.
    joining: Literal["chain", "sum", "parts"] = "chain"


def plan_of(
    work: Filter, shape: Shape, source: str, result: str, device: Device, is_plain: bool = False
) -> tuple[Plan, dict[str, np.ndarray]]:
    """And the tables that it reads, by name. A plain one runs each pass in the one kernel that takes any."""
    is_complex, fill = source.startswith("complex"), work.fill
    plain = _PLAIN_TYPES.get(result, result)
    whole = Stage(
        work.passes,
        (*shape, 2) if is_complex else shape,
        _PLAIN_TYPES.get(source, source),
        plain,
        (fill.real, fill.imag if is_complex else fill.real),
    )
    builder, elements = _Builder(device, is_plain), math.prod(whole.result_shape)
    if work.joining == "sum" and (cross := _as_cross(whole, result)):
        builder.add(cross, SOURCE, RESULT)
    elif work.joining == "chain":
        stages = _stages(whole, device, is_plain)
        targets = [(RESULT, _SPARE)[later % 2] for later in reversed(range(len(stages)))]
        for stage, reading, writing in zip(stages, (SOURCE, *targets), targets, strict=False):
            builder.add(stage, reading, writing)
    else:
        parts = (None, "add_times_i") if is_complex else ("real", "imaginary")
        merges = parts if work.joining == "parts" else (None, *["add"] * (len(work.passes) - 1))
        for each, merge in zip(work.passes, merges, strict=True):
            builder.add(replace(whole, passes=(each,)), SOURCE, _SPARE if merge else RESULT)
            if merge:
                count, dtype = elements // (1 + (merge == "add_times_i")), result if result == "bool" else plain
                builder.launches.append(merge_launch(merge, dtype, count, (_SPARE, RESULT), device))
    counters = [launch.groups for launch in builder.launches if _DONE in launch.buffers]
    scratch = {_DONE: 4 * max(counters)} if counters else {}
    if any(_SPARE in launch.buffers for launch in builder.launches):
        scratch[_SPARE] = elements * dtypes.size_of(plain)
    return Plan(tuple(builder.launches), scratch), builder.tables


class _Builder:
    def __init__(self, device: Device, is_plain: bool) -> None:
        self.launches: list[Launch] = []
        self.tables: dict[str, np.ndarray] = {}
        self._device, self._is_plain = device, is_plain

    def add(self, stage: Stage, source: str, result: str) -> None:
        table = f"table{len(self.tables)}"
        self.tables[table], buffers = stage.table(), (source, table, result)
        if self._is_plain:
            self.launches.append(general_launch(stage, buffers, self._device))
            return
        if self._device.is_cpu and (sheets := sheets_of(stage)):
            rough = f"rough_{table}"
            if launches := screened_launches(sheets, buffers, rough, _DONE, self._device):
                self.tables[rough] = replace(stage, is_screened=True).table()
                self.launches += launches
                return
        slower = running_sum_launch if stage.passes[0].kind == "box" else general_launch
        self.launches.append(_fast_launch(stage, buffers, self._device) or slower(stage, buffers, self._device))


def _fast_launch(stage: Stage, buffers: tuple[str, ...], device: Device) -> Launch | None:
    if stage.passes[0].kind == "box":
        # Only exact sums are the same as SciPy's running ones.
        sources = (stage.source_dtype, stage.result_dtype)[: len(stage.passes)]
        is_exact = stage.has_whole_fills and all(each in (*SHORT_INTEGERS, "int32", "uint32") for each in sources)
        # A GPU has too few lines to keep busy, and float32 promises no last bit.
        is_loose = not device.is_cpu and stage.result_dtype == "float32"
        if not (is_exact or is_loose) or any(each.reaches[0].taps > _LONGEST_PLAIN_BOX for each in stage.passes):
            return None
    sheets = sheets_of(stage)
    return (strips_launch if device.is_cpu else tiles_launch)(sheets, buffers, device) if sheets else None


def _stages(whole: Stage, device: Device, is_plain: bool) -> list[Stage]:
    """Two passes share a launch wherever they can."""
    passes, stages, source = list(whole.passes), [], whole.source_dtype
    if _commutes(whole):
        passes.sort(key=lambda each: each.reaches)
    while passes:
        stage = replace(whole, passes=tuple(passes[:2]), source_dtype=source)
        if len(passes) > 1 and (is_plain or not _fast_launch(stage, (), device)):
            stage = replace(stage, passes=(passes[0],))
        stages.append(stage)
        passes, source = passes[len(stage.passes) :], whole.result_dtype
    return stages


def _is_linear(stage: Stage) -> bool:
    """Whether storing a partial result loses nothing that counts: it is a float32, or an integer that only wraps."""
    if stage.result_dtype == "float32":
        return stage.accumulator == "float32"
    is_whole = all(each.kind != "box" and (each.weights % 1 == 0).all() for each in stage.passes)
    is_small = all(np.abs(each.weights).sum() < 2**12 for each in stage.passes)
    return (
        is_whole
        and is_small
        and stage.has_whole_fills
        and {stage.source_dtype, stage.result_dtype} <= {*SHORT_INTEGERS}
    )


def _commutes(stage: Stage) -> bool:
    return len(stage.passes) > 1 and not any(stage.fills) and _is_linear(stage)


def _as_cross(stage: Stage, result: str) -> Stage | None:
    """The sum of up to three lines along different axes as one dense filter, where that gives the same."""
    if result == "bool" or len(stage.passes) > 3 or not _is_linear(stage):
        return None
    lines = sorted(stage.passes, key=lambda each: each.reaches)
    reaches = tuple(each.reaches[0] for each in lines)
    weights, centre = np.zeros([reach.taps for reach in reaches]), [reach.before for reach in reaches]
    for axis, each in enumerate(lines):
        np.moveaxis(weights, axis, -1)[(*centre[:axis], *centre[axis + 1 :])] += each.weights
    return replace(stage, passes=(Pass("dense", reaches, weights.tobytes()),))
