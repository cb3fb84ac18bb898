"""Picks the program for a call of a block: by its arguments' kinds, and what its trace asked of their forms."""

import inspect
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from miopy.torch import compat, observing, routing
from miopy.torch.cache import cache_of
from miopy.torch.fusion import matcher, stock_modules
from miopy.torch.fusion.norms import Normed
from miopy.torch.fusion.program import Program
from miopy.torch.fusion.stand_ins import is_constant
from miopy.torch.fusion.tracing import Trace

# A trace that was out of date in this many calls in a row is made no more.
_MOST_MISSES = 8
# Each has its own packed weights. Further kinds of call run as written.
_MOST_PROGRAMS = 8
# So many convolutions gain from one chain, and from its layout, though nothing fuses.
_LEAST_CHAINED = 3
_PROGRAMS = "programs"
_NORMS = {"group_norm", "instance_norm", "_apply_instance_norm", "normalize"}

Found = tuple[Program, list[Any]] | None


@dataclass
class _Entry:
    key: Hashable
    program: Program
    misses: int = 0


def may_fuse(module: nn.Module) -> bool:
    """Going by a call with a tensor for each argument that has no default."""
    parameters = inspect.signature(module.forward).parameters.values()
    method = stock_modules.called_method(module) or "forward"
    count = sum(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in parameters)
    keywords = {
        each.name: Tensor for each in parameters if each.default is each.empty and each.kind == each.KEYWORD_ONLY
    }
    trace = Trace(module, method, [Tensor] * max(count, not keywords), keywords)
    found = [] if trace.failure else matcher.matches(trace.graph)
    trace.forget_objects()
    fuses = any(len(each.nodes) > 1 or isinstance(each.fused, Normed) for each in found)
    return trace.lacked_inputs or fuses or len(found) >= _LEAST_CHAINED


def is_lone_norm(module: nn.Module) -> bool:
    """Such a module is worth a program of its own, for when its parent runs as written."""
    forward: Any = inspect.getattr_static(type(module), "forward")
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return not module._modules and code is not None and not _NORMS.isdisjoint(code.co_names)


def program_for(block: nn.Module, method: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Found:
    """The method's fused form, if it has one for this call, and its inputs."""
    given = (*args, *kwargs.values())
    inputs = [each for each in given if type(each) in compat.PLAIN_TENSORS]
    held = () if len(inputs) == len(given) else tuple(map(_tensors_in, given))
    if held:
        inputs = [tensor for tensors in held for tensor in tensors]
    if not inputs or not compat.is_eager() or "_is_replica" in block.__dict__:  # DataParallel makes one for each call.
        return None
    if compat.is_any_function_mode() and routing.is_overridden():
        return _refused(block, "a function mode must see every call")
    kinds = tuple(map(_kind_of, given, held)) if held else ()
    if None in kinds:
        return _refused(block, "it is given more than tensors and constants")
    if len(inputs) > 1 and len({*map(id, inputs)}) < len(inputs):  # A trace would not know that one `is` the other.
        return _refused(block, "it is given one tensor twice")
    entries = cache_of(block).setdefault(_PROGRAMS, [])
    trains = block.training and torch.is_grad_enabled()
    key = (method, len(args), *kwargs, kinds, inputs[0].is_cpu, type(block), block.training, trains)
    entry = next((each for each in entries if each.key == key and each.program.conditions.fit(inputs)), None)
    if entry is None:
        if len(entries) >= _MOST_PROGRAMS:
            return _refused(block, "it is called in too many ways")
        entries.append(entry := _Entry(key, Program(block, method, args, kwargs, inputs[0].is_cpu), 1))
    elif entry.program.conditions.hold(block):
        entry.misses = 0
    elif entry.misses < _MOST_MISSES:
        entry.program, entry.misses = Program(block, method, args, kwargs, inputs[0].is_cpu), entry.misses + 1
    else:
        return _refused(block, "it keeps changing")
    return _refused(block, entry.program.failure) if entry.program.failure else (entry.program, inputs)


def _tensors_in(given: Any) -> Sequence[Tensor]:
    """A tensor, or those of a tuple or list that holds nothing else."""
    held = given if type(given) in (tuple, list) else (given,)
    return held if all(type(each) in compat.PLAIN_TENSORS for each in held) else ()


def _kind_of(given: Any, tensors: Sequence[Tensor]) -> Hashable:
    """None for what a trace cannot take. Unlike the values, their spellings tell 1 from 1.0 and from True."""
    if type(given) in compat.PLAIN_TENSORS:
        return Tensor
    if tensors:
        return type(given).__name__, len(given)
    return repr(given) if is_constant(tuple(given) if type(given) is list else given) else None


def _refused(block: nn.Module, why: str) -> Found:
    if observing.observer:
        observing.observer.unfused(block, why)
    return None
