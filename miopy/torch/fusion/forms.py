"""What a trace can know of its values before they exist: all that follows from the forms of its inputs and weights.

Each fact is a function of the inputs, so that it can be asked again before every call.
"""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from torch import fx

from miopy.torch import compat, routing
from miopy.torch.fusion.nodes import ACTIVATIONS, POOLS, arguments, name_of

Fact = Callable[["Inputs"], Any]

# Each gives a tensor of its first argument's shape and type.
_ALIKE = {*ACTIVATIONS, "batch_norm", "group_norm", "instance_norm", "layer_norm", "dropout", "contiguous", "clone"}
_ALIKE |= {"prelu", "sigmoid", "tanh"}
_CASTS = {"to", "float", "type_as"}
_BROADCASTING = {"add", "sub", "mul", "truediv", "iadd", "isub", "imul", "itruediv"}
_QUESTIONS: dict[str, Callable[..., Any]] = {
    "dim": lambda form: len(form.shape),
    "size": lambda form, *axis: form.shape[axis[0]] if axis else form.shape,
    "numel": lambda form: math.prod(form.shape),
}
_ARITHMETIC = {
    "getitem",
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "neg",
    "pow",
    "ceil",
    "floor",
    "max",
    "min",
}
_ARITHMETIC |= {"abs", "int", "eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "iadd", "isub", "imul"}


class UntraceableError(Exception):
    pass


class _Unknown:
    """A size, or a type, that spoils whatever is worked out from it."""

    def __eq__(self, *_: object) -> NoReturn:
        raise UntraceableError("it depends on the size or type of a value that does not exist yet")

    __ne__ = __bool__ = __hash__ = __eq__


class _Form(NamedTuple):
    shape: Any
    dtype: Any
    device: Any


class Inputs(list[Any]):
    """A call's tensors, with the forms that have been worked out from them."""

    @functools.cached_property
    def forms(self) -> dict[Fact, _Form]:
        return {}


def is_known(value: Any) -> bool:
    return all(map(is_known, value)) if isinstance(value, tuple | list) else not isinstance(value, _Unknown)


def is_question(node: fx.Node) -> bool:
    """Whether it only asks for a tensor's form, or does arithmetic on the answers."""
    if node.target is getattr or (node.op == "call_method" and node.target in _QUESTIONS):
        return True
    sources = node.all_input_nodes
    return (
        node.op == "call_function" and name_of(node) in _ARITHMETIC and bool(sources) and all(map(is_question, sources))
    )


def fact_of(value: Any, sources: dict[fx.Node, Fact]) -> Fact:
    """For a question, or a constant or sequence of those. `sources` give the inputs and the weights."""
    if isinstance(value, tuple | list):
        parts = [fact_of(each, sources) for each in value]
        return lambda inputs: tuple(part(inputs) for part in parts)
    if not isinstance(value, fx.Node):
        return lambda _: value
    if not is_question(value) or value.kwargs:
        raise UntraceableError("it branches on a tensor's values")
    function: Any = value.target
    if value.target is getattr or value.op == "call_method":
        tensor: Any = value.args[0]
        is_size = value.op == "call_method" or value.args[1] != "ndim"
        function = _QUESTIONS[function] if value.op == "call_method" else getattr if is_size else _rank
        first, rest = form_of(tensor, sources), fact_of(value.args[1:], sources)
        return lambda inputs: function(first(inputs), *rest(inputs))
    given = fact_of(value.args, sources)
    return lambda inputs: function(*given(inputs))


def _rank(form: _Form, _: str) -> int:
    return len(form.shape)


def form_of(node: fx.Node, sources: dict[fx.Node, Fact]) -> Fact:
    """Something with the shape, dtype and device of the node's tensor."""
    if any(map(_may_reshape, node.users)):
        raise UntraceableError("an earlier call may have changed a tensor's shape")
    if node not in sources:
        form = _new_form(node, sources)
        sources[node] = lambda inputs: inputs.forms.get(form) or inputs.forms.setdefault(form, form(inputs))
    return sources[node]


def _new_form(node: fx.Node, sources: dict[fx.Node, Fact]) -> Fact:
    name, first = name_of(node).removesuffix("_"), node.args[0] if node.args else None
    given = routing.named(node.target, node.args, node.kwargs) if node.target in routing.FUNCTIONS else None
    if name in _BROADCASTING and not node.kwargs and not any(map(is_question, node.all_input_nodes)):
        operands = [form_of(each, sources) for each in node.all_input_nodes]
        return lambda inputs: _broadcast([operand(inputs) for operand in operands])
    if name == "cat" and isinstance(first, tuple | list):
        return _form_of_concatenation(form_of(first[0], sources), arguments(node, ("tensors", "dim")).get("dim", 0))
    if not isinstance(first, fx.Node) or not (
        given or name in _ALIKE or name in POOLS or name in ("interpolate", "pad", *_CASTS)
    ):
        raise UntraceableError(f"it depends on the form of the result of {name or 'a module'}")
    if given:
        return _form_of_convolution(given, sources)
    before = form_of(first, sources)
    padded = len(arguments(node, ("input", "pad"))["pad"]) // 2 if name == "pad" else 0

    def form(inputs: Inputs) -> _Form:
        x = before(inputs)
        shape = x.shape
        if name in _CASTS:
            return _Form(shape, _Unknown(), _Unknown())
        if name not in _ALIKE and isinstance(shape, tuple):
            resized = len(shape) - 2 if name == "interpolate" else int(name[-2]) if name in POOLS else padded
            shape = (*shape[: len(shape) - resized], *(_Unknown() for _ in range(resized)))
        return _Form(shape, _unless_autocast(x.dtype), x.device)

    return form


def _broadcast(operands: Sequence[_Form]) -> _Form:
    def size(sizes: Sequence[Any]) -> Any:
        return next((each for each in sizes if is_known(each) and each != 1), 1 if is_known(sizes) else _Unknown())

    shapes, shape = [each.shape for each in operands], _Unknown()
    if all(isinstance(each, tuple) for each in shapes):
        shape = tuple(map(size, itertools.zip_longest(*map(reversed, shapes), fillvalue=1)))[::-1]  # type: ignore[assignment]
    dtypes, devices = [each.dtype for each in operands], [each.device for each in operands]
    is_plain = is_known(dtypes) and len({*dtypes}) == 1 and dtypes[0].is_floating_point
    device = devices[0] if is_known(devices) and len({*devices}) == 1 else _Unknown()
    return _Form(shape, dtypes[0] if is_plain else _Unknown(), device)


def _form_of_concatenation(first: Fact, axis: Any) -> Fact:
    def form(inputs: Inputs) -> _Form:
        x, shape = first(inputs), _Unknown()
        # An empty vector may stand among tensors of any rank.
        if isinstance(x.shape, tuple) and len(x.shape) > 1 and type(axis) is int:
            shape = tuple(_Unknown() if at == axis % len(x.shape) else size for at, size in enumerate(x.shape))  # type: ignore[assignment]
        return _Form(shape, _Unknown(), x.device)

    return form


def _form_of_convolution(given: Mapping[str, Any], sources: dict[fx.Node, Fact]) -> Fact:
    """Its weights tell its type even where nothing is known of its input."""
    weight, before, rank = form_of(given["weight"], sources), None, given["rank"]
    with contextlib.suppress(UntraceableError):
        before = form_of(given["input"], sources)

    def form(inputs: Inputs) -> _Form:
        w = weight(inputs)
        shape: Any = before(inputs).shape if before else _Unknown()
        if isinstance(shape, tuple):
            channels = w.shape[1] * given["groups"] if "output_padding" in given else w.shape[0]
            shape = (*shape[: -rank - 1], channels, *(_Unknown() for _ in range(rank)))
        return _Form(shape, _unless_autocast(w.dtype), w.device)

    return form


def _unless_autocast(dtype: Any) -> Any:
    return _Unknown() if compat.is_any_autocast() else dtype


def _may_reshape(user: fx.Node) -> bool:
    name = name_of(user)
    return user.target is operator.call or (name.endswith("_") and name[:-1] not in _ALIKE)
