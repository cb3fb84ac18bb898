"""Pooling and squeeze-and-excite's gate, as kernels and as steps of a converted model."""

import functools

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402, N812
from torch.utils.checkpoint import checkpoint  # noqa: E402

import miopy.torch  # noqa: E402
from miopy.solvers.generic.pooling import Gate, Mean, Window  # noqa: E402
from miopy.torch import binding  # noqa: E402
from miopy.torch.fusion import pooling  # noqa: E402
from miopy.torch.fusion.pooling import PoolStep  # noqa: E402
from miopy.torch.live import Bound  # noqa: E402
from tests.helpers.torch_support import assert_close, conv, image, operators_of, pair  # noqa: E402

pytestmark = pytest.mark.usefixtures("device")

# Several blocks of channels with a short last one, and runs that need a second launch.
SHAPES = [(2, 16, 7, 5), (1, 336, 3, 3), (3, 16, 1, 3), (1, 16, 130, 101)]


@pytest.fixture
def on_target(target, device, monkeypatch):
    miopy.torch.set_handle(target if device == "cpu" else None)
    # Steps leave tensors that would have to be copied to PyTorch. Here they are copied, in the order of their memory.
    monkeypatch.setattr(pooling, "_lies_on", lambda *_: True)
    monkeypatch.setattr(binding, "as_laid_out", lambda tensor, _: tensor.movedim(1, -1))


def images(shape, dtype):
    x = (torch.randn(shape) + 1).to(dtype, memory_format=torch.channels_last)
    x[0, 1, 0, 0], x[0, 2, -1, -1], x[0, 3] = torch.nan, torch.inf, -torch.inf
    return x


def assert_right(pooled, function, *tensors):
    step, tolerance = PoolStep(pooled, function), 4 * torch.finfo(tensors[0].dtype).eps
    stock, exact = function(*tensors), function(*(each.double() for each in tensors))
    for result in (step.run(*tensors), step.run(*tensors)):
        assert (result.dtype, result.stride()[1:]) == (stock.dtype, stock.stride()[1:])
        torch.testing.assert_close(result.double(), exact, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert isinstance(step.shortcut_for(*tensors), Bound)


@pytest.mark.kernels
@pytest.mark.usefixtures("on_target")
@pytest.mark.parametrize(("dtype", "shapes"), [(torch.float32, SHAPES), (torch.bfloat16, [(2, 3, 4, 5)])])
def test_the_kernels_agree_with_pytorch(dtype, shapes, device):
    for shape in SHAPES + shapes if device == "cuda" else shapes:
        x = images(shape, dtype) if shape[1] > 3 else torch.randn(shape).to(dtype, memory_format=torch.channels_last)
        assert_right(Mean(), lambda x: x.mean((2, 3)), x)
        assert_right(Mean(), lambda x: x.mean((2, 3), keepdim=True), x)
        assert_right(Mean(), lambda x: F.adaptive_avg_pool2d(x, 1), x)
        assert_right(Window("max", (3, 3), (2, 2), (1, 1)), lambda x: F.max_pool2d(x, 3, 2, 1), x)
        assert_right(Window("max", (3, 3), (2, 3), (1, 0)), lambda x: F.max_pool2d(x, 3, (2, 3), (1, 0), 1, True), x)
        for counts in (False, True):
            average = functools.partial(F.avg_pool2d, kernel_size=3, stride=2, padding=1, count_include_pad=counts)
            assert_right(
                Window("average", (3, 3), (2, 2), (1, 1), counts), functools.partial(average, ceil_mode=True), x
            )
        gate = 4 * torch.randn(*shape[:2], 1, 1).to(dtype)
        gate[0, 0] = torch.nan
        assert_right(Gate(), lambda x, gate: gate * x, x, gate)
        gate[0, -1] = -torch.inf
        assert_right(Gate(has_sigmoid=True), lambda x, gate: x * gate.sigmoid(), x, gate)
        assert_right(Gate(True, True, True), lambda x, gate, y: (x * gate.sigmoid() + y).relu(), x, gate, x.flip(1))


@pytest.mark.kernels
@pytest.mark.usefixtures("on_target")
@pytest.mark.parametrize(
    ("dtype", "shape", "window"),
    [
        (torch.float32, (2, 16, 9, 12), Window("max", (3, 3), (2, 2), (1, 1))),
        (torch.bfloat16, (2, 24, 8, 11), Window("max", (3, 2), (1, 3), (1, 0))),
        (torch.float16, (1, 5, 5, 5), Window("max", (2, 2), (2, 2), (0, 0))),
    ],
)
def test_a_maximum_hands_its_gradient_to_the_same_element_as_in_pytorch(dtype, shape, window):
    def function(x):
        return F.max_pool2d(x, window.taps, window.stride, window.padding, ceil_mode=True)

    # Whole numbers make many ties, and sums that are exact.
    x, step = images(shape, dtype).round(), PoolStep(window, function)
    x[0, 1, 1, 1] = torch.nan
    reference = x.cpu().float().contiguous().requires_grad_()
    dy = torch.randint(1, 9, (expected := function(reference)).shape).to(dtype)
    (gradient,) = torch.autograd.grad(expected, reference, dy.cpu().float())
    for is_differentiable in (False, False, True):
        y = step.run(x.requires_grad_())
        assert [(each.dtype, each.shape) for each in y.grad_fn.saved_tensors] == [(torch.uint8, y.shape)]
        assert y.stride() == function(x).stride()
        (dx,) = torch.autograd.grad(y, x, dy.requires_grad_(is_differentiable), create_graph=is_differentiable)
        found = [each.detach().cpu().float() for each in (y, dx)]
        torch.testing.assert_close(found, [expected.detach(), gradient], rtol=0, atol=0, equal_nan=True)


def test_a_pooled_block_trains_under_a_checkpoint_and_has_second_derivatives(device, handle):
    def derivatives(model, x):
        (first,) = torch.autograd.grad(checkpoint(model, x, use_reentrant=False).square().sum(), x)
        (again,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return first, torch.autograd.grad(again.square().sum(), model[0].weight)[0]

    models = [each.train() for each in pair(nn.Sequential(conv(), nn.ReLU(), nn.MaxPool2d(3, 2, 1)))]
    for _ in range(2):
        x = image().contiguous(memory_format=torch.channels_last).requires_grad_()
        assert_close(*(derivatives(model, x) for model in models), 1e-3)
    if device == "cuda" or handle.device.is_cpu:
        y = models[0](x)
        assert [each.dtype for each in y.grad_fn.saved_tensors] == [torch.uint8]


class Excited(nn.Module):
    def __init__(self, squeeze, excite):
        super().__init__()
        self.first, self.pool, self.inner, self.last = conv(), nn.MaxPool2d(3, 1, 1), nn.Conv2d(4, 4, 1), conv()
        self.squeeze, self.excite = squeeze, excite

    def forward(self, x):
        x = self.pool(self.first(x).relu())
        return self.last(self.excite(x, self.inner(self.squeeze(x))))


SPELLINGS = {
    "timm": (lambda x: x.mean((2, 3), keepdim=True), lambda x, gate: x * torch.sigmoid(gate)),
    "with a shortcut": (
        lambda x: F.avg_pool2d(x, 2, ceil_mode=True).mean((-1, -2), keepdim=True),
        lambda x, gate: F.relu(x + x * gate.sigmoid()),
    ),
    "torchvision": (lambda x: F.adaptive_avg_pool2d(x, (1, 1)), lambda x, gate: F.hardsigmoid(gate) * x),
}
NEAR_MISSES = {
    "a gate for each position": (lambda x: x, lambda x, gate: x * gate.sigmoid()),
    "a mean over rows": (lambda x: x.mean((0, 2), keepdim=True), lambda x, gate: x * gate.sigmoid()),
    "a dilated window": (lambda x: F.max_pool2d(x, 2, dilation=5), lambda x, gate: x * gate.sigmoid()),
    "x is read again": (SPELLINGS["timm"][0], lambda x, gate: x * gate.sigmoid() - x),
    "a shortcut that is broadcast": (SPELLINGS["timm"][0], lambda x, gate: (x * gate.sigmoid() + gate).relu()),
    "a divisor": (lambda x: F.avg_pool2d(x, 5, divisor_override=3), lambda x, gate: x * gate.sigmoid()),
}


@pytest.mark.parametrize("name", [*SPELLINGS, *NEAR_MISSES])
def test_a_converted_block_agrees_in_either_order(name, device, handle):
    ours, theirs = pair(Excited(*(SPELLINGS | NEAR_MISSES)[name]))
    with torch.no_grad():
        for order in (torch.contiguous_format, torch.channels_last):
            for _ in range(3):
                x = image().contiguous(memory_format=order)
                assert_close(ours(x), theirs(x))
        if name in SPELLINGS and (device == "cuda" or handle.device.is_cpu):
            assert operators_of(lambda: ours(x)) >= {"miopy::max", "miopy::mean", "miopy::gate"}
