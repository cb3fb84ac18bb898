"""The libraries' own classes, at small size: everything runs on miopy, what can fuse does, and the results agree."""

import pytest

torch = pytest.importorskip("torch")

import miopy.torch  # noqa: E402
from miopy.torch.fusion import norms, upsampling  # noqa: E402
from tests.helpers.torch_support import assert_close, pair  # noqa: E402

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture(autouse=True)
def whatever_the_size(monkeypatch, device, handle):
    if device == "cpu" and not handle.device.is_cpu:
        pytest.skip("norms of CPU tensors fuse only on a CPU device")
    monkeypatch.setattr(norms, "LEAST_ON_CPU", 0)
    monkeypatch.setattr(upsampling, "pays", lambda x, w: True)


def first_of(result):
    return result if isinstance(result, torch.Tensor) else first_of(result[0])


def checked(model, *inputs, **keywords):
    """Gives each operation that miopy ran, with what it took over."""
    with torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.is_floating_point():
                tensor.add_(torch.rand_like(tensor) * 0.05)
        ours, theirs = pair(model)
        expected = first_of(theirs(*inputs, **keywords))
        for _ in range(3):
            result = first_of(ours(*inputs, **keywords))
            assert_close(result / expected.abs().max(), expected / expected.abs().max())
            assert result.stride() == expected.stride()
    report = miopy.torch.report(ours, *inputs, **keywords)
    assert report.through_miopy == report.total > 0, report
    return [" ".join((row.operation, *row.fused)) for row in report.rows]


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def test_mamba(transformers):
    config = transformers.MambaConfig(vocab_size=8, hidden_size=4, state_size=2, num_hidden_layers=2)
    assert len(checked(transformers.MambaModel(config), torch.randint(8, (1, 6)))) == 2


def test_whisper(transformers):
    sizes = {"d_model": 8, "num_mel_bins": 8, "encoder_layers": 1, "encoder_attention_heads": 1, "encoder_ffn_dim": 8}
    config = transformers.WhisperConfig(**sizes, max_source_positions=8)
    model = transformers.models.whisper.modeling_whisper.WhisperEncoder(config)
    assert checked(model, input_features=torch.randn(1, 8, 16)) == ["convolution gelu"] * 2


@pytest.mark.parametrize(
    ("norm", "expected"),
    [
        ("group", ["convolution", "group norm gelu", "convolution gelu"]),
        ("layer", ["convolution", "layer norm gelu"] * 2),
    ],
)
def test_wav2vec2(transformers, norm, expected):
    sizes = {"conv_dim": (16, 16), "conv_stride": (2, 2), "conv_kernel": (3, 3)}
    config = transformers.Wav2Vec2Config(**sizes, feat_extract_norm=norm)
    model = transformers.models.wav2vec2.modeling_wav2vec2.Wav2Vec2FeatureEncoder(config)
    assert checked(model, torch.randn(1, 80)) == expected


def test_convnext(transformers, device):
    layer = transformers.models.convnext.modeling_convnext.ConvNextLayer(transformers.ConvNextConfig(), 16)
    rest = ["linear gelu", "linear scale"] if device == "cpu" else ["layer norm"]
    assert checked(layer, torch.randn(1, 16, 6, 6)) == ["convolution", *rest]


def test_weight_normed_hifigan(transformers):
    block = transformers.models.speecht5.modeling_speecht5.HifiGanResidualBlock(4, 3, (1,))
    block.apply_weight_norm()
    expected = ["convolution leaky_relu before leaky_relu", "convolution residual"]
    assert checked(block, torch.randn(1, 4, 16)) == expected


def test_a_detectors_backbone_with_frozen_norms(transformers):
    block = transformers.models.resnet.modeling_resnet.ResNetBasicLayer(4, 4)
    with torch.no_grad():
        transformers.models.detr.modeling_detr.replace_batch_norm(block)
    expected = ["convolution batch norm relu", "convolution batch norm residual relu"]
    assert checked(block, torch.randn(2, 4, 6, 6)) == expected


def test_an_image_autoencoders_decoder():
    blocks = pytest.importorskip("diffusers.models.unets.unet_2d_blocks")
    model = blocks.UpDecoderBlock2D(4, 4, resnet_groups=2)
    expected = ["group norm swish", "convolution", "group norm swish", "convolution residual", "convolution upsampling"]
    assert checked(model, torch.randn(2, 4, 6, 6), temb=None) == expected


def test_a_video_autoencoders_block():
    wan = pytest.importorskip("diffusers.models.autoencoders.autoencoder_kl_wan")
    model, x = wan.WanResidualBlock(4, 4), torch.randn(1, 4, 2, 4, 4)
    expected = ["unit norm swish", "convolution padding", "unit norm swish", "convolution padding residual"]
    assert checked(model, x) == expected
    assert checked(model.conv1, x, cache_x=torch.randn(1, 4, 1, 4, 4)) == ["convolution padding"]


def test_a_saved_pipeline_loads_as_the_stock_one(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    ours, theirs = pair(diffusers.UNet2DModel(block_out_channels=[8], norm_num_groups=2, **blocks))
    diffusers.DDPMPipeline(ours, diffusers.DDPMScheduler()).save_pretrained(tmp_path)
    loaded = diffusers.DDPMPipeline.from_pretrained(tmp_path).unet
    assert type(ours) is not type(loaded) is type(theirs)
    assert_close(loaded.state_dict(), theirs.cpu().state_dict())
