"""Finds in a torch.fx graph each convolution and norm, with all around it that its kernel can take over.

It goes by the functions that the graph calls, and knows nothing of modules or of how the graph was made.
"""

from dataclasses import dataclass, replace
from typing import Any

from torch import fx
from torch.nn import functional

from miopy.torch import compat, routing
from miopy.torch.fusion import norm_patterns
from miopy.torch.fusion.nodes import (
    TRANSPOSITIONS,
    activation_of,
    are_constants,
    are_nodes,
    arguments,
    is_call,
    is_in_place,
    is_private,
    is_quiet,
    name_of,
    only_user,
    switches_modes,
)
from miopy.torch.fusion.norm_patterns import lies_along_channels
from miopy.torch.fusion.norms import Normed
from miopy.torch.fusion.rank_checks import passed_check
from miopy.torch.fusion.steps import Fused
from miopy.torch.fusion.tidying import tidy

# Taken now, so that a function which is put in the place of one is not mistaken for it.
_PADS, _LINEAR, _INTERPOLATE = (functional.pad, compat.pad), functional.linear, functional.interpolate


@dataclass(frozen=True)
class Match:
    # A Fused or a Normed.
    fused: Any
    # By role, as its step takes them.
    operands: dict[str, fx.Node]
    # All that it stands for. Nothing else reads any of them but `result`.
    nodes: tuple[fx.Node, ...]
    result: fx.Node
    # The last of them to read an operand, and so where it must run.
    anchor: fx.Node
    # With a residual: the match up to the addition, which serves where the residual has another shape or type.
    before_addition: "Match | None" = None

    @property
    def ending(self) -> str:
        """Why it takes over no more."""
        users = [name_of(each) or ("the output" if each.op == "output" else "a module") for each in self.result.users]
        if len(users) > 1:
            return f"its result has several readers: {', '.join(users)}"
        return f"next comes {users[0]}" if users else "nothing reads its result"


def matches(graph: fx.Graph, with_linear: bool, is_compiled: bool = False) -> list[Match]:
    """Every convolution whose arguments, but for its tensors, are constants, and the norms beside convolutions.

    The graph is tidied first, and computes what it did. If it `is_compiled`, what the compiler can fuse with the
    calls before is left to it.
    """
    tidy(graph)
    found = [match for node in graph.nodes if (match := _convolution(node) or (with_linear and _linear(node)))]
    matcher = _Matcher({match.result for match in found})
    norms = [matcher.activation(match) for node in graph.nodes if (match := matcher.statistics(node))]
    found = [matcher.norm(matcher.upsampling(matcher.padding(match))) for match in found]
    if not with_linear:
        return _basic(graph, matcher, found, norms)
    found = [matcher.activation(matcher.scale(matcher.images(matcher.scale(match)))) for match in found]
    # Latest first: of two results that are added, the later has nothing between it and the addition.
    ordered = sorted(found + norms, key=lambda match: match.result, reverse=True)
    found = [matcher.factor(matcher.addition(match)) for match in ordered][::-1]
    return _beside([matcher.input_activation(match, is_compiled) for match in found])


def _basic(graph: fx.Graph, matcher: "_Matcher", found: list[Match], norms: list[Match]) -> list[Match]:
    ordered = sorted([*map(matcher.activation, found), *norms], key=lambda match: match.result, reverse=True)
    found = [matcher.factor(matcher.addition(match)) for match in ordered][::-1]
    return _beside([each for each in found if not ("addend" in each.operands or each.fused.factor != 1)])


def is_plain_linear(match: Match) -> bool:
    """Whether it is a linear layer that takes nothing over, or that stands in no network of convolutions."""
    if not (isinstance(match.fused, Fused) and match.fused.is_linear):
        return False
    source = match.operands["x"]
    while source.all_input_nodes and (source.target not in routing.FUNCTIONS):
        if name_of(source) not in (*TRANSPOSITIONS, "layer_norm", "linear") and not activation_of(source):
            return True
        source = source.all_input_nodes[0]
    return len(match.nodes) == 1 or source.target not in routing.FUNCTIONS


def _beside(found: list[Match]) -> list[Match]:
    """Less the layer, RMS and batch norms with no activation or convolution beside them, which PyTorch does well."""
    convolutions = [match for match in found if isinstance(match.fused, Fused)]
    results = {match.result for match in convolutions if not match.fused.is_linear}
    inputs = {match.nodes[0]: match.operands["x"] for match in convolutions if not match.fused.is_linear}
    kept = []
    for match in (each for each in found if isinstance(each.fused, Normed)):
        source: Any = match.operands["x"]
        source = source.args[0] if name_of(source) in TRANSPOSITIONS and source.args else source
        feeds = all(inputs.get(user) is match.result for user in match.result.users)
        view = only_user(match.result)
        precedes = view is not None and name_of(view) in TRANSPOSITIONS and view in inputs.values()
        if feeds or precedes or source in results or match.fused.activation or match.fused.kind in ("group", "unit"):
            kept.append(
                replace(match, fused=replace(match.fused, feeds_convolutions=feeds and match.fused.kind == "group"))
            )
    hidden = {match.result for match in kept if match.fused.feeds_convolutions}
    return kept + [
        replace(match, fused=replace(match.fused, follows_group_norm=match.operands["x"] in hidden))
        for match in convolutions
    ]


def _convolution(node: fx.Node) -> Match | None:
    if node.op != "call_function" or node.target not in routing.FUNCTIONS:
        return None
    given = routing.named(node.target, node.args, node.kwargs) or {}
    roles = {"input": "x", "weight": "w", "bias": "bias"}
    operands = {role: each for name, role in roles.items() if (each := given.pop(name, None)) is not None}
    if not operands.keys() >= {"x", "w"} or not are_constants(given) or not are_nodes(operands):
        return None
    return Match(Fused(**given), operands, (node,), node, node)


def _linear(node: fx.Node) -> Match | None:
    if node.target is not _LINEAR or node.kwargs:
        return None
    operands: Any = {role: each for role, each in zip(("x", "w", "bias"), node.args, strict=False) if each is not None}
    return Match(Fused(2, is_linear=True), operands, (node,), node, node) if are_nodes(operands) else None


class _Matcher:
    """A call is taken over only if it is the one reader of the value before it, so nobody can miss that value."""

    def __init__(self, convolutions: set[fx.Node]) -> None:
        # The nodes of all matches. They write to nothing but their own values.
        self._taken = convolutions
        # But batch norms in training write their running statistics too, which are known by where they are read from.
        self._writers: dict[Any, set[fx.Node]] = {}

    def statistics(self, node: fx.Node) -> Match | None:
        if (found := norm_patterns.statistics_norm(node)) is None:
            return None
        normed, (operands, nodes, _) = found
        if len(nodes) > 1 and not is_quiet(nodes[0], nodes[-1], nodes):
            return None
        self._taken.update(nodes)
        if "mean" in operands:
            self._writers.setdefault(_origin(operands["mean"]), set()).update(nodes)
        return Match(normed, operands, tuple(nodes), nodes[-1], nodes[-1])

    def padding(self, match: Match) -> Match:
        node, fused = match.operands["x"], match.fused
        if node.target not in _PADS or not self._can_precede(node, match):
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
        return self._after(
            node, source, match, sides=tuple(sides), padding_mode="zeros" if mode == "constant" else mode
        )

    def upsampling(self, match: Match) -> Match:
        node, rank = match.operands["x"], match.fused.rank
        if match.fused.sides or not self._can_precede(node, match):
            return match
        if is_call(node, "type_as", 2):
            return self._upsampling_in_float32(node, match)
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
        return self._after(node, source, match, upsampling=tuple(map(int, factors)))

    def _upsampling_in_float32(self, cast: fx.Node, match: Match) -> Match:
        """interpolate(x.float()).type_as(x)"""
        upsampled, x = cast.all_input_nodes[0], cast.all_input_nodes[-1]
        inner = self.upsampling(self._after(cast, upsampled, match))
        widened = inner.operands["x"]
        is_round_trip = inner.fused.upsampling and is_call(widened, "float", 1) and widened.args == (x,)
        if not (is_round_trip and only_user(widened) and is_quiet(widened, upsampled)):
            return match
        return self._after(widened, x, inner, narrows=True)

    def input_activation(self, match: Match, is_compiled: bool) -> Match:
        node = match.operands["x"]
        activation = activation_of(node) if isinstance(match.fused, Fused) and node not in self._taken else None
        if activation is None or match.fused.is_linear or is_in_place(node) or not self._is_only_for(node, match):
            return match
        source = node.all_input_nodes[0]
        if is_compiled and len(source.users) == 1 and source not in self._taken and source.op != "placeholder":
            return match
        return self._after(node, source, match, input_activation=activation)

    def images(self, match: Match) -> Match:
        """A linear layer's result, with its channels moved back."""
        reader = only_user(match.result) if match.fused.is_linear else None
        if reader is None or reader.args[:1] != (match.result,) or reader.kwargs:
            return match
        given: Any = reader.args[1:]
        axes = tuple(given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given)
        is_back = (name_of(reader), axes) in (("permute", (0, 3, 1, 2)), ("movedim", (-1, 1)), ("movedim", (3, 1)))
        return self._with(match, reader, [], {}, gives_images=True) if is_back else match

    def scale(self, match: Match) -> Match:
        """By one of the model's tensors, as ConvNeXt's layer scale."""
        reader, fused = only_user(match.result), match.fused
        if reader is None or not is_call(reader, "mul", 2) or "gain" in match.operands or "mean" in match.operands:
            return match
        gain: Any = reader.args[reader.args[0] is match.result]
        is_last = fused.is_linear and not fused.gives_images
        views = [gain] if not is_last and lies_along_channels(gain, fused.rank) and only_user(gain) else []
        gain = gain.args[0] if views else gain
        if fused.upsampling or not _is_held(gain):
            return match
        axes = 0 if views or is_last else fused.rank
        return self._with(match, reader, views, {"gain": gain}, gain_axes=axes, promotes=True)

    def norm(self, match: Match) -> Match:
        reader, checks = _reader(match)
        if reader is None or match.fused.is_linear:
            return match
        found = norm_patterns.running_norm(match.result, reader, match.fused.rank)
        if found is None or found.nodes[0] < match.anchor:
            return match
        *others, last = found.nodes
        return self._with(match, last, checks + others, found.operands, eps=found.eps, promotes=bool(others))

    def activation(self, match: Match) -> Match:
        reader, checks = _reader(match)
        if reader is None or reader.args[:1] != (match.result,):
            return match
        if name_of(reader) == "prelu" and isinstance(match.fused, Fused) and not match.fused.is_linear:
            return self._with(match, reader, checks, {"slopes": arguments(reader, ("input", "weight")).get("weight")})
        activation = activation_of(reader)
        return self._with(match, reader, checks, {}, activation=activation) if activation else match

    def addition(self, match: Match) -> Match:
        (reader, checks), fused = _reader(match), match.fused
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
        if reader in self._taken or is_seen:
            return match
        added = self._with(match, reader, checks, {role: others[0]}, residual_leads=leads or fused.residual_leads)
        return match if added is match else self.activation(self.addition(replace(added, before_addition=match)))

    def factor(self, match: Match) -> Match:
        """Residual blocks often divide by a number, which is often one."""
        (reader, checks), fused = _reader(match), match.fused
        name = name_of(reader).removeprefix("i") if reader and len(reader.args) == 2 and not reader.kwargs else ""
        if reader is None or name not in ("truediv", "mul") or match.result not in reader.args[: 1 + (name == "mul")]:
            return match
        number: Any = reader.args[reader.args[0] is match.result]
        if type(number) not in (int, float) or not 1e-30 < abs(number) < 1e30:
            return match
        if number == 1:
            return self._with(match, reader, checks, {})
        if isinstance(fused, Normed) or fused.activation or "slopes" in match.operands:
            return match
        return self.activation(self._with(match, reader, checks, {}, factor=number if name == "mul" else 1 / number))

    def _sharing_statistics(self, match: Match) -> set[fx.Node]:
        return self._writers.get(_origin(match.operands["mean"]), set()) if "mean" in match.operands else set()

    def _can_precede(self, node: fx.Node, match: Match) -> bool:
        return not match.fused.is_linear and match.fused.output_padding is None and self._is_only_for(node, match)

    def _is_only_for(self, node: fx.Node, match: Match) -> bool:
        """Whether the match alone reads it, and could as well read its source where it runs."""
        is_alone = len(node.users) == 1 and [*match.operands.values()].count(node) == 1
        return is_alone and not switches_modes(node, match.anchor) and is_quiet(node, match.anchor, self._taken)

    def _after(self, node: fx.Node, source: fx.Node, match: Match, **changes: Any) -> Match:
        return replace(
            match,
            fused=replace(match.fused, **changes),
            operands=match.operands | {"x": source},
            nodes=(node, *match.nodes),
            before_addition=match.before_addition and self._after(node, source, match.before_addition, **changes),
        )

    def _with(
        self, match: Match, reader: fx.Node, others: list[fx.Node], operands: dict[str, Any], **changes: Any
    ) -> Match:
        """To read further operands the convolution moves down to the reader, and its own must be the same there."""
        if match.result in operands.values() or not are_nodes(operands) or switches_modes(match.anchor, reader):
            return match
        if operands and not is_quiet(match.anchor, reader, self._taken - self._sharing_statistics(match)):
            return match
        self._taken.add(reader)
        return replace(
            match,
            fused=replace(match.fused, **changes),
            operands=match.operands | operands,
            nodes=(*match.nodes, *others, reader),
            result=reader,
            anchor=reader if operands else match.anchor,
        )


def _is_held(node: Any) -> bool:
    """Whether it is a tensor that the graph is given or looks up, and does not compute."""
    return isinstance(node, fx.Node) and (node.op in ("placeholder", "get_attr") or _origin(node) is not node)


def _origin(node: fx.Node) -> Any:
    return node.args if is_call(node, "getitem", 2) and isinstance(node.args[1], str) else node


def _reader(match: Match) -> tuple[fx.Node | None, list[fx.Node]]:
    """The one reader of its result, apart from checks of the rank that a fused call is sure to pass."""
    readers, checks = [], []
    for user in match.result.users:
        check = [] if isinstance(match.fused, Normed) else passed_check(user, match.fused.rank + 2)
        checks += check
        readers += [] if check else [user]
    return readers[0] if len(readers) == 1 else None, checks
