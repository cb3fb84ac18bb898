"""What a call takes from its surroundings: the handle, the math mode, and PyTorch's switches."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from miopy import arguments
from miopy.api.handle import Handle, resolved
from miopy.dispatch.arrays.backend import ArrayBackend
from miopy.problem import MATH_MODES
from miopy.torch import compat, observing

_handle: Handle | None = None
# Stands for the handle in guards, which must not keep it alive.
_handle_number = 0
_math: str | None = None


class Settings(NamedTuple):
    """As keywords of miopy's calls."""

    math: str
    deterministic: bool
    handle: Handle | None


def set_handle(handle: Handle | None) -> None:
    """Runs all of miopy.torch under this handle, in every thread. None goes back to the default handle.

    CPU tensors are sent to the handle's device, and their results come back. CUDA tensors stay on theirs.
    """
    global _handle, _handle_number
    _handle, _handle_number = None if handle is None else resolved(handle), _handle_number + 1


def set_math(math: str | None) -> AbstractContextManager[None]:
    """Sets `math` for all of miopy.torch, in every thread. As the subject of a `with`, it lasts until the block ends.

    None goes back to MIOPY_MATH, or without that to the default, which on CUDA follows cuDNN's switch for TF32.
    """
    global _math
    if torch.compiler.is_dynamo_compiling():  # A graph would put the change off until its end.
        torch._dynamo.graph_break()
    before, _math = _math, None if math is None else arguments.choice("math", math, MATH_MODES)
    return _Restoring(before)


class _Restoring(AbstractContextManager[None]):
    def __init__(self, math: str | None) -> None:
        self._math = math

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        set_math(self._math)


def chosen_math() -> str | None:
    return _math


def current(dtype: torch.dtype, is_cuda: bool, math: str | None = None) -> Settings:
    math = math or _math
    if math is None and (named := os.environ.get("MIOPY_MATH", "").strip()):
        math = arguments.choice("MIOPY_MATH", named, MATH_MODES)
    if math is None:
        math = "tf32" if is_cuda and dtype == torch.float32 and compat.cudnn_precision() == "tf32" else "default"
    return Settings(math, compat.wants_determinism() or compat.cudnn_wants_determinism(), _handle)


def backend_of(x: Tensor) -> ArrayBackend:
    return resolved(current(x.dtype, x.is_cuda).handle)._backend_of(x)


def guard_of(tensors: Sequence[Tensor]) -> Callable[[Sequence[Any]], bool]:
    """Tells whether others have the form of these, and every switch that bears on them stands as it does now."""
    alike, count, handle_number, math = compat.guard_of(tensors), len(tensors), _handle_number, _math
    has_gradients, ours, cudnns = torch.is_grad_enabled, compat.wants_determinism, compat.cudnn_wants_determinism
    had_gradients, was_deterministic, forward_mode = has_gradients(), ours() or cudnns(), compat.forward_mode
    # `alike` sees autocast go on or off, but not its type.
    switches: list[Callable[[], object]] = [
        partial(torch.get_autocast_dtype, kind) for kind in ("cuda", "cpu") if torch.is_autocast_enabled(kind)
    ]
    if any(each.is_cuda and each.dtype == torch.float32 for each in tensors):
        switches.append(compat.cudnn_precision)
    if tensors[0].is_cuda and torch.cuda.device_count() > 1:
        switches.append(compat.cuda_device)
    positions = [(switch, switch()) for switch in switches]

    def fits(others: Sequence[Any]) -> bool:
        if len(others) != count or not alike(*others):
            return False
        for switch, position in positions:
            if switch() != position:
                return False
        return (
            _handle_number == handle_number
            and _math == math
            and observing.observer is None
            and has_gradients() is had_gradients
            and (ours() or cudnns()) is was_deterministic
            and forward_mode["_current_level"] < 0
        )

    return fits


def autocast_type(tensor: Tensor) -> torch.dtype:
    """The type in which a convolution reads this operand."""
    if is_autocast(tensor) and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype("cuda" if tensor.is_cuda else "cpu")
    return tensor.dtype


def is_autocast(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled("cuda" if tensor.is_cuda else "cpu")


def is_unobserved(tensors: Iterable[Any]) -> bool:
    """Whether an operator's call on these would go straight to its kernel, with no tracer or mode to see it."""
    return compat.is_eager() and all(each is None or compat.is_ordinary(each) for each in tensors)


def wants_gradient(tensors: Iterable[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)
