"""One device in one context, with the caches that make a warm call cheap."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

from miopy.db.binaries import BinaryStore
from miopy.db.database import Database
from miopy.driver_lines.writing import log_command
from miopy.execution import Compiler, Executable
from miopy.plan import Launch, Plan
from miopy.problem import ConvProblem
from miopy.runtime.interface import Runtime
from miopy.search import policy
from miopy.search.candidates import check_fits
from miopy.search.finder import Finder
from miopy.stats import Stats

_MOST_CACHED = 1024


def remember(cache: dict[Any, Any], key: Hashable, value: Any, most: int = _MOST_CACHED) -> None:
    """Bounds a cache that warm calls read with a bare lookup, by dropping its oldest entry."""
    cache[key] = value
    if len(cache) > most:
        cache.pop(next(iter(cache)), None)


class Engine:
    def __init__(
        self, runtime: Runtime, database: Database, binaries: BinaryStore, stats: Stats, find_mode: str
    ) -> None:
        self.runtime, self.device, self.find_mode = runtime, runtime.device, find_mode
        self.compiler = Compiler(runtime, binaries, stats)
        self.finder = Finder(self.compiler, database, stats)
        # Held while choosing, so that two threads neither time the same problem nor disturb each other's timings.
        self.choosing = threading.RLock()
        # Prepared calls by their raw arguments.
        self.calls: dict[Hashable, Any] = {}
        self._executables: dict[Hashable, Executable] = {}

    def choice(self, problem: ConvProblem, solver: Any, limit: int) -> policy.Choice:
        log_command(problem)
        check_fits(problem, self.device)
        with self.choosing:
            if solver is None:
                return policy.choose(self.finder, problem, self.find_mode, limit)
            return policy.forced(self.finder, problem, solver, limit)

    def executable(self, problem: ConvProblem, solver: Any, limit: int) -> Executable:
        with self.choosing:
            key = (problem, solver, limit)
            if key not in self._executables:
                plan = self.choice(problem, solver, limit).candidate.plan
                remember(self._executables, key, Executable(plan, self.compiler))
            return self._executables[key]

    def utility(self, key: Hashable, launch: Callable[[], Launch]) -> Executable:
        """A single launch outside any solver, such as a copy; `launch` makes it on a miss."""
        found = self._executables.get(key)
        if found is None:
            found = Executable(Plan((launch(),)), self.compiler)
            with self.choosing:
                remember(self._executables, key, found)
        return found

    def forget_choices(self) -> None:
        """After a find or a tuning run, calls look at the databases again."""
        with self.choosing:
            self.calls.clear()
            self._executables.clear()
