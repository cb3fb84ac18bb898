"""What is known of a problem short of its own ranking, and the candidates that this suggests."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property

from miopy import layouts
from miopy.db import names, shipped
from miopy.db.database import Database
from miopy.db.records import AnyRecord, FindRecord, PerfRecord, Setting, Timing, printable
from miopy.device import Device
from miopy.problem import ConvProblem, extras_of
from miopy.search import candidates
from miopy.search.candidates import Candidate, Origin
from miopy.search.find import seeds
from miopy.solvers import registry
from miopy.solvers.base import Solver
from miopy.solvers.common.cost import activation_slots
from miopy.stats import Stats

# A ranking speaks for shapes up to this factor away; beyond it, the cost model knows better.
_REACH = 16.0


class Heuristics:
    """Reads each source once, and only when asked. Under deterministic=True there is the cost model alone."""

    def __init__(self, database: Database, device: Device, stats: Stats, problem: ConvProblem, limit: int) -> None:
        self._database, self._device, self._stats, self._problem, self._limit = database, device, stats, problem, limit
        # One choice is one hit, however many solvers' records it weighs.
        self._has_hit = False

    def first_choice(self) -> Candidate:
        """What to run without timing anything."""
        return self._leader or self.by_estimate(registry.applicable(self._problem, self._device))[0]

    @property
    def is_silent(self) -> bool:
        """Whether no record bears on the problem."""
        return not (self._records or self._shipped or self.nearest)

    def by_estimate(self, solvers: Iterable[Solver]) -> list[Candidate]:
        """The solvers that keep within the limit: a record's winner first, then in the cost model's order."""
        fitting = [each for each in map(self.untimed, solvers) if self._fits(each)]
        return sorted(fitting, key=lambda each: (each is not self._leader, each.plan.seconds))

    def untimed(self, solver: Solver) -> Candidate:
        """The solver with the best config known, else with its default shrunk towards the limit."""
        if self._leader is not None and self._leader.solver is solver:
            return self._leader
        return self._recorded(solver) or self.default(solver)

    def default(self, solver: Solver) -> Candidate:
        config = solver.default_config(self._problem, self._device)
        return candidates.within_limit(solver, config, self._problem, self._device, self._limit)

    def former_winners(self) -> list[Candidate]:
        """What won under another driver or solver version. It is worth a trial, and no more trust than that."""
        rankings = (each for each in self._records if isinstance(each, FindRecord))
        lines = (
            min(lines, key=lambda line: line.time_ms)
            for each in rankings
            if (lines := (*each.ranking, *each.former)) and not self._is_trusted(each)
        )
        return [found for line in lines if (found := self._candidate(line.solver, line.config, Origin.FORMER))]

    @cached_property
    def nearest(self) -> FindRecord | None:
        """The nearest ranking whose winner is still the solver that was timed."""
        found = () if self._problem.deterministic else self._database.nearest(self._problem, self._device, _REACH)
        return next((each for each in found if each.ranking and _is_current(each.ranking[0])), None)

    def has_neighbour_within(self, factor: float) -> bool:
        if self._leader is None or self.nearest is None or self._leader.solver.name != self.nearest.ranking[0].solver:
            return False
        return names.distance(names.sizes_of(self._problem), names.sizes_of(self.nearest.problem)) <= factor

    @cached_property
    def _leader(self) -> Candidate | None:
        """The winner by the user's tuning, else by a shipped record, else by the nearest ranking."""
        for line in (*self._tuned, *filter(None, [self._shipped])):
            if found := self._recorded(registry.solvers()[line.solver]):
                return found
        solver = registry.solvers()[self.nearest.ranking[0].solver] if self.nearest else None
        if solver is None or registry.refusal(solver, self._problem, self._device):
            return None
        found = self._recorded(solver) or self.default(solver)
        return replace(found, origin=Origin.NEAREST) if self._fits(found) else None

    def _recorded(self, solver: Solver) -> Candidate | None:
        # An untuned ranking holds default configs, and the default for this shape is the better one.
        near = self.nearest.ranking if self.nearest and self.nearest.tuned else ()
        sources: Mapping[Origin, Iterable[Setting]] = {
            Origin.TUNED: self._tuned,
            Origin.FORMER: seeds.settings_in(each for each in self._records if isinstance(each, PerfRecord)),
            Origin.SHIPPED: filter(None, [self._shipped]),
            Origin.NEAREST: near,
        }
        for origin, lines in sources.items():
            for line in lines:
                is_for_it = (line.solver, line.version) == (solver.name, solver.version)
                if is_for_it and (found := self._candidate(solver.name, line.config, origin)):
                    if origin is Origin.TUNED and not self._has_hit:
                        self._stats.perf_db_hits += 1
                        self._has_hit = True
                    return found
        return None

    def _candidate(self, name: str, values: Mapping[str, int], origin: Origin) -> Candidate | None:
        solver, problem, device = registry.solvers().get(name), self._problem, self._device
        if solver is None or registry.refusal(solver, problem, device):
            return None
        config = seeds.adapted(values, solver.space(problem, device))
        # A config that was tuned for this very problem holds as it stands, or not at all.
        if config is None or (origin is Origin.TUNED and config != values):
            return None
        found = replace(candidates.candidate_of(solver, config, problem, device), origin=origin)
        return found if self._fits(found) else None

    @cached_property
    def _records(self) -> list[AnyRecord]:
        return [] if self._problem.deterministic else self._database.records_of(self._problem, self._device)

    @cached_property
    def _tuned(self) -> list[Timing]:
        lines = (each.best for each in self._records if isinstance(each, PerfRecord) and self._is_trusted(each))
        return sorted(lines, key=lambda line: line.time_ms)

    @cached_property
    def _shipped(self) -> Timing | None:
        problem = self._problem
        line = (
            None
            if problem.deterministic or _has_costly_epilogue(problem)
            else shipped.best_known(problem, self._device)
        )
        return line if line and _is_current(line) else None

    def _is_trusted(self, record: FindRecord | PerfRecord) -> bool:
        return record.driver == printable(self._device.driver) and all(map(_is_current, record.lines))

    def _fits(self, candidate: Candidate) -> bool:
        return candidates.fits(candidate.plan, self._device, self._limit)


def _has_costly_epilogue(problem: ConvProblem) -> bool:
    """Whether it would change the winner. The shipped records were timed without any."""
    extras = extras_of(problem)
    if problem.groups == 1 and (extras.input_activation or extras.moments):
        return True
    return activation_slots(problem) > 8 or (problem.residual and not layouts.is_channels_last(problem.layout))


def _is_current(line: Setting) -> bool:
    solver = registry.solvers().get(line.solver)
    return solver is not None and solver.version == line.version
