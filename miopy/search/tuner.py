"""Searches the solvers' config spaces, and keeps each one's best in the perf-db."""

import functools
import logging
import math
import random
import time
from collections.abc import Iterator

from miopy.db.records import DeviceId, PerfRecord, Timing
from miopy.problem import ConvProblem
from miopy.search import candidates
from miopy.search.candidates import Candidate
from miopy.search.finder import Finder, Progress, Ranking, no_progress
from miopy.search.strategies import Search, Strategy
from miopy.search.trial import Trial
from miopy.solvers import registry
from miopy.solvers.space import Config

# A solver this far behind the leader is not tuned, nor is a config estimated this far behind its solver's best.
_SOLVER_MARGIN = 3.0
_CONFIG_MARGIN = 10.0

_log = logging.getLogger("miopy")


class _Contestant:
    """One solver's search."""

    def __init__(self, finder: Finder, problem: ConvProblem, timing: Timing, strategy: Strategy, seed: int) -> None:
        solver, device = registry.solvers()[timing.solver], finder.device
        self.best, self.spent = timing, 0.0

        @functools.lru_cache(maxsize=1024)
        def candidate(config: Config) -> Candidate:
            return candidates.candidate_of(solver, config, problem, device)

        self.candidate = candidate
        start = Config(timing.config)
        self.search = Search(
            solver.space(problem, device),
            start,
            lambda config: candidate(config).plan.seconds,
            random.Random(seed),
        )
        self.search.times[start] = timing.time_ms / 1e3
        self.configs: Iterator[Config] = strategy(self.search)


def tune(
    finder: Finder,
    problem: ConvProblem,
    limit: int,
    budget_s: float,
    strategy: Strategy,
    *,
    solver: str | None = None,
    seed: int = 0,
    progress: Progress = no_progress,
) -> Ranking:
    deadline = time.perf_counter() + budget_s
    record = finder.rank(problem, limit).record
    contestants = [_Contestant(finder, problem, timing, strategy, seed) for timing in record.ranking]
    active = [each for each in contestants if solver in (None, each.best.solver)]
    trial = Trial(problem, finder.compiler, finder.stats)
    try:
        while active and (now := time.perf_counter()) < deadline:
            leader = min(each.best.time_ms for each in active)
            active = [each for each in active if each.best.time_ms <= _SOLVER_MARGIN * leader]
            # Time goes to each solver by how near it is to the lead.
            turn = min(active, key=lambda each: (each.spent + 0.1) * (each.best.time_ms / max(leader, 1e-9)) ** 6)
            progress(f"{turn.best.solver}, best {leader:.3f} ms", 1 - (deadline - now) / budget_s)
            if not _try_next(turn, trial, finder, limit):
                active.remove(turn)
            turn.spent += time.perf_counter() - now
    finally:  # An interrupted search keeps what it found.
        for each in contestants:
            identity = {
                "problem": problem,
                "device": DeviceId.of(finder.device),
                "driver": finder.device.driver,
            }
            finder.database.store(
                PerfRecord.model_validate(identity | {"best": each.best, "trials": len(each.search.times)})
            )
        ranking = finder.save(problem, limit, [each.best for each in contestants], record.rejected, False, tuned=True)
    return ranking


def _try_next(contestant: _Contestant, trial: Trial, finder: Finder, limit: int) -> bool:
    """Measures the strategy's next config. False once there is none."""
    config, search = next(contestant.configs, None), contestant.search
    if config is None:
        return False
    candidate, incumbent = contestant.candidate(config), contestant.candidate(Config(contestant.best.config))
    search.times[config] = math.inf
    hopeless = candidate.plan.seconds > max(_CONFIG_MARGIN * incumbent.plan.seconds, 0.1)
    if hopeless or not candidates.fits(candidate.plan, finder.device, limit):
        return True
    outcome = trial.measure(candidate, contestant.best.time_ms / 1e3)
    if outcome.fault:
        _log.warning("%s with %s is left out: %s", candidate.solver.name, config, outcome.fault)
    search.times[config] = outcome.seconds
    if outcome.seconds < contestant.best.time_ms / 1e3:
        # A lucky run must not win: the two meet again, back to back.
        held, challenged = trial.measure(incumbent).seconds, trial.measure(candidate).seconds
        if challenged < held:
            contestant.best = candidate.timing((challenged + outcome.seconds) / 2)
    return True
