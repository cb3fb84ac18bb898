"""The CPU's own solvers: at other vector widths, on dot-product instructions, and where their blocks end."""

import numpy as np
import pytest

import miopy
from miopy.runtime import discovery, probe
from miopy.solvers import registry
from miopy.solvers.cpu.register_tile import arithmetic_of
from miopy.solvers.space import Config
from tests.helpers.support import check_solver, disguised, make_problem, random_array, solver_names

pytestmark = pytest.mark.kernels

DENSE = ((2, 19, 13, 18), (70, 19, 3, 3), {"padding": 1})
DEPTHWISE = ((2, 48, 13, 18), (48, 1, 7, 7), {"padding": 3, "groups": 48})
COLOUR = ((2, 3, 30, 150), (3, 1, 4, 5), {"padding": 2, "groups": 3})
TYPICAL = [
    ("DirectChannelsLast", True, DENSE),
    ("DirectChannelsFirst", False, DENSE),
    ("WinogradFused", True, DENSE),
    ("WinogradFused", False, DENSE),
    ("WinogradGradient", False, (*DENSE[:2], {"padding": 1, "direction": "backward_weights"})),
    ("WinogradRows", False, ((2, 19, 75), (70, 19, 7), {"padding": 9, "dilation": 3})),
    ("DepthwiseRows", True, DEPTHWISE),
    ("DepthwiseRows", True, ((1, 32, 5, 9), (32, 8, 3, 3), {"padding": 1, "groups": 4})),
    ("DepthwisePlanes", False, DEPTHWISE),
    ("DepthwiseGradient", True, (*DEPTHWISE[:2], DEPTHWISE[2] | {"direction": "backward_weights"})),
    ("DepthwisePlanesGradient", False, (*DEPTHWISE[:2], DEPTHWISE[2] | {"direction": "backward_weights"})),
    ("ImageFilter", False, ((1, 1, 30, 150), (1, 1, 5, 5), {"padding": 2})),
    ("ImageFilter", True, (*COLOUR[:2], COLOUR[2] | {"dtype": "uint8", "w_dtype": "float32"})),
    ("DirectGradient", True, (*DENSE[:2], {"padding": 1, "direction": "backward_weights"})),
    ("ImplicitGemm", True, DENSE),
]


@pytest.fixture(autouse=True)
def needs_a_cpu(handle):
    if not handle.device.is_cpu:
        pytest.skip("these are the CPU's kernels")


def test_every_cpu_solver_has_a_typical_case():
    assert set(solver_names("cpu")) <= {name for name, _, _ in TYPICAL}


@pytest.mark.parametrize("vector_width", [4, 8, 16])
@pytest.mark.parametrize(("name", "channels_last", "case"), TYPICAL, ids=[f"{n}-{last}" for n, last, _ in TYPICAL])
def test_defaults_at_each_vector_width(name, channels_last, case, vector_width):
    other = disguised(miopy.Handle(find_mode="fast"), vector_width=vector_width, instructions=())
    problem = make_problem(*case[:2], channels_last, **case[2])
    solver = registry.solvers()[name]
    assert solver.default_config(problem, other.device).width == vector_width
    check_solver(other, problem, solver)


@pytest.mark.parametrize(
    ("maker", "channels_last", "prefetch"),
    [("Intel(R) Xeon(R)", True, 2), ("Intel(R) Xeon(R)", False, 0), ("AMD EPYC", True, 1), ("AMD EPYC", False, 1)],
)
def test_each_makers_way_to_feed_a_tile(maker, channels_last, prefetch):
    other = disguised(miopy.Handle(find_mode="fast"), name=maker, compute_units=1)
    solver = registry.solvers()["DirectChannelsLast" if channels_last else "DirectChannelsFirst"]
    problem = make_problem((2, 128, 61, 59), (200, 128, 1, 1), channels_last)
    assert solver.default_config(problem, other.device).prefetch == prefetch
    check_solver(other, problem, solver)


@pytest.mark.parametrize(
    ("channels", "settings", "paced"),
    [
        (5, {}, True),
        (158, {"groups": 2, "stride": 2, "bias": True}, True),
        (70, {"direction": "backward_data"}, True),
        (70, {"direction": "backward_data", "stride": 2}, False),
        (70, {"padding": (0, 1)}, False),
    ],
)
def test_results_are_asked_for_within_the_loop_of_one_tap(handle, channels, settings, paced):
    problem = make_problem((2, channels, 5, 9), (74, channels // settings.get("groups", 1), 1, 1), True, **settings)
    solver = registry.solvers()["DirectChannelsLast"]
    config = Config(solver.default_config(problem, handle.device), prefetch=2, staged=0)
    assert solver.plan(problem, handle.device, config).launches[0].constants["PACED"] == paced
    check_solver(handle, problem, solver, config)


@pytest.mark.parametrize(
    ("instruction", "types"),
    [
        ("vdpbf16ps", ("bfloat16", "bfloat16")),
        ("vpdpbusd", ("uint8", "int8")),
        ("vpdpbusd", ("int8", "uint8")),
        ("vpdpwssd", ("int8", "int8")),
        ("vpmaddwd", ("uint8", "uint8")),
    ],
)
@pytest.mark.parametrize(("channels", "channels_last"), [(12, True), (3, True), (12, False)])
def test_dot_product_instructions(handle, instruction, types, channels, channels_last):
    """On the real instruction where this CPU has it, and otherwise on its stand-in."""
    changes = {} if instruction in handle.device.instructions else {"vector_width": 16, "emulated_instructions": True}
    other = disguised(miopy.Handle(find_mode="fast"), instructions=(instruction,), **changes)
    settings = {"padding": 1, "stride": (1, 2), "dtype": types[0], "w_dtype": types[1], "bias": True}
    problem = make_problem((2, channels, 9, 21), (37, channels, 3, 3), channels_last, **settings)
    solver = registry.solvers()["DirectChannelsLast" if channels_last else "DirectChannelsFirst"]
    launch = solver.plan(problem, other.device, solver.default_config(problem, other.device)).launches[0]
    assert launch.context["arithmetic"].instruction == instruction
    check_solver(other, problem, solver)


def test_strict_math_keeps_subnormal_bfloat16(handle):
    device = disguised(miopy.Handle(find_mode="fast"), instructions=("vdpbf16ps",)).device
    problem = make_problem((1, 4, 4, 4), (4, 4, 1, 1), dtype="bfloat16", math="strict")
    assert arithmetic_of(problem, device).instruction is None


def test_the_probe_accepts_what_works_and_remembers_it(fresh, monkeypatch):
    device = fresh().device
    if (
        not device.is_native_cpu
        or probe.INSTRUCTIONS["vpmaddwd"].flags.get(device.vector_width) not in probe._cpu_flags()
    ):
        pytest.skip("it needs AVX2")
    assert "vpmaddwd" in device.instructions
    monkeypatch.setattr(probe, "_passes_apart", lambda *_: pytest.fail("probed again"))
    assert "vpmaddwd" in fresh().device.instructions


def test_an_instruction_that_the_cpu_only_claims_costs_nothing(fresh, monkeypatch):
    """The probe's process dies of it, or fails to build it; the call takes the portable path."""
    if "avx_vnni" in probe._cpu_flags() or fresh().device.vector_width != 8:
        pytest.skip("it needs AVX2 without VNNI")
    monkeypatch.setattr(probe, "_cpu_flags", lambda: frozenset({"avx_vnni"}))
    handle = fresh(find_mode="fast")
    assert "vpdpbusd" not in handle.device.instructions
    problem = make_problem((1, 8, 5, 5), (8, 8, 1, 1), True, dtype="uint8", w_dtype="int8")
    check_solver(handle, problem, registry.solvers()["DirectChannelsLast"])


@pytest.mark.parametrize(
    ("name", "channels_last", "case", "wish"),
    [
        ("WinogradFused", True, DENSE, {"tile": 4, "block_m": 6, "filter_splits": 2, "pack": 0}),
        ("WinogradGradient", True, TYPICAL[4][2], {"tile": 2, "block_m": 32, "splits": 2, "filter_splits": 3}),
        ("WinogradFused", True, (*DENSE[:2], {"padding": 1, "dtype": "int64", "w_dtype": "float32"}), {}),
        ("WinogradRows", True, ((1, 16, 4, 6, 37), (20, 16, 2, 3, 3), {"padding": 1, "stride": 2}), {"block_m": 6}),
        ("DirectChannelsLast", True, ((2, 32, 9, 9), (3, 32, 3, 3), {"padding": 1, "bias": True}), {"along_depth": 1}),
        ("WinogradRows", True, ((1, 256, 13, 33), (16, 256, 3, 3), {"padding": 6, "dilation": 6}), {}),
        ("DirectChannelsLast", True, DENSE, {"block_m": 24, "block_n": 16, "prefetch": 1}),
        ("DirectChannelsFirst", False, DENSE, {"block_m": 32, "block_n": 48, "prefetch": 1}),
        ("DepthwisePlanes", True, DEPTHWISE, {"block_h": 8, "block_w": 8, "tap_block": 3}),
        ("DepthwisePlanes", False, ((1, 9, 40, 9), (9, 1, 31, 31), {"padding": 15, "groups": 9}), {}),
        ("DirectGradient", True, TYPICAL[4][2], {"block_m": 48, "block_n": 48, "splits": 4}),
        ("ImageFilter", False, ((1, 2, 2500), (1, 2, 2000), {"padding": 1999}), {"block_w": 192}),
        ("ImageFilter", True, (*COLOUR[:2], COLOUR[2] | {"padding_mode": "reflect", "bias": True}), {"block_w": 96}),
        ("ImageFilter", True, (*COLOUR[:2], COLOUR[2] | {"direction": "backward_data", "dilation": 2}), {}),
        ("ImageFilter", True, ((1, 5, 900), (5, 1, 300), {"padding": 150, "groups": 5, "residual": True}), {}),
    ],
)
def test_work_in_many_blocks(handle, name, channels_last, case, wish):
    problem, solver = make_problem(*case[:2], channels_last, **case[2]), registry.solvers()[name]
    check_solver(handle, problem, solver, miopy.Config(solver.default_config(problem, handle.device), **wish))


def test_a_result_keeps_its_memory_while_any_view_of_it_lives(handle):
    x, w = random_array((1, 1, 200, 200)), np.ones((1, 1, 1, 1), np.float32)
    corner = miopy.convolution_forward(x, w, handle=handle)[0, 0, :2].view(np.uint32).T
    address = corner.ctypes.data
    others = [miopy.convolution_forward(-x, w, handle=handle) for _ in range(3)]
    np.testing.assert_array_equal(corner.T.view(np.float32), x[0, 0, :2])
    assert address not in [other.ctypes.data for other in others]
    del corner
    assert miopy.convolution_forward(x, w, handle=handle).ctypes.data == address


@pytest.mark.parametrize("direction", ["forward", "backward_data", "backward_weights"])
def test_a_huge_depthwise_stride(handle, direction):
    problem = make_problem((1, 8, 2, 3000), (8, 1, 2, 3), True, stride=(1, 500), groups=8, direction=direction)
    check_solver(handle, problem, registry.solvers()["DepthwiseGradient" if problem.result == "w" else "DepthwiseRows"])


@pytest.mark.parametrize(
    ("x_shape", "taps", "settings"),
    [
        ((3, 21, 19, 37), (3, 3), {"padding": 1}),
        ((2, 9, 40, 35), (5, 2), {"stride": (2, 3), "dilation": (2, 1), "padding": 4, "padding_mode": "reflect"}),
        ((2, 3, 700), (7,), {"padding": 9, "dtype": "bfloat16"}),
    ],
)
def test_depthwise_gradients_over_partial_blocks_and_vectors(handle, x_shape, taps, settings):
    channels, solver = x_shape[1], registry.solvers()["DepthwisePlanesGradient"]
    problem = make_problem(x_shape, (channels, 1, *taps), groups=channels, direction="backward_weights", **settings)
    blocks = {"block_h": 8 if len(taps) == 2 else 1, "block_w": 16, "splits": 4}
    check_solver(handle, problem, solver, Config(solver.default_config(problem, handle.device), **blocks))


@pytest.mark.parametrize(("channels_last", "taps"), [(False, 3), (False, 7), (True, 1)])
def test_depthwise_gradients_are_not_left_to_a_generic_kernel(handle, channels_last, taps):
    settings = {"groups": 96, "padding": taps // 2, "direction": "backward_weights"}
    problem = make_problem((4, 96, 112, 112), (96, 1, taps, taps), channels_last, **settings)
    assert handle._engine.finder.first_choice(problem, handle.workspace_limit).solver.name in solver_names("cpu")


def test_the_faster_cpu_runtime_comes_first():
    families = [discovery.describe(device).driver_family for device in discovery.matching("cpu")]
    if not {"PoCL", "Intel(R) OpenCL"} <= set(families):
        pytest.skip("it needs both runtimes")
    assert families.index("Intel(R) OpenCL") < families.index("PoCL")


@pytest.mark.parametrize(
    ("name", "case", "changes"),
    [
        ("DirectChannelsFirst", ((3, 6, 9, 7), (22, 3, 3, 3), {"groups": 2}), {}),
        ("WinogradFused", ((2, 8, 7, 9), (37, 8, 3, 3), {}), {"filter_splits": 2}),
        ("DirectChannelsLast", ((2, 5, 7, 3), (23, 5, 1, 1), {}), {}),
        ("DirectChannelsLast", ((1, 6, 5, 5), (70, 3, 3, 3), {"groups": 2}), {"block_n": 16}),
        ("DepthwiseRows", ((2, 232, 5, 16), (232, 1, 5, 5), {"padding": 2, "groups": 232}), {"item_w": 3}),
        ("DepthwiseRows", ((1, 9, 4, 9), (24, 3, 3, 3), {"stride": 2, "groups": 3}), {}),
        ("DepthwiseRows", ((1, 24, 4, 9), (24, 4, 3, 3), {"padding": 1, "groups": 6}), {}),
        ("DepthwiseRows", ((1, 6, 4, 9), (6, 1, 3, 3), {"padding": 5, "groups": 6}), {"item_w": 2}),
    ],
)
def test_a_late_activation_reaches_each_element_once(handle, name, case, changes):
    problem = make_problem(
        *case[:2], name != "DirectChannelsFirst", **case[2], activation="swish", bias=True, residual=True
    )
    solver = registry.solvers()[name]
    check_solver(handle, problem, solver, Config(solver.default_config(problem, handle.device), **changes))
