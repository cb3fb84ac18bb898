"""The operators by which compiled code runs a step. All but the tensors is spelled out in their one string."""

import functools
import json
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from miopy.dispatch.prepared import remember
from miopy.torch import activations, compat, observing
from miopy.torch.fusion import norm_gradients, norms, views
from miopy.torch.fusion.norm_launches import dense, dense_form
from miopy.torch.fusion.norms import Normed
from miopy.torch.fusion.steps import Fused, Step
from miopy.torch.sites import Shortcut, Site

_MOST_SPELLINGS = 8192
_ACTIVATIONS = ("activation", "input_activation")


def spelled(fused: Fused | Normed, roles: Sequence[str], **options: Any) -> str:
    """A convolution's options are its `name` and `ending`, and if it may pack its weights, a `site` and `is_frozen`."""
    fields = {name: each for name, each in vars(fused).items() if each != getattr(type(fused), name, ...)}
    fields |= {name: activations.spelled(fields[name]) for name in _ACTIVATIONS if name in fields}
    return json.dumps([fields, roles, options], separators=(",", ":"))


@functools.lru_cache(maxsize=_MOST_SPELLINGS)
def _parsed(spelling: str) -> tuple[Any, list[str], dict[str, Any]]:
    fields, roles, options = json.loads(spelling)
    fields = {name: tuple(each) if isinstance(each, list) else each for name, each in fields.items()}
    for field in fields.keys() & _ACTIVATIONS:
        name, values = fields[field]
        fields[field] = activations.parsed(name, tuple(values))
    return Normed(**fields) if "kind" in fields else Fused(**fields), roles, options


def name_of_type(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class _Norm(Site):
    def __init__(self, spelling: str, trains: bool) -> None:
        super().__init__()
        self._spelling, self._trains = spelling, trains

    def _checked(self, tensors: tuple[Any, ...]) -> tuple[Any, Shortcut | None]:
        normed, roles, options = _parsed(self._spelling)
        given, dtype = dict(zip(roles, tensors, strict=True)), getattr(torch, options["dtype"])
        if not self._trains:
            result, bound = norms.run(normed, given, dtype, normed.channels_last)
            if result is None:
                result = normed.by_operators(given)
                result = result if normed.gives_terms else dense(result.to(dtype), normed.channels_last)
            return result, bound
        launches = norm_gradients.forward_launches(normed, given, dtype, normed.channels_last)
        shortcut = norm_gradients.adapted(lambda *each: tuple(launches(*each)), given, normed.channels_last)
        if observing.observer:
            observing.observer.norm(normed, given)
        return shortcut(*tensors), shortcut


def _gradients(spelling: str) -> norm_gradients.Gradients:
    normed, roles, options = _parsed(spelling)
    return norm_gradients.Gradients(normed, roles, normed.channels_last, options["has_more_dy"])


def _fused(spelling: str) -> Callable[..., Any]:
    fused, roles, options = _parsed(spelling)
    if isinstance(fused, Normed):
        return _Norm(spelling, trains=False).run
    make = functools.partial(
        Step, fused, roles, None, options.get("is_frozen", False), options["ending"], options["name"]
    )
    if "site" not in options:
        return make().run
    # Models of one class share their compiled code. Each has its own packed weights, which go when the model does.
    steps: dict[int, Step] = {}

    def run(*tensors: Tensor) -> Any:
        if (step := steps.get(address := tensors[1].data_ptr())) is None:
            step = steps[address] = make()
            weakref.finalize(tensors[1].untyped_storage(), steps.pop, address, None)
        return step.run(*tensors)

    return run


def _with_moments(spelling: str) -> Callable[..., Any]:
    fused, options = _fused(spelling), _parsed(spelling)[2]

    def run(*tensors: Tensor) -> Any:
        moments = _room_for_moments(tensors, options)
        return fused(*tensors, moments), moments

    return run


def _room_for_moments(tensors: Sequence[Tensor], options: Mapping[str, Any]) -> Tensor:
    x, w = tensors[:2]
    return x.new_empty((1 if options["measures"] == "batch" else x.shape[0], 1, w.shape[0], 4), dtype=torch.float32)


def _empty(x: Tensor, forms: Iterable[Any]) -> list[Tensor]:
    return [x.new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in forms]


def _fake_fused(tensors: list[Tensor], spelling: str) -> Tensor:
    fused, roles, _ = _parsed(spelling)
    if isinstance(fused, Normed) and fused.gives_terms:
        return tensors[0].new_empty((2, *tensors[0].shape[:2]), dtype=torch.float32)
    if isinstance(fused, Normed):
        return _fake_norm(tensors, [], spelling)[0]
    x, w, *_ = views.of_operands(fused, dict(zip(roles, tensors, strict=False))).values()
    result: Tensor = views.of_result(
        fused, *_empty(x, [dense_form(fused.result_shape(x, w), x.dtype, fused.channels_last)])
    )
    return result


def _fake_norm(tensors: list[Tensor], running: list[Tensor], spelling: str) -> tuple[Tensor, ...]:
    (normed, _, options), x = _parsed(spelling), tensors[0]
    forms = norm_gradients.forward_forms(normed, x, getattr(torch, options["dtype"]), normed.channels_last)
    return tuple(_empty(x, forms.values()))


def _fake_gradients(tensors: list[Tensor], spelling: str) -> list[Tensor]:
    gradients = _gradients(spelling)
    return _empty(tensors[0], gradients.forms(dict(zip(gradients.reads, tensors, strict=True))).values())


_library = torch.library.Library("miopy", "FRAGMENT")  # type: ignore[no-untyped-call]


def _define(schema: str, runner: Callable[[str], Callable[..., Any]], fake: Callable[..., Any]) -> None:
    """The operator takes one or two lists of tensors, and a spelling. What `runner` makes of that takes the tensors."""
    runners: dict[str, Callable[..., Any]] = {}
    name, is_watched, plain = schema.partition("(")[0], compat.dispatch_modes, compat.PLAIN_TENSORS

    def kernel(*given: Any) -> Any:
        if (run := runners.get(given[-1])) is None:
            remember(runners, given[-1], run := runner(given[-1]), _MOST_SPELLINGS)
        return run(*(tensor for tensors in given[:-1] for tensor in tensors))

    def entrance(dispatch: Callable[..., Any]) -> Callable[..., Any]:
        """Stands before the dispatcher, which would take longer than the rest of the call."""

        def enter(*given: Any, **named: Any) -> Any:
            if not named and type(given[0][0]) in plain and not is_watched() and (run := runners.get(given[-1])):
                return run(*given[0]) if len(given) == 2 else run(*given[0], *given[1])
            return dispatch(*given, **named)

        return enter

    _library.define(schema)  # type: ignore[no-untyped-call]
    _library.impl(name, kernel, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"miopy::{name}", fake, lib=_library)
    compat.intercept(getattr(torch.ops.miopy, name).default, entrance)


_define("fused(Tensor[] tensors, str spelling) -> Tensor", _fused, _fake_fused)
_define(
    "fused_with_moments(Tensor[] tensors, str spelling) -> (Tensor, Tensor)",
    _with_moments,
    lambda tensors, spelling: (_fake_fused(tensors, spelling), _room_for_moments(tensors, _parsed(spelling)[2])),
)
_define(
    "norm(Tensor[] tensors, Tensor(a!)[] running, str spelling) -> (Tensor, Tensor)",
    lambda spelling: _Norm(spelling, trains=True).run,
    _fake_norm,
)
_define(
    "norm_gradients(Tensor[] tensors, str spelling) -> Tensor[]", lambda each: _gradients(each).run, _fake_gradients
)
