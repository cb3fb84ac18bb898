"""Kinds of array, `output`, and what a call costs in compiles and memory."""

import numpy as np
import pytest

import miopy.ndimage
from miopy.ndimage.planning import Filter, plan_of
from miopy.solvers.common.filter_passes import Pass, Reach
from tests.ndimage.drawing import assert_as_scipy, picture, scipy_ndimage

X = picture(np.random.default_rng(0), (40, 50, 3), "uint8")
BLURRED = scipy_ndimage.gaussian_filter(X, 1.5, axes=(0, 1))


def blur(x, handle, **keywords):
    return miopy.ndimage.gaussian_filter(x, 1.5, axes=(0, 1), handle=handle, **keywords)


def test_a_result_is_of_the_inputs_kind(handle, placed):
    x, w, z = placed(X), np.arange(3, dtype=np.float32), (X * (1 + 2j)).astype(np.complex64)
    for result, expected in (
        (blur(x, handle), BLURRED),
        (miopy.ndimage.gaussian_filter(x, 0, handle=handle), X),
        (miopy.ndimage.convolve1d(x, placed(w), 0, handle=handle), scipy_ndimage.convolve1d(X, w, 0)),
        (miopy.ndimage.laplace(placed(z), axes=(0, 1), handle=handle), scipy_ndimage.laplace(z, axes=(0, 1))),
    ):
        assert type(result) is type(x) and result is not x
        np.testing.assert_array_equal(handle._to_host(result), expected, strict=True)


def test_output_may_be_the_input(handle, placed):
    x = placed(X)
    if hasattr(x, "at"):
        pytest.skip("JAX's arrays cannot be written to")
    assert blur(x, handle, output=x) is x
    np.testing.assert_array_equal(handle._to_host(x), BLURRED)


def test_views_in_and_out(handle):
    canvas = np.zeros((40, 100, 3), np.uint8)
    blur(np.asfortranarray(X), handle, output=canvas[:, ::2])
    np.testing.assert_array_equal(canvas[:, ::2], BLURRED)
    assert not canvas[:, 1::2].any()


def test_a_new_size_of_picture_or_filter_compiles_nothing(handle):
    blur(X, handle)
    compiles = handle.stats.compiles, len(handle._engine.compiler._programs)
    for shape, sigma in (((1, 33, 3), 1.5), ((301, 1700, 3), 1.4)):
        x = picture(np.random.default_rng(0), shape, "uint8")
        assert_as_scipy(handle, "gaussian_filter", x, sigma, axes=(0, 1))
    assert (handle.stats.compiles, len(handle._engine.compiler._programs)) == compiles


@pytest.mark.parametrize(("axes", "launches", "results"), [(2, 1, 0), (3, 2, 1), (5, 4, 1)])
def test_scratch_is_at_most_one_more_result(target, axes, launches, results):
    passes = tuple(Pass("line", (Reach(axis, 3, 1),), np.full(3, 0.3).tobytes()) for axis in range(axes))
    plan, _ = plan_of(Filter(passes, 0j), (100,) * axes, "float32", "float32", target.device)
    assert (len(plan.launches), plan.workspace_bytes) == (launches, results * 4 * 100**axes)


@pytest.mark.tiny
@pytest.mark.kernels
@pytest.mark.parametrize("mode", ["constant", "wrap"])
def test_each_kernel_stays_in_bounds(target, mode):
    x, keywords = X[:19, :23], {"axes": (0, 1), "mode": mode}
    assert_as_scipy(target, "correlate", x, np.random.default_rng(0).random((4, 11)) / 22, **keywords)
    assert_as_scipy(target, "gaussian_filter", x.astype(np.float32), 1, **keywords)
    assert_as_scipy(target, "uniform_filter", x, 17, **keywords)
    assert_as_scipy(target, "uniform_filter", X[:2, :, :2].copy(), 17, origin=8, axes=1, mode=mode)
