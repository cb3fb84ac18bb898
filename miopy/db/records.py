"""The records of the find-db and the perf-db, as they stand on disk."""

import hashlib
import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt

from miopy.device import Device
from miopy.problem import ConvProblem

FORMAT = 1

SolverName = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_]{0,63}$")]


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class DeviceId(_Model):
    """What makes two devices the same for timing."""

    name: str
    platform: str
    compute_units: int
    vector_width: int
    launcher: str

    @staticmethod
    def of(device: Device) -> "DeviceId":
        return DeviceId(**{name: getattr(device, name) for name in DeviceId.model_fields})


class Timing(_Model):
    """One solver with one config, verified and timed."""

    solver: SolverName
    version: int
    config: dict[str, StrictInt]
    time_ms: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    workspace_bytes: Annotated[int, Field(ge=0)]


class Rejection(_Model):
    """A solver that applies, but was not ranked."""

    solver: SolverName
    version: int
    reason: str


class Record(_Model):
    format: Literal[1] = 1
    problem: ConvProblem
    device: DeviceId
    driver: str


class FindRecord(Record):
    """A problem's ranking, fastest first."""

    kind: Literal["find"] = "find"
    # Set where the ranking was made under another workspace limit than the default.
    workspace_limit: int | None = None
    ranking: tuple[Timing, ...]
    rejected: tuple[Rejection, ...] = ()
    # Whether applicable solvers were left untimed.
    partial: bool
    tuned: bool = False


class PerfRecord(Record):
    """The best config that tuning found for one solver."""

    kind: Literal["perf"] = "perf"
    best: Timing
    trials: Annotated[int, Field(ge=0)]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def problem_key(problem: ConvProblem) -> str:
    return digest(problem.model_dump(exclude_defaults=True))
