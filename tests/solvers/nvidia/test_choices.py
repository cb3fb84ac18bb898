"""The untimed choice on an H100, for kinds of layer on which the wrong solver is several times slower."""

import pytest

import miopy
from miopy.solvers import registry
from tests.helpers.support import disguised, make_problem
from tools.fit import H100


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "channels_last", "settings", "slow"),
    [
        ((1, 32, 384, 384), (1, 32, 1, 1), True, {}, "Conv1x1Atomic"),
        ((64, 18, 1, 1), (72, 18, 1, 1), False, {}, "Conv1x1Atomic"),
        ((1, 32, 518, 518), (1, 32, 1, 1), True, {"direction": "backward_data"}, "DirectTiled"),
        ((1, 32, 518, 518), (1, 32, 1, 1), False, {"direction": "backward_data"}, "DirectTiled"),
        ((8, 32, 518, 518), (1, 32, 1, 1), False, {}, "DirectTiled"),
        ((1, 64, 480, 640), (1, 64, 3, 3), False, {}, "DirectTiled"),
        ((1, 8, 257, 257), (128, 8, 1, 1), False, {}, "FewChannels"),
        ((16, 1, 257, 257), (1, 1, 1, 1), True, {"stride": 2, "direction": "backward_weights"}, "Depthwise"),
        ((16, 16, 128, 128), (32, 2, 7, 7), True, {"groups": 8, "direction": "backward_data"}, "ImplicitGemmWgmma"),
        ((64, 512, 28, 28), (512, 1, 3, 3), False, {"groups": 512, "direction": "backward_weights"}, "Depthwise"),
        ((64, 256, 14, 14), (256, 1, 1, 1), False, {"groups": 256}, "DepthwiseSequence"),
        ((1, 768, 7, 7), (768, 16, 3, 3), False, {"groups": 48, "direction": "backward_data"}, "DirectTiled"),
        (
            (8, 408, 28, 28),
            (408, 24, 3, 3),
            False,
            {"groups": 17, "stride": 2, "direction": "backward_data"},
            "MergedPhases",
        ),
    ],
)
def test_a_slow_solver_is_passed_over(x_shape, w_shape, channels_last, settings, slow):
    problem = make_problem(x_shape, w_shape, channels_last, padding=w_shape[2] // 2, dtype="float16", **settings)
    handle = disguised(miopy.Handle(find_mode="fast"), **vars(H100))
    assert registry.refusal(registry.solver_named(slow), problem, H100) is None
    assert miopy.explain(problem, handle=handle).solver != slow


def test_twelve_warps_never_copy_the_smallest_pieces():
    problem = make_problem((64, 42, 83, 83), (42, 42, 1, 1), True, dtype="float16", direction="backward_data")
    warps = {config.warps_m for _, config in registry.solver_named("ImplicitGemmWgmma").shortlist(problem, H100)}
    assert warps == {4, 8, 16}
