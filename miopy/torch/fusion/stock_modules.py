"""How a trace gets through those of PyTorch's modules whose own code it cannot follow: batch norms and weight norms."""

from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any

from torch import fx, nn
from torch.nn.utils import parametrize
from torch.nn.utils.weight_norm import WeightNorm

from miopy.torch import compat
from miopy.torch.cache import ORIGINAL
from miopy.torch.fusion.conditions import ABSENT
from miopy.torch.fusion.forms import UntraceableError
from miopy.torch.fusion.rank_checks import require_rank

if TYPE_CHECKING:
    from miopy.torch.fusion.tracing import Trace

_NORM_RANKS = {nn.BatchNorm1d: (2, 3), nn.BatchNorm2d: (4,), nn.BatchNorm3d: (5,)}
_NORM_TENSORS = ("running_mean", "running_var", "weight", "bias")


def followed(trace: "Trace", module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of calling a module that has no hooks but a weight norm's."""
    for hook in weight_norm_hooks(trace, module):
        trace.create_proxy("call_function", normed_weight, (trace.hold(lambda: module), trace.hold(hook)), {})
    if ranks := _ranks_of_norm(trace, module):
        return _batch_norm(trace, module, ranks, *args, **kwargs)
    return trace.attribute(module, called_method(module) or "forward")(*args, **kwargs)


def called_method(module: nn.Module) -> str | None:
    """Its name, which is another after `self.forward = self.forward_fused`. None for any other replacement."""
    if (held := vars(module).get("forward", ABSENT)) is ABSENT:
        return "forward"
    if type(held) is not MethodType or held.__self__ is not module:
        return None
    name = getattr(held, "__name__", "forward")
    return name if name not in vars(module) and held.__func__ is getattr(type(module), name, None) else None


def is_stock(module: nn.Module) -> bool:
    """Whether its `forward` is PyTorch's, which reads nothing that a user's hook would keep there."""
    methods = (vars(owner).get("forward") for owner in type(module).__mro__)
    forward = next(each for each in methods if each and not hasattr(each, ORIGINAL))
    return compat.is_pytorchs_own(forward) and "forward" not in vars(module)


def normed_weight(module: Callable[[], Any], way: str | WeightNorm) -> Any:
    """Works a weight out anew: reads the parametrized one of this name, or runs the older hook, which sets it."""
    return getattr(module(), way) if isinstance(way, str) else way(module(), ())


def weight_norm_hooks(trace: "Trace", module: nn.Module) -> list[WeightNorm]:
    hooks: Any = module._forward_pre_hooks
    return [trace.read(hooks, key) for key, hook in hooks.items() if type(hook) is WeightNorm]


def is_weight_normed(trace: "Trace", module: nn.Module, name: str) -> bool:
    if not parametrize.is_parametrized(module, name):
        return False
    steps = trace.read(module._modules, "parametrizations")[name]._modules
    if trace.size(steps) != 1 or type(trace.read(steps, "0")) is not compat.WEIGHT_NORM:
        raise UntraceableError(f"its {name} is parametrized")
    return True


def _ranks_of_norm(trace: "Trace", module: nn.Module) -> tuple[int, ...] | None:
    """If it is one of PyTorch's batch norms, with nothing replaced."""
    ranks = next((ranks for stock, ranks in _NORM_RANKS.items() if isinstance(module, stock)), None)
    for name in ("forward", "_check_input_dim") if ranks else ():
        method = trace.read(trace.members_with(module, name) or {}, name)
        is_stock = compat.is_pytorchs_own(method) and method.__module__ == nn.BatchNorm2d.__module__
        if not is_stock or trace.read(module.__dict__, name) is not ABSENT:
            return None
    return ranks


def _batch_norm(trace: "Trace", module: Any, ranks: tuple[int, ...], input: fx.Proxy) -> Any:
    """Its own code branches on its input's rank, which is not always known."""
    training, momentum = trace.attribute(module, "training"), trace.attribute(module, "momentum")
    tracks = not training or trace.attribute(module, "track_running_stats")
    mean, variance, *affine = (trace.attribute(module, name) for name in _NORM_TENSORS)
    count = trace.attribute(module, "num_batches_tracked") if training and tracks else None
    if momentum is None and count is not None:
        raise UntraceableError("it weighs a batch by their count")
    trace.create_proxy("call_function", require_rank, (input, ranks), {})
    if count is not None:
        count.add_(1)
    function, running = trace.follow(vars(nn.functional), "batch_norm"), (mean, variance) if tracks else (None, None)
    takes_statistics = training or (mean is None and variance is None)
    return function(input, *running, *affine, takes_statistics, momentum or 0.0, trace.attribute(module, "eps"))
