"""Max pooling in training as our operators. Inductor's gradient takes several times as long as its bytes need."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from miopy import dtypes
from miopy.solvers.generic.pooling import Images, Window
from miopy.torch.compiled.layouts import example_of
from miopy.torch.fusion import pooling_patterns
from miopy.torch.fusion.match import Match
from miopy.torch.fusion.norm_launches import dense, dense_form
from miopy.torch.fusion.pooling_gradients import MaxPooling
from miopy.torch.kernel_calls import TYPES
from miopy.torch.settings import backend_of
from miopy.torch.sites import Shortcut, Site


def pays(device: torch.device) -> bool:
    """Between its passes, a graph could not turn back to PyTorch's operators if a kernel failed its trial."""
    return device.type == "cuda" and not backend_of(torch.empty(0, device=device)).engine.device.is_untried


def matches(graph: fx.Graph, found: Sequence[Match]) -> list[Match]:
    def is_ours(match: Match) -> bool:
        y = example_of(match.result)
        is_image = y.requires_grad and y.dim() == 4 and y.dtype in TYPES
        return is_image and y.dtype == example_of(match.operands["x"]).dtype and pays(y.device)

    return [each for each in pooling_patterns.matches(graph, found) if each.fused.kind == "max" and is_ours(each)]


def call(window: Window, x: Tensor, as_written: Callable[..., Tensor]) -> Any:
    # Inductor drops the call that shows the sizes.
    sizes, numbers = as_written(x.detach()).shape[2:], [*window.taps, *window.stride, *window.padding]
    return _Training.apply(dense(x, True), sizes, numbers) if x.numel() > 0 else None  # type: ignore[no-untyped-call]


class _Training(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sizes: Sequence[int], numbers: list[int]) -> Any:
        y, winners = torch.ops.miopy.max_pool.default(x, sizes, numbers)
        ctx.sizes, ctx.numbers = x.shape[2:], numbers
        ctx.save_for_backward(winners)
        return y

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> Any:
        operator = torch.ops.miopy.max_pool_gradient.default
        return operator(dense(dy[0], True), *ctx.saved_tensors, ctx.sizes, ctx.numbers), None, None


class _Pool(Site):
    """From x, or from the result's gradient and the winners, to images of these sizes."""

    def __init__(self, sizes: tuple[int, ...], numbers: tuple[int, ...]) -> None:
        super().__init__()
        pairs: Any = [numbers[start : start + 2] for start in (0, 2, 4)]
        self._window, self._sizes = Window("max", *pairs), sizes

    def _checked(self, tensors: tuple[Any, ...]) -> tuple[Any, Shortcut | None]:
        given, is_gradient = tensors[0], len(tensors) > 1
        other = given.new_empty((*given.shape[:2], *self._sizes), device="meta")
        x, y = (other, given) if is_gradient else (given, other)
        images = Images(x.shape[0], x.shape[2], x.shape[3], x.shape[1], dtypes.dtype_name("x", x.dtype))
        pool = MaxPooling(backend_of(given), self._window, images, x, y.shape)
        shortcut: Shortcut = pool.gradient if is_gradient else lambda x: tuple(pool.forward(dense(x, True)))
        return shortcut(*tensors), shortcut


_pool_of = functools.lru_cache(maxsize=1024)(_Pool)


def _run(*given: Any) -> Any:
    *tensors, sizes, window = given
    return _pool_of(tuple(sizes), tuple(window)).run(*tensors)


def _resized(like: Tensor, sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
    return like.new_empty_strided(*dense_form((*like.shape[:2], *sizes), dtype, True)[:2], dtype=dtype)


_library = torch.library.Library("miopy", "FRAGMENT")  # type: ignore[no-untyped-call]
_FAKES: dict[str, Callable[..., Any]] = {
    "max_pool(Tensor x, SymInt[] sizes, int[] window) -> (Tensor, Tensor)": lambda x, sizes, _: (
        _resized(x, sizes, x.dtype),
        _resized(x, sizes, torch.uint8),
    ),
    "max_pool_gradient(Tensor dy, Tensor winners, SymInt[] sizes, int[] window) -> Tensor": (
        lambda dy, winners, sizes, _: _resized(dy, sizes, dy.dtype)
    ),
}
for _schema, _fake in _FAKES.items():
    _name = _library.define(_schema)  # type: ignore[no-untyped-call]
    _library.impl(_name, _run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"miopy::{_name}", _fake, lib=_library)
