"""Plans: what a solver wants run, as data."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

# Scratch buffers start on a boundary that every device accepts for a sub-buffer.
SCRATCH_ALIGNMENT = 4096
# A kernel is only promised 1 KiB of arguments.
_MOST_RUN_TIME_PHASES = 16


@dataclass(frozen=True)
class RunTime:
    """A size that reaches the kernel as an argument, so that launches differing in it share a binary."""

    value: int


@dataclass(frozen=True)
class PerPhase:
    """A size that differs between the stride phases of one launch."""

    values: tuple[int, ...]
    # Whether they reach the kernel as an argument, like `RunTime`.
    run_time: bool = False


Size = int | RunTime | PerPhase
# Pairs of a kernel's name and a size's.
SizeNames = Container[tuple[str, str]]


def values_of(size: Size) -> tuple[int, ...]:
    if isinstance(size, PerPhase):
        return size.values
    return (size.value if isinstance(size, RunTime) else size,)


def per_phase(values: list[int]) -> Size:
    return values[0] if len(set(values)) == 1 else PerPhase(tuple(values))


@dataclass(frozen=True)
class Launch:
    """One kernel over a one-dimensional grid. It takes its buffers, then `Sizes sizes`."""

    # The kernel function, and its template in miopy/kernels unless `source` gives one.
    kernel: str
    # Names of the problem's tensors or of the plan's scratch.
    buffers: tuple[str, ...]
    groups: int
    group_size: int
    # Macros that the kernel's structure depends on.
    constants: Mapping[str, int] = field(default_factory=dict)
    # Macros that work as well when read from `sizes` at run time.
    sizes: Mapping[str, Size] = field(default_factory=dict)
    # The template's variables.
    context: Mapping[str, Any] = field(default_factory=dict)
    source: str | None = None
    # Whether `index_t` has 64 bits.
    wide: bool = True
    # The cost model's estimate. A plan without one is never chosen untimed.
    seconds: float = math.inf
    # A cap on registers per work-item, where the compiler takes one.
    max_registers: int | None = None


@dataclass(frozen=True)
class Plan:
    """Launches that run in order, and the bytes of each scratch buffer that they name."""

    launches: tuple[Launch, ...] = ()
    scratch: Mapping[str, int] = field(default_factory=dict)
    # Launches that read only the weights and fill the `packed` buffers; they run first, or once for all calls.
    packing: tuple[Launch, ...] = ()
    packed: Mapping[str, int] = field(default_factory=dict)

    def __add__(self, later: "Plan") -> "Plan":
        scratch = {name: max(size, self.scratch.get(name, 0)) for name, size in later.scratch.items()}
        return Plan(
            self.launches + later.launches,
            {**self.scratch, **scratch},
            self.packing + later.packing,
            {**self.packed, **later.packed},
        )

    def packing_each_call(self) -> "Plan":
        return Plan(self.packing + self.launches, {**self.packed, **self.scratch})

    def with_run_time_sizes(self, only: SizeNames | None = None, tables: SizeNames = ()) -> "Plan":
        """The same plan on kernels that other batch sizes and extents can share.

        Sizes among `tables` arrive once per phase even where the phases agree, since for another shape they may not.
        """

        def generalised(launch: Launch, name: str, size: Size) -> Size:
            # Unless named, zeros and ones stay: they are what lets a compiler drop an axis or use a vector load.
            if size in (0, 1) if only is None else (launch.kernel, name) not in only:
                return size
            if isinstance(size, int) and (launch.kernel, name) in tables:
                phases = max(len(values_of(each)) for each in launch.sizes.values())
                size = PerPhase((size,) * phases) if 1 < phases <= _MOST_RUN_TIME_PHASES else size
            if isinstance(size, PerPhase):
                return replace(size, run_time=len(size.values) <= _MOST_RUN_TIME_PHASES)
            return RunTime(size) if isinstance(size, int) else size

        launches = (
            replace(each, sizes={name: generalised(each, name, size) for name, size in each.sizes.items()})
            for each in self.launches
        )
        return replace(self, launches=tuple(launches))

    @property
    def regions(self) -> dict[str, tuple[int, int]]:
        """Each scratch buffer's offset and size in the workspace."""
        regions, end = {}, 0
        for name, size in self.scratch.items():
            start = -(-end // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
            regions[name], end = (start, size), start + size
        return regions

    @property
    def workspace_bytes(self) -> int:
        return max((start + size for start, size in self.regions.values()), default=0)

    @property
    def seconds(self) -> float:
        return sum(launch.seconds for launch in self.launches)


def renamed(plan: Plan, old: str, new: str) -> Plan:
    """With another buffer in one's place."""
    launches, packing = (
        tuple(replace(each, buffers=tuple(new if name == old else name for name in each.buffers)) for each in steps)
        for steps in (plan.launches, plan.packing)
    )
    return replace(plan, launches=launches, packing=packing)
