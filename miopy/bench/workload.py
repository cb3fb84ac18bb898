"""Workloads: the layers of a network, one JSON object a line, channels first."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from miopy import arguments, layouts
from miopy.errors import BadParameterError
from miopy.problem import ConvProblem, spatial_rank

_BUILT_IN = Path(__file__).parent / "workloads"
_MOST_BYTES = 16 << 20


@dataclass(frozen=True)
class Layer:
    problem: ConvProblem
    count: int


def built_in_names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.jsonl"))


def load(workload: str, batch: int | None = None, layout: str | None = None, **settings: Any) -> list[Layer]:
    """A built-in workload or a file, with repeats merged. `settings` override each line's ConvProblem fields."""
    path = _BUILT_IN / f"{workload}.jsonl" if workload in built_in_names() else Path(workload)
    counts: Counter[ConvProblem] = Counter()
    for number, line in enumerate(_text_of(path).splitlines(), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        try:
            fields = json.loads(line)
            if not isinstance(fields, dict):
                raise BadParameterError("it must be a JSON object with x_shape and w_shape")
            count = arguments.integer("count", fields.pop("count", 1), 1)
            counts[problem_from(fields | settings, batch, layout)] += count
        except ValueError as error:
            raise BadParameterError(f"{workload}, line {number}: {error}") from error
    if not counts:
        raise BadParameterError(f"{workload} holds no layers; each line takes a JSON object with x_shape and w_shape")
    return [Layer(problem, count) for problem, count in counts.items()]


def problem_from(fields: dict[str, Any], batch: int | None = None, layout: str | None = None) -> ConvProblem:
    """The problem that the fields describe, at another batch and rearranged to another layout if those are given.

    `layout` is any layout's name, and only says whether channels come first or last.
    """
    unknown = fields.keys() - ConvProblem.model_fields.keys() - {"kind"}
    if unknown or not {"x_shape", "w_shape"} <= fields.keys():
        wanted = ", ".join(ConvProblem.model_fields)
        raise BadParameterError(f"the fields are {', '.join(fields)}; it needs x_shape and w_shape, and takes {wanted}")
    problem = ConvProblem(**{name: value for name, value in fields.items() if name != "kind"})
    x, names = problem.x_extents, (problem.layout, problem.weight_layout)
    if layout is not None:
        every = [name for rank in (1, 2, 3) for name in layouts.data_layouts(rank)]
        name, rank = arguments.choice("layout", layout, every), spatial_rank(problem.w_shape)
        names = layouts.resolve(
            name if name == layouts.QUADS else layouts.data_layouts(rank)[layouts.is_channels_last(name)],
            None,
            rank,
        )
    return problem.replace(
        x_shape=layouts.shape_of(
            x if batch is None else x._replace(outer=arguments.integer("batch", batch, 1)), names[0]
        ),
        w_shape=layouts.shape_of(problem.w_extents, names[1]),
        layout=names[0],
        weight_layout=names[1],
    )


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        known = ", ".join(built_in_names())
        raise BadParameterError(
            f"cannot read the workload {path} ({error.strerror}); give a file, or one of {known}"
        ) from error
    if len(content) > _MOST_BYTES:
        raise BadParameterError(f"the workload {path} is larger than the limit of {_MOST_BYTES} bytes")
    return content.decode(json.detect_encoding(content), errors="replace")
