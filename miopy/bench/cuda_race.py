"""Device time on CUDA tensors: each entrant's ten calls, captured as a graph and replayed."""

import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from miopy.api.handle import Handle
from miopy.bench import torch_peers
from miopy.bench.entrants import OURS, Entrant, our_call
from miopy.bench.races import CALLS_PER_SAMPLE, WARMING_CALLS, Race
from miopy.dispatch.arrays.torch_cpu import as_numpy, as_tensor
from miopy.dtypes import FLOAT8
from miopy.problem import ConvProblem
from miopy.search.measure.verification import TrialData

_ROUNDS = 7
# cuDNN's search times each engine once, and can pick badly. Where it is far behind, it gets further tries.
_SUSPECT_RATIO = 2.5
SEARCHES = 3


class Graph:
    def __init__(self, run: Callable[[], Any]) -> None:
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(WARMING_CALLS):
                run()
            stream.synchronize()
            self._graph.capture_begin()
            try:
                # Each result is dropped at once, so that all the calls write the same memory.
                for _ in range(CALLS_PER_SAMPLE - 1):
                    run()
                self.result = run()
            finally:
                self._graph.capture_end()

    def seconds(self) -> float:
        """Per call. The first replay keeps the device busy while the timed one is queued."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        self._graph.replay()
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / CALLS_PER_SAMPLE


class Turns:
    """The use of the card. A race that has it to itself never waits."""

    def turn(self) -> AbstractContextManager[object]:
        return nullcontext()

    def search(self, problem: ConvProblem) -> AbstractContextManager[object]:
        """A turn in which the peer looks for its best kernel."""
        return self.turn()


def on_cuda(
    data: TrialData, handle: Handle, race: Race, turns: Turns | None = None, searches: int = SEARCHES, **options: Any
) -> None:
    """`options` go to miopy's call."""
    problem, turns = data.problem, turns or Turns()
    tensors = {name: as_tensor(array).cuda() for name, array in data.tensors.items()}
    entrants = [Entrant(OURS, our_call(problem, tensors, data.activation, handle, **options), as_numpy)]
    with turns.turn():
        # The graphs are captured on other data than they are checked on.
        changing = tensors[problem.operands[0]]
        real = changing.clone()
        rolled = real.view(torch.uint8).flatten().roll(real.itemsize)
        changing.view(torch.uint8).copy_(rolled.view(*real.shape[:-1], -1))
        del rolled
        entrants += torch_peers.entrants(problem, tensors) if searches else []
        graphs = {OURS: Graph(entrants[0].run)}
        suspect = _SUSPECT_RATIO * graphs[OURS].seconds()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=problem.math in ("tf32", "bf16")):
        for entrant in entrants[1:]:
            graphs[entrant.name] = _searched(entrant, problem, turns, searches, suspect)
    with turns.turn():
        changing.copy_(real)
        samples = [{name: graph.seconds() for name, graph in graphs.items()} for _ in range(_ROUNDS)]
    for entrant in entrants:
        race.seconds[entrant.name] = statistics.median(sample[entrant.name] for sample in samples)
        race.check(entrant, graphs[entrant.name].result, data)


def _searched(peer: Entrant, problem: ConvProblem, turns: Turns, most: int, suspect: float) -> Graph:
    def search() -> tuple[float, Graph]:
        with turns.search(problem):
            peer.run()
        with turns.turn():
            graph = Graph(peer.run)
            return graph.seconds(), graph

    best = search()
    for _ in range(most - 1):
        if best[0] > suspect:
            # PyTorch remembers cuDNN's choice per thread, so a new thread searches afresh.
            with ThreadPoolExecutor(1) as thread:
                best = min(best, thread.submit(search).result(), key=lambda each: each[0])
    return best[1]


def matrix_flops(dtype: str) -> float:
    """The tensor cores' ceiling: a large matrix product on random data, through PyTorch."""
    size = 8192
    a, b = (torch.randn(size, size, device="cuda").to(getattr(torch, dtype)) for _ in range(2))
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, True
    one = torch.ones((), device="cuda")
    try:
        if dtype == FLOAT8:
            return 2 * size**3 / Graph(lambda: torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16)).seconds()
        return 2 * size**3 / Graph(lambda: a @ b.T).seconds()
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before
