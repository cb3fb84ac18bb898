"""A convolution's extras, from tensors down to the kernels."""

import pytest

torch = pytest.importorskip("torch")

import miopy  # noqa: E402
from miopy.torch import live, settings  # noqa: E402
from miopy.torch.binding import Convolving  # noqa: E402
from miopy.torch.fusion.packing import Packs  # noqa: E402
from miopy.torch.geometry import Geometry  # noqa: E402
from tests.helpers.torch_support import assert_close, operators_of  # noqa: E402

F = torch.nn.functional


def convolving(x, **extras):
    return Convolving(
        "forward", None, Geometry([1, 1], [1] * 4, [1, 1], 1, True), settings.current(x.dtype, x.is_cuda), **extras
    )


def tensors(device, dtype, *names):
    torch.manual_seed(0)
    images = {name: torch.randn(2, 16, 9, 8) for name in ("x", "residual", "addend")}
    every = {name: each.contiguous(memory_format=torch.channels_last) for name, each in images.items()}
    every |= {"w": torch.randn(16, 3, 3, 16).movedim(-1, 1) / 12, "bias": torch.randn(16)}
    return {name: every[name].to(device, dtype) for name in names}


def test_a_narrow_bias_is_read_where_it_lies(device):
    given = tensors(device, torch.bfloat16, "x", "w", "bias")
    _, bound = live.run(convolving(given["x"]), given, torch.bfloat16)
    assert (bound.terms, [*bound.operands.values()]) == (None, [0, 1, 2])
    given["bias"].neg_()
    assert "aten::copy_" not in operators_of(lambda: bound(*given.values()))
    expected = F.conv2d(*(each.double() for each in given.values()), padding=1)
    assert_close(bound(*given.values()).double(), expected, 1e-2)


@pytest.mark.parametrize("is_frozen", [False, True], ids=["live", "frozen"])
def test_the_last_layer_of_summed_branches(device, is_frozen):
    given = tensors(device, torch.float16, "x", "w", "bias", "residual", "addend")
    leaky = miopy.Activation("leaky_relu", slope=0.1)
    layer = convolving(given["x"], activation=leaky, input_activation=leaky, factor=1 / 3)
    packs = Packs(is_frozen)
    first, bound = packs.run(layer, given, torch.float16, 0)
    x, w, bias, residual, addend = (each.double() for each in given.values())
    expected = F.leaky_relu((F.conv2d(F.leaky_relu(x, 0.1), w, bias, padding=1) + residual + addend) / 3, 0.1)
    for result in (first, bound(*given.values())):
        assert_close(result.double(), expected, 2e-3)


def test_an_addend_is_like_the_residual():
    given = tensors("cpu", torch.float32, "x", "w", "residual", "addend")
    with pytest.raises(miopy.BadParameterError, match="like the residual"):
        convolving(given["x"]).run(given | {"addend": given["addend"][:1]})


@pytest.mark.parametrize("kind", ["forward", "transpose"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["as_given", "cast"])
def test_a_signal_with_channels_last_on_weights_with_channels_first(device, kind, dtype):
    x, w = torch.randn(2, 16, 20).to(dtype), torch.randn(16, 16, 3) / 8
    geometry, is_forward = Geometry([1], [1, 1], [1], 1, True), kind == "forward"
    layer = Convolving(kind, None if is_forward else (0,), geometry, settings.current(dtype, x.is_cuda))
    first, bound = live.run(layer, {"x" if is_forward else "y": x, "w": w}, dtype)
    assert isinstance(bound.operands["w"], int) == (x.is_cuda and dtype == w.dtype)
    expected = (F.conv1d if is_forward else F.conv_transpose1d)(x.double(), w.to(dtype).double(), padding=1)
    for result in (first, bound(x, w)):
        assert result.mT.is_contiguous()
        assert_close(result.double(), expected, 1e-4 if dtype == torch.float32 else 1e-2)


def test_a_frozen_bias_may_be_built_anew_for_each_call(device):
    given, packs = tensors(device, torch.bfloat16, "x", "w", "bias"), Packs(is_frozen=True)
    first, bound = packs.run(convolving(given["x"]), given, torch.bfloat16, 0)
    assert torch.equal(bound(given["x"], given["w"], given["bias"].clone()), first)


@pytest.mark.parametrize("images", [2, 1], ids=["image", "batch"])
def test_moments_are_those_of_the_result(device, images):
    given = tensors(device, torch.bfloat16, "x", "w", "bias") | {"moments": torch.empty(images, 1, 16, 4)}
    layer = convolving(given["x"])
    first, bound = live.run(layer, given, torch.bfloat16)
    later = given | {"x": given["x"] * 2, "moments": torch.empty(images, 1, 16, 4)}
    for result, moments in ((first, given["moments"]), (bound(*later.values()), later["moments"])):
        pivot, gaps, squares, count = moments[:, 0].unbind(-1)
        variance, mean = torch.var_mean(result.float().view(images, -1, 16, 9, 8), (1, 3, 4), correction=0)
        assert_close((pivot + gaps / count, squares / count - (gaps / count) ** 2), (mean, variance))
    with pytest.raises(miopy.BadParameterError, match="moments must be"):
        live.run(layer, given | {"moments": torch.empty(images, 1, 16, 8)[..., ::2]}, torch.bfloat16)


@pytest.mark.parametrize("images", [2, 1], ids=["image", "batch"])
def test_a_norms_terms_come_before_the_activation_and_the_padding(device, images):
    given = tensors(device, torch.bfloat16, "x", "w")
    given |= {"input_scale": torch.randn(images, 16), "input_shift": torch.randn(images, 16)}
    layer = convolving(given["x"], input_activation=miopy.Activation("swish"))
    first, bound = live.run(layer, given, torch.bfloat16)
    x, w, scale, shift = (each.double() for each in given.values())
    expected = F.conv2d(F.silu(x * scale[..., None, None] + shift[..., None, None]), w, padding=1)
    for result in (first, bound(*given.values())):
        assert_close(result.double(), expected, 1e-2)
    with pytest.raises(miopy.BadParameterError, match="scale and shift"):
        live.run(layer, given | {"input_shift": given["input_shift"][:, :8]}, torch.bfloat16)
