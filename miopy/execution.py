"""Compiles a plan once; binds buffers and launches on each call."""

import contextlib
import logging
import threading
from collections import OrderedDict
from collections.abc import Sequence

from miopy.db.binaries import BinaryStore, binary_key
from miopy.device import Device
from miopy.errors import BuildError
from miopy.kernels import Source, render, sizes_argument
from miopy.plan import Launch, Plan
from miopy.runtime.interface import Buffers, Invocation, Program, Runtime, Step, Stream, Workspace
from miopy.stats import Stats

_MOST_PROGRAMS = 512

_log = logging.getLogger("miopy")


def invocation_of(launch: Launch, device: Device) -> Invocation:
    return Invocation(render(launch, device), launch.buffers, launch.groups, launch.group_size, sizes_argument(launch))


class Compiler:
    """Programs from memory, else from the store of binaries, else from source."""

    def __init__(self, runtime: Runtime, binaries: BinaryStore, stats: Stats) -> None:
        self.runtime, self.binaries, self._stats = runtime, binaries, stats
        self._programs: OrderedDict[Source, Program] = OrderedDict()
        self._lock = threading.Lock()

    def steps(self, invocations: Sequence[Invocation]) -> list[Step]:
        return [self.runtime.step(self.program(each.source), each) for each in invocations if each.groups]

    def program(self, source: Source) -> Program:
        with self._lock:
            if source not in self._programs:
                self._programs[source] = self._load_or_build(source)
                if len(self._programs) > _MOST_PROGRAMS:
                    self._programs.popitem(last=False)
            self._programs.move_to_end(source)
            return self._programs[source]

    def _load_or_build(self, source: Source) -> Program:
        key = binary_key(source, self.runtime.device)
        if binary := self.binaries.get(key):
            with contextlib.suppress(BuildError):  # A binary that the driver refuses is a miss.
                return self.runtime.load(source, binary)
        _log.debug("compiling %s", source.kernel)
        program, binary = self.runtime.build(source)
        self._stats.compiles += 1
        self.binaries.put(key, binary)
        return program


class Executable:
    """A plan, ready to launch."""

    def __init__(self, plan: Plan, compiler: Compiler) -> None:
        device = compiler.runtime.device
        self.plan, self.workspace_bytes, self._regions = plan, plan.workspace_bytes, plan.regions
        # Equal for two plans exactly when they can share packed weights.
        self.packing = tuple(invocation_of(launch, device) for launch in plan.packing)
        self._packing_steps = compiler.steps(self.packing)
        self._steps = compiler.steps([invocation_of(launch, device) for launch in plan.launches])

    def pack(self, stream: Stream, buffers: Buffers) -> Buffers:
        """New buffers with the packed weights, complete on return, so that any stream may read them."""
        packed = {name: stream.allocate(nbytes) for name, nbytes in self.plan.packed.items()}
        if packed:
            with stream.lock:
                stream.run(self._packing_steps, buffers | packed)
            stream.finish()
        return packed

    def run(self, stream: Stream, buffers: Buffers, workspace: Workspace | None = None) -> None:
        """Queues the plan, and adds its scratch to `buffers`. The caller holds the stream's lock."""
        if self._regions:
            (workspace or stream.arena(self.workspace_bytes)).bind(self._regions, buffers)
        if self._steps:
            stream.run(self._steps, buffers)
