"""Filters on a device that was never tested, with planted failures."""

from dataclasses import replace

import numpy as np
import pytest

import miopy
import miopy.signal
from miopy.ndimage import planning, running, vetting
from miopy.signal import device_fft
from tests.helpers.support import disguised
from tests.ndimage.drawing import assert_as_scipy, pick, picture, random_call

X = picture(np.random.default_rng(0), (40, 50, 3), "uint8")


@pytest.fixture
def untried(handles, monkeypatch, tmp_path):
    monkeypatch.setattr("miopy.runtime.compiler.STAMP", str(tmp_path))  # No other test's verdicts count.
    return disguised(handles(find_mode="fast"), is_untried=True)


def spoil(monkeypatch, name, **changes):
    planned = getattr(planning, name)
    monkeypatch.setattr(planning, name, lambda *given: (launch := planned(*given)) and replace(launch, **changes))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "bool", "float32", "complex64"])
def test_what_kernels_are_held_to_is_scipys_result(handle, monkeypatch, dtype):
    monkeypatch.setattr(running, "filtered", lambda _, work, x, target: vetting._filtered(work, x, target.dtype))
    generator = np.random.default_rng(0)
    for name in miopy.ndimage.__all__ * 6:
        shape = pick(generator, [(50,), (9, 20), (12, 7, 3), (1, 3)])
        arguments, keywords = random_call(generator, name, shape, dtype == "complex64")
        keywords["cval"] = round(keywords["cval"].real) if name == "uniform_filter" else keywords["cval"]
        assert_as_scipy(handle, name, picture(generator, shape, dtype), *arguments, **keywords)


def test_kernels_that_are_right_pass(untried):
    z = (X * (1 + 2j)).astype(np.complex64)
    assert_as_scipy(untried, "gaussian_filter", X, 1.5, axes=(0, 1))
    assert_as_scipy(untried, "laplace", z, axes=(0, 1), mode="constant", cval=1j)
    assert_as_scipy(untried, "uniform_filter", X, 17, axes=(0, 1), mode="wrap", origin=3)
    for mode, count in (("valid", 396), ("full", 404)):
        assert miopy.signal.convolve(np.ones(400), np.ones(5), mode, "direct", handle=untried).shape == (count,)


@pytest.mark.parametrize("changes", [{"groups": 0}, {"source": "no kernel at all"}], ids=["wrong", "unbuildable"])
def test_a_failing_kernel_gives_way_with_one_warning(untried, monkeypatch, changes):
    for name in ("strips_launch", "tiles_launch"):
        spoil(monkeypatch, name, **changes)
    with pytest.warns(miopy.MiopyWarning, match="fast image filter is left out") as caught:
        for size in (3, 5):
            assert_as_scipy(untried, "uniform_filter", X, size, axes=(0, 1))
    assert len(caught) == 1
    spoil(monkeypatch, "general_launch", source="nor this")
    with pytest.warns(miopy.MiopyWarning), pytest.raises(miopy.DeviceError, match="no kernel for this filter"):
        miopy.ndimage.uniform_filter(X, 7, axes=(0, 1), handle=untried)


def test_a_failing_fft_gives_way(untried, monkeypatch):
    planned = device_fft.solver_plan

    def idle(*given):
        problem, candidate = planned(*given)
        launches = tuple(replace(each, groups=0, seconds=0) for each in candidate.plan.launches)
        return problem, replace(candidate, plan=replace(candidate.plan, launches=launches))

    monkeypatch.setattr(device_fft, "solver_plan", idle)
    x, w = np.ones(5000, np.float32), np.ones(64, np.float32)
    with pytest.warns(miopy.MiopyWarning, match="Fft is left out"):
        np.testing.assert_allclose(miopy.signal.convolve(x, w, "valid", "fft", handle=untried), 64, 1e-5)
