"""What a convolution takes over before it: a padding, an upsampling and an activation."""

from dataclasses import replace
from typing import Any

from torch import fx
from torch.nn import functional

from miopy.torch import compat
from miopy.torch.fusion.match import Match, Taken
from miopy.torch.fusion.nodes import activation_of, are_constants, arguments, is_call, is_in_place, is_quiet, only_user
from miopy.torch.fusion.steps import Fused

# Taken now, so that a function which is put in the place of one is not mistaken for it.
_PADS, _INTERPOLATE = (functional.pad, compat.pad), functional.interpolate


def padding(taken: Taken, match: Match) -> Match:
    node, fused = match.operands["x"], match.fused
    if node.target not in _PADS or not _can_precede(taken, node, match):
        return match
    given = arguments(node, ("input", "pad", "mode", "value"))
    source, sides, mode = given.pop("input"), given["pad"], given.get("mode", "constant")
    if not are_constants(given) or given.get("value") not in (None, 0):
        return match
    if len(sides) % 2 or len(sides) > 2 * fused.rank or any(type(each) is not int or each < 0 for each in sides):
        return match
    is_unpadded = fused.padding in (0, (0,) * fused.rank, [0] * fused.rank)
    is_whole = mode in ("reflect", "replicate", "circular") and is_unpadded and len(sides) == 2 * fused.rank
    if not (mode == "constant" or is_whole):
        return match
    return _preceded(node, source, match, sides=tuple(sides), padding_mode="zeros" if mode == "constant" else mode)


def upsampling(taken: Taken, match: Match) -> Match:
    node, rank = match.operands["x"], match.fused.rank
    if match.fused.sides or not _can_precede(taken, node, match):
        return match
    if is_call(node, "type_as", 2):
        return _upsampling_in_float32(taken, node, match)
    if node.target is not _INTERPOLATE:
        return match
    names = ("input", "size", "scale_factor", "mode", "align_corners", "recompute_scale_factor", "antialias")
    given = {name: each for name, each in arguments(node, names).items() if each is not None and each is not False}
    source, factors = given.pop("input"), given.pop("scale_factor", None)
    factors = factors if isinstance(factors, tuple | list) else [factors] * rank
    if given.pop("mode", "nearest") not in ("nearest", "nearest-exact") or given or len(factors) != rank:
        return match
    # PyTorch multiplies by the factor's reciprocal, which only these have exactly.
    if any(type(each) not in (int, float) or each not in (1, 2, 4, 8) for each in factors):
        return match
    return _preceded(node, source, match, upsampling=tuple(map(int, factors)))


def _upsampling_in_float32(taken: Taken, cast: fx.Node, match: Match) -> Match:
    """interpolate(x.float()).type_as(x)"""
    upsampled, x = cast.all_input_nodes[0], cast.all_input_nodes[-1]
    inner = upsampling(taken, _preceded(cast, upsampled, match))
    widened = inner.operands["x"]
    is_round_trip = inner.fused.upsampling and is_call(widened, "float", 1) and widened.args == (x,)
    if not (is_round_trip and only_user(widened) and is_quiet(widened, upsampled)):
        return match
    return _preceded(widened, x, inner, narrows=True)


def input_activation(taken: Taken, match: Match, is_compiled: bool) -> Match:
    node = match.operands["x"]
    activation = activation_of(node) if isinstance(match.fused, Fused) and node not in taken.nodes else None
    if activation is None or match.fused.is_linear or is_in_place(node) or not taken.is_only_for(node, match):
        return match
    source = node.all_input_nodes[0]
    if is_compiled and len(source.users) == 1 and source not in taken.nodes and source.op != "placeholder":
        return match
    return _preceded(node, source, match, input_activation=activation)


def _can_precede(taken: Taken, node: fx.Node, match: Match) -> bool:
    return not match.fused.is_linear and match.fused.output_padding is None and taken.is_only_for(node, match)


def _preceded(node: fx.Node, source: fx.Node, match: Match, **changes: Any) -> Match:
    return replace(
        match,
        fused=replace(match.fused, **changes),
        operands=match.operands | {"x": source},
        nodes=(node, *match.nodes),
        before_addition=match.before_addition and _preceded(node, source, match.before_addition, **changes),
    )
