"""Modules that are given tuples and lists of tensors, as dense blocks and a U-Net's skips are."""

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import miopy.torch  # noqa: E402
from tests.helpers.torch_support import assert_close, conv, image, norm, pair  # noqa: E402

pytestmark = pytest.mark.usefixtures("device")


class Joining(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.tap = conv(), norm(), nn.Identity()

    def forward(self, features):
        features = [features] if isinstance(features, torch.Tensor) else features
        y = self.norm(self.conv(self.tap(features[0]))).relu()
        return torch.cat([y, *features[1:]], 1) * (2 if isinstance(features, list) else 3)


class Popping(Joining):
    def forward(self, features):
        y = features if isinstance(features, torch.Tensor) else features.pop()
        return self.norm(self.conv(y)).relu()


class Outer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        features = [x, -x, 2 * x]
        return self.inner(features), len(features), self.inner(features)


def assert_calls_alike(ours, theirs, features):
    with torch.no_grad():
        for _ in range(3):
            given = [type(features)(features), type(features)(features)]
            assert_close(ours(given[0]), theirs(given[1]))
            assert_close(*given)


def test_each_kind_and_length_gets_its_own_answer():
    ours, theirs = pair(Joining())
    for features in ([image()], (image(),), [image(), image()], (image(), image(), image())):
        assert_calls_alike(ours, theirs, features)
        assert miopy.torch.report(ours, features).fused == 1
    assert_calls_alike(ours, theirs, [image()] * 2)


def test_a_list_is_changed_as_by_the_stock_model():
    assert_calls_alike(*pair(Popping()), [image(), image()])


@pytest.mark.parametrize("inner", [Joining, Popping])
def test_a_list_that_is_made_inside_is_passed_on(inner):
    ours, theirs = pair(Outer(inner()))
    x = image()
    with torch.no_grad():
        for _ in range(3):
            assert_close(ours(x), theirs(x))
    assert miopy.torch.report(ours, x).fused == 2


def test_a_list_that_a_hook_extends_is_read_afterwards():
    results, x, features = [], image(), []
    for model in pair(Joining()):
        model.tap.register_forward_hook(lambda *_: features.append(-x))
        with torch.no_grad():
            for _ in range(3):
                features[:] = [x]
                results.append(model(features))
    assert_close(results[:3], results[3:])
