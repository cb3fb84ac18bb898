"""The TMA kernel activates its input as it loads, and gathers its result's moments as it stores."""

import random

import pytest

import miopy
from miopy.extras import Extras
from miopy.problem import with_extras
from miopy.search.candidates import candidate_of, trusted_candidate
from miopy.solvers import registry
from tests.helpers.support import assert_within_bound, make_problem, random_tensors, run_solver
from tools.fit import H100

pytestmark = pytest.mark.kernels

LEAKY, SILU = miopy.Activation("leaky_relu", slope=0.1), miopy.Activation("swish")
HALO = {"tile_m": 128, "tile_n": 32, "warps_m": 4, "resident": 1, "line_bytes": 64, "splits": 1, "pack": 0}
HALO |= {"halo": 1, "square": 0, "reading": 0}
CASES = {
    "a_vocoders_layer": (
        make_problem(
            (2, 32, 300), (32, 32, 3), True, padding=3, dilation=3, dtype="bfloat16", bias=True, residual=True
        ),
        Extras("bfloat16", LEAKY, addend=True, factor=1 / 3),
        {},
    ),
    "gathered": (
        make_problem((1, 20, 9, 8), (8, 20, 3, 3), padding=1, dtype="float16"),
        Extras(input_activation=SILU),
        {"halo": 2, "reading": 3, "pack": 1, "tile_n": 8},
    ),
    "transposed_in_local_memory": (
        make_problem((1, 32, 136), (8, 32, 3), padding=1, dtype="float16"),
        Extras(input_activation=LEAKY),
        {"reading": 5, "pack": 1, "tile_n": 8},
    ),
    "after_a_group_norm": (
        make_problem((2, 40, 13, 11), (32, 40, 3, 3), True, padding=1, dtype="bfloat16"),
        Extras(input_activation=SILU, input_terms="image"),
        {"halo": 2, "square": 1},
    ),
    "tf32": (make_problem((1, 16, 70), (32, 16, 3), True, math="tf32"), Extras(input_activation=LEAKY), {}),
    "moments_of_images_that_some_work_groups_skip": (
        make_problem((3, 16, 19, 11), (40, 16, 3, 3), True, padding=1, dtype="float16", bias=True),
        Extras(moments="image"),
        {"halo": 2, "line_bytes": 32},
    ),
    "moments_of_rolling_taps": (
        make_problem((3, 16, 5, 9, 8), (32, 16, 3, 3, 3), True, padding=1, dtype="float16", bias=True),
        Extras(input_activation=LEAKY, input_terms="image", moments="image"),
        {"halo": 3, "line_bytes": 32},
    ),
    "moments_over_stride_phases": (
        make_problem(
            (2, 64, 22, 30), (16, 64, 4, 4), True, stride=2, dtype="bfloat16", direction="backward_data", bias=True
        ),
        Extras(input_activation=LEAKY, moments="batch"),
        {"halo": 2, "line_bytes": 32, "pack": 1, "tile_n": 64, "warps_m": 8},
    ),
}


def shared_launches(plan):
    return {launch.kernel for launch in plan.launches} & {"activate", "norm_moments"}


@pytest.mark.parametrize("case", CASES)
def test_without_a_pass_of_their_own(as_hopper, case):
    plain, extras, changes = CASES[case]
    problem, solver = with_extras(plain, extras), registry.solver_named("ImplicitGemmHalo")
    if reason := registry.refusal(solver, problem, as_hopper.device):
        pytest.skip(reason)
    config, tensors = miopy.Config(HALO | changes), random_tensors(problem)
    if extras.moments:  # A mean that dwarfs the spread.
        tensors["bias"] += 2000 if problem.dtype == "float16" else 300
    assert not shared_launches(candidate_of(solver, config, problem, as_hopper.device).plan)
    result = run_solver(as_hopper, problem, solver, tensors, config)
    assert_within_bound(problem, tensors, result, solver.traits(problem))


def test_an_activation_that_would_fill_the_padding_gets_its_own_launch():
    plain, _, _ = CASES["a_vocoders_layer"]
    solver = registry.solver_named("ImplicitGemmHalo")
    for activation in (miopy.Activation("hard_sigmoid"), miopy.Activation("clip", lower=1)):
        problem = with_extras(plain, Extras(input_activation=activation))
        assert shared_launches(candidate_of(solver, miopy.Config(HALO), problem, H100).plan) == {"activate"}


def test_the_border_of_a_gradient_is_computed_from_the_activated_input(as_hopper):
    settings = {"padding": 1, "padding_mode": "reflect", "dtype": "float16", "direction": "backward_data"}
    problem = with_extras(make_problem((1, 32, 70), (32, 32, 3), True, **settings), Extras(input_activation=LEAKY))
    solver, tensors = registry.solver_named("ImplicitGemmHalo"), random_tensors(problem)
    if reason := registry.refusal(solver, problem, as_hopper.device):
        pytest.skip(reason)
    result = run_solver(as_hopper, problem, solver, tensors, miopy.Config(HALO))
    assert_within_bound(problem, tensors, result, solver.traits(problem))


@pytest.mark.parametrize("w_shape", [(1024, 256, 1, 1), (128, 128, 3, 3)])
def test_every_timing_of_the_plain_layer_still_holds(w_shape):
    plain = make_problem((64, w_shape[1], 56, 56), w_shape, True, dtype="bfloat16", bias=True, residual=True)
    problem = with_extras(plain, Extras("bfloat16", SILU, True, 0.5, True, "batch", "batch"))
    for solver in map(registry.solver_named, ("ImplicitGemmHalo", "ImplicitGemmTma", "ImplicitGemmWgmma")):
        space, generator = solver.space(plain, H100), random.Random(0)
        for config in (solver.default_config(problem, H100), *(space.sample(generator) for _ in range(10))):
            assert trusted_candidate(candidate_of(solver, config, plain, H100).timing(1), problem, H100)
