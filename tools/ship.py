"""Renews the H100's shipped records from sweeps.

    python -m tools.ship > layers.jsonl
    python -m tools.sweep layers.jsonl sweep.jsonl --configs 20 --searches 0
    python -m tools.ship sweep.jsonl

Without a sweep it lists the records' problems, and the sweep then times each one's config as its first choice. Another
config takes its place if it is clearly faster and gave the right result. `--add` also ships problems that have none.
"""

import argparse
import json
from pathlib import Path

from miopy.db import shipped
from miopy.db.records import PerfRecord
from miopy.problem import ConvProblem
from miopy.search.candidates import candidate_of
from miopy.solvers import registry
from miopy.solvers.space import Config
from tools.fit import H100, layers_in

_FILE = Path(shipped.__file__).parent / "shipped" / "sm90-132.jsonl"
_GAIN = 1.03
# Of the largest element: a few units in the last place of a bfloat16.
_MOST_ERROR = 0.02


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweeps", type=Path, nargs="*")
    parser.add_argument("--add", action="store_true")
    settings = parser.parse_args()
    records = {each.problem: each for each in map(PerfRecord.model_validate_json, _FILE.read_text().splitlines())}
    if not settings.sweeps:
        for problem in records:
            print(json.dumps({"family": "shipped", "problem": problem.model_dump(exclude_defaults=True)}))
        return
    for layer in layers_in(settings.sweeps):
        problem, timings = ConvProblem(**layer["problem"]), layer["timings"]
        right = [each for each in timings if each["error"] < _MOST_ERROR]
        if not right or not (problem in records or settings.add):
            continue
        best = min(right, key=lambda each: each["seconds"])
        if problem not in records or best["seconds"] * _GAIN < timings[0]["seconds"]:
            candidate = candidate_of(registry.solver_named(best["solver"]), Config(best["config"]), problem, H100)
            timing = candidate.timing(best["seconds"])
            timing = timing.model_copy(update={"time_ms": round(timing.time_ms, 5)})
            records[problem] = PerfRecord.of(problem, H100, best=timing, trials=len(timings))
            print(f"{problem}: {timings[0]['seconds'] * 1e6:.1f} to {best['seconds'] * 1e6:.1f} µs")
    for problem, record in records.items():  # A plan's scratch can change while its config stays.
        plan = candidate_of(registry.solver_named(record.best.solver), Config(record.best.config), problem, H100).plan
        timing = record.best.model_copy(update={"workspace_bytes": plan.workspace_bytes})
        records[problem] = record.model_copy(update={"best": timing})
    _FILE.write_text("".join(f"{record.model_dump_json()}\n" for record in records.values()))


if __name__ == "__main__":
    main()
