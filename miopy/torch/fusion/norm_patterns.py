"""Recognises norms in a torch.fx graph: PyTorch's functions, and those that models spell out in arithmetic."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from miopy.torch.fusion.nodes import are_constants, are_nodes, arguments, is_call, name_of, only_user
from miopy.torch.fusion.normed import Normed

_BATCH_NORM = {"running_mean": "mean", "running_var": "variance", "weight": "gain", "bias": "shift"}
# The functions are taken now, so that one which is put in the place of another is not mistaken for it.
_BATCH_NORM_FUNCTION, _NORMALIZE = functional.batch_norm, functional.normalize
_FUNCTIONS: dict[Any, tuple[str, tuple[str, ...]]] = {
    functional.group_norm: ("group", ("num_groups", "weight", "bias", "eps")),
    functional.instance_norm: ("group", (*_BATCH_NORM, "use_input_stats", "momentum", "eps")),
    functional.layer_norm: ("layer", ("normalized_shape", "weight", "bias", "eps")),
    functional.rms_norm: ("rms", ("normalized_shape", "weight", "eps")),
    torch.rms_norm: ("rms", ("normalized_shape", "weight", "eps")),
}


class Found(NamedTuple):
    operands: dict[str, fx.Node]
    # In the graph's order. Nothing else reads any but the last.
    nodes: list[fx.Node]
    eps: float


def running_norm(value: fx.Node, reader: fx.Node, rank: int) -> Found | None:
    """A batch norm of the value that uses its running statistics, and begins with `reader`."""
    if reader.target is not _BATCH_NORM_FUNCTION:
        return _frozen_norm(value, reader, rank)
    given = arguments(reader, ("input", *_BATCH_NORM, "training", "momentum", "eps"))
    operands = {role: each for name, role in _BATCH_NORM.items() if (each := given.pop(name, None)) is not None}
    if given.pop("input") is not value or not are_constants(given) or given.get("training", False) is not False:
        return None
    eps = given.get("eps", 1e-5)
    return Found(operands, [reader], eps) if operands.keys() >= {"mean", "variance"} and _is_eps(eps) else None


def _frozen_norm(value: fx.Node, product: fx.Node, rank: int) -> Found | None:
    """value * scale + (shift - mean * scale), where scale = gain * rsqrt(variance + eps).

    Either the four vectors or the two terms are reshaped to lie along the channels.
    """
    total, nodes, reshaped = only_user(product), [product], []

    def parts(node: Any, name: str, count: int = 2) -> tuple[Any, ...]:
        if not is_call(node, name, count):
            return (None,) * count
        nodes.append(node)
        return tuple(node.args)

    def flat(node: Any) -> Any:
        reshaped.append(lies_along_channels(node, rank))
        nodes.extend([node] * reshaped[-1])
        return node.args[0] if reshaped[-1] else node

    (first, scale), (second, offset) = parts(product, "mul"), parts(total, "add")
    scale, offset = flat(scale), flat(offset)
    (gain, inverse), (shift, moved) = parts(scale, "mul"), parts(offset, "sub")
    (variance, eps), (mean, same_scale) = parts(parts(inverse, "rsqrt", 1)[0], "add"), parts(moved, "mul")
    operands = {"mean": flat(mean), "variance": flat(variance), "gain": flat(gain), "shift": flat(shift)}
    if (first, second, same_scale) != (value, product, scale) or not are_nodes(operands) or not _is_eps(eps):
        return None
    inside = set(nodes)
    if len(set(reshaped[:2])) > 1 or set(reshaped[2:]) != {not reshaped[0]} or not inside.isdisjoint(operands.values()):
        return None
    is_closed = all(inside.issuperset(node.users) for node in inside if node is not total)
    return Found(operands, sorted(inside), eps) if is_closed else None


def lies_along_channels(node: Any, rank: int) -> bool:
    if not isinstance(node, fx.Node) or name_of(node) not in ("reshape", "view") or node.kwargs:
        return False
    shape = node.args[1] if len(node.args) == 2 and isinstance(node.args[1], tuple | list) else node.args[1:]
    return tuple(shape) in ((1, -1, *[1] * rank), (-1, *[1] * rank))


def with_bias(y: Tensor, bias: Tensor, rank: int) -> Tensor:
    """For the result of a convolution of that rank, which was made without it."""
    if bias.shape != (y.shape[-rank - 1],):
        raise RuntimeError(f"bias has shape {tuple(bias.shape)}; the convolution has {y.shape[-rank - 1]} channels")
    return y + bias.to(y.dtype).view(-1, *[1] * rank)


def statistics_norm(node: fx.Node) -> tuple[Normed, Found] | None:
    """A norm that takes the statistics of its input in this node."""
    if (plain := _statistics_norm(node)) is None or (x := plain[1].operands["x"]).target is not with_bias:
        return plain
    normed, (operands, nodes, eps) = plain
    source: Any = x.args
    operands = operands | {"x": source[0], "bias": source[1]}
    return replace(normed, dimensions=source[2] + 2), Found(operands, [x, *nodes], eps)


def _statistics_norm(node: fx.Node) -> tuple[Normed, Found] | None:
    if node.op != "call_function":
        return None
    if node.target is _NORMALIZE:
        return _unit_norm(node)
    if node.target is _BATCH_NORM_FUNCTION:
        return _batch_norm(node)
    kind, names = _FUNCTIONS.get(node.target, ("", ()))
    given = {name: each for name, each in arguments(node, ("input", *names)).items() if each is not None}
    roles = {"input": "x", "weight": "gain", "bias": "shift"}
    operands = {role: given.pop(name) for name, role in roles.items() if name in given}
    if (
        not kind
        or not are_nodes(operands)
        or not are_constants(given)
        or given.get("use_input_stats", True) is not True
    ):
        return None
    eps: Any = given.get("eps", None if kind == "rms" else 1e-5)
    shape = given.get("normalized_shape", (0,))
    if not _is_eps(eps) or not isinstance(shape, tuple | list) or len(shape) != 1:
        return None
    return Normed(kind, eps, groups=given.get("num_groups"), channels=shape[0] or None), Found(operands, [node], eps)


def _batch_norm(node: fx.Node) -> tuple[Normed, Found] | None:
    """In training, with the count of batches that a module keeps just before it."""
    given = arguments(node, ("input", *_BATCH_NORM, "training", "momentum", "eps"))
    roles = {"input": "x", **_BATCH_NORM}
    operands = {role: each for name, role in roles.items() if (each := given.pop(name, None)) is not None}
    momentum, eps = given.get("momentum", 0.1), given.get("eps", 1e-5)
    if not are_nodes(operands) or given.get("training") is not True or ("mean" in operands) != ("variance" in operands):
        return None
    if type(momentum) not in (int, float) or not abs(momentum) < 1e30 or not _is_eps(eps):
        return None
    before = node.prev
    # An eager trace looks a module's tensors up by their names.
    while before.op in ("placeholder", "get_attr") or (is_call(before, "getitem", 2) and type(before.args[1]) is str):
        before = before.prev
    count = before.args[0] if is_call(before, "add_", 2) and before.args[1] == 1 and not before.users else None
    normed = Normed("batch", eps, momentum=float(momentum))
    if isinstance(count, fx.Node) and count not in operands.values():
        return normed, Found(operands | {"count": count}, [before, node], eps)
    return normed, Found(operands, [node], eps)


def _unit_norm(node: fx.Node) -> tuple[Normed, Found] | None:
    """normalize(x, dim=1) * factor * gain, which is an RMS norm, perhaps by way of float32 and with a zero added."""
    given = arguments(node, ("input", "p", "dim", "eps"))
    x, eps, nodes = given.pop("input"), given.pop("eps", 1e-12), [node]
    if not are_constants(given) or {"p": 2, "dim": 1} | given != {"p": 2, "dim": 1} or not _is_eps(eps):
        return None

    def next_argument(name: str, suits: Any) -> Any:
        user = only_user(nodes[-1])
        if user is None or not is_call(user, name, 2) or user.args[0] is not nodes[-1] or not suits(user.args[1]):
            return None
        nodes.append(user)
        return user.args[1]

    if is_call(x, "float", 1) and only_user(x):
        x, nodes = x.args[0], [x, node]
    next_argument("to", lambda dtype: isinstance(dtype, torch.dtype) and dtype.is_floating_point)
    factor = next_argument("mul", lambda each: type(each) is float and abs(each) < 1e30)
    gain = next_argument("mul", lambda each: isinstance(each, fx.Node) and each not in nodes)
    next_argument("add", lambda each: type(each) in (int, float) and each == 0)
    if factor is None or gain is None:
        return None
    return Normed("unit", eps, factor=factor), Found({"x": x, "gain": gain}, nodes, eps)


def _is_eps(eps: Any) -> bool:
    return isinstance(eps, float) and 1e-30 < eps < 1e30
