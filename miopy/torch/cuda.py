"""Shortcuts on CUDA tensors: allocate, fill the addresses in, and launch. Imported only once one is seen."""

import math
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from miopy.dispatch.arrays.backend import ArrayBackend
from miopy.dispatch.arrays.torch_cuda import keep_for_graphs
from miopy.dispatch.prepared import PreparedCall
from miopy.runtime.cuda import CudaRuntime
from miopy.runtime.cuda_launcher import Operand, Place, write_launches
from miopy.runtime.executable import Executable
from miopy.runtime.generating import Writer
from miopy.torch import compat, straight_line
from miopy.torch.arena import Arena
from miopy.torch.sites import Shortcut
from miopy.torch.straight_line import Launches, Line, Value

# A result's shape, strides and type.
Form = tuple[Sequence[int], Sequence[int], torch.dtype]


def shortcut(
    backend: ArrayBackend, call: PreparedCall, names: Sequence[str], offsets: Mapping[str, int], form: Form, event: str
) -> Shortcut:
    operands = [Operand(call.result), *(Operand(name, offsets.get(name, 0)) for name in names)]
    resident = {name: buffer.data_ptr() for name, buffer in call.resident.items()}
    return launching(backend, call, call.executable, operands, resident, form, event)


def launching(
    backend: ArrayBackend,
    owner: object,
    executable: Executable,
    operands: Sequence[Operand],
    fixed: Mapping[str, int],
    form: Form,
    event: str = "",
) -> Shortcut:
    """The first operand is the result. It serves for as long as `owner`, which holds the executable, lives."""
    runtime = backend.engine.runtime
    assert isinstance(runtime, CudaRuntime)
    return straight_line.of(_Run(runtime, owner, executable, operands, fixed, form), event)


class _Run(Launches):
    def __init__(
        self,
        runtime: CudaRuntime,
        owner: object,
        executable: Executable,
        operands: Sequence[Operand],
        fixed: Mapping[str, int],
        form: Form,
    ) -> None:
        self.runtime, self.owner, self.executable = runtime, weakref.ref(owner), weakref.ref(executable)
        self.result, self.operands, self.fixed = operands[0].buffer, operands[1:], fixed
        self.form, self.nbytes = (tuple(form[0]), tuple(form[1]), form[2]), math.prod(form[0]) * form[2].itemsize

    @staticmethod
    def write(code: Writer, lines: Sequence[Line], needed: Collection[Value | None], refusal: str) -> None:
        runs = [line.work for line in lines if isinstance(line.work, _Run)]
        executables = [executable for run in runs if (executable := run.executable())]
        if len(executables) < len(lines):
            code.add(refusal)
            return
        _write_checks(code, runs, refusal)
        places, arena_bytes, alignments = _placed(lines, runs, executables, needed)
        for tensor in alignments:
            code.add(f"at_{tensor} = {tensor}.data_ptr()")
        for alignment in sorted({*alignments.values()}):
            group = [f"at_{tensor}" for tensor, each in alignments.items() if each == alignment]
            code.add(f"if not ({' and '.join(group)}) or ({' | '.join(group)}) & {alignment - 1}: {refusal}")
        forms: dict[str, Any] = {line.result: run.form for line, run in zip(lines, runs, strict=True)}
        made = {tensor: form for tensor, form in forms.items() if tensor in needed}
        for tensor, form in (made | ({"arena": ((arena_bytes,), (1,), torch.uint8)} if arena_bytes else {})).items():
            allocation = code.call(compat.empty_on_cuda, *map(code.constant, form))
            code.add(f"at_{tensor} = ({tensor} := {allocation}).data_ptr()")
        write_launches(code, runs[0].runtime, [*zip(executables, places, strict=True)])
        code.add(*["del arena"] * bool(arena_bytes))


def _write_checks(code: Writer, runs: Sequence[_Run], refusal: str) -> None:
    """That the kernels still exist, and their device is the current one. It leaves that one's stream in `stream`."""
    owners, indices = [f"owner{place}" for place in range(len(runs))], sorted({run.runtime.index for run in runs})
    faults = [f"({name} := {code.call(run.owner)}) is None" for name, run in zip(owners, runs, strict=True)]
    faults += [f"{code.call(compat.cuda_device)} != {index}" for index in indices]
    code.add(
        f"if {' or '.join(faults)}: {refusal}",
        # The default stream cannot be captured.
        f"if (stream := {code.call(compat.cuda_stream, str(indices[0]))}) and {code.call(compat.is_capturing)}:",
        *(f"    {code.call(keep_for_graphs, name)}" for name in owners),
    )


def _placed(
    lines: Sequence[Line], runs: Sequence[_Run], executables: Sequence[Executable], needed: Collection[Value | None]
) -> tuple[list[dict[str, Place]], int, dict[str, int]]:
    """Where each run's buffers lie, the arena's size, and what must divide the address of each tensor from before."""
    arena, last_reader = Arena(), {value: line for line in lines for value in (line.result, *line.reads)}
    made: dict[Value | None, Place] = {}
    alignments: dict[str, int] = {}
    places = []
    for line, run, executable in zip(lines, runs, executables, strict=True):
        is_tensor, scratch = line.result in needed, arena.take(executable.workspace_bytes)
        made[line.result] = (f"at_{line.result}", 0) if is_tensor else ("at_arena", arena.take(run.nbytes))
        found: dict[str, Place] = {name: (None, address) for name, address in run.fixed.items()}
        found |= {name: ("at_arena", scratch + offset) for name, (offset, _) in executable.regions.items()}
        for operand, value in zip(run.operands, line.reads, strict=True):
            if value is not None and value not in made:
                alignments[value] = max(alignments.get(value, 1), operand.alignment)
            variable, offset = made.get(value, (f"at_{value}", 0))
            found[operand.buffer] = variable, offset + operand.offset
        places.append(found | {run.result: made[line.result]})
        inside = {each for each in (line.result, *line.reads) if each in made and each not in needed}
        spent = [made[each][1] for each in inside if last_reader[each] is line]
        arena.give_back(*spent, *[scratch] * bool(executable.workspace_bytes))
    return places, arena.nbytes, alignments
