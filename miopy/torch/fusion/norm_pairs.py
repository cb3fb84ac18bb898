"""In training, a convolution and the norm after it as one node of autograd's graph.

A node takes the host longer than most kernels take a GPU.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from miopy.torch import casting, compat, settings
from miopy.torch.fusion import norm_gradients
from miopy.torch.fusion.chains import Link
from miopy.torch.fusion.match import Match, reader_of
from miopy.torch.fusion.nodes import is_quiet, switches_modes
from miopy.torch.fusion.normed import Normed
from miopy.torch.fusion.parts import Part, Variant, part_of
from miopy.torch.fusion.steps import Fused
from miopy.torch.fusion.written import AsWritten
from miopy.torch.gradients import Direction
from miopy.torch.sites import Shortcut, Site
from miopy.torch.straight_line import Recorder, StraightLine, Value


def paired(found: Sequence[Match], slots: Mapping[fx.Node, bool]) -> list[tuple[Match, Part]]:
    """Each match with its part, and one of both for each pair."""
    taken, by_result = {node for each in found for node in each.nodes}, {each.result: each for each in found}
    made = {}
    for norm in (each for each in found if isinstance(each.fused, Normed) and each.fused.kind in ("batch", "group")):
        convolution = by_result.get(norm.operands["x"])
        if convolution is None or not _is_plain(convolution) or [*norm.operands.values()].count(convolution.result) > 1:
            continue
        (reader, checks), first, last = reader_of(convolution), convolution.anchor, norm.anchor
        if reader not in norm.nodes or not is_quiet(first, last, taken) or switches_modes(first, last):
            continue
        operands = convolution.operands | {role: each for role, each in norm.operands.items() if role != "x"}
        nodes = tuple(sorted({*convolution.nodes, *checks, *norm.nodes}))
        both = Match(convolution.fused, operands, nodes, norm.result, last)
        made[norm.result] = both, _part_of(both, part_of(convolution, slots), part_of(norm, slots))
        del by_result[convolution.result]
    return [made.get(result) or (each, part_of(each, slots)) for result, each in by_result.items()]


def _is_plain(match: Match) -> bool:
    is_forward = isinstance(match.fused, Fused) and not match.fused.is_linear and match.fused.output_padding is None
    return is_forward and len(match.nodes) == 1 and len(match.operands) == 2


def _part_of(match: Match, convolution: Any, norm: Any) -> Part:
    as_written, fused, roles = AsWritten(match, None), match.fused, [*match.operands]

    @functools.cache
    def step_of(variant: Variant) -> _Pair:
        steps = convolution.step_of(variant), norm.step_of(Variant(variant.channels_last))
        return _Pair(fused, len(roles), *steps, as_written)

    return Part(Link(step_of(Variant()), (), ()), "convolution", False, fused, roles, step_of)


class _Pair(Site):
    """It takes x, w and the norm's other tensors, `count` in all. Any that follow are the convolution's."""

    def __init__(self, fused: Fused, count: int, convolution: Site, norm: Site, as_written: Callable[..., Any]) -> None:
        super().__init__()
        self._fused, self._count, self._as_written = fused, count, as_written
        self._convolution, self._norm = convolution, norm

    def result_form(self, *tensors: Tensor) -> None:
        """It leaves no moments."""

    def _checked(self, tensors: tuple[Any, ...]) -> tuple[Any, Shortcut | None]:
        (x, w), convolve, norm, count = tensors[:2], self._convolution.run, self._norm.run, self._count

        def in_turn(*tensors: Tensor) -> Any:
            return norm(convolve(*tensors[:2], *tensors[count:]), *tensors[2:count])

        if not all(isinstance(each, Tensor) for each in tensors) or x.dim() != self._fused.rank + 2:
            return self._as_written(*tensors[:count]), None
        operands = (convolve(x, w, *tensors[count:]), *tensors[2:count])
        result = norm(*operands)
        way = norm_gradients.way_of(self._norm.shortcut_for(*operands))
        if way is None or not settings.wants_gradient((x, w)) or x.dtype != operands[0].dtype or len(tensors) > count:
            return result, in_turn
        geometry = replace(self._fused, channels_last=None, follows_group_norm=False).geometry(x, w)
        direction = Direction("forward", (), geometry, settings.chosen_math())
        types = (None if w.dtype == x.dtype else w.dtype, None)
        gradients = direction.gradients((x.requires_grad, w.requires_grad), types)
        return result, functools.partial(_apply, (*way, _Convolution(direction), gradients))


class _Convolution(Site):
    """Without gradients. It gives the result, and the weights in the input's type."""

    def __init__(self, direction: Direction) -> None:
        super().__init__()
        self.direction = direction

    def _checked(self, tensors: tuple[Any, ...]) -> tuple[Any, Shortcut | None]:
        (x, wide), kernel = tensors, self.direction.kernel
        narrow = None if wide.dtype == x.dtype else casting.shortcut(wide, x.dtype)
        y = kernel.run(x, w := wide.to(x.dtype))
        launch = kernel.shortcut_for(x, w)

        def body(record: Recorder, x: Value, w: Value) -> Any:
            assert launch
            return record(launch, x, w := record(narrow, w) if narrow else w), w

        return (y, w), launch and StraightLine(body)


class _Function(torch.autograd.Function):
    """It saves what the two nodes would, in their order, since a checkpoint may have run those."""

    @staticmethod
    def forward(ctx: Any, way: tuple[Any, ...], x: Tensor, wide: Tensor, *others: Tensor) -> Any:
        node, launches, convolution, _ = ctx.way = way
        convolved, w = convolution.run(x, wide)
        y, terms = launches(convolved, *others)
        ctx.save_for_backward(x, w, *node.saved((convolved, *others, y, terms)))
        # Not saved, since under autocast it may change before the gradients are worked out.
        ctx.wide = None if w is wide else wide
        return y

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> Any:
        (node, _, convolution, gradients), (x, w, convolved, *saved) = ctx.way, ctx.saved_tensors
        if torch.is_grad_enabled():  # For a second derivative, what was worked out inside must depend on the inputs.
            w = w if ctx.wide is None else w + (ctx.wide - ctx.wide.detach()).to(w.dtype)
            convolved = convolution.direction(x, w)
        _, of_convolved, *others = node.in_order((*node.gradients.run(*dy, convolved, *saved), *dy, None))
        return None, *gradients.run(of_convolved, x, w), *others


_apply = compat.bare_apply(_Function)
