"""What every solver owes: the right result in every element, for any problem it accepts and any config it allows."""

import sys
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given

import miopy
from miopy.kernels import render
from miopy.solvers import registry
from miopy.solvers.common import geometry
from miopy.solvers.common.gemm_view import gemm_view
from tests.helpers.cases import AWKWARD
from tests.helpers.strategies import DIRECTIONS, generators, random_problem, with_random_extras
from tests.helpers.support import (
    assert_within_bound,
    check_solver,
    make_problem,
    random_tensors,
    run_solver,
    solver_names,
    solvers_for,
)

pytestmark = pytest.mark.kernels

TENSOR_CORE, CPU_ONLY, PORTABLE = map(solver_names, ("nvidia", "cpu", "generic"))
HOPPER_ONLY = ("ImplicitGemmWgmma", "ImplicitGemmTma", "ImplicitGemmHalo", "WeightGradientTma")


def check_random_case(handle, name, generator, **settings):
    solver, device = registry.solvers()[name], handle.device

    def accept(problem):
        return registry.refusal(solver, problem, device) is None and (
            device.has_float64 or "float64" not in str(problem)
        )

    problem = with_random_extras(random_problem(generator, accept, **settings))
    config = solver.space(problem, device).sample(generator) if generator.random() < 0.75 else None
    check_solver(handle, problem, solver, config, run_time_sizes=generator.random() < 0.2)


@pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])
@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_geometry(target, case, channels_last):
    x_shape, w_shape, settings = AWKWARD[case]
    problem = make_problem(x_shape, w_shape, channels_last, **settings)
    solvers = solvers_for(target, problem)
    assert {"ImplicitGemm", "Im2ColGemm", "DirectGeneral"} <= {solver.name for solver in solvers}
    for solver in solvers:
        check_solver(target, problem, solver)


@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_geometry_on_tensor_cores(as_hopper, case):
    x_shape, w_shape, settings = AWKWARD[case]
    problem = make_problem(x_shape, w_shape, len(case) % 2 == 0, **settings | {"dtype": "float16"})
    solvers = [solver for solver in solvers_for(as_hopper, problem) if solver.name in TENSOR_CORE]
    assert solvers
    for solver in solvers:
        check_solver(as_hopper, problem, solver)


@pytest.mark.parametrize("name", PORTABLE)
@given(generator=generators)
def test_random_problems_and_configs(target, name, generator):
    directions = (*DIRECTIONS, *DIRECTIONS, "backward_bias")
    check_random_case(target, name, generator, directions=directions, long_rows=name in ("Fft", "DepthwiseSequence"))


@pytest.mark.parametrize("name", CPU_ONLY)
@given(generator=generators)
def test_random_problems_and_configs_on_a_cpu(handle, name, generator):
    if not handle.device.is_cpu:
        pytest.skip("these are the CPU's kernels")
    check_random_case(handle, name, generator)


@pytest.mark.parametrize("name", TENSOR_CORE)
@given(generator=generators)
def test_random_problems_and_configs_on_tensor_cores(as_hopper, name, generator):
    if name in HOPPER_ONLY and not as_hopper.device.tensor_architecture.has("wgmma"):
        pytest.skip("wgmma needs a Hopper GPU")
    types = ("float16", "float16", "bfloat16", "int8", "uint8", "float32", "float8_e4m3fn")
    dense = {"stride": 1, "dilation": 1, "padding_mode": "zeros"} if name.startswith("Depthwise") else {}
    check_random_case(as_hopper, name, generator, types=types, math=generator.choice(["tf32", "bf16"]), **dense)


@pytest.mark.parametrize("name", ["ImplicitGemmMma", "ImplicitGemmWgmma"])
@pytest.mark.parametrize("direction", ["forward", "backward_data", "backward_weights"])
def test_deep_pipelines_of_whole_vectors(as_hopper, name, direction):
    """Random problems rarely have the aligned channels that real layers have."""
    problem = make_problem((2, 64, 10, 10), (128, 64, 3, 3), True, padding=1, dtype="float16", direction=direction)
    solver = registry.solvers()[name]
    if reason := registry.refusal(solver, problem, as_hopper.device):
        pytest.skip(reason)
    for swap in (0, 1):
        wish = {"tile_m": 128, "tile_n": 64, "warps_m": 4, "stages": 3, "splits": 1 + swap, "swap": swap}
        check_solver(as_hopper, problem, solver, solver.space(problem, as_hopper.device).first_legal(wish))


@pytest.mark.parametrize(("slot_taps", "scale"), [(1, True), (3, False)])
def test_tma_walks_over_several_tiles(as_hopper, slot_taps, scale):
    problem = make_problem(
        (5, 64, 23, 19), (96, 64, 2, 3), True, padding=2, dilation=(1, 2), dtype="float16", bias=True, residual=True
    ).replace(scale=scale)
    solver = registry.solvers()["ImplicitGemmTma"]
    if reason := registry.refusal(solver, problem, as_hopper.device):
        pytest.skip(reason)
    config = miopy.Config(tile_m=128, tile_n=64, warps_m=4, stages=3, resident=1, slot_taps=slot_taps)
    check_solver(as_hopper, problem, solver, config)


@pytest.mark.parametrize("direction", ["forward", "backward_data", "backward_weights"])
@pytest.mark.parametrize(("name", "taps"), [("Im2ColGemm", 3), ("SubUpSample", 1)])
@pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])
def test_work_in_many_chunks(target, name, taps, direction, channels_last):
    problem = make_problem((3, 24, 19, 21), (10, 24, taps, taps), channels_last, stride=2, direction=direction)
    solver = registry.solvers()[name]
    space = solver.space(problem, target.device)
    least = {key: space.choices[key][0] for key in ("chunk_kib", "images") if key in space.choices}
    config = miopy.Config(solver.default_config(problem, target.device), **least)
    assert len(solver.plan(problem, target.device, config).launches) >= 6
    check_solver(target, problem, solver, config)


@pytest.mark.parametrize("staging", [0, 1, 2])
@pytest.mark.parametrize("name", ["Im2ColGemm", "DirectTiled"])
def test_each_local_memory_strategy(as_gpu, name, staging):
    problem = make_problem((2, 3, 23, 37), (5, 3, 3, 4), padding=(1, 2), stride=(2, 1), padding_mode="reflect")
    solver = registry.solvers()[name]
    check_solver(as_gpu, problem, solver, miopy.Config(solver.default_config(problem, as_gpu.device), staging=staging))


def small_plan(name, device):
    """The first of a few small problems that the solver takes, and its plan."""
    solver = registry.solvers()[name]
    shapes = [((12, 1, 3, 3), 1), ((6, 1, 3, 3), 1), ((12, 1, 1, 1), 2), ((6, 1, 33), 1), ((6, 6, 3, 3), 1)]
    for direction, last, (w_shape, stride) in product(("forward", "backward_weights"), (False, True), shapes):
        settings = {"groups": 6 // w_shape[1], "stride": stride, "padding": 1, "direction": direction}
        sizes = (11, 10 + device.is_cpu) if len(w_shape) == 4 else (70,)
        problem = make_problem((2, 6, *sizes), w_shape, last, **settings)
        if registry.refusal(solver, problem, device) is None:
            return problem, solver.plan(problem, device, solver.default_config(problem, device))
    pytest.fail(f"{name} takes none of these problems; add one that it does")


def indexes_in_64_bits(plan, device):
    sources = [render(launch, device).text for launch in plan.launches if {"x", "y"} & set(launch.buffers)]
    assert sources
    return all("typedef long index_t;" in source for source in sources)


@pytest.mark.parametrize("name", PORTABLE)
def test_wide_offsets(target, name, monkeypatch):
    """The 64-bit kernels that only huge tensors get, on a small one."""
    for module in [module for key, module in sys.modules.items() if key.startswith("miopy.solvers.")]:
        if hasattr(module, "WIDE_ELEMENTS"):
            monkeypatch.setattr(module, "WIDE_ELEMENTS", 0)
    problem, plan = small_plan(name, target.device)
    assert indexes_in_64_bits(plan, target.device)
    check_solver(target, problem, registry.solvers()[name])


@pytest.mark.parametrize("name", CPU_ONLY)
def test_cpu_kernels_index_even_small_tensors_in_64_bits(handle, name):
    """LLVM 15 can widen a negative 32-bit offset as if it were unsigned, so the tensor's size must not decide."""
    if not handle.device.is_cpu:
        pytest.skip("these are the CPU's kernels")
    problem, plan = small_plan(name, handle.device)
    assert not geometry.geometry_of(problem).wide
    assert indexes_in_64_bits(plan, handle.device)
    check_solver(handle, problem, registry.solvers()[name])


def test_tma_keeps_the_stride_of_a_padded_1x1(as_hopper):
    """The padding gives the result the input's size, as a dense 1x1 has."""
    problem = make_problem((1, 64, 2, 2), (32, 64, 1, 1), True, stride=2, padding=[(0, 1), (0, 1)], dtype="float16")
    solver = registry.solvers()["ImplicitGemmTma"]
    if reason := registry.refusal(solver, problem, as_hopper.device):
        pytest.skip(reason)
    check_solver(as_hopper, problem, solver)


def test_small_work_group_limit_rules_configs_out(as_gpu):
    device = replace(as_gpu.device, max_group_size=32, local_bytes=4096, sm=0)
    problem = make_problem((2, 32, 20, 20), (48, 32, 1, 1), stride=2)
    for solver in registry.applicable(problem, device):
        plan = solver.plan(problem, device, solver.default_config(problem, device))
        assert max(launch.group_size for launch in plan.launches) <= 32, solver.name


def test_strided_backward_data_multiplies_no_zeros(handle):
    problem = make_problem((1, 8, 16, 16), (8, 8, 3, 3), stride=2, padding=1, direction="backward_data")
    view = gemm_view(problem, handle.device)
    assert 2 * view.most_m * view.most_n * sum(view.gemm_k.values) == problem.flops


def test_the_bound_catches_one_wrong_term(handle):
    problem = make_problem((1, 16, 6, 6), (4, 16, 3, 3))
    tensors = random_tensors(problem)
    result = run_solver(handle, problem, registry.solvers()["DirectGeneral"], tensors)
    result[0, 1, 2, 3] += np.float32(0.01)
    with pytest.raises(AssertionError, match="1 of 64 wrong"):
        assert_within_bound(problem, tensors, result)
