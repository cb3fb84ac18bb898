"""Max pooling with a gradient. It saves one byte for each result, where PyTorch saves eight and the input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from miopy.dispatch.arrays.backend import ArrayBackend
from miopy.solvers.generic import pooling
from miopy.solvers.generic.pooling import Images, Window
from miopy.torch import compat, settings
from miopy.torch.fusion.norm_launches import dense, dense_form, launches


class MaxPooling:
    """For one form of input, with the channels last. A *winner* is the number of the tap that a result came from."""

    def __init__(self, backend: ArrayBackend, window: Window, images: Images, x: Tensor, shape: torch.Size) -> None:
        self._backend, self._window, self._shape = backend, window, x.shape
        device, sides = backend.engine.device, (shape[2], shape[3])
        self._plans = (
            pooling.over_windows(images, window, sides, device, keeps_winners=True),
            pooling.max_gradient(images, window, sides, device),
        )
        results = {"y": dense_form(shape, x.dtype, True), "winners": dense_form(shape, torch.uint8, True)}
        self.forward = launches(backend, self._plans[0], ["x"], results)
        self._backward = launches(
            backend, self._plans[1], ["dy", "winners"], {"dx": dense_form(x.shape, x.dtype, True)}
        )

    def __call__(self, x: Tensor) -> Any:
        return _apply(self, x)

    def gradient(self, dy: Tensor, winners: Tensor) -> Tensor:
        if settings.wants_gradient((dy,)) or not settings.is_unobserved((dy, winners)):
            return self._by_operators(dy, winners)
        return self._backward(dense(dy, True), dense(winners, True))[0]

    def is_trusted(self, x: Tensor, as_written: Callable[[Tensor], Tensor]) -> bool:
        @torch.no_grad()
        def is_right() -> bool:
            trial = torch.empty_like(x).normal_(generator=torch.Generator(x.device).manual_seed(0))
            y, winners = self.forward(trial)
            picked, ones = trial.flatten(2).gather(2, self._places(winners)).view(y.shape), torch.ones_like(y)
            gradients = self.gradient(ones, winners), self._by_operators(ones, winners)
            return torch.equal(y, as_written(trial)) and torch.equal(y, picked) and torch.equal(*gradients)

        plan = self._plans[0] + self._plans[1]
        return self._backend.engine.finder.vetting.accepts("the kernel for a max in training", plan, is_right)

    def _by_operators(self, dy: Tensor, winners: Tensor) -> Tensor:
        """For whatever differentiates or transforms the gradient."""
        batch, channels, height, width = self._shape
        zeros = torch.zeros(batch, channels, height * width, dtype=dy.dtype, device=dy.device)
        return zeros.scatter_add(2, self._places(winners), dy.reshape(batch, channels, -1)).view(self._shape)

    def _places(self, winners: Tensor) -> Tensor:
        """Within their planes."""
        window, taps = self._window, winners.long()
        top, left = (
            torch.arange(count, device=taps.device) * stride - padding
            for count, stride, padding in zip(taps.shape[2:], window.stride, window.padding, strict=True)
        )
        return ((top[:, None] + taps // window.taps[1]) * self._shape[3] + left + taps % window.taps[1]).flatten(2)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pool: MaxPooling, x: Tensor) -> Any:
        ctx.pool, (y, winners) = pool, pool.forward(x)
        ctx.save_for_backward(winners)
        return y

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> Any:
        return None, ctx.pool.gradient(*dy, *ctx.saved_tensors)


_apply = compat.bare_apply(_Function)
