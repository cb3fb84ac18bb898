"""Serves the calls that would sooner not wait: on a universal kernel at first, and then on what the workers bring."""

import warnings
import weakref
from dataclasses import astuple
from typing import TYPE_CHECKING

from miopy.db import names
from miopy.dispatch.demand import Demand, Serving
from miopy.dispatch.prepared import remember
from miopy.errors import MiopyWarning
from miopy.kernels import Source, render
from miopy.plan import Plan
from miopy.problem import ConvProblem
from miopy.runtime.executable import Executable, Rendered
from miopy.search import candidates
from miopy.search.background import jobs
from miopy.search.background.jobs import Job, Report, Stage
from miopy.search.background.scheduler import Scheduler
from miopy.search.find import dynamic_shapes
from miopy.search.measure.trial import Trial
from miopy.solvers import registry, universal
from miopy.solvers.generic.direct_general import DirectGeneral
from miopy.solvers.space import Config
from miopy.stats import Stats

if TYPE_CHECKING:
    from miopy.dispatch.engine import Engine

# A family's shapes count as changing once there have been this many. Its workers get this many tries at shared kernels.
_CHANGING_SHAPES, _MOST_SHARED_JOBS = 6, 4
# What it costs to plan a shape on shared kernels.
_PLANNING_SECONDS = 0.01
# The share of its time that a universal kernel loses, and the host's time for a call that is not settled.
_UNIVERSAL_LOSS, _HOST_SECONDS = 0.6, 1e-5

_schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()


def await_workers() -> None:
    """Until no job is left on any device. The caller has left them all idle."""
    for scheduler in list(_schedulers):
        scheduler.wait(shows_at_once=True)


class Deferral:
    """Its methods are called with the engine's `choosing` held."""

    def __init__(self, engine: "Engine") -> None:
        self._engine, self._finder, calls = engine, engine.finder, engine.calls

        def on_better(job: Job) -> None:
            calls.forget(lambda _, call: call.is_deferred and call.problem == job.problem, only_settled=True)

        self.scheduler = Scheduler(engine.finder, engine.find_mode, on_better)
        _schedulers.add(self.scheduler)
        weakref.finalize(self, self.scheduler.close)
        self._jobs: dict[tuple[ConvProblem, int], Job] = {}
        self._shared_jobs: dict[str, list[Job]] = {}
        self._stand_ins: dict[tuple[ConvProblem, int, bool], Serving] = {}
        self._sources: dict[universal.Variant, Source] = {}
        self._verdicts: dict[universal.Variant, bool] = {}

    def is_open_to(self, problem: ConvProblem) -> bool:
        """Whether workers can prepare it. They know only the built-in solvers."""
        foreign = (each for each in registry.solvers().values() if not candidates.is_built_in(each))
        return bool(self.scheduler.most_workers and problem.x_extents.outer) and all(
            registry.refusal(each, problem, self._finder.device) for each in foreign
        )

    def serving(self, demand: Demand, is_warming_up: bool) -> Serving | None:
        """None if the caller is to get its kernels the usual way, which may well be at once."""
        problem, limit, finder = demand.problem, demand.limit, self._finder
        if (job := self._jobs.get((problem, limit))) is None:
            if not self.is_open_to(problem) or finder.database.pin(problem, finder.device):
                return None
            job = self._from_the_home(problem, limit)
        stage = job.stage if job else Stage.UNBUILT
        if job and job.report:
            return self.own(job)
        stand_in = self._stand_in(problem, limit)
        if stage is Stage.DONE:  # It failed, and might take this process down as it did the workers.
            return stand_in._replace(loss=None) if stand_in and self.scheduler.most_workers else None
        if stand_in is None:
            return None
        shapes = finder.shapes.meet(problem)
        shapes.met += demand.calls == 1
        if job is None and (
            is_warming_up or problem == shapes.first or demand.has_paid(shapes, not finder.device.is_cpu)
        ):
            job = self.job(problem, limit)
        assert stand_in.loss is not None
        is_worth_planning = shapes.met >= _CHANGING_SHAPES and demand.lost + stand_in.loss > _PLANNING_SECONDS
        return ((is_worth_planning and self._shared(problem, limit)) or stand_in)._replace(job=job, stage=stage)

    def rehearsal(self, problem: ConvProblem, limit: int) -> Serving | None:
        """For a result that is thrown away: workers compile what the caller will then choose from itself."""
        if not self.is_open_to(problem) or jobs.noted(self._finder, problem, self._engine.find_mode, limit):
            return None
        if stand_in := self._stand_in(problem, limit):
            self.job(problem, limit)
        return stand_in

    def job(self, problem: ConvProblem, limit: int) -> Job:
        if (problem, limit) not in self._jobs:
            remember(self._jobs, (problem, limit), self.scheduler.submit(Job(problem, limit)))
        return self._jobs[problem, limit]

    def own(self, job: Job) -> Serving:
        """What a job has brought so far. Only on a GPU must the call come back, for the race's turn or a capture."""
        engine, stage, report = self._engine, job.stage, job.report
        assert report and report.rendered
        while job.warnings:
            warnings.warn(job.warnings.pop(0), MiopyWarning, stacklevel=2)
        if (executable := engine.executables.get(report)) is None:
            for source, binary in report.binaries.items():
                engine.compiler.program(source, binary)
            executable = engine.executables.put(report, job.problem, Executable(report.rendered, engine.compiler))
        is_settled = stage is Stage.DONE or engine.device.is_cpu
        return Serving(executable, None if is_settled else 0.0, job, stage, is_deferred=True)

    def expect(self, problem: ConvProblem) -> None:
        """Compiles the universal kernel of such problems. This one alone needs no lock."""
        device, variant = self._finder.device, universal.variant_of(problem, self._finder.device)
        if variant and self.is_open_to(problem):
            self._engine.compiler.program(self._source(variant, universal.universal_plan(problem, device, variant, 0)))

    def forget(self) -> None:
        self._jobs.clear()

    def _stand_in(self, problem: ConvProblem, limit: int) -> Serving | None:
        """None if even compiling would be quicker."""
        compiler, device = self._engine.compiler, self._finder.device
        if (known := self._stand_ins.get((problem, limit, False))) is None:
            variant = universal.variant_of(problem, device)
            if (plan := universal.stand_in(problem, device, variant, limit)) is None:
                return None
            sources = self._sources_of(variant, plan) if variant else compiler.sources(plan)
            plain = candidates.Candidate(DirectGeneral(), Config(), plan)
            if not (self._is_right(variant) if variant else self._finder.vetting.passes(problem, plain)):
                return None
            loss = _UNIVERSAL_LOSS * plan.seconds + _HOST_SECONDS
            known = Serving(Executable(Rendered.of(plan, sources), compiler), loss, is_deferred=True)
            remember(self._stand_ins, (problem, limit, False), known, 512)
        return known

    def _sources_of(self, variant: universal.Variant, plan: Plan) -> list[Source]:
        """A problem's extras may put other launches around the universal ones."""
        kept = self._engine.compiler.kept_sources
        return [
            self._source(variant, Plan((each,))) if each.kernel.startswith("universal") else kept(Plan((each,)))[0]
            for each in plan.launches
        ]

    def _source(self, variant: universal.Variant, plan: Plan) -> Source:
        if variant not in self._sources:
            fields = self._engine.compiler.cached(
                variant, lambda: astuple(render(plan.launches[0], self._finder.device))
            )
            self._sources[variant] = Source(*fields)
        return self._sources[variant]

    def _is_right(self, variant: universal.Variant) -> bool:
        """A driver's compiler is trusted with a universal kernel only once that has given right results."""
        compiler, solver = self._engine.compiler, universal.Universal()

        def first_fault() -> str:
            for problem in universal.trial_problems(variant):
                candidate = candidates.candidate_of(solver, Config(), problem, self._finder.device)
                if fault := Trial(problem, compiler, Stats()).verify(candidate):
                    return fault
            return ""

        if variant not in self._verdicts:
            fault = "" if (is_known := compiler.recalled(("right", variant))) else first_fault()
            self._verdicts[variant] = not fault
            if fault:
                warnings.warn(f"the universal kernel is left out, so calls will wait: {fault}", MiopyWarning, 2)
            elif not is_known:
                compiler.note(("right", variant), True)
        return self._verdicts[variant]

    def _from_the_home(self, problem: ConvProblem, limit: int) -> Job | None:
        """Kernels that are chosen and compiled already."""
        finder, mode = self._finder, self._engine.find_mode
        report = jobs.noted(finder, problem, mode, limit)
        if report is None and (stored := finder.stored(problem, limit)):
            winner = stored.winner
            rendered = Rendered.of(winner.plan, finder.compiler.kept_sources(winner.plan), winner.solver.name)
            if not all(map(finder.compiler.has, rendered.sources)):
                return self.job(problem, limit)
            report = Report(rendered, is_final=True, revisions=finder.database.revisions(problem, finder.device))
            jobs.note(finder, problem, mode, limit, report)
        if report is None:
            return None
        finder.stats.find_db_hits += report.is_final and mode == "hybrid"
        job = Job(problem, limit, stage=Stage.DONE if report.is_final else Stage.UNTIMED, report=report)
        remember(self._jobs, (problem, limit), job if report.is_final else self.scheduler.submit(job))
        return job

    def _shared(self, problem: ConvProblem, limit: int) -> Serving | None:
        """Kernels with the channels and taps compiled in, as the plain calls use on changing shapes."""
        finder, family = self._finder, names.family_key(problem)
        if (known := self._stand_ins.get((problem, limit, True))) is not None:
            return known
        asked = self._shared_jobs.get(family, [])
        patterns = [pattern for job in asked if job.report for pattern in job.report.patterns]
        if candidate := dynamic_shapes.compiled(finder, patterns, problem, limit):
            executable = Executable(candidate.plan, finder.compiler, solver=candidate.solver.name)
            known = Serving.on_shared_kernels(executable)._replace(is_deferred=True)
            remember(self._stand_ins, (problem, limit, True), known, 512)
        elif len(asked) < _MOST_SHARED_JOBS and all(job.stage is Stage.DONE for job in asked):
            remember(self._shared_jobs, family, [*asked, self.scheduler.submit(Job(problem, limit, is_shared=True))])
        return known
