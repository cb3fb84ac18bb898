"""The universal kernels, which serve a call until its own kernels are ready.

One binary per combination of types takes every direction, size, layout and epilogue. They are not in the
registry, since nothing would choose them for speed.
"""

import functools
import math
import struct
from dataclasses import replace
from typing import Any, NamedTuple

from miopy import dtypes, layouts
from miopy.activation import DEFAULTS
from miopy.device import Device
from miopy.extras import Extras
from miopy.plan import Launch, Plan, RunTime
from miopy.problem import RESIDUALS, ConvProblem, extras_of, with_extras
from miopy.solvers import extending
from miopy.solvers.base import Solver, Traits
from miopy.solvers.common import split_k
from miopy.solvers.common.contraction import Contraction, contractions, operands_of
from miopy.solvers.common.cost import gpu_cycle_seconds
from miopy.solvers.common.direct_general import direct_plan
from miopy.solvers.common.epilogue import KINDS, PARAMETERS, Epilogue, Step, epilogue_of
from miopy.solvers.common.geometry import geometry_of
from miopy.solvers.common.grid import balanced, ceil_div, round_up
from miopy.solvers.generic.direct_general import DirectGeneral
from miopy.solvers.nvidia.tensor_cores import warp_context
from miopy.solvers.space import Config

_TYPES = ("float32", *dtypes.HALVES)
# In the order of `bias_of` in kernels/common/universal.cl.
_BIAS_TYPES = ("float32", "float16", "bfloat16")
_STEPS = ("scale", "bias", "residual")
# A problem that sets any other field is left to the solvers.
_FIELDS = {"residual_dtype", "activation", "math", "deterministic", "packed_weights", *_STEPS}
_SLOWEST_SECONDS = 0.7
_MOST_PHASES = 64
# On a GPU, GEMM N up to this takes no tile.
_NARROW = 4
_MOST_COPIED_ELEMENTS = 2**22
_CPU = {"BLOCK_M": 128, "BLOCK_K": 64, "TILE_N": 6, "MOST_N": 132}
_GPU = {"BLOCK_M": 64, "BLOCK_K": 32}
_GPU_GROUP_SIZE, _GPU_LOCAL_BYTES = 128, 24 * 1024


class Variant(NamedTuple):
    """All that a universal kernel knows when it is compiled."""

    a_dtype: str
    b_dtype: str
    out_dtype: str
    residual_dtype: str
    on_tensor_cores: bool


def variant_of(problem: ConvProblem, device: Device) -> Variant | None:
    """None if no universal kernel takes the problem."""
    a, b, out, residual = map(problem.dtype_of, (*operands_of(problem), problem.result, "residual"))
    optional = (name for name, field in ConvProblem.model_fields.items() if not field.is_required())
    if (
        not {a, b, out, residual} <= {*_TYPES}
        or any(getattr(problem, name) != ConvProblem.model_fields[name].default for name in {*optional} - _FIELDS)
        or problem.layout == layouts.QUADS
        or not problem.x_extents.outer
        or geometry_of(problem).wide
        or (problem.result == "x" and math.prod(problem.stride) > _MOST_PHASES)
        or not (device.is_cpu or (device.max_group_size >= _GPU_GROUP_SIZE and device.local_bytes >= _GPU_LOCAL_BYTES))
    ):
        return None
    may_round = a != "float32" or problem.math in ("tf32", "bf16")
    return Variant(a, b, out, residual, device.tensor_architecture.has("mma") and a == b and may_round)


def stand_in(problem: ConvProblem, device: Device, variant: Variant | None, limit: int) -> Plan | None:
    """The universal plan, or without a variant the definition itself. None if a compile would be quicker."""
    if (extras := extras_of(problem)).reorders_weights:  # Either reads them as they lie.
        lying = {"w_shape": problem.shape_of("w"), "weight_layout": layouts.weight_layouts(len(problem.stride))[0]}
        problem = with_extras(problem, extras._replace(reorders_weights=False)).replace(**lying)
    if variant:
        plan = universal_plan(problem, device, variant, limit)
        return extending.completed(plan, problem, device) if plan.seconds < _SLOWEST_SECONDS else None
    plan = extending.completed(direct_plan(problem, device, border_only=False), problem, device)
    plan = plan.with_run_time_sizes({(launch.kernel, name) for launch in plan.launches for name in launch.sizes})
    return plan if plan.seconds < _SLOWEST_SECONDS / 10 and not DirectGeneral().why_not(problem, device) else None


def universal_plan(problem: ConvProblem, device: Device, variant: Variant, limit: int) -> Plan:
    """Its launches all render to the same text, as do those of every other problem of this variant."""
    blank, epilogue = _blank_launch(variant, device), epilogue_of(problem)
    elements, launches, splits = problem.elements_of(problem.result), [], 1
    present: dict[str, str] = {step.kind: step.buffer for step in epilogue.steps}
    # The result stands in for each buffer that the kernel will not touch.
    tail = (*(present.get(kind, problem.result) for kind in KINDS), PARAMETERS if epilogue.has_parameters else None)
    switches = {f"HAS_{kind.upper()}": kind in present for kind in KINDS} | {
        "BIAS_TYPE": _BIAS_TYPES.index(problem.dtype_of("bias")),
        "FACTOR_BITS": struct.unpack("i", struct.pack("f", epilogue.factor))[0],
        "ACTIVATION": [*DEFAULTS].index(problem.activation or "identity"),
        "A_IS_ONES": problem.result == "b",
        "ELEMENTS": elements,
        "SPAN": ceil_div(elements, 4 * device.compute_units) if device.is_cpu else 1,
    }

    def launch(numbers: dict[str, int], groups: int, seconds: float) -> Launch:
        copies = split_k.BUFFER if numbers["SPLITS"] > 1 else None
        buffers = tuple(name or problem.result for name in (*operands_of(problem), copies, problem.result, *tail))
        sizes = {name: RunTime(int(size)) for name, size in (switches | numbers).items()}
        return replace(blank, buffers=buffers, groups=groups, sizes=sizes, seconds=device.launch_seconds + seconds)

    for product in contractions(problem):
        block_m, block_n, block_k = blank.constants["BLOCK_M"], _block_n(product, device), blank.constants["BLOCK_K"]
        blocks = product.groups * ceil_div(product.m_count, block_m) * ceil_div(product.n_count, block_n)
        is_narrow = not device.is_cpu and product.n_count <= _NARROW and problem.result != "b"
        if is_narrow:
            blocks = ceil_div(product.groups * product.m_count * product.n_count, blank.group_size)
        if problem.result in ("w", "b"):
            room = min(_MOST_COPIED_ELEMENTS, limit // 4) // elements
            splits = max(
                min((16 if is_narrow else 4) * device.compute_units // blocks, product.k_count // (8 * block_k), room),
                1,
            )
        depth = round_up(ceil_div(product.k_count, splits), block_k)
        numbers = product.sizes() | {"BLOCK_N": block_n, "SPLITS": splits, "SPLIT_K": depth, "REDUCES": False}
        numbers["NARROW"] = is_narrow
        cycles = _block_cycles(product, device, variant, product.k_count / splits, is_narrow)
        waves = ceil_div(blocks * splits, device.compute_units)
        launches.append(launch(numbers, blocks * splits, waves * cycles * _cycle_seconds(device)))
    if splits == 1:
        return Plan(tuple(launches))
    groups = ceil_div(elements, switches["SPAN"] * blank.group_size)
    return Plan((*launches, launch(numbers | {"REDUCES": True}, groups, 0)), {split_k.BUFFER: 4 * splits * elements})


@functools.lru_cache(maxsize=64)
def _blank_launch(variant: Variant, device: Device) -> Launch:
    steps = tuple(Step(kind, "", variant.residual_dtype if kind in RESIDUALS else "float32") for kind in KINDS)
    epilogue = Epilogue("", variant.out_dtype, "float32", "float32", steps, "prelu")
    context = {"a_dtype": variant.a_dtype, "b_dtype": variant.b_dtype, "epilogue": epilogue}
    context["activations"] = [replace(epilogue, activation=name) for name in DEFAULTS]
    if device.is_cpu:
        return Launch("universal_vector", (), 0, 1, _CPU | {"WIDTH": device.vector_width}, context=context, wide=False)
    kernel = "universal_mma" if variant.on_tensor_cores else "universal_tiled"
    if variant.on_tensor_cores:
        context |= warp_context(device, "mma", variant.a_dtype, variant.b_dtype) | {"STORE_WIDTH": 1}
    return Launch(kernel, (), 0, _GPU_GROUP_SIZE, _GPU | {"WIDTH": 1}, context=context, wide=False)


def _block_n(product: Contraction, device: Device) -> int:
    """Wide blocks gather A less often, but a CPU's cores all need one."""
    if not device.is_cpu:
        return _GPU["BLOCK_M"]
    rows = product.groups * ceil_div(product.m_count, _CPU["BLOCK_M"])
    most = min(max(product.n_count * rows // (2 * device.compute_units), 4 * _CPU["TILE_N"]), _CPU["MOST_N"])
    return round_up(balanced(product.n_count, most), _CPU["TILE_N"])


def _block_cycles(product: Contraction, device: Device, variant: Variant, depth: float, is_narrow: bool) -> float:
    if device.is_cpu:
        rows = round_up(min(product.m_count, _CPU["BLOCK_M"]), 2 * device.vector_width)
        columns = _block_n(product, device)
        return rows * (30 + depth * (2 + columns / device.vector_width * 0.7) + 5 * columns)
    if is_narrow:
        return 300 + 25 * depth
    return 1500 + ceil_div(int(depth), _GPU["BLOCK_K"]) * (1200 if variant.on_tensor_cores else 2800)


def _cycle_seconds(device: Device) -> float:
    if device.is_cpu:
        return 4 * device.vector_width * device.compute_units / device.nominal_flops
    return gpu_cycle_seconds(device)


class Universal(Solver):
    """The universal kernels in a solver's form, so that they can be verified like one."""

    name = "Universal"

    def why_not(self, problem: ConvProblem, device: Device) -> str | None:
        return None if variant_of(problem, device) else "it takes 16- and 32-bit floats, padded with zeros"

    def traits(self, problem: ConvProblem) -> Traits:
        return Traits(reduced_precision="tf32" if problem.math in ("tf32", "bf16") else None)

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        variant = variant_of(problem, device)
        assert variant
        return universal_plan(problem, device, variant, 4 * _MOST_COPIED_ELEMENTS)


def trial_problems(variant: Variant) -> list[ConvProblem]:
    """Small ones that fill and overrun a tile, and that take none."""
    types = {"dtype": variant.a_dtype, "w_dtype": variant.b_dtype, "out_dtype": variant.out_dtype}
    settings: dict[str, Any] = types | {"residual_dtype": variant.residual_dtype, "activation": "relu", "padding": 1}
    settings |= dict.fromkeys(_STEPS, True) | {"math": "tf32" if variant.on_tensor_cores else "default"}
    narrow = ConvProblem(x_shape=(2, 6, 9, 8), w_shape=(6, 1, 3, 3), groups=6, **settings).replace(scale=False)
    return [
        ConvProblem(x_shape=(2, 16, 9, 8), w_shape=(70, 16, 3, 3), **settings),
        with_extras(narrow, Extras("float16", addend=True, factor=0.5)),
    ]
