"""A chain of steps on a CPU device: their launches are queued one behind the other, and the host waits once.

So the runtime's threads stay awake, and the host's own work, such as checking weights, overlaps with the kernels. A
value that only kernels read never becomes a tensor. It lies in a slot, which serves again while it is still in a cache.
"""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from miopy.dispatch.arrays import openmp
from miopy.dispatch.arrays.host import allocate
from miopy.dispatch.prepared import PreparedCall
from miopy.runtime import environment
from miopy.runtime.interface import Buffer
from miopy.runtime.opencl import OpenCLStream, as_buffer
from miopy.torch import compat, host
from miopy.torch.live import Bound, getter
from miopy.torch.sites import Shortcut

# The operands that a plan lets its result take the place of.
_OVERWRITABLE = ("residual", "gated")
_BYTE = np.dtype(np.uint8)


def can_queue(bound: Bound, reads: Sequence[int], inputs: int) -> bool:
    """Not if the host must prepare an operand, or check weights that the chain itself makes."""
    places = bound.operands.values()
    packed = [value for at, value in enumerate(reads) if at not in places]
    return all(isinstance(each, int) for each in places) and all(value < inputs for value in packed)


def joined(links: Sequence[Any], bounds: Sequence[Bound], outputs: Sequence[int], inputs: int) -> Shortcut:
    """Values are numbered: the inputs, then each step's result. A link has the `reads` and `drops` of its step."""
    stream = bounds[0].binding.backend.stream
    assert isinstance(stream, OpenCLStream)
    steps = [_Step(*each, place) for place, each in enumerate(zip(links, bounds, strict=True), inputs)]
    slot_of, slot_bytes = _slots(steps, outputs)
    checks = [(step.bound.is_current, step.read) for step in steps if step.bound.is_current is not None]
    blanks, results = [None] * len(steps), getter(outputs)

    def queue_all(
        values: list[Any], buffers: dict[int, Buffer], arrays: dict[int, np.ndarray], held: list[Any]
    ) -> bool:
        held += (slots := [stream.share(allocate((nbytes,), _BYTE, nbytes)) for nbytes in slot_bytes])
        for step in steps:
            call, place = step.current_call(values[0]), step.place
            if call is None:
                return False
            held.append(call)
            named = call.resident.copy()
            for name, at in step.operands.items():
                if (buffer := buffers.get(at) or host.buffer_of(stream, values[at])) is None:
                    return False
                named[name] = buffers[at] = buffer
            if place not in slot_of:
                arrays[place] = allocate(call.shape, call.dtype, step.nbytes)
                values[place] = host.tensor_of(arrays[place], step.bound.binding.channels_last)
            buffers[place] = slots[slot_of[place]] if place in slot_of else stream.share(as_buffer(arrays[place]))
            named[call.result] = buffers[place]
            with stream.lock:
                call.executable.run(stream, named)
        # The kernels run meanwhile. If a packed copy turns out stale, nobody sees what they made of it.
        return all(is_current(read(values)) for is_current, read in checks)

    def shortcut(*tensors: Tensor) -> Any:
        environment.refuse_if_forked()
        if compat.is_profiling():
            return _one_by_one(steps, [*tensors, *blanks], results)
        # All that a kernel may touch outlives the wait, even after an interrupt.
        values, buffers, arrays, held = [*tensors, *blanks], {}, {}, []  # type: ignore[var-annotated]
        with openmp.workers_asleep():
            try:
                if not queue_all(values, buffers, arrays, held):
                    return None
                for place, array in arrays.items():
                    stream.download(buffers[place], array)
            finally:
                stream.finish()
        return results(values)

    return shortcut


class _Step:
    def __init__(self, link: Any, bound: Bound, place: int) -> None:
        self.bound, self.read, self.drops, self.place = bound, getter(link.reads), set(link.drops), place
        self._ask, self._call, (shape, _, dtype) = bound.binding.ask, bound.binding.call, bound.binding.form
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.operands = {name: link.reads[at] for name, at in bound.operands.items() if isinstance(at, int)}
        spent = [value for name, value in self.operands.items() if name in _OVERWRITABLE and value in link.drops]
        self.overwritten = next((value for value in spent if link.reads.count(value) == 1), None)

    def current_call(self, tensor: Tensor) -> PreparedCall | None:
        if (ask := self._ask) is None:
            return self._call()
        call, is_settled = ask(tensor)
        if is_settled:
            self._call, self._ask = weakref.ref(call), None
        return call


def _slots(steps: Sequence[_Step], outputs: Sequence[int]) -> tuple[dict[int, int], list[int]]:
    """Which slot each inner value takes, and the slots' bytes. The queue's order lets a kernel write what those before
    it have read."""
    slot_of: dict[int, int] = {}
    sizes: list[int] = []
    free: list[int] = []
    for step in steps:
        freed = [slot_of[value] for value in step.drops if value in slot_of]
        if step.place not in outputs:
            if step.overwritten in slot_of:
                freed.remove(slot := slot_of[step.overwritten])
            elif free:
                # The one freed last that is large enough, or else the one that grows least.
                free.remove(slot := max(reversed(free), key=lambda each: min(sizes[each], step.nbytes)))
            else:
                slot = len(sizes)
                sizes.append(0)
            slot_of[step.place], sizes[slot] = slot, max(sizes[slot], step.nbytes)
        free += freed
    return slot_of, sizes


def _one_by_one(steps: Sequence[_Step], values: list[Any], results: Any) -> Any:
    """So that a profiler can time each step."""
    for step in steps:
        values[step.place] = step.bound(*step.read(values))
        if values[step.place] is None:
            return None
        for place in step.drops:
            values[place] = None
    return results(values)
