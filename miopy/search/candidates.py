"""A solver with a config and the plan that they give, within the device's and the caller's limits."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from miopy.db.records import Setting, Timing
from miopy.device import Device
from miopy.errors import BadParameterError, DeviceLimitError
from miopy.plan import Plan
from miopy.problem import ConvProblem
from miopy.solvers import registry
from miopy.solvers.base import Solver
from miopy.solvers.common.grid import fill_zero
from miopy.solvers.extending import is_built_in as is_built_in
from miopy.solvers.extending import plan_of, solvers_workspace
from miopy.solvers.space import Config

DEFAULT_WORKSPACE_LIMIT = 256 << 20


@dataclass(frozen=True)
class FindResult:
    """One line of a ranking. Pass it as `solver=` to run exactly this."""

    solver: str
    config: Config
    time_ms: float
    workspace_bytes: int

    @staticmethod
    def of(timing: Timing) -> "FindResult":
        return FindResult(timing.solver, Config(timing.config), timing.time_ms, timing.workspace_bytes)


class Origin(Enum):
    """What suggested an untimed candidate."""

    TUNED = "the perf-db"
    SHIPPED = "a shipped record"
    NEAREST = "the nearest record"
    FORMER = "the cost model, with a config tuned under another driver"
    MODEL = "the cost model"


@dataclass(frozen=True)
class Candidate:
    solver: Solver
    config: Config
    plan: Plan
    origin: Origin = Origin.MODEL

    @property
    def is_built_in(self) -> bool:
        return is_built_in(self.solver)

    @property
    def setting(self) -> Setting:
        return Setting(solver=self.solver.name, version=self.solver.version, config=dict(self.config))

    def timing(self, seconds: float) -> Timing:
        return Timing(
            solver=self.solver.name,
            version=self.solver.version,
            config=dict(self.config),
            time_ms=seconds * 1e3,
            workspace_bytes=solvers_workspace(self.plan),
        )


def check_buffer(name: str, shape: tuple[int, ...], nbytes: int, device: Device) -> None:
    if nbytes > device.max_buffer_bytes:
        raise DeviceLimitError(
            f"{name} of shape {shape} takes {nbytes} bytes; the limit for one buffer in the memory of {device.name} "
            f"is {device.max_buffer_bytes}. Split the batch or the image"
        )


def check_fits(problem: ConvProblem, device: Device) -> None:
    """Refuses, before anything is allocated, a problem that the device cannot hold or compute."""
    tensors = (*problem.operands, *["residual"] * problem.residual, problem.result)
    for tensor in tensors:
        check_buffer(tensor, problem.shape_of(tensor), problem.bytes_of(tensor), device)
    total = sum(map(problem.bytes_of, (*problem.operands, problem.result)))
    if total > device.memory_bytes:
        raise DeviceLimitError(
            f"the tensors of {problem} take {total} bytes; the memory limit of {device.name} is "
            f"{device.memory_bytes}. Split the batch or the image"
        )
    if not device.has_float64 and "float64" in map(problem.dtype_of, tensors):
        raise BadParameterError(f"dtype is float64, which {device.name} lacks; convert the arrays to float32")
    if not device.has_float64 and problem.activation_dtype == "float64":
        raise BadParameterError(f"a scaled {problem.out_dtype} needs float64, which {device.name} lacks; set out_dtype")


def can_hold(problem: ConvProblem, device: Device) -> bool:
    try:
        check_fits(problem, device)
    except BadParameterError:
        return False
    return True


def candidate_of(solver: Solver, config: Config, problem: ConvProblem, device: Device) -> Candidate:
    if problem.x_extents.outer == 0:
        # With an empty batch there is nothing to sum, whatever the algorithm.
        elements = problem.elements_of(problem.result)
        plan = Plan((fill_zero(problem.result, problem.out_dtype, elements, device),) if elements else ())
    else:
        plan = plan_of(solver, config, problem, device)
    return Candidate(solver, config, plan if problem.packed_weights else plan.packing_each_call())


def fits(plan: Plan, device: Device, limit: int) -> bool:
    largest = max([plan.workspace_bytes, *plan.packed.values()])
    return solvers_workspace(plan) <= limit and largest <= device.max_buffer_bytes


def within_limit(solver: Solver, config: Config, problem: ConvProblem, device: Device, limit: int) -> Candidate:
    """The config's candidate, or a nearby one with less scratch if that is needed. Check the result with `fits`."""
    best = candidate_of(solver, config, problem, device)
    while not fits(best.plan, device, limit):
        configs = solver.space(problem, device).neighbours(best.config)
        near = [candidate_of(solver, other, problem, device) for other in configs]
        if fitting := [each for each in near if fits(each.plan, device, limit)]:
            return min(fitting, key=lambda each: each.plan.seconds)
        smallest = min([best, *near], key=lambda each: each.plan.workspace_bytes)
        if smallest is best:
            break
        best = smallest
    return best


def stored_candidate(name: str, config: Mapping[str, int], problem: ConvProblem, device: Device) -> Candidate | None:
    """The candidate that a record names, provided that the solver exists, applies and allows that config."""
    solver = registry.solvers().get(name)
    if (
        solver is None
        or registry.refusal(solver, problem, device)
        or Config(config) not in solver.space(problem, device)
    ):
        return None
    return candidate_of(solver, Config(config), problem, device)


def trusted_candidate(timing: Timing, problem: ConvProblem, device: Device) -> Candidate | None:
    """The same, provided also that the timing still describes it."""
    candidate = stored_candidate(timing.solver, timing.config, problem, device)
    if candidate is None or candidate.solver.version != timing.version:
        return None
    return candidate if solvers_workspace(candidate.plan) == timing.workspace_bytes else None


def still_fits(line: Setting, problem: ConvProblem, device: Device | None) -> bool:
    """Whether a record's line could be used, as far as can be told: its plug-in or its device may be elsewhere."""
    solver = registry.solvers().get(line.solver)
    if solver is None:
        return True
    if device is None or not can_hold(problem, device):
        return not isinstance(line, Timing) or line.version == solver.version
    if isinstance(line, Timing):
        return trusted_candidate(line, problem, device) is not None
    return stored_candidate(line.solver, line.config, problem, device) is not None
