"""A chain of steps on a CPU device: their launches are queued one behind the other, and the host waits once.

So the runtime's threads stay awake, and the host's own work, such as checking weights, overlaps with the kernels. A
value that only kernels read never becomes a tensor, and its memory serves again while it is still in a cache.
"""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from miopy.dispatch.arrays import openmp
from miopy.dispatch.arrays.host import allocate_result
from miopy.dispatch.prepared import PreparedCall
from miopy.runtime import environment
from miopy.runtime.interface import Buffer
from miopy.runtime.opencl import OpenCLStream, as_buffer
from miopy.torch import compat, host
from miopy.torch.live import Bound, getter
from miopy.torch.sites import Shortcut

# Past this much, memory that is of no more use is worth a wait, after which it can be freed.
_MOST_IDLE_BYTES = 48 << 20
# The operands that a plan lets its result take the place of.
_OVERWRITABLE = ("residual", "gated")


class _Step:
    """Values are numbered: the chain's inputs, then each step's result."""

    def __init__(self, bound: Bound, reads: Sequence[int], drops: Sequence[int], place: int) -> None:
        self.bound, self.read, self.drops, self.place = bound, getter(reads), set(drops), place


class _Queued(_Step):
    """One whose kernels read all its operands as they lie."""

    def __init__(self, bound: Bound, reads: Sequence[int], drops: Sequence[int], place: int) -> None:
        super().__init__(bound, reads, drops, place)
        self.ask, self.call = bound.binding.ask, bound.binding.call
        self.operands = {name: reads[at] for name, at in bound.operands.items() if isinstance(at, int)}
        spent = [value for name, value in self.operands.items() if name in _OVERWRITABLE and value in drops]
        self.may_overwrite = next((value for value in spent if reads.count(value) == 1), None)

    def current_call(self, tensor: Tensor) -> PreparedCall | None:
        if (ask := self.ask) is None:
            return self.call()
        call, is_settled = ask(tensor)
        if is_settled:
            self.call, self.ask = weakref.ref(call), None
        return call


class _Run:
    """One call of a chain. All that a queued kernel may touch is held until the next wait."""

    def __init__(self, stream: OpenCLStream, values: list[Any]) -> None:
        self.stream, self.values = stream, values
        self._buffers: dict[int, Buffer] = {}
        self._idle: list[Buffer] = []
        self._results: list[tuple[Buffer, np.ndarray]] = []
        self._held: list[Any] = []
        # While anything is queued.
        self._working: contextlib.ExitStack | None = None

    def queue(self, step: _Queued, is_tensor: bool) -> bool:
        values, known, is_current = self.values, self._buffers, step.bound.is_current
        call = step.current_call(values[0])
        if call is None or not (is_current is None or is_current(step.read(values))):
            return False
        buffers = call.resident.copy()
        for name, place in step.operands.items():
            if (buffer := known.get(place) or host.buffer_of(self.stream, values[place])) is None:
                return False
            buffers[name] = known[place] = buffer
        drops, residual = step.drops, step.may_overwrite
        if is_tensor:
            result = self._allocate(call)
            self._results.append(result)
            buffer, values[step.place] = result[0], host.tensor_of(result[1], step.bound.binding.channels_last)
        elif residual is not None and values[residual] is None:
            buffer, drops = known.pop(residual), drops - {residual}
        else:
            buffer = self._recycled(call.size * call.dtype.itemsize) or self._allocate(call)[0]
        buffers[call.result] = known[step.place] = buffer
        self._held.append(call)
        if self._working is None:
            self._working = contextlib.ExitStack()
            self._working.enter_context(openmp.workers_asleep())
        with self.stream.lock:
            call.executable.run(self.stream, buffers)
        self._drop(drops)
        return True

    def run_alone(self, step: _Step) -> bool:
        self.wait()
        self.values[step.place] = step.bound(*step.read(self.values))
        self._drop(step.drops)
        return self.values[step.place] is not None

    def wait(self) -> None:
        working, self._working = self._working, None
        if working is not None:
            with working:
                working.callback(self.stream.finish)
                for buffer, result in self._results:
                    self.stream.download(buffer, result)
        self._results, self._held = [], []

    def _drop(self, places: set[int]) -> None:
        for place in places:
            if self.values[place] is None:
                self._idle.append(self._buffers.pop(place))
            else:
                self._held += self.values[place], self._buffers.pop(place, None)
                self.values[place] = None

    def _recycled(self, nbytes: int) -> Buffer | None:
        """The queue's order lets a kernel write what those before it read."""
        for at in reversed(range(len(self._idle))):
            if nbytes <= self._idle[at].size <= 4 * nbytes:
                return self._idle.pop(at)
        return None

    def _allocate(self, call: PreparedCall) -> tuple[Buffer, np.ndarray]:
        if sum(each.size for each in self._idle) > _MOST_IDLE_BYTES:
            self.wait()
            self._idle.clear()
        result = allocate_result(call)
        return self.stream.share(as_buffer(result)), result


def joined(links: Sequence[Any], bounds: Sequence[Bound], outputs: Sequence[int], inputs: int) -> Shortcut:
    """Each link has the `reads` and `drops` of its step."""
    stream = bounds[0].binding.backend.stream
    assert isinstance(stream, OpenCLStream)
    results, blanks, tensor_places = getter(outputs), [None] * len(links), set(outputs)
    steps: list[_Step] = []
    for place, (link, each) in enumerate(zip(links, bounds, strict=True), inputs):
        if each.binding.backend.stream is stream and _can_queue(each, link.reads, inputs):
            steps.append(_Queued(each, link.reads, link.drops, place))
        else:
            steps.append(_Step(each, link.reads, link.drops, place))
            tensor_places.update(link.reads)

    def shortcut(*tensors: Tensor) -> Any:
        environment.refuse_if_forked()
        run, is_profiling = _Run(stream, [*tensors, *blanks]), compat.is_profiling()
        try:
            for step in steps:
                if type(step) is _Queued and not is_profiling:  # A profiler times each step on the host.
                    served = run.queue(step, step.place in tensor_places)
                else:
                    served = run.run_alone(step)
                if not served:
                    return None
        finally:
            run.wait()  # Even an interrupt must not free memory under a running kernel.
        return results(run.values)

    return shortcut


def _can_queue(bound: Bound, reads: Sequence[int], inputs: int) -> bool:
    """Not if the host must prepare an operand, or check weights that an earlier step makes."""
    places = bound.operands.values()
    packed = [value for at, value in enumerate(reads) if at not in places]
    return all(isinstance(each, int) for each in places) and all(value < inputs for value in packed)
