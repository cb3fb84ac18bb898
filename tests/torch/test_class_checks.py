"""A model that tells its modules apart by their classes takes the same branches after convert."""

import pickle

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import miopy.torch  # noqa: E402
from tests.helpers.torch_support import Block, assert_keeps_inferring_alike, conv, image, pair  # noqa: E402

pytestmark = pytest.mark.usefixtures("device")

Alias = Block


def is_convolution(layer):
    return type(layer) is nn.Conv2d


class Choosing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.kind = nn.ModuleList([conv(), Block(), nn.Sequential(conv(), nn.ReLU())]), nn.Sequential

    def forward(self, x):
        for layer in self.layers:
            x = -layer(x) if self.is_chosen(layer) else layer(x)
        return x


class ByEquality(Choosing):
    def is_chosen(self, layer):
        return type(layer) in (Block, nn.Sequential)


class ByHelper(Choosing):
    @staticmethod
    def is_chosen(layer):
        return is_convolution(layer)


class ByAlias(Choosing):
    def is_chosen(self, layer):
        return layer.__class__ is not Alias


class ByAttribute(Choosing):
    def is_chosen(self, layer):
        return any(type(each) is self.kind for each in [layer])


@pytest.mark.parametrize(
    ("kind", "kept"), [(ByEquality, []), (ByHelper, [0, 1, 2]), (ByAlias, [1]), (ByAttribute, [2])]
)
def test_the_same_branches_are_taken(kind, kept):
    """A block whose convolutions all keep their class has nothing to fuse, and so keeps its own."""
    ours, theirs = pair(kind())
    assert [place for place in range(3) if type(ours.layers[place]) is type(theirs.layers[place])] == kept
    for model in (ours, pickle.loads(pickle.dumps(ours))):
        assert_keeps_inferring_alike(model, theirs)
        report = miopy.torch.report(model, image())
        assert report.through_miopy == report.total == 4
    assert vars(miopy.torch.revert(ours).layers[0]).keys() == vars(theirs.layers[0]).keys()
