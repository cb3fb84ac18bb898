"""Runs candidates on trial data: verifies first, then times the whole plan on the device."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from miopy.device import Device
from miopy.errors import DeviceError
from miopy.plan import Plan
from miopy.problem import ConvProblem, extras_of
from miopy.runtime.compiler import Compiler
from miopy.runtime.executable import Executable
from miopy.search.candidates import Candidate
from miopy.search.measure.verification import TrialData
from miopy.stats import Stats

# How long one candidate is timed for, and the bounds on its runs.
_SECONDS = {"cpu": 0.03, "gpu": 0.002}
_LEAST_RUNS, _MOST_RUNS = 3, {"cpu": 100, "gpu": 20}
# A run this long is its own measurement.
_LONG_SECONDS = 0.25
_MOST_ROUNDS = 6
# Past either, one trial would already stall a call.
_STALLING_SECONDS, _STALLING_BYTES = 1.0, 2**31


def would_stall(problem: ConvProblem, plan: Plan, device: Device) -> bool:
    nbytes = sum(map(problem.bytes_of, (*problem.operands, problem.result)))
    return plan.seconds > _STALLING_SECONDS or nbytes > min(device.memory_bytes / 8, _STALLING_BYTES)


@dataclass(frozen=True)
class Outcome:
    seconds: float = math.inf
    # Why the candidate must not be used.
    fault: str | None = None


class Trial:
    """One problem's data on the device, shared by all its candidates."""

    def __init__(self, problem: ConvProblem, compiler: Compiler, stats: Stats) -> None:
        self._problem, self._compiler, self._stats = problem, compiler, stats
        self._stream = compiler.runtime.timing_stream()
        self._data = TrialData(problem)
        self._buffers = {name: self._stream.upload(array) for name, array in self._data.tensors.items()}
        self._data.tensors.clear()
        self._result = np.empty(problem.shape_of(problem.result), self._data.result_dtype)
        self._buffers[problem.result] = self._stream.allocate(self._result.nbytes)
        self._moments = np.empty(problem.shape_of("moments"), np.float32) if extras_of(problem).moments else None
        if self._moments is not None:
            self._buffers["moments"] = self._stream.allocate(self._moments.nbytes)

    def measure(self, candidate: Candidate, best_seconds: float = math.inf) -> Outcome:
        """A candidate far behind `best_seconds` is not timed closely."""
        try:
            run, first = self._verified(candidate)
            if first.fault or first.seconds > _LONG_SECONDS:
                return first
            # The first run paid for cold caches and lazy loading.
            seconds = min(first.seconds, *self._stream.time(run, 1))
            if seconds > 3 * best_seconds + 1e-4:
                return Outcome(seconds)
            return Outcome(_typical(self._stream.time(run, max(self._runs(seconds, 1), _LEAST_RUNS))))
        except DeviceError as error:
            return Outcome(fault=str(error))

    def verify(self, candidate: Candidate) -> str | None:
        """Runs it once, and says what is wrong with it."""
        try:
            return self._verified(candidate)[1].fault
        except DeviceError as error:
            return str(error)

    def race(self, finalists: Sequence[Candidate], budget_seconds: float = 1.0) -> list[float]:
        """The seconds of verified candidates. They take turns, so that a disturbance falls on all alike."""
        deadline = time.perf_counter() + budget_seconds
        runs = [self._runner(Executable(each.plan, self._compiler)) for each in finalists]
        seconds = min(self._stream.time(run, 1)[0] for run in runs)
        # Below four, the CUDA launcher would time the host's pace.
        repeats = max(self._runs(seconds, 1 / _MOST_ROUNDS), 4 if seconds < 1e-3 else 1)
        samples: list[list[float]] = [[] for _ in runs]
        for turn in range(_MOST_ROUNDS):
            for place in range(len(runs))[:: -1 if turn % 2 else 1]:
                samples[place] += self._stream.time(runs[place], repeats)
            if turn and time.perf_counter() > deadline:
                break
        return [_typical(times) for times in samples]

    def _runs(self, seconds: float, share: float) -> int:
        kind = self._compiler.runtime.device.kind
        return min(round(share * _SECONDS[kind] / max(seconds, 1e-6)), _MOST_RUNS[kind])

    def _runner(self, executable: Executable) -> Callable[[], None]:
        stream = self._stream
        buffers = self._buffers | executable.pack(stream, self._buffers)

        def run() -> None:
            with stream.lock:
                executable.run(stream, buffers)

        return run

    def _verified(self, candidate: Candidate) -> tuple[Callable[[], None], Outcome]:
        self._stats.benchmarks += 1
        problem, stream = self._problem, self._stream
        executable, result = Executable(candidate.plan, self._compiler), self._buffers[problem.result]
        run = self._runner(executable)
        stream.poison(result, self._result.nbytes)
        if self._moments is not None:
            stream.poison(self._buffers["moments"], self._moments.nbytes)
        if executable.workspace_bytes:
            stream.poison(stream.arena(executable.workspace_bytes).buffer, executable.workspace_bytes)
        (seconds,) = stream.time(run, 1)
        stream.download(result, self._result)
        fault = self._data.fault(self._result, candidate.solver.traits(problem))
        if self._moments is not None and not fault:
            stream.download(self._buffers["moments"], self._moments)
            fault = self._data.moments_fault(self._result, self._moments)
        return run, Outcome(fault=f"its result is wrong: {fault}") if fault else Outcome(seconds)


def _typical(times: Sequence[float]) -> float:
    """Disturbances only ever add time, so the faster half tells the most."""
    return statistics.fmean(sorted(times)[: (len(times) + 1) // 2])
