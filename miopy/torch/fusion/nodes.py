"""Reading the nodes of a torch.fx graph, whoever made it."""

import operator
from collections.abc import Container, Iterable, Mapping
from typing import Any

from torch import fx

from miopy.activation import Activation
from miopy.errors import BadParameterError
from miopy.torch import routing

# By PyTorch's name: miopy's, and miopy's name for each further argument of the function, in order.
ACTIVATIONS: dict[str, tuple[str, dict[str, str]]] = {
    "relu": ("relu", {}),
    "relu6": ("clip", {}),
    "hardtanh": ("clip", {"min_val": "lower", "max_val": "upper"}),
    "leaky_relu": ("leaky_relu", {"negative_slope": "slope"}),
    "elu": ("elu", {"alpha": "alpha"}),
    "hardswish": ("hswish", {}),
    "hardsigmoid": ("hard_sigmoid", {}),
    "silu": ("swish", {}),
    "mish": ("mish", {}),
    "gelu": ("gelu", {}),
}
_DEFAULTS = {"min_val": -1.0, "max_val": 1.0, "negative_slope": 0.01, "alpha": 1.0}
POOLS = {f"{kind}_pool{rank}d" for kind in ("avg", "max", "adaptive_avg") for rank in (1, 2, 3)}
TRANSPOSITIONS = ("permute", "transpose", "movedim")
# What shortcuts, checks and computed weights are commonly made of. None of these writes to a tensor.
_READ_ONLY = {"getitem", "getattr", "dim", "size", "eq", "_assert", "require_rank", "normed_weight", "pad", *POOLS}
_READ_ONLY |= {"reshape", "view", "permute", "transpose", "add", "sub", "mul", "truediv", "rsqrt", "interpolate"}
_READ_ONLY |= {"float", "type_as", "movedim"}
_AUGMENTED = {"iadd", "isub", "imul", "itruediv"}
# These read an operand however it lies, and give a tensor of their own, or their first operand.
_INDIFFERENT = {*ACTIVATIONS, *POOLS, *_AUGMENTED, "prelu", "sigmoid", "tanh", "add", "sub", "mul", "truediv", "cat"}
_INDIFFERENT |= {"batch_norm", "group_norm", "instance_norm", "interpolate", "pad", "mean", "sum", "require_rank"}
_OWNERS = ("torch", "_operator", "builtins", "miopy")


def name_of(node: fx.Node) -> str:
    """That of a tensor's method, or of a function of PyTorch's or Python's own. Anything else has none."""
    if node.op == "call_method":
        return str(node.target)
    if node.op != "call_function" or node.target is operator.call:
        return ""
    owner = getattr(node.target, "__module__", None) or ""
    is_known = owner.partition(".")[0] in _OWNERS and not owner.startswith("torch._ops")
    return getattr(node.target, "__name__", "") if is_known else ""


def arguments(node: fx.Node, names: Iterable[str]) -> dict[str, Any]:
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def are_nodes(values: Mapping[str, Any]) -> bool:
    return all(isinstance(each, fx.Node) for each in values.values())


def are_constants(values: Mapping[str, Any]) -> bool:
    nodes: list[fx.Node] = []
    fx.node.map_arg(tuple(values.values()), nodes.append)
    return not nodes


def is_call(node: Any, name: str, count: int) -> bool:
    """Whether it calls that function or method with so many arguments, and no keywords."""
    return isinstance(node, fx.Node) and name_of(node) == name and len(node.args) == count and not node.kwargs


def only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_indifferent(node: fx.Node) -> bool:
    return name_of(node).removesuffix("_") in _INDIFFERENT and "out" not in node.kwargs


def is_in_place(node: fx.Node) -> bool:
    """Whether it writes to its first argument."""
    name = name_of(node)
    has_flag = name in ACTIVATIONS and arguments(node, ("input", *ACTIVATIONS[name][1], "inplace")).get("inplace")
    has_flag = has_flag or (name.startswith("dropout") and (node.kwargs.get("inplace") or any(node.args[3:])))
    return bool(name in _AUGMENTED or name.endswith("_") or has_flag)


def is_private(node: fx.Node) -> bool:
    """Whether it makes a new tensor, which only one call reads. That call may then overwrite it, or not."""
    if len(node.users) != 1 or name_of(node) == "require_rank":
        return False
    if is_indifferent(node) and is_in_place(node):
        return isinstance(first := node.args[0], fx.Node) and is_private(first)
    return is_indifferent(node) or (node.op == "call_function" and node.target in routing.FUNCTIONS)


def between(first: fx.Node, last: fx.Node) -> Iterable[fx.Node]:
    while (first := first.next) is not last:
        yield first


def is_quiet(first: fx.Node, last: fx.Node, harmless: Container[fx.Node] = ()) -> bool:
    """Whether nothing between the two can change a tensor."""
    return all(
        node in harmless
        or node.op in ("placeholder", "get_attr")
        or (name_of(node) in _READ_ONLY and "out" not in node.kwargs)
        for node in between(first, last)
    )


def switches_modes(first: fx.Node, last: fx.Node) -> bool:
    """Dynamo records the edges of `no_grad`, `autocast` and their kin as calls of private functions."""
    names = map(name_of, between(first, last))
    return any(name.startswith(("_", "set_")) and name != "_assert" for name in names)


def activation_of(node: fx.Node) -> Activation | None:
    if len(node.all_input_nodes) > 1:
        return None
    return activation_called(name_of(node), node.args, node.kwargs)


def activation_called(function: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Activation | None:
    name, parameters = ACTIVATIONS.get(function.removesuffix("_"), ("", {}))
    given = dict(zip(("input", *parameters, "inplace"), args, strict=False)) | dict(kwargs)
    if not name or len(args) > len(parameters) + 2:
        return None
    if given.pop("approximate", "none") != "none" or given.keys() - {"input", "inplace", *parameters}:
        return None
    try:
        return Activation(name, **{ours: given.get(theirs, _DEFAULTS[theirs]) for theirs, ours in parameters.items()})
    except BadParameterError:
        return None
