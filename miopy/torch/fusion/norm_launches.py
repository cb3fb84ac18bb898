"""Runs a plan that has several results, or that changes some of its tensors, as norms do in training."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from miopy.api.handle import resolved
from miopy.dispatch.arrays import openmp
from miopy.dispatch.arrays.backend import ArrayBackend
from miopy.dispatch.arrays.torch_cpu import as_numpy, refuse_if_freed
from miopy.plan import Plan
from miopy.runtime import environment
from miopy.runtime.executable import Executable
from miopy.runtime.opencl import OpenCLStream
from miopy.torch import compat, settings
from miopy.torch.geometry import as_laid_out

# A result's shape, strides and type.
Form = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
# It takes dense tensors, and gives the results.
Launches = Callable[..., list[Tensor]]

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def backend_of(x: Tensor) -> ArrayBackend:
    return resolved(settings.current(x.dtype, x.is_cuda).handle)._backend_of(x)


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
    strides, step = [0] * len(shape), 1
    for axis in reversed((0, *range(2, len(shape)), 1) if channels_last else range(len(shape))):
        strides[axis], step = step, step * shape[axis]
    return tuple(shape), tuple(strides), dtype


def launches(
    backend: ArrayBackend, plan: Plan, names: Sequence[str], results: Mapping[str, Form], changed: Collection[str] = ()
) -> Launches:
    """The tensors that are `changed` must be such that one element is read at a time."""
    backend.refuse_if_capturing()
    executable = Executable(plan, backend.engine.compiler)
    make = _on_cuda if backend.engine.device.launcher == "cuda" else _through_opencl
    return make(backend, executable, names, results, changed)


def _on_cuda(
    backend: Any, executable: Executable, names: Sequence[str], results: Mapping[str, Form], changed: Collection[str]
) -> Launches:
    from miopy.dispatch.arrays.torch_cuda import keep_for_graphs
    from miopy.runtime.cuda_launcher import Operand, launcher

    operands = [*map(Operand, results), *(Operand(name, alignment=1 if name in changed else 16) for name in names)]
    launch, index = launcher(backend.engine.runtime, executable, operands, {}), backend.engine.runtime.index
    forms, scratch_form = [*results.values()], ((executable.workspace_bytes,), (1,), torch.uint8)
    empty, device, current_stream, address = (
        compat.empty_on_cuda,
        compat.cuda_device,
        compat.cuda_stream,
        Tensor.data_ptr,
    )

    def run(*tensors: Tensor) -> list[Tensor]:
        if device() != index:
            with torch.cuda.device(index):
                return run(*tensors)
        stream, made, scratch = current_stream(index), [empty(*form) for form in forms], empty(*scratch_form)
        if stream and compat.is_capturing():  # The default stream cannot be captured.
            keep_for_graphs(executable)
        if launch(stream, address(scratch), *map(address, made), *map(address, tensors)):
            return made
        for each in tensors:
            refuse_if_freed(each)
        return run(*(each if name in changed else each.clone() for name, each in zip(names, tensors, strict=True)))

    return run


def _through_opencl(
    backend: Any, executable: Executable, names: Sequence[str], results: Mapping[str, Form], changed: Collection[str]
) -> Launches:
    stream, is_cpu = backend.stream, backend.engine.device.is_cpu
    assert isinstance(stream, OpenCLStream)
    place = stream.share if is_cpu else stream.upload

    def run(*tensors: Tensor) -> list[Tensor]:
        environment.refuse_if_forked()
        made = [
            torch.empty_strided(shape, steps, dtype=dtype, device="cpu") for shape, steps, dtype in results.values()
        ]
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
