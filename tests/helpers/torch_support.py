"""What the tests of miopy.torch share."""

import copy

import torch
from torch import nn

import miopy.torch


def assert_close(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def operators_of(run):
    """The names of the PyTorch operators that `run` reaches, at any depth."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run()
    return {event.name for event in profile.events()}


def pytorchs_convolutions(run):
    return {name for name in operators_of(run) if name.startswith("aten::") and "conv" in name}


def conv(**options):
    """Nearly all layers in these tests have one shape, so that they share their kernels."""
    return nn.Conv2d(4, 4, 3, padding=1, **options)


def norm():
    layer = nn.BatchNorm2d(4)
    with torch.no_grad():
        for tensor in (layer.weight, layer.bias, layer.running_mean):
            tensor.normal_()
        layer.running_var.uniform_(0.5, 2)
    return layer


def image():
    return torch.randn(2, 4, 6, 6)


class Residual(nn.Module):
    def __init__(self, norm, bias=True):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(16, 16, 1, bias=bias), norm

    def forward(self, x):
        return (self.norm(self.conv(x)) + x).relu()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(conv(bias=False), norm(), nn.ReLU(inplace=True))
        self.conv, self.norm = conv(), norm()

    def forward(self, x):
        y = self.norm(self.conv(self.first(x)))
        y += x
        return nn.functional.relu(y)


def pair(model, **options):
    """The model converted, and a stock copy, both in eval mode."""
    stock = copy.deepcopy(model.eval())
    return miopy.torch.convert(model, **options), stock


def assert_infers_alike(ours, theirs, x=None, tolerance=1e-4):
    x = image() if x is None else x
    with torch.no_grad():
        assert_close(ours(x.clone()), theirs(x.clone()), tolerance)


def assert_keeps_inferring_alike(ours, theirs, x=None, tolerance=1e-4):
    """Later calls take a shorter way than the first."""
    for _ in range(3):
        assert_infers_alike(ours, theirs, x, tolerance)
