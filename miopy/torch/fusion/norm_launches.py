"""Runs a plan that has several results, or that changes some of its tensors, as norms do in training."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from miopy.dispatch.arrays import openmp
from miopy.dispatch.arrays.backend import ArrayBackend
from miopy.dispatch.arrays.torch_cpu import as_numpy, empty_strided, refuse_if_freed
from miopy.plan import Plan
from miopy.runtime import environment
from miopy.runtime.executable import Executable
from miopy.runtime.generating import Writer
from miopy.runtime.opencl import OpenCLStream
from miopy.torch import compat
from miopy.torch.geometry import as_laid_out, dense_strides

# A result's shape, strides and type.
Form = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
# It takes dense tensors, and gives the results.
Launches = Callable[..., list[Tensor]]

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def dense(tensor: Tensor, channels_last: bool) -> Tensor:
    """Itself, if it is dense in that order."""
    if not channels_last:
        return tensor.contiguous()
    if tensor.dim() in _FORMATS:  # Their strides are the ones that PyTorch takes for channels last.
        return tensor.contiguous(memory_format=_FORMATS[tensor.dim()])
    moved = as_laid_out(tensor, True)
    return tensor if moved.is_contiguous() else moved.contiguous().movedim(-1, 1)


def dense_form(shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False) -> Form:
    """The sizes may be symbols."""
    return tuple(shape), dense_strides(shape, channels_last), dtype


def launches(
    backend: ArrayBackend, plan: Plan, names: Sequence[str], results: Mapping[str, Form], changed: Collection[str] = ()
) -> Launches:
    """The tensors that are `changed` must be such that one element is read at a time."""
    with backend.engine.runtime.beside_capture() if backend.is_capturing() else contextlib.nullcontext():
        executable = Executable(plan, backend.engine.compiler)
    make = _on_cuda if backend.engine.device.launcher == "cuda" else _through_opencl
    return make(backend, executable, names, results, changed)


def _on_cuda(
    backend: Any, executable: Executable, names: Sequence[str], results: Mapping[str, Form], changed: Collection[str]
) -> Launches:
    from miopy.dispatch.arrays.torch_cuda import keep_for_graphs
    from miopy.runtime.cuda_launcher import Place, write_launches

    def aligned(*tensors: Tensor) -> list[Tensor]:
        for each in tensors:
            refuse_if_freed(each)
        with torch.cuda.device(runtime.index):
            pairs = zip(names, tensors, strict=True)
            return run(
                *(each.clone() if each.data_ptr() % 16 and name not in changed else each for name, each in pairs)
            )

    runtime, code = backend.engine.runtime, Writer(names)
    code.add(*(f"at_{name} = {name}.data_ptr()" for name in names))
    faults = [f"not at_{name}" for name in names] + [f"{code.call(compat.cuda_device)} != {runtime.index}"]
    faults.append(f"({' | '.join(f'at_{name}' for name in names if name not in changed)}) & 15")
    code.add(
        f"if {' or '.join(faults)}: return {code.call(aligned, *names)}",
        # The default stream cannot be captured.
        f"if (stream := {code.call(compat.cuda_stream, str(runtime.index))}) and {code.call(compat.is_capturing)}:",
        f"    {code.call(keep_for_graphs, code.constant(executable))}",
    )
    for name, form in {**results, "scratch": ((executable.workspace_bytes,), (1,), torch.uint8)}.items():
        code.add(f"at_{name} = ({name} := {code.call(compat.empty_on_cuda, *map(code.constant, form))}).data_ptr()")
    places: dict[str, Place] = {name: (f"at_{name}", 0) for name in (*names, *results)}
    places |= {name: ("at_scratch", offset) for name, (offset, _) in executable.regions.items()}
    write_launches(code, runtime, [(executable, places)])
    code.add(f"return [{', '.join(results)}]")
    run: Launches = code.function()
    return run


def _through_opencl(
    backend: Any, executable: Executable, names: Sequence[str], results: Mapping[str, Form], changed: Collection[str]
) -> Launches:
    stream, is_cpu = backend.stream, backend.engine.device.is_cpu
    assert isinstance(stream, OpenCLStream)
    place = stream.share if is_cpu else stream.upload

    def run(*tensors: Tensor) -> list[Tensor]:
        environment.refuse_if_forked()
        made = [empty_strided(*form) for form in results.values()]
        memory = {name: _bytes_of(each) for name, each in zip((*results, *names), (*made, *tensors), strict=True)}
        buffers = {name: place(each) for name, each in memory.items()}
        with openmp.workers_asleep() if is_cpu else contextlib.nullcontext():
            try:
                with stream.lock:
                    executable.run(stream, buffers)
                for name in (*results, *(each for each in names if each in changed)):
                    stream.download(buffers[name], memory[name])
            except BaseException:
                stream.finish()  # Even an interrupt must not free memory under a running kernel.
                raise
        return made

    return run


def _bytes_of(tensor: Tensor) -> np.ndarray:
    return as_numpy(tensor.detach().as_strided((tensor.numel(),), (1,))).view(np.uint8)
