"""Races many layers against cuDNN by the method of `miopy bench`, and times the rivals of each one's untimed choice.

    python -m tools.sweep layers.jsonl sweep.jsonl --configs 8 --rivals-below 0.9

Every core compiles and checks, and they take turns on the GPU. Each line of the output is one layer, whose first timing
is the untimed choice. That is checked against the float64 reference, and each rival's whole result against its result.
A candidate that hangs or faults costs only its layer. A line of the input may set any option for its own layer.
"""

import argparse
import json
import math
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tools import cudnn_gate

if __name__ == "__main__":
    cudnn_gate.install()

import torch

import miopy
from miopy.bench import cuda_race, races
from miopy.bench.entrants import OURS, our_call
from miopy.device import Device
from miopy.dispatch.arrays.torch_cpu import as_tensor
from miopy.problem import ConvProblem
from miopy.search import candidates
from miopy.search.candidates import DEFAULT_WORKSPACE_LIMIT, Candidate, FindResult
from miopy.search.measure.verification import TrialData
from miopy.solvers import registry
from miopy.solvers.space import Config
from tools.turns import SharedCard

# A solver is timed if its estimate is within this factor of the best.
_REACH = 3.0


def candidates_of(
    problem: ConvProblem, device: Device, first: Candidate, configs: int, solvers: int
) -> list[Candidate]:
    """The first choice, the next solvers' defaults, and configs that differ from the two likeliest in one way each."""
    defaults = [
        candidates.candidate_of(solver, solver.default_config(problem, device), problem, device)
        for solver in registry.applicable(problem, device)
    ]
    defaults.sort(key=lambda each: each.plan.seconds)
    found = [first, *(each for each in defaults[:solvers] if each.plan.seconds < _REACH * (first.plan.seconds + 2e-6))]
    for solver in dict.fromkeys(each.solver for each in found[:3] if hasattr(each.solver, "shortlist")):
        ranked = [config for _, config in sorted(solver.shortlist(problem, device), key=lambda each: each[0])]
        best_with = {(name, value): config for config in ranked[::-1] for name, value in config.items()}
        varied = sorted(set(best_with.values()), key=ranked.index)
        varied = varied[1 :: max(len(varied) // (configs + 2), 1)][:configs]
        found += [candidates.candidate_of(solver, config, problem, device) for config in varied]
    fitting = (each for each in found if candidates.fits(each.plan, device, DEFAULT_WORKSPACE_LIMIT))
    return list({(each.solver.name, each.config): each for each in fitting}.values())


class _Worker:
    def __init__(self, settings: argparse.Namespace) -> None:
        self._settings, self._handle = settings, miopy.Handle(find_mode="fast")
        self._engine = self._handle._current_cuda_engine(("torch",))
        self._card = SharedCard(settings.lock)

    def measure(self, layer: dict[str, Any]) -> dict[str, Any]:
        began, self._card.held = time.monotonic(), 0.0
        problem, settings = ConvProblem(**layer["problem"]), argparse.Namespace(**vars(self._settings) | layer)
        first = self._engine.finder.heuristics(problem, DEFAULT_WORKSPACE_LIMIT).first_choice()
        solver, data, race = self._compiled(first), TrialData(problem), races.Race()
        cuda_race.on_cuda(data, self._handle, race, self._card, settings.searches, solver=solver)
        if settings.queue:
            self._on_queue(data, race)
        peer = min((seconds for name, seconds in race.seconds.items() if not name.startswith(OURS)), default=None)
        timings = [_line(first, race.seconds[OURS], math.inf if OURS in race.faults else 0.0)]
        if (peer or 0) / race.seconds[OURS] < settings.rivals_below:
            rivals = candidates_of(problem, self._engine.device, first, settings.configs, settings.solvers)[1:]
            for name, config in layer.get("also", ()):
                named = registry.solver_named(name)
                rivals.append(candidates.candidate_of(named, Config(config), problem, self._engine.device))
            timings += self._timed(data, solver, rivals) if rivals and OURS not in race.faults else []
        torch.cuda.empty_cache()
        spent = {"seconds_spent": time.monotonic() - began, "seconds_on_card": self._card.held}
        measured = {"timings": timings, "peer_seconds": peer, "queue_seconds": race.seconds.get(races.QUEUE)}
        return layer | measured | {"faults": race.faults} | spent

    def _compiled(self, candidate: Candidate) -> FindResult:
        self._engine.compiled(candidate)
        return _forced(candidate)

    def _on_queue(self, data: TrialData, race: races.Race) -> None:
        engine = self._handle._engine
        engine.compiled(first := engine.finder.heuristics(data.problem, DEFAULT_WORKSPACE_LIMIT).first_choice())
        with self._card.turn():
            races.on_queue(data, self._handle, race, solver=_forced(first))

    def _timed(self, data: TrialData, first: FindResult, rivals: list[Candidate]) -> list[dict[str, Any]]:
        tensors = {name: as_tensor(array).cuda() for name, array in data.tensors.items()}
        first_run, *runs = (
            our_call(data.problem, tensors, data.activation, self._handle, solver=each)
            for each in (first, *map(self._compiled, rivals))
        )
        with self._card.turn():
            expected, lines = first_run().float(), []
            for rival, graph in zip(rivals, map(cuda_race.Graph, runs), strict=True):
                seconds = min(graph.seconds() for _ in range(3))
                error = (graph.result.float() - expected).abs().max() / expected.abs().max()
                lines.append(_line(rival, seconds, float(error)))
        return lines


def _forced(candidate: Candidate) -> FindResult:
    return FindResult(candidate.solver.name, candidate.config, 0.0, candidate.plan.workspace_bytes)


def _line(candidate: Candidate, seconds: float, error: float) -> dict[str, Any]:
    chosen = {"solver": candidate.solver.name, "config": dict(candidate.config), "origin": candidate.origin.name}
    planned = {"workspace_bytes": candidate.plan.workspace_bytes, "estimate": candidate.plan.seconds}
    return chosen | planned | {"seconds": seconds, "error": error}


def _work(settings: argparse.Namespace, layers: list[Any], taken: Any, running: Any) -> None:
    worker = _Worker(settings)
    while True:
        with taken.get_lock():
            running.value, taken.value = taken.value, taken.value + 1
        if running.value >= len(layers):
            return
        try:
            line = worker.measure(layers[running.value])
        except (miopy.MiopyError, torch.OutOfMemoryError) as error:
            print(f"{layers[running.value]}: {error}", file=sys.stderr)
            torch.cuda.synchronize()  # After a fault this ends the process, and a new one takes over.
            continue
        with settings.output.open("a") as output:
            output.write(json.dumps(line) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("layers", type=Path, help="lines with a problem each, as tools.layers writes them")
    parser.add_argument("output", type=Path)
    parser.add_argument("--configs", type=int, default=6, help="how many of each likely solver's are rivals")
    parser.add_argument("--solvers", type=int, default=4, help="how many solvers' defaults are rivals")
    parser.add_argument("--rivals-below", type=float, default=math.inf, help="time them only below this ratio")
    parser.add_argument("--searches", type=int, default=cuda_race.SEARCHES, help="cuDNN's at most; 0 leaves it out")
    parser.add_argument("--queue", action="store_true", help="time the OpenCL queue too")
    parser.add_argument("--seconds", type=float, default=3600)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    settings = parser.parse_args()
    layers = [json.loads(line) for line in settings.layers.read_text().splitlines()]
    context, deadline = multiprocessing.get_context("fork"), time.monotonic() + settings.seconds
    taken = context.Value("i", 0)

    def start() -> tuple[Any, Any]:
        running = context.Value("i", -1)
        (process := context.Process(target=_work, args=(settings, layers, taken, running), daemon=True)).start()
        return process, running

    with tempfile.NamedTemporaryFile() as lock:
        settings.lock, failures = Path(lock.name), 0
        workers = [start() for _ in range(settings.workers)]
        while any(each[0].is_alive() for each in workers) and time.monotonic() < deadline and failures < len(workers):
            time.sleep(0.2)
            for place, (process, running) in enumerate(workers):
                if process.exitcode:
                    print(f"ended with {process.exitcode} on line {running.value + 1}", file=sys.stderr)
                    workers[place], failures = start(), failures + 1
        for process, _ in workers:
            process.kill()
    print(f"began {min(taken.value, len(layers))} of {len(layers)} layers")


if __name__ == "__main__":
    main()
