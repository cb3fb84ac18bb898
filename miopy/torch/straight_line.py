"""Makes one shortcut of several, as one generated function. On CUDA, launches in a row share their preparations."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from miopy.runtime.generating import Writer
from miopy.torch import compat
from miopy.torch.sites import Shortcut

# The variable that holds a tensor in the generated function.
Value = str
_INPUT = "given"


class Line(NamedTuple):
    work: "Shortcut | Launches | Checkpoint"
    reads: Sequence[Value | None]
    result: Value
    # What the profiler calls it.
    event: str = ""


class Checkpoint(NamedTuple):
    """After it, a refusal does not refuse the whole: `resume` gives the results, from the function's variables."""

    resume: Callable[[Mapping[Value, Any]], Any]


class Launches(ABC):
    """Work on a GPU, which writes its own statements."""

    # Of its result.
    nbytes: int

    @staticmethod
    @abstractmethod
    def write(code: Writer, lines: Sequence[Line], needed: Collection[Value | None], refusal: str) -> None:
        """For lines of this kind in a row. Only the results that are `needed` afterwards become tensors."""


# Launches in a row get all their memory at once. Beyond this much, the GPU is so far behind that the host has time.
_MOST_BYTES_AT_ONCE = 64 << 20
_FIRST_REVIEW = 64


class Recorder:
    def __init__(self, inputs: Collection[Value]) -> None:
        self.lines: list[Line] = []
        # Shortcuts whose `final` is still to come.
        self.awaited: list[Any] = []
        self._inputs = {*inputs, None}

    def __call__(self, work: Shortcut | Launches, *reads: Value | None, event: str = "") -> Any:
        """Stands for a call of a shortcut. If that refuses, so does the whole."""
        work = getattr(work, "alone", work)  # Of a shortcut that is kept in parts.
        if isinstance(work, StraightLine):
            return work.body(self, *reads)
        if (final := getattr(work, "final", work)) is None:
            self.awaited.append(work)
        elif final is not work:
            return self(final, *reads, event=event)
        self.lines.append(line := Line(work, reads, f"t{len(self.lines)}", event))
        return line.result

    def checkpoint(self, resume: Callable[[Mapping[Value, Any]], Any], *kept: Value) -> None:
        """For what must not run twice. Until the next checkpoint, the inputs and the `kept` values are there."""
        self.lines.append(Line(Checkpoint(resume), kept, f"t{len(self.lines)}"))

    def check(self, test: Shortcut, *reads: Value | None) -> None:
        """A call for its refusal alone. Where it can, it comes first, so as not to stand between launches."""
        self(test, *reads)
        if self._inputs.issuperset(reads) and any(isinstance(each.work, Launches) for each in self.lines):
            self.lines.insert(0, self.lines.pop())


class StraightLine:
    """A shortcut. Its `body` takes a Recorder and a value for each tensor. It gives a value, or a tuple with Nones too.

    The function is generated at the first call, and again once no better kernel can come for any of its parts.
    """

    def __init__(self, body: Callable[..., Any], is_profiled: bool = False) -> None:
        self.body, self._is_profiled, self._calls = body, is_profiled, 0
        self.final: Shortcut | None = None
        self._so_far: tuple[Shortcut, list[Any]] | None = None

    def __call__(self, *tensors: Any) -> Any:
        if self.final is not None:
            return self.final(*tensors)
        self._calls += 1
        # Some parts never become final, so the others are also taken up now and then.
        enough = any if self._calls >= _FIRST_REVIEW and self._calls.bit_count() == 1 else all
        if self._so_far is None or enough(each.final for each in self._so_far[1]):
            self._so_far = function, awaited = self._generated(len(tensors))
            self.final = None if awaited else function
        return self._so_far[0](*tensors)

    def _generated(self, count: int) -> tuple[Shortcut, list[Any]]:
        inputs = [f"{_INPUT}{place}" for place in range(count)]
        record, code = Recorder(inputs), Writer(inputs)
        results = self.body(record, *inputs)
        if not self._is_profiled and any(line.event for line in record.lines):
            profiled = code.call(StraightLine(self.body, is_profiled=True), *inputs)
            code.add(f"if {code.call(compat.is_profiling)}: return {profiled}")
        rows = [[line] for line in record.lines] if self._is_profiled else [*_rows(record.lines)]
        refusal, alive = "return None", set[Value]()
        for row, needed in zip(rows, _needed_after(rows, results), strict=True):
            work, reads, result, event = row[0]
            if isinstance(work, Checkpoint):
                refusal = f"return {code.call(work.resume, 'locals()')}"
            elif isinstance(work, Launches) and not (self._is_profiled and event):
                work.write(code, row, needed, refusal)
                alive.update(line.result for line in row if line.result in needed)
            else:
                called = code.call(_profiled(work, event) if self._is_profiled and event else work, *map(str, reads))
                code.add(f"if ({result} := {called}) is None: {refusal}")
                alive.add(result)
            if spent := alive - needed:
                code.add(f"del {', '.join(sorted(spent))}")
                alive -= spent
        listed = f"({''.join(f'{each}, ' for each in results)})" if isinstance(results, tuple) else results
        code.add(f"return {listed}")
        return code.function(), record.awaited


def of(work: Shortcut | Launches, event: str = "") -> StraightLine:
    return StraightLine(lambda record, *tensors: record(work, *tensors, event=event))


def _rows(lines: Sequence[Line]) -> Iterator[list[Line]]:
    """Launches in a row, and each other line alone."""
    row: list[Line] = []
    room = 0
    for line in lines:
        nbytes = line.work.nbytes if isinstance(line.work, Launches) else _MOST_BYTES_AT_ONCE + 1
        if row and nbytes > room:
            yield row
            row = []
        room = (room if row else _MOST_BYTES_AT_ONCE) - nbytes
        row.append(line)
    yield from [row] if row else []


def _needed_after(rows: Sequence[list[Line]], results: Any) -> list[set[Value | None]]:
    kept: set[Value | None] = set()
    by_checkpoints = [kept := {*row[0].reads} if isinstance(row[0].work, Checkpoint) else kept for row in rows]
    needed, found = {*results} if isinstance(results, tuple) else {results}, []
    for row, kept in zip(reversed(rows), reversed(by_checkpoints), strict=True):
        found.append(needed | kept)
        reads = (value for line in row for value in line.reads if value and not value.startswith(_INPUT))
        needed = needed.union(reads).difference(line.result for line in row)
    return found[::-1]


def _profiled(work: Shortcut | Launches, event: str) -> Shortcut:
    run = of(work)

    def shortcut(*tensors: Any) -> Any:
        with compat.profiler_event(event, tensors):
            return run(*tensors)

    return shortcut
