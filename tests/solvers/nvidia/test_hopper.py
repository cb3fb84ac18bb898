"""Hopper's warp-specialised kernels, and the rounding and the float8 that tensor cores bring."""

import numpy as np
import pytest
from hypothesis import given, settings

import miopy
from miopy import dtypes, reference
from miopy.bench import workload
from miopy.kernels import render
from miopy.search.candidates import DEFAULT_WORKSPACE_LIMIT
from miopy.solvers import registry
from miopy.solvers.nvidia import gradient_operands, tma_tiles
from tests.helpers.hopper import random_case
from tests.helpers.strategies import generators
from tests.helpers.support import check_solver, disguised, make_problem, random_tensors, run_solver
from tools.fit import H100

pytestmark = pytest.mark.kernels

HALO = {"tile_m": 128, "tile_n": 32, "warps_m": 4, "resident": 1, "line_bytes": 64, "splits": 1}
EPILOGUE = {"scale": True, "bias": True, "residual": True, "activation": "relu"}
CASES = {
    "gathered_pairs": (
        make_problem((2, 40, 9, 24), (40, 40, 3, 3), padding=1, dtype="float16", **EPILOGUE),
        HALO | {"halo": 2, "square": 1, "reading": 3, "pack": 1},
    ),
    "merged_phases": (
        make_problem((2, 6, 640), (32, 6, 16), stride=8, padding=4, dtype="bfloat16", direction="backward_data"),
        HALO | {"halo": 1, "square": 0, "reading": 1, "pack": 1},
    ),
    "phases_on_transposed_weights": (
        make_problem((2, 32, 13, 30), (64, 32, 3, 3), True, stride=2, dtype="float16", direction="backward_data"),
        HALO | {"halo": 2, "square": 0, "reading": 0, "pack": 0, "splits": 2},
    ),
    "planes": (
        make_problem((3, 48, 8, 9), (32, 48, 1, 1), dtype="float16", **EPILOGUE),
        HALO | {"halo": 0, "square": 0, "reading": 0, "pack": 0},
    ),
    "patches": (
        make_problem((2, 3, 42, 56), (40, 3, 14, 14), stride=14, dtype="bfloat16"),
        HALO | {"halo": 0, "square": 0, "reading": 2, "pack": 1},
    ),
    "gradient_with_two_taps_to_a_block": (
        make_problem((1, 32, 4, 9, 8), (16, 32, 3, 3, 3), padding=1, dtype="float16", direction="backward_weights"),
        {
            "blocks": 7,
            "tile_n": 16,
            "warps_m": 8,
            "resident": 1,
            "line_bytes": 64,
            "halo": 3,
            "pixels": 64,
            "splits": 2,
        },
    ),
}


@pytest.fixture
def hopper(as_hopper):
    if not as_hopper.device.tensor_architecture.tma:
        pytest.skip("these kernels need a Hopper GPU")
    return as_hopper


@pytest.mark.parametrize("case", CASES)
def test_each_way_of_loading(hopper, case):
    problem, config = CASES[case]
    solver = registry.solvers()["WeightGradientTma" if problem.result == "w" else "ImplicitGemmHalo"]
    check_solver(hopper, problem, solver, miopy.Config(config))


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "channels_last", "settings", "changes"),
    [
        ((2, 40, 7, 9, 11), (32, 40, 3, 3, 3), True, EPILOGUE, {"square": 1, "pack": 0}),
        ((1, 16, 6, 5, 18), (3, 16, 4, 2, 3), False, {"padding_mode": "reflect"}, {"tile_n": 8, "reading": 3}),
        ((3, 24, 21, 50), (32, 24, 5, 3), True, {"direction": "backward_data"}, {}),
    ],
    ids=["volume", "gathered", "rows_of_an_image"],
)
def test_taps_roll_along_the_outermost_axis(hopper, x_shape, w_shape, channels_last, settings, changes):
    problem = make_problem(x_shape, w_shape, channels_last, padding=1, dtype="float16", **settings)
    solver, config = registry.solvers()["ImplicitGemmHalo"], HALO | {"halo": 3, "square": 0, "reading": 0, "pack": 1}
    config = miopy.Config(config | changes)
    assert solver.pipeline(problem, hopper.device, config).source.rolled_taps == w_shape[2]
    check_solver(hopper, problem, solver, config)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "settings", "changes"),
    [
        ((2, 40, 296), (32, 40, 7), {"padding": 9, "dilation": 3} | EPILOGUE, {"halo": 1}),
        ((2, 12, 9, 24), (20, 12, 3, 3), {}, {"halo": 2, "square": 1, "line_bytes": 32}),
        ((1, 64, 4, 3, 16), (8, 64, 3, 3, 3), {"padding": 1}, {"halo": 3, "tile_n": 8, "line_bytes": 128}),
        ((2, 8, 128), (32, 8, 4), {"stride": 2, "padding": 1, "direction": "backward_data"}, {"halo": 1, "tile_n": 16}),
    ],
    ids=["sequence", "unpadded", "rolling", "merged_phases"],
)
def test_rows_are_transposed_in_local_memory(hopper, x_shape, w_shape, settings, changes):
    problem = make_problem(x_shape, w_shape, dtype="bfloat16", **settings)
    config = miopy.Config(HALO | {"square": 0, "reading": 5, "pack": 1} | changes)
    check_solver(hopper, problem, registry.solvers()["ImplicitGemmHalo"], config)


@pytest.mark.parametrize(
    ("width", "settings"),
    [(24, {"scale": True, "bias": True, "activation": "prelu"}), (20, {"dtype": "bfloat16"}), (22, {"bias": True})],
)
def test_rows_are_rounded_before_they_change_lanes(hopper, width, settings):
    problem = make_problem((2, 32, 7, width), (41, 32, 3, 3), padding=1, **{"dtype": "float16"} | settings)
    solver, config = registry.solvers()["ImplicitGemmHalo"], miopy.Config(HALO, tile_n=48, halo=0, square=0, pack=1)
    config = miopy.Config(config, reading=1)
    assert solver.pipeline(problem, hopper.device, config).store.rounded
    check_solver(hopper, problem, solver, config)


@pytest.mark.parametrize(
    ("channels", "filters", "channels_last", "settings"),
    [
        (48, 24, True, EPILOGUE),
        (16, 32, True, {"direction": "backward_data"}),
        (8, 16, False, {"direction": "backward_data", "stride": 2}),
        (4, 8, False, {"direction": "backward_weights"}),
        (24, 24, True, {"direction": "backward_weights", "stride": 2}),
    ],
)
def test_groups_keep_to_themselves(hopper, channels, filters, channels_last, settings):
    shapes = (2, 11 * channels, 6, 8), (11 * filters, channels, 3, 3)
    problem = make_problem(*shapes, channels_last, groups=11, padding=1, dtype="float16", **settings)
    solver = registry.solvers()["WeightGradientTma" if problem.result == "w" else "ImplicitGemmHalo"]
    check_solver(hopper, problem, solver)
    tensors = random_tensors(problem)
    np.moveaxis(tensors[problem.operands[0]], -1 if channels_last else 1, 0)[-1] = np.nan
    result = run_solver(hopper, problem, solver, tensors)
    by_group = np.moveaxis(result, 0 if problem.result == "w" else -1 if channels_last else 1, 0).reshape(11, -1)
    assert not np.isnan(by_group[:-1]).any()


@pytest.mark.parametrize(("groups", "channels", "slab"), [(11, 8, 48), (11, 8, 96), (30, 4, 64)])
def test_small_groups_with_a_short_last_slab(as_hopper, groups, channels, slab):
    shapes = (2, groups * channels, 5, 9), (groups * channels, channels, 3, 3)
    problem = make_problem(*shapes, True, groups=groups, padding=1, dtype="bfloat16", **EPILOGUE)
    config = miopy.Config(tile_h=4, tile_w=16, slab=slab, warps_m=1, buffers=2, resident=1)
    check_solver(as_hopper, problem, registry.solvers()["SmallGroups"], config)


@pytest.mark.parametrize(
    ("x_shape", "taps", "reading", "settings"),
    [((1, 8, 18, 240), 2, 2, {"bias": True}), ((2, 32, 34, 31), 1, 3, EPILOGUE), ((1, 32, 33, 33), 1, 1, {})],
)
def test_planes_that_start_inside_a_sector(hopper, monkeypatch, x_shape, taps, reading, settings):
    monkeypatch.setattr(tma_tiles, "CACHED_RESULTS", 0)
    problem = make_problem(x_shape, (40, x_shape[1], taps, taps), stride=taps, dtype="float16", **settings)
    solver, config = registry.solvers()["ImplicitGemmHalo"], miopy.Config(HALO, halo=0, square=0, pack=1)
    config = miopy.Config(config, reading=reading)
    assert solver.pipeline(problem, hopper.device, config).box.overlaps
    check_solver(hopper, problem, solver, config)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "channels_last", "settings"),
    [
        ((7, 16, 6, 8), (16, 16, 3, 3), False, {"padding": 1}),
        ((2, 8, 3, 21, 7), (16, 8, 3, 3, 3), False, {"padding": 1, "stride": (1, 2, 1)}),
        ((1, 3, 2, 900), (16, 3, 1, 5), True, {"padding": [(0, 0), (400, 2)], "dilation": 2}),
    ],
    ids=["images", "slabs", "only_x_is_copied"],
)
def test_a_gradient_copies_large_operands_in_parts(hopper, monkeypatch, x_shape, w_shape, channels_last, settings):
    monkeypatch.setattr(gradient_operands, "MOST_COPIED_BYTES", 8192)
    problem = make_problem(x_shape, w_shape, channels_last, dtype="float16", direction="backward_weights", **settings)
    assert len(gradient_operands.operands_of(problem, hopper.device).parts) > 2
    check_solver(hopper, problem, registry.solvers()["WeightGradientTma"])


@pytest.mark.parametrize(
    ("x_shape", "w_shape"),
    [((9, 256, 240, 360), (256, 256, 3, 3)), ((1, 128, 11, 720, 1280), (128, 128, 3, 3, 3))],
)
def test_a_large_gradient_with_channels_first_keeps_to_the_usual_workspace(x_shape, w_shape):
    problem = make_problem(x_shape, w_shape, padding=1, dtype="bfloat16", direction="backward_weights")
    finder = disguised(miopy.Handle(find_mode="fast"), **vars(H100))._engine.finder
    choice = finder.heuristics(problem, DEFAULT_WORKSPACE_LIMIT).first_choice()
    assert choice.solver.name == "WeightGradientTma"
    assert len({render(launch, H100) for launch in choice.plan.launches}) <= 8


@settings(max_examples=max(settings().max_examples // 4, 1))
@given(generator=generators)
def test_random_layers(as_hopper, generator):
    if not as_hopper.device.tensor_architecture.tma:
        pytest.skip("these kernels need a Hopper GPU")
    check_solver(as_hopper, *random_case(generator, as_hopper.device, most_flops=2e6))


@pytest.mark.parametrize("name", ["ImplicitGemmMma", "ImplicitGemmWgmma", "ImplicitGemmHalo"])
@pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])
def test_tf32_rounds_its_inputs(hopper, name, channels_last):
    """Cutting them instead would leave a sum of positive terms 7e-4 short."""
    problem = make_problem((1, 32, 5, 5), (16, 32, 3, 3), channels_last, math="tf32")
    tensors = {key: np.abs(array) for key, array in random_tensors(problem).items()}
    result = run_solver(hopper, problem, registry.solvers()[name], tensors)
    assert abs(np.mean(result / reference.convolve(problem, tensors)) - 1) < 1e-4


def test_every_float8_is_read_and_written_as_numpy_does(handle):
    every = np.arange(256, dtype=np.uint8).view(dtypes.NUMPY[dtypes.FLOAT8])
    y = miopy.convolution_forward(every, np.ones(1, every.dtype), handle=handle)
    assert y.dtype == dtypes.NUMPY["bfloat16"]
    np.testing.assert_array_equal(y.astype("f4"), every.astype("f4"))
    ordered = np.unique(every.astype("f4"))
    x = np.concatenate([ordered, (ordered[1:] + ordered[:-1]) / 2, ordered * 1.04, np.float32([464, 465, np.inf])])
    y = miopy.convolution_forward(x, np.ones(1, "f4"), out_dtype=every.dtype, handle=handle)
    np.testing.assert_array_equal(y.astype("f4"), dtypes.convert(x, dtypes.FLOAT8).astype("f4"))


@pytest.mark.parametrize("direction", ["forward", "backward_data", "backward_weights"])
def test_an_empty_batch_has_configs_too(direction):
    problem = make_problem((0, 64, 5, 5), (32, 64, 3, 3), True, dtype="float16", direction=direction)
    for solver in registry.applicable(problem, H100):
        assert solver.default_config(problem, H100) in solver.space(problem, H100)


def test_the_halo_of_merged_phases_is_in_the_space():
    settings = {"stride": 8, "padding": [(1, 2)], "dtype": "float16", "direction": "backward_data"}
    problem, solver = make_problem((1, 96, 64), (96, 96, 4), **settings), registry.solver_named("ImplicitGemmHalo")
    assert all(config in solver.space(problem, H100) for _, config in solver.shortlist(problem, H100))


@pytest.mark.parametrize(("x_shape", "w_shape"), [((32, 672, 1, 1), (28, 672, 1, 1)), ((1, 4, 128, 128), (4, 4, 1, 1))])
def test_a_few_long_work_groups_are_not_taken_for_fast(x_shape, w_shape):
    problem = make_problem(x_shape, w_shape, True, dtype="float16")
    tiled, gemm = (
        solver.plan(problem, H100, solver.default_config(problem, H100)).seconds
        for solver in map(registry.solver_named, ("DirectTiled", "ImplicitGemmMma"))
    )
    assert tiled > gemm


def test_a_source_beyond_the_cache_is_not_gathered_anew_for_each_tap():
    problem = make_problem((16, 512, 4096), (80, 512, 5), stride=3, padding=2, dtype="float16")
    finder = disguised(miopy.Handle(find_mode="fast"), **vars(H100))._engine.finder
    choice = finder.heuristics(problem, DEFAULT_WORKSPACE_LIMIT).first_choice()
    assert choice.solver.name == "ImplicitGemmHalo" or not choice.config.pack


def test_float8_convolves_forward_only():
    with pytest.raises(miopy.BadParameterError, match="forward only"):
        make_problem((1, 1, 4), (1, 1, 1), dtype=dtypes.FLOAT8, direction="backward_data")


@pytest.mark.parametrize(
    ("name", "batch", "direction", "place"),
    [
        ("unet3d", 2, "forward", 2),
        ("unet3d", 2, "forward", 12),
        ("diffusion_unet", 8, "forward", 14),
        ("unet3d", 2, "backward_weights", 13),
    ],
)
def test_the_choice_keeps_its_workspace_within_the_tensors(name, batch, direction, place):
    layout = "NCHW" if direction == "forward" else "NHWC"
    problem = workload.load(name, batch, layout, dtype="float16", direction=direction)[place].problem
    finder = disguised(miopy.Handle(find_mode="fast"), **vars(H100))._engine.finder
    plan = finder.heuristics(problem, DEFAULT_WORKSPACE_LIMIT).first_choice().plan
    assert plan.workspace_bytes <= sum(map(problem.bytes_of, "xwy"))
