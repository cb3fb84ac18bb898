"""A solver's plan, with the shared launches that do those of a problem's extras which its own kernels do not."""

import math
from dataclasses import replace

from miopy import dtypes, extras, layouts
from miopy.device import Device
from miopy.plan import Plan, renamed
from miopy.problem import ConvProblem, extras_of, with_extras
from miopy.solvers.base import Solver
from miopy.solvers.common import input_activation, moments
from miopy.solvers.common.copying import StridedView, copy_launch
from miopy.solvers.common.matrix import Axis
from miopy.solvers.generic import norms
from miopy.solvers.nvidia.transposing import transpose_launch
from miopy.solvers.space import Config

_WIDE_BIAS, _REORDERED = "wide_bias", "reordered"
_SHARED_BUFFERS = (input_activation.BUFFER, _WIDE_BIAS, _REORDERED, moments.PARTS)


def is_built_in(solver: Solver) -> bool:
    return type(solver).__module__.startswith("miopy.solvers.")


def as_seen_by(solver: Solver, problem: ConvProblem) -> ConvProblem:
    """A plug-in knows nothing of extras, and no solver of the weights' reordering."""
    known = extras_of(problem)._replace(reorders_weights=False) if is_built_in(solver) else extras.NONE
    return with_extras(problem, known)


def why_not(solver: Solver, problem: ConvProblem) -> str | None:
    wanted = extras_of(problem)
    if (wanted.addend or wanted.factor != 1) and not is_built_in(solver):
        return "it takes neither a second residual nor a factor"
    return None


def plan_of(solver: Solver, config: Config, problem: ConvProblem, device: Device) -> Plan:
    seen = as_seen_by(solver, problem)
    plan = solver.plan(seen, device, config)
    if extras_of(problem).bias_dtype != extras_of(seen).bias_dtype:
        shape, wide = problem.shape_of("bias"), seen.dtype_of("bias")
        views = StridedView.dense("bias", problem.dtype_of("bias"), shape), StridedView.dense(_WIDE_BIAS, wide, shape)
        widening = Plan((copy_launch(shape, *views, device),), {_WIDE_BIAS: shape[0] * dtypes.size_of(wide)})
        plan = widening + renamed(plan, "bias", _WIDE_BIAS)
    if extras_of(problem).reorders_weights:
        plan = _reordering(problem, device) + renamed(plan, "w", _REORDERED)
    return completed(plan, problem, device)


def completed(plan: Plan, problem: ConvProblem, device: Device) -> Plan:
    """With the activation before it and the moments after it."""
    plan = input_activation.ensured(plan, problem, device)
    if not extras_of(problem).moments:
        return plan
    if moments.PARTS not in plan.scratch:
        plan += _pass_for_moments(problem, device)
    return plan + Plan((moments.merging(problem, device, plan.scratch[moments.PARTS]),))


def _pass_for_moments(problem: ConvProblem, device: Device) -> Plan:
    result, dtype = problem.x_extents if problem.result == "x" else problem.y_extents, problem.out_dtype
    sizes = (result.outer, result.channels, math.prod(result.spatial))
    kind = "group" if extras_of(problem).moments == "image" else "batch"
    norm = norms.NormProblem(kind, *sizes, layouts.is_channels_last(problem.layout), 0.0, dtype, dtype)
    plan = renamed(renamed(norms.moments_plan(norm, device), "x", problem.result), "moments", moments.PARTS)
    launches = tuple(replace(each, seconds=moments.pass_seconds(problem, device)) for each in plan.launches)
    return Plan(launches, {moments.PARTS: plan.scratch["moments"]})


def _reordering(problem: ConvProblem, device: Device) -> Plan:
    filters, channels, taps = problem.w_extents.outer, problem.w_extents.channels, math.prod(problem.w_extents.spatial)
    each_filter, each_tap = (filters, taps * channels, taps * channels), (taps, 1, channels)
    launch = transpose_launch(
        ("w", _REORDERED), problem.dtype_of("w"), each_filter, each_tap, Axis(channels, taps), channels, device
    )
    return Plan(packing=(launch,), packed={_REORDERED: problem.bytes_of("w")})


def solvers_workspace(plan: Plan) -> int:
    """What limits and records count. The shared launches fill tensors that the network would otherwise have made."""
    own = {name: size for name, size in plan.scratch.items() if name not in _SHARED_BUFFERS}
    return replace(plan, scratch=own).workspace_bytes
