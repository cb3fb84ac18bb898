"""What a convolution or a norm takes over after it. Each function gives the match, extended if it can be."""

from dataclasses import replace
from typing import Any

from torch import fx

from miopy.torch.fusion import norm_patterns
from miopy.torch.fusion.match import Match, Taken, is_held, reader_of
from miopy.torch.fusion.nodes import activation_of, arguments, is_call, is_private, name_of, only_user
from miopy.torch.fusion.norm_patterns import lies_along_channels
from miopy.torch.fusion.normed import Normed
from miopy.torch.fusion.steps import Fused


def norm(taken: Taken, match: Match) -> Match:
    reader, checks = reader_of(match)
    if reader is None or match.fused.is_linear:
        return match
    found = norm_patterns.running_norm(match.result, reader, match.fused.rank)
    if found is None or found.nodes[0] < match.anchor:
        return match
    *others, last = found.nodes
    return taken.extended(match, last, checks + others, found.operands, eps=found.eps, promotes=bool(others))


def scale(taken: Taken, match: Match) -> Match:
    """By one of the model's tensors, as ConvNeXt's layer scale."""
    reader, fused = only_user(match.result), match.fused
    if reader is None or not is_call(reader, "mul", 2) or "gain" in match.operands or "mean" in match.operands:
        return match
    gain: Any = reader.args[reader.args[0] is match.result]
    is_last = fused.is_linear and not fused.gives_images
    views = [gain] if not is_last and lies_along_channels(gain, fused.rank) and only_user(gain) else []
    gain = gain.args[0] if views else gain
    if fused.upsampling or not is_held(gain):
        return match
    axes = 0 if views or is_last else fused.rank
    return taken.extended(match, reader, views, {"gain": gain}, gain_axes=axes, promotes=True)


def images(taken: Taken, match: Match) -> Match:
    """A linear layer's result, with its channels moved back."""
    reader = only_user(match.result) if match.fused.is_linear else None
    if reader is None or reader.args[:1] != (match.result,) or reader.kwargs:
        return match
    given: Any = reader.args[1:]
    axes = tuple(given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given)
    is_back = (name_of(reader), axes) in (("permute", (0, 3, 1, 2)), ("movedim", (-1, 1)), ("movedim", (3, 1)))
    return taken.extended(match, reader, [], {}, gives_images=True) if is_back else match


def addition(taken: Taken, match: Match) -> Match:
    (reader, checks), fused = reader_of(match), match.fused
    is_norm, role = isinstance(fused, Normed), "addend" if "residual" in match.operands else "residual"
    if reader is None or fused.activation or match.operands.keys() & {"slopes", role}:
        return match
    if is_norm and (role == "addend" or fused.kind not in ("batch", "group")):
        return match
    name, others = name_of(reader), [each for each in reader.args if each is not match.result]
    if name not in ("add", "add_", "iadd") or reader.kwargs or len(reader.args) != 2 or len(others) != 1:
        return match
    # Adding in place to the other value changes it for all who hold it.
    leads = reader.args[0] is others[0]
    is_seen = leads and name != "add" and not (isinstance(others[0], fx.Node) and is_private(others[0]))
    if reader in taken.nodes or is_seen:
        return match
    added = taken.extended(match, reader, checks, {role: others[0]}, residual_leads=leads or fused.residual_leads)
    return match if added is match else activation(taken, addition(taken, replace(added, before_addition=match)))


def factor(taken: Taken, match: Match) -> Match:
    """Residual blocks often divide by a number, which is often one."""
    (reader, checks), fused = reader_of(match), match.fused
    name = name_of(reader).removeprefix("i") if reader and len(reader.args) == 2 and not reader.kwargs else ""
    if reader is None or name not in ("truediv", "mul") or match.result not in reader.args[: 1 + (name == "mul")]:
        return match
    number: Any = reader.args[reader.args[0] is match.result]
    if type(number) not in (int, float) or not 1e-30 < abs(number) < 1e30:
        return match
    if number == 1:
        return taken.extended(match, reader, checks, {})
    if isinstance(fused, Normed) or fused.activation or "slopes" in match.operands:
        return match
    return activation(taken, taken.extended(match, reader, checks, {}, factor=number if name == "mul" else 1 / number))


def activation(taken: Taken, match: Match) -> Match:
    reader, checks = reader_of(match)
    if reader is None or reader.args[:1] != (match.result,) or match.fused.activation or "slopes" in match.operands:
        return match
    if name_of(reader) == "prelu" and isinstance(match.fused, Fused) and not match.fused.is_linear:
        return taken.extended(match, reader, checks, {"slopes": arguments(reader, ("input", "weight")).get("weight")})
    activation = activation_of(reader)
    return taken.extended(match, reader, checks, {}, activation=activation) if activation else match
