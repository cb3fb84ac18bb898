"""A layer's way when no gradient is wanted: weights folded and packed once, and the epilogue in the same kernel."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from miopy import calls
from miopy.activation import Activation
from miopy.convolution import Convolution
from miopy.engine import remember
from miopy.torch import changes, settings
from miopy.torch.cache import cache_of
from miopy.torch.functional import FLOATS
from miopy.torch.geometry import Geometry, as_laid_out, as_result, checked_geometry, is_channels_last

PLAIN_TENSORS = (Tensor, nn.Parameter)

_MOST_PACKS = 16
# Packing passes through the host. Weights that were new in this many calls in a row are not worth it.
_RESTLESS_CALLS = 3


class Slot(NamedTuple):
    """Where a module keeps a tensor, which may be replaced at any time."""

    tensors: Mapping[str, Any]
    name: str


@dataclass(frozen=True, eq=False)
class Epilogue:
    """What follows a convolution."""

    # A batch norm's mean, variance, weight and bias.
    norm: tuple[Slot | None, ...] = (None,) * 4
    eps: float = 0.0
    activation: Activation | None = None
    # A PReLU's weight, in place of `activation`.
    slopes: Slot | None = None

    @cached_property
    def key(self) -> Hashable:
        slots = (slot and (id(slot.tensors), slot.name) for slot in (*self.norm, self.slopes))
        return (*slots, self.eps, repr(self.activation))

    def tensors(self) -> list[Tensor | None]:
        return [slot and slot.tensors.get(slot.name) for slot in (*self.norm, self.slopes)]


NO_EPILOGUE = Epilogue()


def is_eager() -> bool:
    """False while PyTorch records or transforms calls. It must then see operators."""
    if torch.compiler.is_compiling() or torch._C._get_tracing_state() or settings.is_transformed():
        return False
    return not torch._C._len_torch_dispatch_stack() or get_proxy_mode() is None


def run(
    layer: Any, x: Tensor, epilogue: Epilogue, residual: Any = None, output_padding: tuple[int, ...] | None = None
) -> Tensor | None:
    """The layer and its epilogue as one call. None if this call needs the operators, or is for them to refuse."""
    weight = layer._parameters.get("weight")
    if layer.training or type(x) not in PLAIN_TENSORS or type(weight) not in PLAIN_TENSORS:
        return None
    dtype, tensors = settings.autocast_type(x), [weight, layer._parameters.get("bias"), *epilogue.tensors()]
    present = [tensor for tensor in tensors if tensor is not None]
    if dtype not in FLOATS or x.dim() != weight.dim() or x.device != weight.device or x.is_meta or not x.numel():
        return None
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in (x, residual, *present)):
        return None
    if any(type(tensor) not in PLAIN_TENSORS for tensor in present):
        return None

    last = is_channels_last(x, weight)
    output_padding = layer.output_padding if output_padding is None else output_padding
    key = (epilogue.key, dtype, last, tuple(output_padding), settings.current(dtype, x.is_cuda))
    geometry = (layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode)
    state = (geometry, settings.autocast_type(weight), *map(changes.state_of, present))
    packs = cache_of(layer)
    pack = packs.get(key)
    if pack is None or pack.state != state or not pack.is_packed:
        if not _can_fold(layer, dtype, epilogue, tensors):
            return None
        streak = 0 if pack is None or pack.state == state else pack.streak + 1
        pack = _Pack(layer, key, epilogue, tensors, state, streak)
        remember(packs, key, pack, _MOST_PACKS)
    elif pack.streak:
        pack.streak = 0

    if residual is not None:
        if type(residual) not in PLAIN_TENSORS or residual.shape != pack.result_shape(x.shape):
            return None
        if residual.dtype != dtype or residual.device != x.device:
            return None
        residual = as_laid_out(residual, last)
    return as_result(pack.call(as_laid_out(x if x.dtype == dtype else x.to(dtype), last), residual=residual), last)


def _can_fold(layer: Any, dtype: torch.dtype, epilogue: Epilogue, tensors: list[Any]) -> bool:
    """False where PyTorch would raise an error, or compute something else."""
    weight, bias, mean, variance, *_, slopes = tensors
    channels = weight.shape[1] * layer.groups if layer.transposed else weight.shape[0]
    if weight.dim() != layer._miopy_rank + 2 or "bias" not in layer._parameters:
        return False
    if any(each is not None and settings.autocast_type(each) != dtype for each in (weight, bias, slopes)):
        return False
    if (epilogue.norm[0] and (mean is None or variance is None)) or (epilogue.slopes and slopes is None):
        return False
    if slopes is not None and (slopes.shape not in ((1,), (channels,)) or bool(slopes.isnan().any())):
        return False
    return all(each is None or (each.shape, each.device) == ((channels,), weight.device) for each in tensors[1:-1])


class _Pack:
    """A layer's folded weights in one type and layout, as they were at `state`."""

    def __init__(
        self, layer: Any, key: Any, epilogue: Epilogue, tensors: list[Any], state: object, streak: int
    ) -> None:
        _, dtype, last, output_padding, (math, deterministic, handle) = key
        self.state, self.streak, self.is_packed = state, streak, streak < _RESTLESS_CALLS
        self._geometry, self._w_shape = _geometry_of(layer, tensors[0].shape, last), tensors[0].shape
        self._output_padding = output_padding if layer.transposed else None
        self._shapes: dict[torch.Size, tuple[int, ...]] = {}

        with torch.no_grad():
            weight, bias = _folded(layer, epilogue.eps, *tensors[:-1])
            weight = as_laid_out(weight, last).to(dtype, memory_format=torch.contiguous_format).contiguous()
        slopes = tensors[-1]
        options: dict[str, Any] = self._geometry.keywords() | {
            "activation": epilogue.activation if slopes is None else Activation("prelu", slope=slopes.detach().clone()),
            "padding_mode": layer.padding_mode,
            "math": math,
            "deterministic": deterministic,
            "handle": handle,
        }
        if layer.transposed:
            options["output_padding"] = output_padding
        self.call: Callable[..., Tensor]
        if self.is_packed:
            self.call = Convolution(weight, bias, transposed=layer.transposed, **options)
        else:
            function = calls.convolution_transpose if layer.transposed else calls.convolution_forward
            self.call = partial(function, w=weight, bias=bias, **options)

    def result_shape(self, x_shape: torch.Size) -> tuple[int, ...]:
        shape = self._shapes.get(x_shape)
        if shape is None:
            if self._output_padding is None:
                shape = self._geometry.forward_shape(x_shape, self._w_shape)
            else:
                shape = self._geometry.transposed_shape(x_shape, self._w_shape, self._output_padding)
            remember(self._shapes, x_shape, shape)
        return shape


def _geometry_of(layer: Any, w_shape: torch.Size, last: bool) -> Geometry:
    geometry = checked_geometry(
        layer._miopy_rank, w_shape, layer.stride, layer.padding, layer.dilation, layer.groups, last
    )
    if layer.padding_mode == "zeros":
        return geometry
    sides = layer._reversed_padding_repeated_twice
    return geometry._replace(
        padding=[sides[2 * axis + side] for axis in reversed(range(layer._miopy_rank)) for side in (0, 1)]
    )


def _folded(layer: Any, eps: float, *tensors: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Copies of the weight and bias, with a batch norm multiplied in. Copies, so that reading them is no change."""
    wide = torch.float64 if tensors[0] is not None and tensors[0].dtype == torch.float64 else torch.float32
    weight, bias, mean, variance, gain, shift = (None if each is None else each.to(wide, copy=True) for each in tensors)
    assert weight is not None
    if mean is None or variance is None:
        return weight, bias
    scale = (variance + eps).rsqrt() * (1 if gain is None else gain)
    bias = ((0 if bias is None else bias) - mean) * scale + (0 if shift is None else shift)
    cells = [1] * layer._miopy_rank
    if layer.transposed:
        by_group = torch.unflatten(weight, 0, (layer.groups, -1))
        return (by_group * scale.view(layer.groups, 1, -1, *cells)).flatten(0, 1), bias
    return weight * scale.view(-1, 1, *cells), bias
