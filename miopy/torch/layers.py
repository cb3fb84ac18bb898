"""torch.nn's six convolutions, run by miopy. Pickles of converted models name these classes."""

import copy
import marshal
import operator
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NoReturn, Self, TypeVar

import torch
from torch import Tensor, is_autocast_enabled, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter, functional

from miopy.activation import Activation
from miopy.dispatch.prepared import remember
from miopy.errors import BadParameterError
from miopy.torch import compat, routing
from miopy.torch.cache import ACTIVATED, FROZEN, ORIGINAL, cache_of, clear_cache
from miopy.torch.compat import is_any_function_mode
from miopy.torch.functional import convolve
from miopy.torch.fusion import call_sites
from miopy.torch.fusion.steps import Fused, Step
from miopy.torch.geometry import is_channels_last

Method = TypeVar("Method", bound=Callable[..., Any])
Function = Callable[[Tensor], Tensor]

# On a class that `convert` has made: what it was made from, first of all the class that it stands for.
MADE_FROM = "_miopy_made_from"
_MOST_STEPS = 8
_FORWARD = torch.ops.miopy.forward.default


def standing_in(method: Method) -> Method:
    """Marks a method that computes what the one which it overrides does, so that a trace follows that one."""
    setattr(method, ORIGINAL, True)
    return method


class Converted(nn.Module):
    """What converted layers and blocks share."""

    def train(self, mode: bool = True) -> Self:
        if mode and not torch.compiler.is_compiling() and FROZEN in self.__dict__:
            clear_cache(self)
        return super().train(mode)

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        """Behind `to` and its kin. Packed weights must not keep memory on a device that the module has left."""
        before = _devices_and_types(self)
        super()._apply(*arguments, **keywords)  # type: ignore[no-untyped-call]
        if _devices_and_types(self) != before:
            clear_cache(self)
        return self

    def __prepare_scriptable__(self) -> NoReturn:
        raise BadParameterError(
            "torch.jit.script cannot compile a converted model; call miopy.torch.revert(model) first"
        )


def _devices_and_types(module: nn.Module) -> list[tuple[torch.device, torch.dtype]]:
    return [(parameter.device, parameter.dtype) for parameter in module.parameters()]


def stock_class(converted: type) -> Any:
    """Any other class, such as one that a tool has since derived from ours, stands for itself."""
    members = vars(converted)
    return members[MADE_FROM][0] if MADE_FROM in members else members.get("_miopy_stock", converted)


class EqualToStock(type):
    """A converted class equals the one that it replaces, since tools such as torch.ao look modules up by class."""

    def __eq__(cls, other: object) -> bool:
        return cls is other or (isinstance(other, type) and stock_class(cls) is stock_class(other))

    def __ne__(cls, other: object) -> bool:
        return not cls == other

    def __hash__(cls) -> int:
        return type.__hash__(stock_class(cls))


class Layer(Converted, nn.modules.conv._ConvNd, metaclass=EqualToStock):
    # Under names that no subclass has taken: the number of spatial axes, and the class that it replaces.
    _miopy_rank: ClassVar[int]
    _miopy_stock: ClassVar[Any]
    _miopy_is_patched: ClassVar[Any]

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "_miopy_stock" in vars(cls):
            cls._miopy_is_patched = staticmethod(_patch_test(cls._miopy_stock, cls._miopy_rank))


def _patch_test(stock: type, rank: int) -> Callable[[], bool]:
    """Tells whether PyTorch's method or function has been replaced or overridden, as tools for seamless tiling do."""
    method, name = (
        ("forward", f"conv_transpose{rank}d")
        if issubclass(stock, nn.modules.conv._ConvTransposeNd)
        else ("_conv_forward", f"conv{rank}d")
    )
    own = getattr(stock, method) if compat.is_pytorchs_own(getattr(stock, method)) else None
    function = getattr(torch, name)

    def is_patched() -> bool:
        if getattr(stock, method) is not own or getattr(functional, name) is not function:
            return True
        return is_any_function_mode() and not torch.compiler.is_compiling() and routing.is_overridden()

    return is_patched


# A module's attributes are slow to read one by one.
_options_of = operator.itemgetter(
    "stride", "padding", "dilation", "groups", "padding_mode", "_reversed_padding_repeated_twice"
)


def _convolve(layer: Layer, input: Tensor, weight: Tensor, bias: Tensor | None, extra: Any) -> Any:
    attributes = layer.__dict__
    if torch.compiler.is_compiling() or attributes["training"] or "_is_replica" in attributes:
        return _as_written(_options(layer, extra), input, weight, bias)
    if torch.is_grad_enabled() and type(weight) is Parameter and weight.requires_grad:
        return _as_written(_options(layer, extra), input, weight, bias)
    run = _runner(layer, weight, bias, extra)
    return run(input, weight) if bias is None else run(input, weight, bias)


def _activated(
    layer: Layer, input: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, after: Function
) -> Any:
    """`after` is the activation as the caller wrote it."""
    run = _runner(layer, weight, bias, None, activation, after)
    return run(input, weight) if bias is None else run(input, weight, bias)


def _runner(
    layer: Layer,
    weight: Tensor,
    bias: Tensor | None,
    extra: Any,
    activation: Activation | None = None,
    after: Function | None = None,
) -> Callable[..., Any]:
    """For inference. It takes the input, the weights, and the bias if there is one."""
    attributes = layer.__dict__
    # Weights that are computed for each call, as under weight norm, come under no promise.
    is_frozen = (
        FROZEN in attributes and weight is (own := attributes["_parameters"]).get("weight") and bias is own.get("bias")
    )
    try:  # Unlike a tuple, these bytes tell 1 from 1.0 and from True.
        key = marshal.dumps((_options_of(attributes), extra, bias is None, is_frozen), 2), activation
    except (ValueError, KeyError):
        return _unfused(_options(layer, extra), after)
    if (run := (runners := cache_of(layer)).get(key)) is None:
        options, roles = copy.deepcopy(_options(layer, extra)), ("x", "w") if bias is None else ("x", "w", "bias")
        fused, ending = replace(Fused(*options), activation=activation), "the rest is not traced" if after else ""
        run = Step(fused, roles, _unfused(options, after), is_frozen, ending).run
        remember(runners, key, run, _MOST_STEPS)
    return run


def _unfused(options: tuple[Any, ...], after: Function | None) -> Callable[..., Tensor]:
    return partial(_as_written, options) if after is None else lambda *given: after(_as_written(options, *given))


def _options(layer: Layer, extra: Any) -> tuple[Any, ...]:
    """The first fields of a Fused."""
    mode = layer.padding_mode
    sides, padding = ((), layer.padding) if mode == "zeros" else (tuple(layer._reversed_padding_repeated_twice), 0)
    return layer._miopy_rank, layer.stride, padding, layer.dilation, layer.groups, extra, sides, mode


def _as_written(options: tuple[Any, ...], input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rank, stride, padding, dilation, groups, extra, sides, mode = options
    if mode != "zeros":
        input = functional.pad(input, sides, mode)
    return convolve(rank, input, weight, bias, stride, padding, dilation, groups, extra, True)


def _for_dynamo(layer: Layer, x: Tensor, w: Tensor, bias: Tensor | None) -> Any:
    """The usual call goes straight to its operator, since Dynamo checks all that it traced again before each call."""
    stride, padding, dilation, groups = layer.stride, layer.padding, layer.dilation, layer.groups
    if (
        layer.padding_mode == "zeros"
        and type(stride) is type(padding) is type(dilation) is tuple
        and all(type(each) is int and each >= 0 for each in (*stride, *padding, *dilation, groups))
        and 0 not in (*stride, *dilation, groups)
        and isinstance(x, Tensor)
        and all(type(each) is Parameter and each.device == x.device for each in (w, w if bias is None else bias))
        and x.dim() - 2 == w.dim() - 2 == len(stride) == len(padding) == len(dilation) == layer._miopy_rank
        and (x.is_cuda or x.is_cpu)
        and x.dtype == w.dtype == (w if bias is None else bias).dtype
        and x.dtype.is_floating_point
        and x.element_size() > 1
        and x.numel() != 0
        and not is_autocast_enabled(x.device.type)
    ):
        sides = [cells for cells in padding for _ in (0, 1)]
        last = is_channels_last(x, w)
        return _FORWARD(x, w, bias, [*stride], sides, [*dilation], groups, last)
    return _as_written(_options(layer, None), x, w, bias)


def _may_promise(layer: Layer) -> bool:
    return compat.is_eager() and not (layer.training or torch.is_grad_enabled() or "_is_replica" in layer.__dict__)


class Forward(Layer):
    @standing_in
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        if self._miopy_is_patched():
            return self._miopy_stock._conv_forward(self, input, weight, bias)
        if is_dynamo_compiling():
            return _for_dynamo(self, input, weight, bias)
        if (
            ACTIVATED in self.__dict__
            and _may_promise(self)
            and call_sites.awaits_activation(sys._getframe(1), self.__dict__[ACTIVATED])
        ):
            return call_sites.Promise(partial(_activated, self, input, weight, bias))
        return _convolve(self, input, weight, bias, None)


class Transposed(Layer):
    @standing_in
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Any:
        if self._miopy_is_patched():
            return self._miopy_stock.forward(self, input, *[output_size] * (output_size is not None))
        if self.padding_mode != "zeros":
            raise BadParameterError(f"padding_mode is {self.padding_mode!r}; a transposed convolution takes 'zeros'")
        stock: Any = self
        extra = stock._output_padding(
            input, output_size, self.stride, self.padding, self.kernel_size, self._miopy_rank, self.dilation
        )
        return _convolve(self, input, self.weight, self.bias, extra)


class Conv1d(Forward, nn.Conv1d):
    _miopy_rank, _miopy_stock = 1, nn.Conv1d


class Conv2d(Forward, nn.Conv2d):
    _miopy_rank, _miopy_stock = 2, nn.Conv2d


class Conv3d(Forward, nn.Conv3d):
    _miopy_rank, _miopy_stock = 3, nn.Conv3d


class ConvTranspose1d(Transposed, nn.ConvTranspose1d):
    _miopy_rank, _miopy_stock = 1, nn.ConvTranspose1d


class ConvTranspose2d(Transposed, nn.ConvTranspose2d):
    _miopy_rank, _miopy_stock = 2, nn.ConvTranspose2d


class ConvTranspose3d(Transposed, nn.ConvTranspose3d):
    _miopy_rank, _miopy_stock = 3, nn.ConvTranspose3d


REPLACEMENTS: dict[type[nn.Module], type[Layer]] = {
    ours._miopy_stock: ours for ours in (Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d)
}
