"""Tuned records that come with the package, in shipped/sm<capability>-<compute units>.jsonl."""

import functools
import json
from pathlib import Path

from miopy import dtypes
from miopy.db.records import PerfRecord, Timing
from miopy.device import Device
from miopy.problem import ConvProblem

_FOLDER = Path(__file__).parent / "shipped"


def best_known(problem: ConvProblem, device: Device) -> Timing | None:
    """The winner on a GPU of this architecture and size. It is advice: it was timed under another driver."""
    for line in _lines(f"sm{device.sm}-{device.compute_units}.jsonl").get((problem.x_shape, problem.w_shape), ()):
        record = PerfRecord.model_validate_json(line)
        if _family(record.problem) == _family(problem):
            return record.best
    return None


@functools.cache
def _lines(name: str) -> dict[tuple[tuple[int, ...], ...], list[str]]:
    """By shapes, so that only the few lines which could match are ever validated."""
    lines: dict[tuple[tuple[int, ...], ...], list[str]] = {}
    for line in (_FOLDER / name).read_text().splitlines() if (_FOLDER / name).exists() else ():
        problem = json.loads(line)["problem"]
        lines.setdefault((tuple(problem["x_shape"]), tuple(problem["w_shape"])), []).append(line)
    return lines


def _family(problem: ConvProblem) -> tuple[object, ...]:
    """What decides the best config. The epilogue does not, nor which of the 16-bit types it is."""
    types = (
        "half" if dtype in dtypes.HALVES else dtype for dtype in (problem.dtype, problem.w_dtype, problem.out_dtype)
    )
    geometry = (
        problem.stride,
        problem.padding,
        problem.dilation,
        problem.groups,
        problem.layout,
        problem.weight_layout,
    )
    may_round = problem.math in ("tf32", "bf16") and "float32" in (problem.dtype, problem.w_dtype)
    return (problem.direction, *geometry, *types, may_round)
