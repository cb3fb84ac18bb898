"""What a call runs, and why: the find modes, determinism and forced solvers."""

from dataclasses import dataclass
from typing import Any

from miopy.errors import BadParameterError, NotFoundError
from miopy.problem import ConvProblem
from miopy.search import candidates, tuner
from miopy.search.candidates import Candidate, FindResult
from miopy.search.finder import Finder, Ranking
from miopy.search.settings import Settings
from miopy.solvers import registry

FIND_MODES = ("fast", "hybrid", "normal", "search", "frozen")

_SEARCH_MODE_SECONDS = 10.0
# Past this estimate, one trial run would already stall a hybrid call.
_LONGEST_HYBRID_TRIAL = 1.0


@dataclass(frozen=True)
class Choice:
    candidate: Candidate
    # Where it came from, in words.
    source: str


def choose(finder: Finder, problem: ConvProblem, mode: str, limit: int) -> Choice:
    choice = choice_without_timing(finder, problem, mode, limit)
    if choice is not None:
        return choice
    if mode == "frozen":
        raise frozen_miss(finder, problem)
    if mode == "search":
        return _recorded(tuner.tune(finder, problem, limit, Settings(_SEARCH_MODE_SECONDS)).ranking)
    return _recorded(finder.rank(problem, limit, quick=mode == "hybrid"))


def choice_without_timing(finder: Finder, problem: ConvProblem, mode: str, limit: int) -> Choice | None:
    """None where the mode wants a measurement that the find-db does not hold."""
    if problem.deterministic:
        return Choice(favourite(finder, problem, limit), "the cost model, since deterministic=True rules timings out")
    stored = finder.stored(problem, limit)
    if stored is not None:
        complete = mode not in ("normal", "search") or not finder.missing(problem, stored.record, limit)
        if not complete or (mode == "search" and not stored.record.tuned):
            return None
        finder.stats.find_db_hits += 1
        finder.stats.perf_db_hits += stored.record.tuned
        return _recorded(stored)
    if problem.x_extents.outer == 0:
        return Choice(favourite(finder, problem, limit), "the cost model, since the batch is empty")
    if mode == "fast":
        best = favourite(finder, problem, limit)
        return Choice(best, f"{'a shipped record' if best.advised else 'the cost model'}, in fast mode")
    if mode == "hybrid":
        best = favourite(finder, problem, limit)
        trial_bytes = sum(map(problem.bytes_of, (*problem.operands, problem.result)))
        if best.plan.seconds > _LONGEST_HYBRID_TRIAL or trial_bytes > min(finder.device.memory_bytes / 8, 2**31):
            return Choice(best, "the cost model, since a trial run of this size would stall the call")
    return None


def favourite(finder: Finder, problem: ConvProblem, limit: int) -> Candidate:
    solvers = registry.applicable(problem, finder.device)
    return finder.by_estimate(solvers, problem, limit, tuned=not problem.deterministic)[0]


def forced(finder: Finder, problem: ConvProblem, wanted: Any, limit: int) -> Choice:
    """The caller's own choice: a solver's name, or a result of find."""
    device = finder.device
    solver = registry.solver_named(wanted.solver if isinstance(wanted, FindResult) else wanted)
    if reason := registry.refusal(solver, problem, device):
        others = ", ".join(each.name for each in registry.applicable(problem, device))
        raise BadParameterError(f"solver {solver.name} does not apply to {problem}: {reason}. These do: {others}")
    if isinstance(wanted, FindResult):
        candidate = candidates.stored_candidate(solver.name, wanted.config, problem, device)
        if candidate is None:
            raise BadParameterError(
                f"solver {solver.name} does not take the config {wanted.config} for {problem}; "
                "pass a result of find for this problem, or the solver's name"
            )
    else:
        candidate = finder.untimed(solver, problem, limit, tuned=not problem.deterministic)
    if not candidates.fits(candidate.plan, device, limit):
        raise BadParameterError(
            f"solver {solver.name} needs a workspace of {candidate.plan.workspace_bytes} bytes for {problem}; "
            f"the workspace limit is {limit}"
        )
    return Choice(candidate, "the caller")


def frozen_miss(finder: Finder, problem: ConvProblem) -> NotFoundError:
    return NotFoundError(
        f"the find mode is frozen, and {finder.database.folder.path} has no record of {problem} on "
        f"{finder.device.name}. Run find or tune for it in another mode first"
    )


def _recorded(ranking: Ranking) -> Choice:
    record = ranking.record
    return Choice(
        ranking.winner,
        f"the find-db ({'tuned' if record.tuned else 'partial' if record.partial else 'complete'})",
    )
