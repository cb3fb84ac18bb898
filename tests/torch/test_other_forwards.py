"""A module's further `forward_…` methods fuse, whether they are called by name or put in the place of `forward`."""

import copy
import pickle

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import miopy.torch  # noqa: E402
from tests.helpers.torch_support import (  # noqa: E402
    assert_close,
    assert_keeps_inferring_alike,
    conv,
    image,
    norm,
    pair,
)

pytestmark = pytest.mark.usefixtures("device")


class Foldable(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.activation = conv(), norm(), nn.SiLU()

    def forward(self, x):
        return self.activation(self.norm(self.conv(x)))

    def forward_folded(self, x):
        return self.activation(self.conv(x))


def fold(model):
    for module in model.modules():
        if isinstance(module, Foldable):
            module.forward = module.forward_folded
    return model


def fused(model):
    return [row.fused for row in miopy.torch.report(model, image()).rows]


@pytest.mark.parametrize("make", [Foldable, lambda: nn.Sequential(Foldable())])
@pytest.mark.parametrize("folds_first", [False, True])
def test_a_method_in_the_place_of_forward(make, folds_first):
    ours, theirs = pair(fold(make()) if folds_first else make())
    assert_keeps_inferring_alike(ours, theirs)
    if not folds_first:
        fold(ours), fold(theirs)
    for model in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_keeps_inferring_alike(model, theirs)
        assert fused(model) == [("swish",)]
    held = next(each for each in miopy.torch.revert(ours).modules() if isinstance(each, Foldable)).forward
    assert held.__func__ is Foldable.forward_folded


def test_each_method_keeps_its_own_meaning():
    ours, theirs = map(fold, pair(Foldable()))
    x = image()
    with torch.no_grad():
        for name in ("forward", "forward_folded") * 3:
            assert_close(getattr(type(ours), name)(ours, x), getattr(Foldable, name)(theirs, x))


def unfold(model, monkeypatch):
    del model[0].forward


def borrow(model, monkeypatch):
    model[0].forward = model[1].forward_folded


def hide(model, monkeypatch):
    model[0].forward_folded = torch.neg


def redefine(model, monkeypatch):
    monkeypatch.setattr(Foldable, "forward_folded", lambda self, x: -x)
    fold(model)


@pytest.mark.parametrize("change", [unfold, borrow, hide, redefine])
def test_later_changes_are_noticed(change, monkeypatch):
    ours, theirs = map(fold, pair(nn.Sequential(Foldable(), Foldable())))
    assert_keeps_inferring_alike(ours, theirs)
    for model in (ours, theirs):
        change(model, monkeypatch)
    assert_keeps_inferring_alike(ours, theirs)
