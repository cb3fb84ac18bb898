"""torch.nn's six convolutions, run by miopy. Pickles of converted models name these classes."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from miopy.errors import BadParameterError
from miopy.torch import changes, packing, settings
from miopy.torch.cache import cache_of
from miopy.torch.functional import convolve


class Layer(nn.modules.conv._ConvNd):
    # The number of spatial axes, under a name that no subclass has taken.
    _miopy_rank: ClassVar[int]

    def train(self, mode: bool = True) -> Self:
        # Training may replay a CUDA graph, whose writes nobody is told of.
        if mode and not torch.compiler.is_compiling():
            changes.assume_changed(self._parameters.get("weight"))
        return super().train(mode)

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        """Behind `to` and its kin. The packed weights must not keep memory on a device that the layer has left."""
        before = self._devices_and_types()
        super()._apply(*arguments, **keywords)  # type: ignore[no-untyped-call]
        if self._devices_and_types() != before:
            cache_of(self).clear()
        return self

    def _devices_and_types(self) -> list[tuple[torch.device, torch.dtype]]:
        return [(parameter.device, parameter.dtype) for parameter in self.parameters()]

    def _inferred(self, input: Tensor, weight: Tensor, bias: Tensor | None, extra: Any = None) -> Tensor | None:
        if self.training or not settings.is_eager() or getattr(self, "_is_replica", False):
            return None
        if weight is not self._parameters.get("weight") or bias is not self._parameters.get("bias"):
            return None  # Computed anew for each call, as under weight norm.
        pack = packing.pack_for(self, input, packing.NO_EPILOGUE, extra)
        return None if pack is None else pack(input)


class Forward(Layer):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        result = self._inferred(input, weight, bias)
        if result is not None:
            return result
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            input, padding = nn.functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode), 0
        return convolve(self._miopy_rank, input, weight, bias, self.stride, padding, self.dilation, self.groups)


class Transposed(Layer):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros":
            raise BadParameterError(f"padding_mode is {self.padding_mode!r}; a transposed convolution takes 'zeros'")
        stock: Any = self
        extra = stock._output_padding(
            input, output_size, self.stride, self.padding, self.kernel_size, self._miopy_rank, self.dilation
        )
        weight, bias = self.weight, self.bias
        result = self._inferred(input, weight, bias, extra)
        if result is not None:
            return result
        return convolve(
            self._miopy_rank, input, weight, bias, self.stride, self.padding, self.dilation, self.groups, extra
        )


class Conv1d(Forward, nn.Conv1d):
    _miopy_rank = 1


class Conv2d(Forward, nn.Conv2d):
    _miopy_rank = 2


class Conv3d(Forward, nn.Conv3d):
    _miopy_rank = 3


class ConvTranspose1d(Transposed, nn.ConvTranspose1d):
    _miopy_rank = 1


class ConvTranspose2d(Transposed, nn.ConvTranspose2d):
    _miopy_rank = 2


class ConvTranspose3d(Transposed, nn.ConvTranspose3d):
    _miopy_rank = 3


REPLACEMENTS: dict[type[nn.Module], type[Layer]] = {
    nn.Conv1d: Conv1d,
    nn.Conv2d: Conv2d,
    nn.Conv3d: Conv3d,
    nn.ConvTranspose1d: ConvTranspose1d,
    nn.ConvTranspose2d: ConvTranspose2d,
    nn.ConvTranspose3d: ConvTranspose3d,
}
