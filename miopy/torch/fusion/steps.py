"""A convolution and what it has taken over, as one call for inference."""

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from miopy.activation import Activation
from miopy.errors import NotFoundError
from miopy.torch import observing, settings
from miopy.torch.binding import Convolving
from miopy.torch.functional import FLOATS
from miopy.torch.fusion import upsampling, views
from miopy.torch.fusion.packing import Packs
from miopy.torch.geometry import Geometry, as_laid_out, checked_geometry, is_channels_last, per_axis
from miopy.torch.sites import Shortcut, Site

_NORM = ("mean", "variance", "gain", "shift")
# The roles that change from call to call even in a frozen model, or that are never packed.
PASSING = ("x", "residual", "addend", "slopes")
_TERMS = ("residual", "addend")


@dataclass(frozen=True)
class Fused:
    """All but the tensors. The first six are the arguments of torch.nn.functional, unchecked."""

    rank: int
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: Any = 1
    # Only a transposed convolution has one.
    output_padding: Any = None
    # A padding before it, as torch.nn.functional.pad takes one, in a mode by miopy's name.
    sides: tuple[int, ...] = ()
    padding_mode: str = "zeros"
    eps: float = 0.0
    activation: Activation | None = None
    # A linear layer on the channels of images, N x H x W x C, which is a 1x1 convolution.
    is_linear: bool = False
    # A linear layer's result has its channels moved back to the second axis, before any residual is added.
    gives_images: bool = False
    # The role "gain" with no batch norm is a layer scale. So many of its axes follow that of the channels.
    gain_axes: int | None = None
    # It comes before the padding and the upsampling.
    input_activation: Activation | None = None
    # What the sums are multiplied by, just before the activation.
    factor: float = 1.0
    # The factors of a nearest upsampling before it.
    upsampling: tuple[int, ...] = ()
    # That upsampling goes by way of float32.
    narrows: bool = False
    # It is the transposed convolution that such an upsampling and a convolution amount to.
    was_upsampling: bool = False
    # Its batch norm is spelled out in arithmetic, so wider statistics would widen the result.
    promotes: bool = False
    # On CUDA, PyTorch's norm before it would have put the channels first, where ours leaves them as they lie.
    follows_group_norm: bool = False
    # The residual or the addend is its sum's first term, so PyTorch's result lies as it does.
    residual_leads: bool = False
    # How the result lies, unless that follows the operands.
    channels_last: bool | None = None

    def lies_channels_last(self, x: Tensor, w: Tensor) -> bool:
        if self.channels_last is not None:
            return self.channels_last
        is_reordered = self.padding_mode == "circular" or (self.follows_group_norm and x.is_cuda)
        return self.is_linear or is_channels_last(w if is_reordered else x, w)

    def geometry(self, x: Tensor, w: Tensor) -> Geometry:
        last = self.lies_channels_last(x, w)
        geometry = checked_geometry(self.rank, w.shape, self.stride, self.padding, self.dilation, self.groups, last)
        for place, cells in enumerate(self.sides):
            geometry.padding[2 * (self.rank - 1 - place // 2) + place % 2] += cells
        return geometry

    @property
    def extra(self) -> tuple[int, ...] | None:
        given = self.output_padding
        return None if given is None else tuple(per_axis("output_padding", given, self.rank, 0))

    def result_shape(self, x: Tensor, w: Tensor) -> tuple[int, ...]:
        geometry, extra = self.geometry(x, w), self.extra
        if extra is not None:
            return geometry.transposed_shape(x.shape, w.shape, extra)
        factors = (1, 1, *(self.upsampling or [1] * self.rank))
        return geometry.forward_shape([size * factor for size, factor in zip(x.shape, factors, strict=True)], w.shape)

    def suits(self, given: Mapping[str, Tensor], dtype: torch.dtype) -> bool:
        """False where PyTorch would raise an error, broadcast or promote. The sizes may be symbols."""
        x, w = given["x"], given["w"]
        if dtype not in FLOATS or {x.dim(), w.dim()} != {self.rank + 2} or x.numel() == 0 or w.numel() == 0:
            return False
        if any(each.device != x.device for each in given.values()):
            return False
        if any(settings.autocast_type(given[role]) != dtype for role in given.keys() & {"w", "bias", "slopes"}):
            return False
        shape = self.result_shape(x, w)
        if any((tuple(given[role].shape), given[role].dtype) != (shape, dtype) for role in _TERMS if role in given):
            return False
        if self.narrows and x.dtype == torch.float64:
            return False
        if "slopes" in given and given["slopes"].shape not in ((1,), shape[1:2]):
            return False
        wide = torch.float32 if dtype.itemsize == 2 and not self.promotes else dtype
        if {given[role].dtype for role in _NORM if role in given} not in (set(), {dtype}, {wide}):
            return False
        vectors = [given[role] for role in given.keys() & {"bias", *_NORM}]
        return all(each.shape == shape[1:2] and each.is_contiguous() for each in vectors)

    def without_upsampling(self, x: Tensor, w: Tensor) -> "Fused":
        """A transposed convolution of x with summed taps, or where that will not do, a plain one of x upsampled."""
        geometry = self.geometry(x, w)
        plain = replace(self, upsampling=(), channels_last=geometry.channels_last)
        margins = [size - 1 - cells for size, cells in zip(w.shape[2:], geometry.padding[::2], strict=True)]
        is_dense = {*geometry.stride, *geometry.dilation} == {1} and w.shape[0] % geometry.groups == 0
        if not is_dense or min(margins) < 0 or geometry.padding[::2] != geometry.padding[1::2]:
            return plain
        transposed = replace(
            plain, stride=self.upsampling, padding=tuple(margins), output_padding=0, was_upsampling=True
        )
        return transposed if upsampling.pays(x, w) else plain

    def parts(self, roles: Sequence[str]) -> list[str]:
        """In words, what its kernel takes over."""
        activation = "prelu" if "slopes" in roles else self.activation and self.activation.name
        before = self.input_activation and f"{self.input_activation.name} before"
        found = {before or "": before, "upsampling": self.was_upsampling, "padding": self.sides}
        found |= {"batch norm": "mean" in roles, "scale": self.gain_axes is not None, "residual": "residual" in roles}
        found |= {"second residual": "addend" in roles, "factor": self.factor != 1, activation or "": activation}
        return [name for name, is_there in found.items() if is_there]


class Step(Site):
    """Its tensors have `roles`: "x" and "w", then any of "bias", a batch norm's four, "residual", "addend", "slopes".

    `as_written` takes the same tensors. It serves where they do not suit one kernel, and raises PyTorch's errors.
    Without it, the caller vouches for them. `ending` tells a report why the step takes over no more.
    """

    def __init__(
        self,
        fused: Fused,
        roles: Sequence[str],
        as_written: Callable[..., Any] | None,
        is_frozen: bool,
        ending: str = "",
        name: str = "",
    ) -> None:
        super().__init__()
        self._fused, self._roles, self._as_written, self._packs = fused, roles, as_written, Packs(is_frozen)
        self._is_frozen, self._ending, self._name = is_frozen, ending, name
        self._taps: dict[Hashable, Tensor] = {}

    def _checked(self, tensors: tuple[Any, ...]) -> tuple[Any, Shortcut | None]:
        fused, as_written = self._fused, self._as_written
        if as_written is not None:
            if any(each is None for each in tensors) or not settings.is_unobserved(tensors):
                return as_written(*tensors), None
            if refusal := self._refusal(tensors):
                if observing.observer and not fused.is_linear:
                    observing.observer.expect(tensors[1], (), refusal, False)
                return as_written(*tensors), as_written
        x, w = tensors[:2]
        view: Callable[..., tuple[Tensor, ...]] | None = self._viewed if views.differ(fused) else None
        dtype = x.dtype if as_written is None else settings.autocast_type(x)
        if fused.upsampling:
            fused = fused.without_upsampling(x, w)
            view = self._with_summed_taps(fused) if fused.extra else self._upsampled
        if observing.observer:
            parts = fused.parts(self._roles)
            observing.observer.expect(w, parts, self._ending, fused.is_linear, self._name)
        viewed = view(*tensors) if view else tensors
        activation = Activation("prelu", slope=0) if "slopes" in self._roles else fused.activation
        kind, geometry = "transpose" if fused.extra else "forward", fused.geometry(*viewed[:2])
        others = (fused.padding_mode, activation, fused.input_activation, fused.factor)
        convolving = Convolving(kind, fused.extra, geometry, settings.current(dtype, x.is_cuda), *others)
        # A transposed convolution's input is the y of the forward problem.
        given = dict(zip(("y" if fused.extra else "x", *self._roles[1:]), viewed, strict=True))
        try:
            result, bound = self._packs.run(convolving, given, dtype, fused.eps)
        except NotFoundError:  # The find mode "frozen" may have records only for the parts.
            if as_written is not None and fused.parts(self._roles):
                with contextlib.suppress(NotFoundError):
                    return as_written(*tensors), as_written
            raise
        result = views.of_result(fused, result)
        if view is None or bound is None:
            return result, bound
        direct = views.dropped(fused, bound, result) if views.differ(fused) else None
        return result, direct or (lambda *others: views.of_result(fused, bound(*view(*others))))

    def _refusal(self, tensors: tuple[Any, ...]) -> str:
        fused, given = self._fused, dict(zip(self._roles, tensors, strict=True))
        if settings.wants_gradient(tensors):
            return "a gradient is wanted"
        if not views.exist(fused, given):
            return "what follows has another shape or type"
        if fused.is_linear and not views.linear_pays(*tensors[:2]):
            return "PyTorch's matrix product serves"
        given = views.of_operands(fused, given)
        if not fused.suits(given, settings.autocast_type(tensors[0])):
            return "what follows has another shape or type"
        last = fused.lies_channels_last(given["x"], given["w"])
        if fused.residual_leads and not all(_is_in_order(given[role], last) for role in _TERMS if role in given):
            return "the residual lies in another order"
        return ""

    def result_form(self, *tensors: Tensor) -> tuple[tuple[int, ...], torch.dtype, bool] | None:
        """Its shape, its type and whether its channels lie last, if one kernel will make it of x as it is typed."""
        (x, w), fused = tensors[:2], self._fused
        if fused.is_linear or self._refusal(tensors) or settings.autocast_type(x) != x.dtype:
            return None
        return fused.result_shape(x, w), x.dtype, fused.lies_channels_last(x, w)

    def _viewed(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(views.of_operands(self._fused, dict(zip(self._roles, tensors, strict=True))).values())

    def _upsampled(self, x: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        return upsampling.upsampled(x, self._fused.upsampling), *others

    def _with_summed_taps(self, fused: Fused) -> Callable[..., tuple[Tensor, ...]]:
        last, is_frozen, known = bool(fused.channels_last), self._is_frozen, self._taps

        def view(x: Tensor, w: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
            if (taps := known.get(key := (w.data_ptr(), w.dtype, w.device, last))) is None:
                taps = upsampling.summed_taps(w, fused.stride, fused.groups, last)
                if is_frozen and not (w.is_cuda and torch.cuda.is_current_stream_capturing()):
                    known[key] = taps
            return x, taps, *others

        return view


def _is_in_order(tensor: Tensor, channels_last: bool) -> bool:
    laid_out = as_laid_out(tensor, channels_last)
    strides = [stride for stride, size in zip(laid_out.stride(), laid_out.shape, strict=True) if stride and size > 1]
    return strides == sorted(strides, reverse=True)
