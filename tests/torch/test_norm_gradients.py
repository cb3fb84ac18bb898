"""The norms' kernels in training, against PyTorch in float64."""

import itertools

import pytest

import miopy

torch = pytest.importorskip("torch")

from torch.nn import functional as F  # noqa: E402, N812

import miopy.torch  # noqa: E402
from miopy.torch.fusion import norms  # noqa: E402
from miopy.torch.fusion.norm_gradients import Gradients, forward_launches  # noqa: E402
from miopy.torch.fusion.normed import DIFFERENTIABLE, Normed  # noqa: E402

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("device")]

EPS = 1e-5
RELU, SWISH = miopy.Activation("relu"), miopy.Activation("swish")
AFFINE, RUNNING = ("gain", "shift"), ("mean", "variance", "count")


@pytest.fixture
def on_target(target, device):
    miopy.torch.set_handle(target if device == "cpu" else None)


@pytest.fixture
def orders(on_target, target, device):
    """Whether the channels lie last. Compiling is slow on the CPU, so there each target takes one order."""
    return (False, True) if device == "cuda" else (target.device.is_cpu,)


def laid_out(x, last):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x


def operands(normed, x, last, roles):
    along = (x.shape[1], *[1] * (x.dim() - 2)) if normed.kind == "unit" else (x.shape[normed.axis],)
    makers = {
        "residual": lambda: laid_out(torch.randn(x.shape).to(x.dtype), last),
        "variance": lambda: torch.rand(along),
        "count": lambda: torch.tensor(7),
    }
    given = {"x": laid_out(x, last)} | {role: makers.get(role, lambda: torch.randn(along))() for role in roles}
    return {role: each.requires_grad_(role in DIFFERENTIABLE) for role, each in given.items()}


def widened(given):
    return {role: each.detach().double().requires_grad_(each.requires_grad) for role, each in given.items()}


def assert_near(found, expected, tolerance, scale=None):
    assert found.shape == expected.shape
    assert (found.double() - expected).norm() <= tolerance * (expected if scale is None else scale).norm()


def assert_right(normed, x, last, roles=AFFINE):
    given = operands(normed, x, last, roles)
    exact, tolerance = widened(given), max(torch.finfo(x.dtype).eps, 2e-5)
    y, shortcut = norms.run_in_training(normed, given, x.dtype, last)
    expected, dy = normed.by_operators(exact), torch.randn(x.shape).to(x.dtype)
    wanted = [role for role in given if role in DIFFERENTIABLE]
    truths = dict(
        zip(wanted, torch.autograd.grad(expected, [exact[role] for role in wanted], dy.double()), strict=True)
    )
    for result, gradient in ((y, laid_out(dy, last)), (shortcut(*given.values()), laid_out(dy, not last))):
        assert (result.dtype, result.stride()) == (x.dtype, given["x"].stride())
        assert_near(result, expected, tolerance)
        for role, found in zip(
            wanted, torch.autograd.grad(result, [given[role] for role in wanted], gradient), strict=True
        ):
            assert_near(found, truths[role], tolerance, truths["shift"] if role == "bias" else None)
    if "mean" in given:
        seen = exact["x"].detach() + (exact["bias"].detach().view(-1, *[1] * (x.dim() - 2)) if "bias" in given else 0)
        for _ in range(2):
            F.batch_norm(seen, exact["mean"], exact["variance"], training=True, momentum=normed.momentum)
        assert_near(given["mean"], exact["mean"], 1e-6)
        assert_near(given["variance"], exact["variance"], 1e-5)
        assert given["count"] == 9


@pytest.mark.usefixtures("on_target")
@pytest.mark.parametrize("last", [False, True])
def test_batch_norms_of_any_size_and_mean(last):
    normed, roles = Normed("batch", EPS, activation=RELU, momentum=0.3), ("bias", *AFFINE, *RUNNING, "residual")
    for shape in [(3, 32, 4, 4), (2, 48, 50, 40), (5, 272, 2, 2, 4), (1, 16, 48)]:
        for mean in (0, 1e4):
            assert_right(normed, torch.randn(shape) + mean, last, roles)


def test_group_norms_of_any_size_and_mean(orders):
    for shape, groups in [((2, 32, 4, 4), 4), ((1, 48, 50, 40), 3), ((3, 16, 2, 4, 6), 8), ((2, 272, 16), 1)]:
        for last, mean in itertools.product(orders, (0, 1e4)):
            normed = Normed("group", EPS, groups, activation=SWISH)
            assert_right(normed, torch.randn(shape) + mean, last, ("bias", *AFFINE))


def test_norms_over_channels(orders):
    for shape in [(2, 5, 3, 96), (1, 300, 16), (2, 3, 1040)]:
        for mean in (0, 1e4):
            assert_right(Normed("layer", EPS, activation=SWISH), torch.randn(shape) + mean, False)
    assert_right(Normed("rms", EPS), torch.randn(2, 9, 3079).half(), False, ["gain"])
    for last in orders:
        x = torch.randn(2, 48, 2, 4, 6)
        x[0, :, 1, 1, 1] /= 1000
        assert_right(Normed("unit", 0.1, factor=48**0.5, activation=SWISH), x, last, ["gain"])


def test_odd_sizes_in_sixteen_bits_without_gain_or_shift():
    assert_right(Normed("group", EPS), (torch.randn(2, 6, 37, 71) + 8).bfloat16(), False, ["residual"])


@pytest.mark.parametrize("name", ["leaky_relu", "clip", "elu", "hswish", "mish", "hard_sigmoid", "gelu"])
def test_slopes(name):
    normed = Normed("batch", EPS, activation=miopy.Activation(name))
    given = operands(normed, torch.randn(2, 16, 64), True, (*AFFINE, "residual"))
    given["residual"].data *= 10 ** torch.linspace(-1, 3, 64)
    exact, dy = widened(given), laid_out(torch.randn(2, 16, 64), True)
    gradients = Gradients(normed, [*given], True)
    with torch.no_grad():
        terms = forward_launches(Normed("batch", EPS), {role: given[role] for role in ("x", *AFFINE)}, dy.dtype, True)
        known = given | {"dy": dy, "terms": terms(given["x"], given["gain"], given["shift"])[1]}
        found = gradients.run(*map(known.get, gradients.reads))[-1]
    (expected,) = torch.autograd.grad(normed.by_operators(exact), exact["residual"], dy.double())
    torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=1e-5)


def test_gradients_can_be_differentiated_and_batched():
    normed = Normed("batch", EPS, activation=RELU, momentum=0.3)
    given = operands(normed, torch.randn(3, 32, 4, 4), True, ("bias", *AFFINE, *RUNNING, "residual"))
    dys = torch.randn(2, 3, 32, 4, 4)

    def derivatives(norm, tensors):
        inputs = [tensors[role] for role in ("residual", "gain", "shift")]
        y = norm(tensors | {"x": tensors["residual"].sin()})
        batched = torch.autograd.grad(y, inputs, dys.to(y.dtype), retain_graph=True, is_grads_batched=True)
        (first,) = torch.autograd.grad(y.square().sum(), inputs[0], create_graph=True)
        return *batched, *torch.autograd.grad(first.square().sum(), inputs)

    found = derivatives(lambda tensors: norms.run_in_training(normed, tensors, torch.float32, True)[0], given)
    for ours, expected in zip(found, derivatives(normed.by_operators, widened(given)), strict=True):
        assert_near(ours, expected, 2e-5)
    assert given["count"] == 8


@pytest.mark.parametrize("kind", ["batch", "group"])
def test_given_moments_stand_for_the_first_pass(kind):
    normed, x = Normed(kind, EPS, 4 if kind == "group" else None, activation=SWISH), torch.randn(2, 32, 16) + 100
    parts = [
        torch.stack([part[..., 0], (gaps := part - part[..., :1]).sum(2), gaps.square().sum(2), gaps[..., 0] + size], 2)
        for size, part in zip((3, 13), x.split((3, 13), 2), strict=True)
    ]
    given = operands(normed, x, True, AFFINE) | {"moments": torch.stack([*parts, torch.zeros(2, 32, 4)], 1)}
    run = norms.run_in_training if kind == "batch" else norms.run
    assert_near(run(normed, given, x.dtype, True)[0], normed.by_operators(widened(given)), 2e-5)


@pytest.mark.tiny
@pytest.mark.usefixtures("on_target")
@pytest.mark.parametrize("last", [False, True])
def test_the_smallest(last):
    x = torch.randn(2, 16, 16)
    assert_right(Normed("batch", EPS, activation=RELU, momentum=0.3), x, last, ("bias", *AFFINE, *RUNNING, "residual"))
    assert_right(Normed("group", EPS, 2, activation=SWISH), x, last, ("bias", *AFFINE))
    assert_right(Normed("unit", EPS, activation=SWISH), x, last, ["gain"])
