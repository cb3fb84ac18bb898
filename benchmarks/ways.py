"""Every way to run the libraries' own networks, stock PyTorch's and ours, for `models.py --networks`.

Compiling takes minutes, so the ways prepare in processes side by side. Once all are ready they are timed in turns.
"""

import argparse
import copy
import math
import multiprocessing
import statistics
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from networks import LIBRARY_NETWORKS
from steps import WARM_UP_CALLS, Step, errors, gradients, graphed, inference, network, turn

import miopy.torch
from miopy.torch.compiled.backend import backend

# The ways of one process share their kernels.
GROUPS = (("eager", "inductor"), ("converted", "frozen"), ("backend",))
WAYS = tuple(way for group in GROUPS for way in group)
STOCK_WAYS = GROUPS[0]


class Runner:
    """Some ways of one network. Every process draws the same weights and input."""

    def __init__(self, name: str, ways: list[str], device: str, cpu_batch: int) -> None:
        torch.manual_seed(0)
        self._case, self._on_cuda = LIBRARY_NETWORKS[name], device == "cuda"
        batch, *rest = self._case.shape
        self._x = torch.randn(batch if self._on_cuda else min(batch, cpu_batch), *rest, device=device)
        self._model = network(self._case.make, self._x)
        if self._case.channels_last:
            self._model.to(memory_format=torch.channels_last)
            self._x = self._x.contiguous(memory_format=torch.channels_last)
        self._steps = {way: self._prepared(way) for way in ways}
        torch.cuda.empty_cache()

    def _prepared(self, way: str) -> Step:
        torch.cuda.empty_cache()  # All the processes share the card.
        dtype, trains = torch.bfloat16 if self._on_cuda else torch.float32, self._case.trains
        model: Any = copy.deepcopy(self._model).train(trains).to(torch.float32 if trains else dtype)
        if way in ("converted", "frozen"):
            miopy.torch.convert(model, freeze=way == "frozen")
        elif way != "eager":
            model = torch.compile(model, backend=backend if way == "backend" else way, dynamic=False)
        step = (gradients if trains else inference)(model, self._x, dtype)
        with torch._inductor.config.patch(freezing=not trains):
            for _ in range(WARM_UP_CALLS):
                step()
        return step

    def exact(self) -> np.ndarray:
        make = gradients if self._case.trains else inference
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return make(copy.deepcopy(self._model), self._x, torch.float32)().cpu().numpy()

    def begin(self) -> tuple[dict[str, np.ndarray], dict[str, int]]:
        """On a quiet device: cuDNN's search, and the graphs. It gives each way's result, and its peak memory."""
        torch.backends.cudnn.benchmark = True
        torch.cuda.empty_cache()
        for step in [*self._steps.values()] * WARM_UP_CALLS:
            step()
        peaks = {way: _peak_bytes(step) for way, step in self._steps.items() if self._on_cuda}
        self._steps |= {f"{way} graphed": graphed(self._steps[way]) for way in peaks}
        return {way: step().float().cpu().numpy() for way, step in self._steps.items()}, peaks

    def round(self) -> dict[str, float]:
        wait = torch.cuda.synchronize if self._on_cuda else lambda: None
        return {way: turn(step, wait) for way, step in self._steps.items()}

    def profile(self, prefix: Path) -> None:
        for way in self._steps.keys() & WAYS:
            with torch.profiler.profile() as profiler:
                self._steps[way]().cpu()
            events = [each for each in profiler.events() if (each.device_type.name == "CUDA") is self._on_cuda]
            lines = [f"{each.time_range.elapsed_us():10.1f} µs  {each.name[:200]}\n" for each in events]
            prefix.with_name(f"{prefix.name}-{way}.txt").write_text("".join(lines))

    def release(self) -> None:
        self._steps.clear()
        torch.cuda.empty_cache()


def _peak_bytes(step: Step) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


_runner: Runner
# PyTorch remembers cuDNN's choices for each thread. Those made beside other processes must not be the ones timed.
_quiet_thread = ThreadPoolExecutor(1)


def _prepare(*arguments: Any) -> bool:
    global _runner
    with torch.autograd.set_multithreading_enabled(False):
        _runner = Runner(*arguments)
    return True


def _ask(method: str, *arguments: Any) -> Any:
    call = getattr(_runner, method)
    return _quiet_thread.submit(call, *arguments).result() if torch.cuda.is_initialized() else call(*arguments)


def _outcome(name: str, future: Future) -> Any:
    """None after a failure, which it prints."""
    if error := future.exception():
        print(f"{name}: {error.__cause__ or repr(error)}", flush=True)
        return None
    return future.result()


def _row(name: str, processes: list[ProcessPoolExecutor], options: argparse.Namespace) -> bool:
    """Prints one line of the table. False if any way of ours strays three times as far from float32 as stock's do."""

    def asked(*request: Any) -> list[Any]:
        return [process.submit(_ask, *request).result() for process in processes]

    def joined(parts: Any) -> dict[str, Any]:
        return {way: each for part in parts for way, each in part.items()}

    def sides(figures: dict[str, float]) -> list[list[float]]:
        found = [
            [each for way, each in figures.items() if way.startswith(STOCK_WAYS) is side] for side in (True, False)
        ]
        return [each or [math.nan] for each in found]

    def plain(figures: dict[str, float]) -> float:
        return figures.get("eager", math.nan) / figures.get("converted", math.nan)

    exact = torch.from_numpy(processes[0].submit(_ask, "exact").result())
    begun = [(process, _outcome(name, process.submit(_ask, "begin"))) for process in processes]
    is_whole, processes = all(each for _, each in begun), [process for process, each in begun if each]
    results, peaks = map(joined, zip(*(each for _, each in begun if each), strict=True))
    strays = dict(zip(results, errors([*map(torch.from_numpy, results.values())], exact), strict=True))
    samples = [joined(asked("round")) for _ in range(options.rounds)]
    times = {way: statistics.median(sample[way] for sample in samples) for way in results}
    (theirs, ours), (their_errors, our_errors) = sides(times), sides(strays)
    allowed = max(2e-2 if LIBRARY_NETWORKS[name].trains else 1e-4, 3 * max(their_errors))
    agrees = all(each <= allowed for each in our_errors)
    cells = [name, f"{plain(times):.2f}", f"{min(theirs) / min(ours):.2f}", f"{plain(peaks):.2f}"]
    cells += [f"{max(their_errors):.0e}", f"{np.max(our_errors):.0e}{'' if agrees else ' WRONG'}"]
    cells.append(", ".join(f"{way} {seconds * 1e3:.4g}" for way, seconds in times.items()))
    print(f"| {' | '.join(cells)} |", flush=True)
    if options.profile:
        options.profile.mkdir(parents=True, exist_ok=True)
        asked("profile", options.profile / name)
    return agrees and is_whole


def table(names: list[str], options: argparse.Namespace) -> bool:
    """False if a way fails or is wrong. The others are still timed."""
    context, started, is_right = multiprocessing.get_context("spawn"), [], True
    for name in names:
        wanted = [way for way in options.ways if not (way == "frozen" and LIBRARY_NETWORKS[name].trains)]
        for ways in filter(None, ([way for way in group if way in wanted] for group in GROUPS)):
            process = ProcessPoolExecutor(1, context)
            started.append((name, ways, process, process.submit(_prepare, name, ways, options.device, options.batch)))
    ready: dict[str, list[ProcessPoolExecutor]] = {}
    for name, ways, process, preparing in started:
        if _outcome(f"{name}, {' or '.join(ways)}", preparing):
            ready.setdefault(name, []).append(process)
        else:
            is_right = False
    print(f"| Network | Eager | Best | Stock's peak memory over ours | Stock's error | Ours | ms |\n{'|---' * 7}|")
    for name, processes in ready.items():
        try:
            is_right &= _row(name, processes, options)
        except Exception as error:
            print(f"{name}: {error.__cause__ or repr(error)}", flush=True)
            is_right = False
        for process in processes:
            process.submit(_ask, "release").exception()
    return is_right
