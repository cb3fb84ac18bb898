"""The causal update on a device that was never tested, with a planted failure."""

import warnings
from dataclasses import replace

import pytest

torch = pytest.importorskip("torch")

import miopy.torch  # noqa: E402
from miopy.torch import causal_update  # noqa: E402
from tests.helpers.torch_support import assert_close  # noqa: E402


@pytest.mark.parametrize("is_wrong", [False, True])
def test_the_causal_update_is_tried_before_it_touches_the_state(device, handles, monkeypatch, tmp_path, is_wrong):
    monkeypatch.setattr("miopy.runtime.compiler.STAMP", str(tmp_path))  # No other test's verdicts count.
    x, state, weight, bias = torch.randn(2, 6), torch.randn(2, 6, 4), torch.randn(6, 4), torch.randn(6)
    miopy.torch.set_handle(handle := handles(find_mode="fast"))
    engine, planned = handle._backend_of(x).engine, causal_update._launch
    engine.device = engine.runtime.device = replace(engine.device, is_untried=True)
    if is_wrong:
        monkeypatch.setattr(causal_update, "_launch", lambda *given, **more: replace(planned(*given, **more), groups=0))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            window = torch.cat([state[:, :, 1:], x[:, :, None]], 2)
            result = miopy.torch.causal_conv1d_update(x, state, weight, bias, "relu")
            assert_close([result, state], [((window * weight).sum(2) + bias).relu(), window])
    assert ["causal_conv1d_update is left out" in str(each.message) for each in caught] == [True] * is_wrong
