"""The depthwise kernels' paths that random problems seldom reach: aligned runs along W, and strips of real widths."""

import pytest

import miopy
from miopy.solvers import registry
from tests.helpers.support import check_solver, make_problem

pytestmark = pytest.mark.kernels


def constants_of(solver, problem, device, config):
    return solver.plan(problem, device, config).launches[0].constants


@pytest.mark.parametrize(
    ("taps", "settings", "runs"),
    [
        (3, {"padding": 1, "dtype": "float16", "bias": True, "residual": True}, (4, 4)),
        (5, {"padding": 2, "stride": 2, "dtype": "bfloat16"}, (8, 4)),
        (7, {"padding": 2, "direction": "backward_data"}, (2, 4)),
    ],
)
def test_rows_move_in_aligned_runs(as_gpu, taps, settings, runs):
    problem, solver = (
        make_problem((2, 3, 9, 24), (3, 1, taps, taps), groups=3, **settings),
        registry.solvers()["Depthwise"],
    )
    config = miopy.Config(width=1, item_h=2, item_w=4, unrolling=2, pack=0)
    constants = constants_of(solver, problem, as_gpu.device, config)
    assert (constants["SOURCE_RUN"], constants["RESULT_RUN"]) == runs
    check_solver(as_gpu, problem, solver, config)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "settings", "load"),
    [
        ((3, 5, 9, 24), (5, 1, 3, 3), {"padding": 1, "dtype": "float16"}, 4),
        ((3, 5, 2, 9, 20), (5, 1, 1, 3, 5), {"padding": (0, 1, 2), "stride": (1, 2, 2)}, 2),
    ],
)
def test_a_gradient_with_channels_first_reads_aligned_runs(as_gpu, x_shape, w_shape, settings, load):
    problem = make_problem(x_shape, w_shape, groups=5, direction="backward_weights", **settings)
    solver = registry.solvers()["DepthwiseReduction"]
    config = miopy.Config(width=1, columns=1, item_h=2, item_w=4, group_size=64, splits=2)
    assert constants_of(solver, problem, as_gpu.device, config)["LOAD"] == load
    check_solver(as_gpu, problem, solver, config)


@pytest.mark.parametrize(("channels_last", "weights"), [(False, 0), (True, 1), (True, 2)])
def test_a_gradient_with_a_multiplier(as_gpu, channels_last, weights):
    settings = {"groups": 5, "stride": 2, "padding": 3, "direction": "backward_weights", "dtype": "float16"}
    problem = make_problem((3, 5, 9, 8), (15, 1, 7, 7), channels_last, weights, **settings)
    check_solver(as_gpu, problem, registry.solvers()["DepthwiseReduction"])


@pytest.mark.parametrize(
    ("x_shape", "taps", "settings", "config"),
    [
        ((9, 24, 14, 14), 7, {"padding": 3, "bias": True, "residual": True, "activation": "swish"}, (16, 2, 7)),
        ((2, 40, 6, 43), 9, {"padding": [(9, 4), (1, 8)], "direction": "backward_data"}, (16, 4, 10)),
    ],
)
def test_rolling_sums_over_several_strips(as_hopper, x_shape, taps, settings, config):
    channels = x_shape[1]
    problem = make_problem(x_shape, (channels, 1, taps, taps), True, groups=channels, dtype="bfloat16", **settings)
    solver = registry.solvers()["DepthwiseRolling"]
    space = solver.space(problem, as_hopper.device)
    check_solver(as_hopper, problem, solver, space.first_legal(dict(zip(space.choices, config, strict=True))))
