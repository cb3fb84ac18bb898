"""Ranks a problem's solvers, and keeps the ranking in the find-db."""

import logging
import math
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from miopy.db import shipped
from miopy.db.database import Database
from miopy.db.records import DeviceId, FindRecord, Rejection, Timing
from miopy.errors import MiopyWarning, NotFoundError
from miopy.execution import Compiler
from miopy.problem import ConvProblem
from miopy.search import candidates, seeds
from miopy.search.candidates import DEFAULT_WORKSPACE_LIMIT, Candidate
from miopy.search.trial import Trial
from miopy.solvers import registry
from miopy.solvers.base import Solver
from miopy.solvers.space import Config
from miopy.stats import Stats

# Hybrid mode starts no further candidate after this long, nor one estimated this far behind the best.
_HYBRID_SECONDS = 1.0
_HYBRID_MARGIN = 1.6
# No mode waits for a candidate estimated both this slow and this far behind the best.
_HOPELESS_SECONDS = 1.0
_HOPELESS_MARGIN = 4.0

_log = logging.getLogger("miopy")

# Told of each step: what is being done, and the share of the work that is behind it.
Progress = Callable[[str, float], None]


def no_progress(doing: str, share: float) -> None:
    pass


@dataclass(frozen=True)
class Ranking:
    """A find record whose every line has been checked against today's solvers."""

    record: FindRecord
    winner: Candidate


class Finder:
    def __init__(self, compiler: Compiler, database: Database, stats: Stats) -> None:
        self.compiler, self.database, self.stats = compiler, database, stats
        self.device = compiler.runtime.device

    def stored(self, problem: ConvProblem, limit: int) -> Ranking | None:
        """The ranking made under this limit, or else the usual one if its winner keeps within it."""
        for key in dict.fromkeys((_limit_key(limit), None)):
            record = self.database.find_record(problem, self.device, key)
            if record is None or not record.ranking:
                continue
            # Lines of a plug-in that is not loaded are passed over; any other stale line voids the record.
            known = [timing for timing in record.ranking if timing.solver in registry.solvers()]
            trusted = [candidates.trusted_candidate(timing, problem, self.device) for timing in known]
            if known and all(trusted) and trusted[0] and known[0].workspace_bytes <= limit:
                fitting = tuple(timing for timing in known if timing.workspace_bytes <= limit)
                return Ranking(record.model_copy(update={"ranking": fitting}), trusted[0])
        return None

    def untimed(self, solver: Solver, problem: ConvProblem, limit: int, tuned: bool = True) -> Candidate:
        """The solver with its tuned config, else a shipped one, else its default; shrunk towards the limit."""
        record = self.database.perf_record(problem, self.device, solver.name) if tuned else None
        stored = record and candidates.stored_candidate(solver.name, record.best.config, problem, self.device)
        if stored and candidates.fits(stored.plan, self.device, limit):
            self.stats.perf_db_hits += 1
            return stored
        advice = shipped.best_known(problem, self.device)
        if advice and (advice.solver, advice.version) == (solver.name, solver.version):
            stored = candidates.stored_candidate(solver.name, advice.config, problem, self.device)
            if stored and candidates.fits(stored.plan, self.device, limit):
                return replace(stored, advised=True)
        return candidates.within_limit(solver, solver.default_config(problem, self.device), problem, self.device, limit)

    def seeds(self, problem: ConvProblem, solver: Solver) -> list[Config]:
        return seeds.seeds(self.database, self.device, problem, solver)

    def by_estimate(
        self, solvers: Iterable[Solver], problem: ConvProblem, limit: int, tuned: bool = True
    ) -> list[Candidate]:
        """The solvers that keep within the limit: a shipped winner first, then in the cost model's order."""
        every = [self.untimed(solver, problem, limit, tuned) for solver in solvers]
        fitting = [each for each in every if candidates.fits(each.plan, self.device, limit)]
        return sorted(fitting, key=lambda each: (not each.advised, each.plan.seconds))

    def missing(self, problem: ConvProblem, record: FindRecord | None, limit: int) -> list[Candidate]:
        """The candidates that a complete ranking would have, and this one lacks."""
        lines: tuple[Timing | Rejection, ...] = (*record.ranking, *record.rejected) if record else ()
        seen = {(line.solver, line.version) for line in lines}
        solvers = registry.applicable(problem, self.device)
        return self.by_estimate((each for each in solvers if (each.name, each.version) not in seen), problem, limit)

    def rank(
        self,
        problem: ConvProblem,
        limit: int,
        *,
        quick: bool = False,
        force: bool = False,
        progress: Progress = no_progress,
    ) -> Ranking:
        """Completes the stored ranking; `quick` times only the most promising, and `force` starts afresh."""
        known = None if force else self.stored(problem, limit)
        queue = self.missing(problem, known.record if known else None, limit)
        if known and not queue:
            self.stats.find_db_hits += 1
            return known
        timings = list(known.record.ranking) if known else []
        rejected = list(known.record.rejected) if known else []
        best_estimate = min(each.plan.seconds for each in [*queue, *([known.winner] if known else [])])
        trial, partial = Trial(problem, self.compiler, self.stats), False
        started = time.perf_counter()
        for place, candidate in enumerate(queue):
            estimate, best = (
                candidate.plan.seconds,
                min((each.time_ms / 1e3 for each in timings), default=math.inf),
            )
            is_behind = math.inf > estimate > best_estimate * (_HYBRID_MARGIN if quick else _HOPELESS_MARGIN)
            if timings and quick and (is_behind or time.perf_counter() - started > _HYBRID_SECONDS):
                partial = True
            elif timings and is_behind and estimate > _HOPELESS_SECONDS:
                rejected.append(_rejection(candidate, f"not timed: estimated at {estimate:.1f} s"))
            else:
                progress(candidate.solver.name, place / len(queue))
                outcome = trial.measure(candidate, best)
                _log.info("%s on %s: %s", candidate.solver.name, problem, outcome)
                if outcome.fault:
                    message = f"{candidate.solver.name} is left out for {problem}: {outcome.fault}"
                    warnings.warn(message, MiopyWarning, stacklevel=2)
                    rejected.append(_rejection(candidate, outcome.fault))
                else:
                    timings.append(candidate.timing(outcome.seconds))
        return self.save(problem, limit, timings, rejected, partial, tuned=bool(known and known.record.tuned))

    def save(
        self,
        problem: ConvProblem,
        limit: int,
        timings: list[Timing],
        rejected: Iterable[Rejection],
        partial: bool,
        tuned: bool,
    ) -> Ranking:
        ranking = sorted(timings, key=lambda timing: timing.time_ms)
        winner = candidates.trusted_candidate(ranking[0], problem, self.device) if ranking else None
        if winner is None:
            reasons = "; ".join(f"{each.solver}: {each.reason}" for each in rejected)
            raise NotFoundError(f"no solver gave a right result for {problem} on {self.device.name}. {reasons}")
        record = FindRecord(
            problem=problem,
            device=DeviceId.of(self.device),
            driver=self.device.driver,
            workspace_limit=_limit_key(limit),
            ranking=tuple(ranking),
            rejected=tuple(rejected),
            partial=partial,
            tuned=tuned,
        )
        self.database.store(record)
        return Ranking(record, winner)


def _limit_key(limit: int) -> int | None:
    return None if limit == DEFAULT_WORKSPACE_LIMIT else limit


def _rejection(candidate: Candidate, reason: str) -> Rejection:
    return Rejection(solver=candidate.solver.name, version=candidate.solver.version, reason=reason[:500])
