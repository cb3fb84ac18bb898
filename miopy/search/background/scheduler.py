"""A thread that deals jobs to the workers.

A job is built, then staged, then raced. A race runs only while no other worker does anything and the caller is quiet:
it is idle, or it waits for the workers, or on a GPU it has paused to give them a turn. Any other race is thrown away.
"""

import contextlib
import logging
import os
import queue
import random
import threading
import time
from collections.abc import Callable
from typing import Any

from miopy.errors import MiopyError
from miopy.runtime.progress import waiting
from miopy.search.background import crew, jobs, turns
from miopy.search.background.crew import Slot
from miopy.search.background.jobs import Job, Report, Stage
from miopy.search.find.finder import Finder
from miopy.search.measure.workers.process import WorkerHungError, WorkerLostError

# No worker starts until the caller has met no new problem for this long, so that its first result comes first.
_HEAD_START_SECONDS, _LONGEST_HEAD_START_SECONDS = 0.3, 2.0
_LINGER_SECONDS, _HUNG_SECONDS = 2.0, 300.0
# How long the caller must have been idle for a race. On a CPU it doubles whenever the caller comes back too soon.
_IDLE_SECONDS = 1.0
_MOST_FAILURES = 3
# On a CPU a worker takes seconds from a busy caller. So the first waits until calls have lost, by their estimates,
# this share of the time or these seconds.
_WORTHWHILE_SHARE, _WORTHWHILE_SECONDS = 0.02, 1.0

_log = logging.getLogger("miopy")


class Scheduler:
    def __init__(self, finder: Finder, mode: str, on_better: Callable[[Job], None]) -> None:
        """`on_better` is called from the scheduler's thread when a race on a CPU has replaced a job's kernels."""
        self._finder, self._mode, self._on_better, self._process = finder, mode, on_better, os.getpid()
        # Once this is 0, no job is built any more.
        self.most_workers = 0 if mode == "frozen" else crew.most_workers(finder.device.is_cpu)
        # Callers write these two: when they last met a new problem, and last ran a call whose job is not done.
        self.last_news = self.last_use = 0.0
        # And the seconds that such calls have lost since there was last nothing to do.
        self.lost = 0.0
        self.turns = turns.Turns()
        self._pending: list[Job] = []
        self._replies: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
        self._crew = crew.Crew(finder, mode, self._replies)
        self._thread: threading.Thread | None = None
        self._changed = threading.Condition()
        self._waiters = self._failed_starts = 0
        self._first_submitted, self._patience = 0.0, _IDLE_SECONDS

    @property
    def pending(self) -> list[Job]:
        return self._pending.copy()

    def submit(self, job: Job) -> Job:
        with self._changed:
            # Ranks that share a home start at different jobs, and then find each other's binaries.
            last = len(self._pending)
            self._pending.insert(random.Random().randint(0, last) if crew.local_ranks() > 1 else last, job)
            if self._thread is None:
                self._first_submitted, self.lost = time.monotonic(), 0.0
                self._thread = threading.Thread(target=self._run, name="miopy scheduler", daemon=True)
                self._thread.start()
        return job

    def wait(self, shows_at_once: bool = False) -> None:
        """Until the jobs so far are done. The caller has left the device idle."""
        if not (awaited := self.pending):
            return

        def steps() -> tuple[float, float]:
            return sum(job.stage.value for job in awaited), Stage.DONE.value * len(awaited)

        with waiting(lambda: f"preparing {len(awaited)} convolutions", steps, shows_at_once), self._changed:
            self._waiters += 1
            try:
                self._wake()
                self._changed.wait_for(lambda: all(job.stage is Stage.DONE for job in awaited))
            finally:
                self._waiters -= 1

    def give_turn(self) -> None:
        """Holds the caller, whose work on the device is finished, while a race runs."""
        with self._changed:
            if self.turns.is_wanted:
                self.turns.begin()
                try:
                    self._wake()
                    self._changed.wait_for(lambda: not self.turns.is_given, turns.LONGEST_TURN_SECONDS)
                finally:
                    self.turns.end()

    def close(self) -> None:
        """Safe in a finaliser and at exit. It waits for nothing."""
        if os.getpid() == self._process:
            self.most_workers = 0
            for slot in self._crew.slots.copy():
                slot.worker.kill()

    def _wake(self) -> None:
        self._replies.put((None, None))

    def _run(self) -> None:
        activity, slots = turns.Activity(), self._crew.slots
        while True:
            before, worker, reply = time.monotonic(), None, None
            with contextlib.suppress(queue.Empty):
                worker, reply = self._replies.get(timeout=0.05 if slots else 0.1)
            self._crew.clock += min(time.monotonic() - before, 0.2)
            try:
                is_quiet = activity.idle_seconds() > self._patience or self._waiters > 0 or self.turns.is_given
                for slot in slots.copy():
                    slot.is_disturbed |= not is_quiet
                    if slot.worker is worker:
                        self._receive(slot, reply)
                    elif slot.doing not in (None, "staged") and self._crew.clock - slot.since > _HUNG_SECONDS:
                        self._receive(slot, WorkerHungError(f"it did not finish in {_HUNG_SECONDS:.0f} s"))
                self._deal(is_quiet)
                self._race(is_quiet)
            except Exception as error:  # Nobody may be left waiting for this thread.
                self._give_up(error)
            with self._changed:
                self._changed.notify_all()
                if not self._pending and not slots:
                    self._thread = None
                    return

    def _deal(self, is_quiet: bool) -> None:
        now, team, is_cpu = time.monotonic(), self._crew, self._finder.device.is_cpu
        # On a CPU, rivals would be compiled at the caller's cost. On a GPU a turn needs a caller who is still there.
        may_stage = is_quiet or (not is_cpu and now - self.last_use < 5 * _LINGER_SECONDS)
        if unwanted := [] if may_stage else team.doing("stage", "staged", "race"):
            self._patience *= 2 if is_cpu else 1
        taken = {slot.job for slot in team.slots}
        ready = [job for job in self.pending if job not in taken and (may_stage or job.stage is Stage.UNBUILT)]
        idle = [] if ready else [slot for slot in team.doing(None) if team.clock - slot.since > _LINGER_SECONDS]
        for slot in (*unwanted, *idle):
            team.dismiss(slot)
        if not self.most_workers or ((ready or team.slots) and not team.keep_within_memory()):
            self._give_up("the device has too little free memory")
            return
        left = [job for job in sorted(ready, key=lambda job: job.stage.value) if not self._assign(job)]
        competes = is_cpu and not is_quiet
        most = -(-self.most_workers // 2) if competes else self.most_workers
        if len(left) > len(team.doing("open")) and self._is_time_to_start(competes) and team.may_grow(most):
            team.start()
            self._wake()

    def _is_time_to_start(self, competes: bool) -> bool:
        now = time.monotonic()
        is_due = now > min(self.last_news + _HEAD_START_SECONDS, self._first_submitted + _LONGEST_HEAD_START_SECONDS)
        price = min(_WORTHWHILE_SHARE * (now - self._first_submitted), _WORTHWHILE_SECONDS)
        return self._waiters > 0 or (is_due and (not competes or self.lost >= price or bool(self._crew.slots)))

    def _assign(self, job: Job) -> bool:
        builds, free = job.stage is Stage.UNBUILT, self._crew.doing(None)
        # No work begins during a race. And the staged ones race before any other job is staged.
        if self.turns.is_given or self._crew.doing("race") or (not builds and self._is_round_closed):
            return False
        # A shape that has no kernel of its own comes before a race.
        free = free or (self._crew.doing("staged") if builds else [])
        if not free or not self._crew.has_room_for(job):
            return False
        self._crew.send(free[0], "share" if job.is_shared else "build" if builds else "stage", job)
        return True

    @property
    def _is_round_closed(self) -> bool:
        return bool(self._crew.doing("staged")) and not self._crew.doing("stage", "build", "share")

    def _race(self, is_quiet: bool) -> None:
        team, turn = self._crew, self.turns
        staged, is_clear = team.doing("staged"), len(team.doing(None, "staged")) == len(team.slots)
        if turn.is_given and not team.doing("race"):
            has_raced = any(slot.since == team.clock for slot in team.doing(None))
            if not (staged and is_clear) or (has_raced and turn.is_spent):
                turn.end()
                return
        if staged and is_clear and is_quiet and staged[0].job:
            team.send(staged[0], "race", staged[0].job)
        if not turn.is_given:
            is_due = turn.is_due and time.monotonic() > self.last_news + _LINGER_SECONDS
            turn.is_wanted = bool(staged) and is_clear and is_due and not (is_quiet or self._finder.device.is_cpu)

    def _receive(self, slot: Slot, reply: Any) -> None:
        method, job, seconds = slot.doing, slot.job, self._crew.clock - slot.since
        _log.debug("a worker took %.2f s to %s %s", seconds, method, job.problem if job else "the device")
        slot.doing, slot.since, slot.job = None, self._crew.clock, None
        if isinstance(reply, MiopyError):
            self._crew.dismiss(slot)
            self._fail(method, job, reply)
        elif job is None:
            self._failed_starts = 0
        else:
            self._finder.stats.compiles += reply.compiles
            self._finder.stats.benchmarks += reply.benchmarks
            job.warnings += reply.warnings
            if method == "stage" and not reply.is_final:
                slot.doing, slot.job = "staged", job
            elif method == "race" and slot.is_disturbed:
                self._fail(method, job, "the caller disturbed its timing")
            else:
                self._accept(job, reply)

    def _accept(self, job: Job, report: Report) -> None:
        jobs.keep(self._finder, job, self._mode, report)
        before = job.report
        is_same = before is not None and before.rendered == report.rendered
        job.report = before if is_same else report
        self._advance(job, Stage.DONE if report.is_final else Stage.UNTIMED)
        if before and not is_same and self._finder.device.is_cpu:
            self._on_better(job)

    def _fail(self, method: str | None, job: Job | None, reason: object) -> None:
        _log.info("a worker failed to %s %s: %s", method or "wait for", job.problem if job else "work", reason)
        self._failed_starts += method == "open"
        if self._failed_starts >= _MOST_FAILURES * self.most_workers:
            self._give_up(reason)
        elif job is not None:
            is_bad_luck = isinstance(reason, str | WorkerLostError) and not isinstance(reason, WorkerHungError)
            job.failures += 1 if is_bad_luck else _MOST_FAILURES
            if job.failures >= _MOST_FAILURES:
                if job.report is None:
                    _log.warning("%s stays on a slower kernel, since a worker failed: %s", job.problem, reason)
                self._advance(job, Stage.DONE)

    def _give_up(self, reason: object) -> None:
        if self.most_workers:
            _log.warning("calls will wait for their kernels, since no worker can run: %s", reason)
        self.most_workers = 0
        self.turns.end()
        for slot in self._crew.slots.copy():
            self._crew.dismiss(slot)
        for job in self.pending:
            self._advance(job, Stage.DONE)

    def _advance(self, job: Job, stage: Stage) -> None:
        with self._changed:
            job.stage = stage
            if stage is Stage.DONE and job in self._pending:
                self._pending.remove(job)
