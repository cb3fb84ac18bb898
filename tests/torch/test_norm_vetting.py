"""Norms on a device that was never tested, with a planted failure."""

import copy
import warnings
from dataclasses import replace

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import miopy.torch  # noqa: E402
from miopy.solvers.generic import norms as plans  # noqa: E402
from miopy.torch.fusion import norms  # noqa: E402
from miopy.torch.fusion.normed import Normed  # noqa: E402
from tests.helpers.torch_support import assert_close  # noqa: E402


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_batch_norm_is_tried_before_it_moves_its_statistics(device, handles, monkeypatch, tmp_path, is_wrong):
    monkeypatch.setattr("miopy.runtime.compiler.STAMP", str(tmp_path))  # No other test's verdicts count.
    monkeypatch.setattr(norms, "LEAST_ON_CPU", 0)
    x, dy, theirs = torch.randn(2, 16, 16, requires_grad=True), torch.randn(2, 16, 16), nn.BatchNorm1d(16)
    miopy.torch.set_handle(handle := handles(find_mode="fast"))
    engine, planned, ours = handle._backend_of(x).engine, plans.gradient_plan, copy.deepcopy(theirs)
    engine.device = engine.runtime.device = replace(engine.device, is_untried=True)
    if is_wrong:
        monkeypatch.setattr(plans, "gradient_plan", lambda norm, *rest: planned(replace(norm, positions=16), *rest))

    def as_written(x, gain, shift, mean, variance):
        return nn.functional.batch_norm(x, mean, variance, gain, shift, True)

    step = norms.NormStep(Normed("batch", 1e-5, momentum=0.1), ("x", "gain", "shift", "mean", "variance"), as_written)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            found, expected = step.run(x, *ours.parameters(), ours.running_mean, ours.running_var), theirs(x)
            assert_close(*([y, *torch.autograd.grad(y, x, dy)] for y in (found, expected)))
    assert_close([ours.running_mean, ours.running_var], [theirs.running_mean, theirs.running_var])
    assert ("BatchNorm" in found.grad_fn.name()) is is_wrong
    assert ["batch norm is left out" in str(each.message) for each in caught] == [True] * is_wrong
