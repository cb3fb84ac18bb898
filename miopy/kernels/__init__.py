"""OpenCL C templates, and the one function that renders them."""

import functools
import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np

from miopy import dtypes
from miopy.device import Device
from miopy.plan import Launch, PerPhase, RunTime

_ROOT = Path(__file__).parent
# A launch names its kernel without the folder, and so may the template of a plug-in.
_FOLDERS = ("common", "generic", "cpu", "nvidia")


@dataclass(frozen=True)
class Source:
    """All that a compiler is given."""

    kernel: str
    text: str
    max_registers: int | None = None


def render(launch: Launch, device: Device) -> Source:
    environment = _environment()
    variables = {
        **launch.context,
        **launch.constants,
        "device": device,
        "launch": launch,
        "run_time": _run_time_sizes(launch),
        "per_phase": {name: size for name, size in launch.sizes.items() if isinstance(size, PerPhase)},
        "fixed": {name: size for name, size in launch.sizes.items() if isinstance(size, int)},
    }
    if launch.source is None:
        body = environment.get_template(f"{launch.kernel}.cl")
    else:
        body = environment.from_string(launch.source)
    text = environment.get_template("common/prelude.cl").render(variables) + "\n" + body.render(variables)
    return Source(launch.kernel, text, launch.max_registers)


def sizes_argument(launch: Launch) -> bytes:
    """The kernel's last argument: the `Sizes` struct that the prelude declares."""
    tables = [size.values for size in launch.sizes.values() if isinstance(size, PerPhase) and size.run_time]
    values = [0, *_run_time_sizes(launch).values(), *(value for table in tables for value in table)]
    return struct.pack(f"={len(values)}{'q' if launch.wide else 'i'}", *values)


def _run_time_sizes(launch: Launch) -> dict[str, int]:
    return {name: size.value for name, size in launch.sizes.items() if isinstance(size, RunTime)}


def _lanes(width: int) -> str:
    """The suffix of a vector type or function; scalars have none."""
    return "" if width == 1 else str(width)


def _listed(pattern: str, numbers: Iterable[int]) -> str:
    """A C list: the pattern once for each number, which takes the place of #."""
    return ", ".join(pattern.replace("#", str(number)) for number in numbers)


def _literal(value: float, dtype: str) -> str:
    """A float's constant in C."""
    with np.errstate(over="ignore"):
        rounded = float(dtypes.NUMPY[dtype].type(value))
    return repr(rounded).replace("inf", "INFINITY") + "f" * (dtype == "float32" and math.isfinite(rounded))


def _c_type(dtype: str, width: int = 1) -> str:
    return dtypes.TYPES[dtype].c_storage + _lanes(width)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([_ROOT, *(_ROOT / name for name in _FOLDERS)]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.globals.update(
        c_type=_c_type, lanes=_lanes, listed=_listed, size_of=dtypes.size_of, FLOATS=dtypes.FLOATS, HALVES=dtypes.HALVES
    )
    environment.filters["literal"] = _literal
    return environment
