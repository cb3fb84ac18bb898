"""A converted model whose norms train on our kernels, under PyTorch's tools for gradients."""

import copy

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import miopy.torch  # noqa: E402
from miopy.torch.fusion import norms  # noqa: E402
from tests.helpers.torch_support import Residual, assert_close  # noqa: E402

pytestmark = pytest.mark.usefixtures("device")


def plain(model, x):
    return torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()])


def checkpointed(model, x):
    return torch.autograd.grad(checkpoint(model, x, use_reentrant=False).square().sum(), x)


def penalised(model, x):
    (gradient,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().mean(), [x, *model.parameters()])


def forward_mode(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos())))


def transformed(model, x):
    buffers = dict(model.named_buffers())
    return torch.func.grad(lambda x, buffers: torch.func.functional_call(model, buffers, x).square().sum())(x, buffers)


@torch.no_grad()
def without_gradients(model, x):
    return model(x)


@pytest.mark.parametrize("use", [plain, checkpointed, penalised, forward_mode, transformed, without_gradients])
@pytest.mark.parametrize("bias", [False, True])
def test_results_and_running_statistics_are_stocks(monkeypatch, use, bias):
    monkeypatch.setattr(norms, "LEAST_ON_CPU", 0)
    theirs = Residual(nn.BatchNorm2d(16), bias).to(memory_format=torch.channels_last)
    ours = miopy.torch.convert(copy.deepcopy(theirs))
    for each in (use, use, plain):
        x = torch.randn(2, 16, 4, 4).contiguous(memory_format=torch.channels_last).requires_grad_()
        assert_close(each(ours, x), each(theirs, x), 1e-3)
    assert_close(ours.state_dict(), theirs.state_dict())
    y = ours(x)  # PyTorch 2.11 frees a node with its result.
    nodes = [type(each).__name__ for each, _ in y.grad_fn.next_functions if each]
    assert bias or set(nodes) == {"AccumulateGrad"}


def test_a_pair_under_autocast_is_as_accurate_as_stock(monkeypatch, device):
    monkeypatch.setattr(norms, "LEAST_ON_CPU", 0)
    theirs = Residual(nn.BatchNorm2d(16), bias=False).to(memory_format=torch.channels_last)
    ours = miopy.torch.convert(copy.deepcopy(theirs))
    x = torch.randn(2, 16, 16, 16).bfloat16().contiguous(memory_format=torch.channels_last).requires_grad_()
    for use in (plain, plain, plain, penalised):
        with torch.autocast(device, torch.bfloat16):
            found, stocks = use(ours, x), use(theirs, x)
        for own, stock, exact in zip(found, stocks, use(theirs, x.float()), strict=True):
            assert own.dtype == stock.dtype
            assert (own - exact).norm() <= 3 * (stock - exact).norm() + 2**-8 * exact.norm()
