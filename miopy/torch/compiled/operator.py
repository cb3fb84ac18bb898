"""`miopy::fused`, by which compiled code runs a step. All but the tensors is spelled out in its one string."""

import functools
import json
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from miopy.dispatch.prepared import remember
from miopy.torch import activations, compat
from miopy.torch.fusion import norms
from miopy.torch.fusion.norms import Normed
from miopy.torch.fusion.steps import Fused, Step
from miopy.torch.geometry import as_result, in_memory_order
from miopy.torch.sites import Shortcut, Site

_MOST_SPELLINGS = 8192


def spelled(fused: Fused | Normed, roles: Sequence[str], **options: Any) -> str:
    """A convolution's options are its `name` and `ending`, and if it may pack its weights, a `site` and `is_frozen`."""
    fields = {name: each for name, each in vars(fused).items() if each != getattr(type(fused), name, ...)}
    if fused.activation:
        fields["activation"] = activations.spelled(fused.activation)
    return json.dumps([fields, roles, options], separators=(",", ":"))


@functools.lru_cache(maxsize=_MOST_SPELLINGS)
def _parsed(spelling: str) -> tuple[Fused | Normed, list[str], dict[str, Any]]:
    fields, roles, options = json.loads(spelling)
    fields = {name: tuple(each) if isinstance(each, list) else each for name, each in fields.items()}
    if "activation" in fields:
        name, values = fields["activation"]
        fields["activation"] = activations.parsed(name, tuple(values))
    return Normed(**fields) if "kind" in fields else Fused(**fields), roles, options


class _Norm(Site):
    def __init__(self, normed: Normed, roles: Sequence[str], channels_last: bool) -> None:
        super().__init__()
        self._normed, self._roles, self._last = normed, roles, channels_last

    def _checked(self, tensors: tuple[Any, ...]) -> tuple[Any, Shortcut | None]:
        return norms.run(self._normed, dict(zip(self._roles, tensors, strict=True)), tensors[0].dtype, self._last)


def _runner(spelling: str) -> Callable[..., Any]:
    fused, roles, options = _parsed(spelling)
    if isinstance(fused, Normed):
        return _Norm(fused, roles, bool(fused.channels_last)).run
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


_runners: dict[str, Callable[..., Any]] = {}


def _run(tensors: list[Tensor], spelling: str) -> Any:
    if (run := _runners.get(spelling)) is None:
        remember(_runners, spelling, run := _runner(spelling), _MOST_SPELLINGS)
    return run(*tensors)


def _entrance(dispatch: Callable[..., Tensor]) -> Callable[..., Any]:
    """Stands before the dispatcher, which would take longer than the rest of the call."""
    is_watched, plain = compat.dispatch_modes, compat.PLAIN_TENSORS

    def enter(tensors: list[Tensor], spelling: str) -> Any:
        if type(tensors[0]) in plain and not is_watched() and (run := _runners.get(spelling)):
            return run(*tensors)
        return dispatch(tensors, spelling)

    return enter


def _fake(tensors: list[Tensor], spelling: str) -> Tensor:
    fused, x = _parsed(spelling)[0], tensors[0]
    shape = tuple(x.shape) if isinstance(fused, Normed) else fused.result_shape(x, tensors[1])
    last = bool(fused.channels_last)
    return as_result(x.new_empty(in_memory_order(shape, last)), last)


_library = torch.library.Library("miopy", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("fused(Tensor[] tensors, str spelling) -> Tensor")  # type: ignore[no-untyped-call]
_library.impl("fused", _run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("miopy::fused", _fake, lib=_library)
compat.intercept(torch.ops.miopy.fused.default, _entrance)
