"""miopy.torch, on the CPU and, where there is one, on CUDA."""

import pytest

import miopy

torch = pytest.importorskip("torch")

import miopy.torch  # noqa: E402

F = torch.nn.functional


@pytest.fixture(params=["cpu", "cuda"])
def randn(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU and a CUDA build of PyTorch")
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False, deterministic=True):
        yield lambda *shape: torch.randn(shape, device=request.param, requires_grad=True)


def assert_same_with_gradients(name, tensors, **options):
    ours, theirs = (getattr(module, name)(*tensors, **options) for module in (miopy.torch, F))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    dy = torch.randn_like(theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, tensors, dy) for y in (ours, theirs)), rtol=1e-4, atol=1e-4)
    return ours


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("name", "x_shape", "w_shape", "options"),
    [
        ("conv1d", (4, 11), (6, 4, 4), {"padding": "same"}),
        ("conv2d", (2, 4, 9, 8), (6, 2, 3, 3), {"stride": 2, "padding": 1, "groups": 2}),
        ("conv3d", (1, 2, 5, 6, 4), (6, 2, 2, 3, 1), {"dilation": (2, 1, 1)}),
        ("conv_transpose1d", (2, 3, 5), (3, 6, 3), {"dilation": 3, "output_padding": 2}),
        ("conv_transpose2d", (2, 4, 5, 4), (4, 6, 3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
    ],
)
def test_functions_and_their_gradients(randn, name, x_shape, w_shape, options):
    assert_same_with_gradients(name, (randn(*x_shape), randn(*w_shape), randn(6)), **options)


def test_channels_last_carries_over(randn):
    x = randn(2, 8, 6, 5).contiguous(memory_format=torch.channels_last)
    y = assert_same_with_gradients("conv2d", (x, randn(4, 8, 3, 3)))
    assert y.is_contiguous(memory_format=torch.channels_last)
    y.relu_()


def test_gradient_functions(randn):
    x, w, dy = randn(2, 4, 10, 9), randn(6, 4, 3, 3), randn(2, 6, 5, 5)
    for name, arguments in (("conv2d_input", (x.shape, w, dy)), ("conv2d_weight", (x, w.shape, dy))):
        ours, theirs = (
            getattr(module, name)(*arguments, stride=2, padding=1) for module in (miopy.torch, torch.nn.grad)
        )
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    with pytest.raises(miopy.BadParameterError, match="input_size"):
        miopy.torch.conv2d_input((2, 4, 20, 9), w, dy, stride=2, padding=1)


def test_mismatched_types_are_refused(randn):
    with pytest.raises(miopy.BadParameterError, match=r"weight is torch\.float16"):
        miopy.torch.conv2d(randn(1, 2, 4, 4), randn(2, 2, 1, 1).half())
