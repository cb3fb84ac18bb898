"""Counters of the work that caches exist to save."""

from dataclasses import dataclass


@dataclass
class Stats:
    # Builds from source; loading a stored binary is not one.
    compiles: int = 0
    # Candidates run on trial data, to be verified and timed.
    benchmarks: int = 0
    find_db_hits: int = 0
    perf_db_hits: int = 0
