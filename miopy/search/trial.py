"""Runs candidates on trial data: verifies first, then times the whole plan on the device."""

import math
import statistics
from dataclasses import dataclass

import numpy as np

from miopy.errors import DeviceError
from miopy.execution import Compiler, Executable
from miopy.problem import ConvProblem
from miopy.search.candidates import Candidate
from miopy.search.verification import TrialData
from miopy.stats import Stats

# How long one candidate is timed for, and the bounds on its runs.
_SECONDS = {"cpu": 0.03, "gpu": 0.002}
_LEAST_RUNS, _MOST_RUNS = 3, 20
# A run this long is its own measurement.
_LONG_SECONDS = 0.25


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

    def measure(self, candidate: Candidate, best_seconds: float = math.inf) -> Outcome:
        """A candidate far behind `best_seconds` is not timed closely."""
        self._stats.benchmarks += 1
        try:
            return self._measure(candidate, best_seconds)
        except DeviceError as error:
            return Outcome(fault=str(error))

    def _measure(self, candidate: Candidate, best_seconds: float) -> Outcome:
        problem, stream = self._problem, self._stream
        executable = Executable(candidate.plan, self._compiler)
        buffers = self._buffers | executable.pack(stream, self._buffers)

        def run() -> None:
            with stream.lock:
                executable.run(stream, buffers)

        stream.poison(buffers[problem.result], self._result.nbytes)
        if executable.workspace_bytes:
            stream.poison(stream.arena(executable.workspace_bytes).buffer, executable.workspace_bytes)
        (seconds,) = stream.time(run, 1)
        stream.download(buffers[problem.result], self._result)
        if fault := self._data.fault(self._result, candidate.solver.traits(problem)):
            return Outcome(fault=f"its result is wrong: {fault}")
        if seconds > _LONG_SECONDS:
            return Outcome(seconds)
        # The first run paid for cold caches and lazy loading.
        (seconds,) = stream.time(run, 1)
        if seconds > 3 * best_seconds + 1e-4:
            return Outcome(seconds)
        runs = round(_SECONDS[self._compiler.runtime.device.kind] / max(seconds, 1e-6))
        times = sorted(stream.time(run, min(max(runs, _LEAST_RUNS), _MOST_RUNS)))
        # Disturbances only ever add time, so the faster half tells the most.
        return Outcome(statistics.fmean(times[: (len(times) + 1) // 2]))
