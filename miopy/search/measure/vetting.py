"""On a kind of device that the kernels were never tested on, each must pass a trial before it serves a call."""

import hashlib
import warnings
from collections.abc import Callable

from miopy.errors import DeviceError, DeviceLimitError, MiopyWarning
from miopy.plan import Plan
from miopy.problem import ConvProblem
from miopy.runtime.compiler import Compiler
from miopy.search.candidates import Candidate
from miopy.search.measure.trial import Trial
from miopy.stats import Stats


class Vetting:
    """A pass is kept for later processes. A failure is not, since its cause may go away."""

    def __init__(self, compiler: Compiler, stats: Stats) -> None:
        self._compiler, self._stats = compiler, stats
        self._faults: dict[str, str | None] = {}
        self._warned: set[str] = set()

    def passes(self, problem: ConvProblem, candidate: Candidate) -> bool:
        """Warns of each solver's first failure."""
        if fault := self.fault(problem, candidate):
            self._warn_of(candidate.solver.name, f"for {problem}: {fault}")
        return not fault

    def accepts(self, name: str, plan: Plan, is_right: Callable[[], bool]) -> bool:
        """The same for kernels outside the solvers. `is_right` runs this plan's kernels on data of its own."""

        def trial() -> str | None:
            try:
                return None if is_right() else "its result is wrong"
            except DeviceLimitError as error:
                raise MemoryError from error
            except DeviceError as error:
                return str(error)

        if fault := self._verdict(name, plan, trial):
            self._warn_of(name, f"on this device: {fault}")
        return not fault

    def fault(self, problem: ConvProblem, candidate: Candidate) -> str | None:
        def trial() -> str | None:
            nbytes = sum(map(problem.bytes_of, (*problem.inputs, problem.result))) + candidate.plan.workspace_bytes
            runtime = self._compiler.runtime
            if 2 * nbytes > (runtime.free_bytes() or runtime.device.memory_bytes):
                raise MemoryError
            return Trial(problem, self._compiler, self._stats).verify(candidate)

        return self._verdict(problem, candidate.plan, trial) if problem.x_extents.outer else None

    def _verdict(self, subject: object, plan: Plan, trial: Callable[[], str | None]) -> str | None:
        """It holds for every plan with the same sources."""
        compiler = self._compiler
        if not compiler.runtime.device.is_untried:
            return None
        key = hashlib.sha256(repr([*dict.fromkeys(compiler.sources(plan))]).encode()).hexdigest()
        if key not in self._faults and not compiler.recalled(("vetted", key)):
            try:
                self._faults[key] = trial()
            except MemoryError:
                self._warn("", f"{subject} runs unverified on this untested device: there is no memory for a trial")
                return None
            if not self._faults[key]:
                compiler.note(("vetted", key), True)
        return self._faults.setdefault(key, None)

    def _warn_of(self, name: str, failure: str) -> None:
        self._warn(name, f"{name} is left out {failure}. `miopy check` writes a report for a bug")

    def _warn(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(text, MiopyWarning, stacklevel=3)
