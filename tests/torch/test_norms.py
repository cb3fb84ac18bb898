"""The norms' kernels, against PyTorch in float64."""

import pytest

import miopy

torch = pytest.importorskip("torch")

from torch.nn import functional as F  # noqa: E402, N812

import miopy.torch  # noqa: E402
from miopy.torch.fusion import norms  # noqa: E402
from miopy.torch.fusion.norms import Normed  # noqa: E402

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("device")]

SWISH = miopy.Activation("swish")
EPS = 1e-5


def exactly(normed, x, gain=None, shift=None):
    x, gain, shift = (None if each is None else each.double() for each in (x, gain, shift))
    if normed.kind == "group":
        y = F.group_norm(x.contiguous(), normed.groups or x.shape[1], gain, shift, EPS)
    elif normed.kind == "layer":
        y = F.layer_norm(x, x.shape[-1:], gain, shift, EPS)
    elif normed.kind == "rms":
        y = F.rms_norm(x, x.shape[-1:], gain, EPS)
    else:
        y = F.normalize(x, dim=1, eps=EPS) * normed.factor * gain
    return F.silu(y) if normed.activation else y


def assert_right(normed, x, last, roles=("gain", "shift")):
    shape = (x.shape[1], *[1] * (x.dim() - 2)) if normed.kind == "unit" else (x.shape[normed.axis],)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x
    given = {"x": x} | {role: torch.randn(shape).to(x.dtype) for role in roles}
    first, bound = norms.run(normed, given, x.dtype, last)
    tolerance = max(torch.finfo(x.dtype).eps, 2e-5)
    for result in (first, bound(*given.values())):
        assert (result.dtype, result.stride()) == (x.dtype, x.stride())
        expected = exactly(normed, **given)
        torch.testing.assert_close(result.double(), expected, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.fixture
def on_target(target, device):
    miopy.torch.set_handle(target if device == "cpu" else None)


@pytest.mark.usefixtures("on_target")
@pytest.mark.parametrize("last", [False, True])
def test_group_norms_of_any_size_and_mean(last):
    for shape, groups in [((2, 32, 6, 6), 4), ((1, 48, 50, 46), 3), ((3, 16, 2, 5, 6), None), ((1, 272, 20), 1)]:
        for mean in (0, 1e4):
            assert_right(Normed("group", EPS, groups, activation=SWISH), torch.randn(shape) + mean, last)
    x = torch.randn(2, 32, 30, 30) + 100
    x[0, :, 0, 0], x[1, 3, 7, 7] = 0, torch.nan
    assert_right(Normed("group", EPS, 4, activation=SWISH), x, last)


@pytest.mark.usefixtures("on_target")
def test_norms_over_channels():
    for shape in [(2, 5, 3, 96), (1, 300, 16), (2, 3, 1040)]:
        for mean in (0, 1e4):
            assert_right(Normed("layer", EPS, activation=SWISH), torch.randn(shape) + mean, False)
    assert_right(Normed("rms", EPS), torch.randn(2, 9, 7).half(), False, ["gain"])
    for last in (False, True):
        x = torch.randn(2, 48, 2, 5, 6)
        x[0, :, 1, 1, 1] = 0
        assert_right(Normed("unit", EPS, factor=48**0.5, activation=SWISH), x, last, ["gain"])


@pytest.mark.parametrize("last", [False, True])
def test_terms_for_a_convolution_to_apply(last):
    normed, x = Normed("group", EPS, 4, gives_terms=True), torch.randn(2, 32, 6, 6) + 8
    given = {"x": x, "gain": torch.randn(32), "shift": torch.randn(32)}
    first, bound = norms.run(normed, given, x.dtype, last)
    for scale, shift in (first, bound(*given.values()), normed.by_operators(given)):
        found = x * scale[..., None, None] + shift[..., None, None]
        torch.testing.assert_close(found.double(), exactly(normed, **given), rtol=2e-5, atol=2e-5)


def test_odd_sizes_in_sixteen_bits_without_gain_or_shift():
    assert_right(Normed("group", EPS, 2), (torch.randn(2, 6, 37, 71) + 8).bfloat16(), False, [])


@pytest.mark.tiny
@pytest.mark.usefixtures("on_target")
@pytest.mark.parametrize("last", [False, True])
def test_the_smallest(last):
    x = torch.randn(1, 16, 20)
    assert_right(Normed("group", EPS, 2, activation=SWISH), x, last)
    assert_right(Normed("unit", EPS, activation=SWISH), x, last, ["gain"])
