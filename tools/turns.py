"""Lets many processes race on one card, with one of them on it at a time."""

import contextlib
import fcntl
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from miopy.bench.cuda_race import Turns
from miopy.problem import ConvProblem
from miopy.solvers.common.cost import tensor_bytes
from tools import cudnn_gate

_HANG_SECONDS = 15
# A search that waits holds its workspace, which for a larger layer could leave the others' searches short of memory.
_MOST_WAITING_BYTES = 200 << 20


class SharedCard(Turns):
    def __init__(self, lock: Path) -> None:
        self._lock, self.held = lock, 0.0
        calls: list[None] = []
        with cudnn_gate.calling(lambda: calls.append(None)):
            _load_libraries()
        self._has_gate = bool(calls)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        with self._late_turn() as begin:
            begin()
            yield

    @contextlib.contextmanager
    def search(self, problem: ConvProblem) -> Iterator[None]:
        """A kernel of PyTorch's own runs once out of turn, which the medians of the others' rounds absorb."""
        is_large = tensor_bytes(problem) > _MOST_WAITING_BYTES
        with self._late_turn() as begin, cudnn_gate.calling(begin):
            if is_large or not self._has_gate:
                begin()
            yield

    @contextlib.contextmanager
    def _late_turn(self) -> Iterator[Callable[[], None]]:
        began: list[float] = []

        def begin() -> None:
            if not began:
                fcntl.flock(lock, fcntl.LOCK_EX)
                signal.alarm(_HANG_SECONDS)
                began.append(time.monotonic())

        with self._lock.open() as lock:
            try:
                yield begin
                torch.cuda.synchronize()
            finally:
                signal.alarm(0)
                self.held += sum(time.monotonic() - each for each in began)


def _load_libraries() -> None:
    """A first use takes seconds, and so comes while no one waits."""
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for groups in (1, 64):
            x, w = (torch.rand(64, size, 3, 3, device="cuda").half().requires_grad_() for size in (64, 64 // groups))
            y = torch.conv2d(x.contiguous(memory_format=torch.channels_last), w, padding=1, groups=groups)
            torch.autograd.backward(y, y.detach())
    (x.detach().view(torch.uint8).flatten().roll(2).float() - 1).abs().max().item()
