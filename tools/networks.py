"""The libraries' own networks, whose layers `tools.layers` collects."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

# A family's name, the batches that people run it at, and what builds and calls a network.
Network = tuple[str, tuple[int, ...], Callable[[], Any]]

_TIMM = """resnet18 resnet50d resnetv2_50 resnext50_32x4d seresnet50 res2net50_26w_4s resnest50d regnetx_016 regnety_032
regnetz_b16 efficientnet_b0 efficientnet_b3 efficientnetv2_s mobilenetv3_large_100 mobilenetv4_conv_medium mixnet_m
mnasnet_100 fbnetv3_b ghostnet_100 rexnet_150 lcnet_100 tinynet_a convnext_tiny convnextv2_nano inception_v3
inception_v4 inception_next_tiny xception41 densenet121 dpn68 dla34 hrnet_w18 cspdarknet53 darknet53 ese_vovnet39b
repvgg_a2 mobileone_s1 nfnet_l0 maxvit_tiny_rw_224 coatnet_0_rw_224 mobilevit_s mobilevitv2_100 fastvit_t8
efficientformerv2_s1 efficientvit_b1 poolformer_s12 pvt_v2_b1 focalnet_tiny_srf convmixer_768_32 hgnetv2_b2 repvit_m1_1
selecsls42b tresnet_m vit_base_patch16_224 swin_tiny_patch4_window7_224 davit_tiny caformer_s18 levit_192 rdnet_tiny
efficientnet_b5 regnety_008 hardcorenas_c skresnet34 gernet_m nextvit_small hgnet_tiny edgenext_small botnet26t_256
sequencer2d_s starnet_s2 fasternet_t1 mambaout_tiny swiftformer_s shvit_s3 twins_svt_small xcit_tiny_12_p16_224
visformer_small gcvit_xxtiny pit_s_224 coat_lite_tiny semnasnet_100 spnasnet_100 repghostnet_100 nasnetalarge
pnasnet5large cs3darknet_m ecaresnet26t gcresnext26ts halonet26t vovnet39a senet154 volo_d1_224 bat_resnext26ts
cpubone_b2pt5_dwnorm csatv2_21m efficientvim_m3 emo2_20m iformer_l_distilled lambda_resnet26t lowformer_b15
maxxvitv2_nano_rw_256 nest_small_jx nf_regnet_b4 tiny_vit_21m_224 tinynext_s vitamin_large_256 crossvit_18_240 cspnext_s
convformer_s18 mvitv2_tiny tnt_s_patch16_224 hiera_small_224"""
_FRESH_TIMM = """coatnext_nano_rw_224 cspresnet50d cspresnext50 darknetaa53 densenetblur121d dm_nfnet_f0 eca_nfnet_l2
ecaresnext50t_32x4d fbnetc_100 gc_efficientnetv2_rw_t haloregnetz_b lamhalobotnet50ts_256 regnetv_064 resnetrs152
rexnetr_200 sebotnet33ts_256 sedarknet21 seresnextaa101d_32x8d skresnext50_32x4d tf_efficientnet_lite3"""
_TORCHVISION = "alexnet vgg19 squeezenet1_1 googlenet shufflenet_v2_x1_0 wide_resnet50_2 mobilenet_v3_small"
_SEGMENTATION, _VIDEO = "deeplabv3_resnet50 lraspp_mobilenet_v3_large", "r2plus1d_18 mc3_18 s3d"


def _family(name: str) -> str:
    return re.split(r"v?[0-9_]", name.lower())[0] or name


def _run(
    build: Callable[[], Any], *shapes: tuple[int, ...], call: Callable[..., Any] | None = None
) -> Callable[[], Any]:
    return lambda: (call or (lambda model, *given: model(*given)))(build().eval(), *map(torch.empty, shapes))


def timm_networks(names: str = _TIMM) -> Iterator[Network]:
    import timm

    for name in names.split():
        shape = timm.get_pretrained_cfg_value(name, "input_size") or (3, 224, 224)
        yield _family(name), (1, 8, 32, 64), _run(functools.partial(timm.create_model, name), (1, *shape))


def torchvision_networks() -> Iterator[Network]:
    from torchvision.models import get_model

    for name in _TORCHVISION.split():
        yield _family(name), (1, 8, 32, 64), _run(functools.partial(get_model, name), (1, 3, 224, 224))
    for name in _SEGMENTATION.split():
        yield (
            _family(name),
            (1, 4, 8),
            _run(functools.partial(get_model, name, weights_backbone=None), (1, 3, 520, 520)),
        )
    for name in _VIDEO.split():
        yield (
            name,
            (1, 4, 8),
            _run(functools.partial(get_model, name), (1, 3, 16, 224, 224) if name == "s3d" else (1, 3, 16, 112, 112)),
        )


def _transformer(name: str, config: str) -> Callable[[], Any]:
    import transformers

    return lambda: getattr(transformers, name)(getattr(transformers, f"{config}Config")())


def _encoded(net: Any, x: torch.Tensor) -> Any:
    return net.encoder(x)


def _coded(net: Any, x: torch.Tensor) -> Any:
    return net.decoder(net.encoder(x))


def _decoded(net: Any, z: torch.Tensor) -> Any:
    return net.decoder(z)


def transformers_networks() -> Iterator[Network]:
    model = _transformer
    yield "wav2vec", (1, 8), _run(model("Wav2Vec2Model", "Wav2Vec2"), (1, 160000))
    yield "whisper", (1, 8), _run(model("WhisperModel", "Whisper"), (1, 80, 3000), call=_encoded)
    yield "hifigan", (1, 8), _run(model("SpeechT5HifiGan", "SpeechT5HifiGan"), (1, 300, 80))
    yield "dac", (1, 4), _run(model("DacModel", "Dac"), (1, 1, 65536), call=_coded)
    yield "segformer", (1, 8), _run(model("SegformerForSemanticSegmentation", "Segformer"), (1, 3, 512, 512))
    yield "dpt", (1, 8), _run(model("DPTForDepthEstimation", "DPT"), (1, 3, 384, 384))
    yield "upernet", (1, 4), _run(model("UperNetForSemanticSegmentation", "UperNet"), (1, 3, 512, 512))
    yield "glpn", (1, 8), _run(model("GLPNForDepthEstimation", "GLPN"), (1, 3, 480, 640))
    yield "depth", (1, 8), _run(model("DepthAnythingForDepthEstimation", "DepthAnything"), (1, 3, 518, 518))
    yield "conformer", (1, 8), _run(model("Wav2Vec2ConformerModel", "Wav2Vec2Conformer"), (1, 80000))
    yield "univnet", (1, 8), _run(model("UnivNetModel", "UnivNet"), (1, 200, 100), (1, 200, 64))
    yield "swin2sr", (1, 4), _run(model("Swin2SRForImageSuperResolution", "Swin2SR"), (1, 3, 128, 128))
    yield "rtdetr", (1, 8), _run(model("RTDetrModel", "RTDetr"), (1, 3, 640, 640))
    yield "sam", (1, 2), _run(model("SamVisionModel", "SamVision"), (1, 3, 1024, 1024))
    yield "videomae", (1, 8), _run(model("VideoMAEModel", "VideoMAE"), (1, 16, 3, 224, 224))


def diffusers_networks() -> Iterator[Network]:
    import diffusers

    def coded(net: Any, x: torch.Tensor) -> Any:
        return net.decoder(net.encoder(x)[:, : net.config.latent_channels])

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    autoencoder = functools.partial(
        diffusers.AutoencoderKL, block_out_channels=(128, 256, 512, 512), latent_channels=16, **blocks
    )
    yield "autoencoder", (1, 2), _run(autoencoder, (1, 3, 384, 640), call=coded)
    yield "tiny", (1, 4), _run(diffusers.AutoencoderTiny, (1, 3, 512, 512), call=coded)
    yield "ddpm", (1, 8), _run(diffusers.UNet2DModel, (1, 3, 64, 64), (1,))
    yield "stable", (2, 4), _run(diffusers.UNet2DConditionModel, (1, 4, 96, 96), (1,), (1, 77, 1280))
    yield "cogvideo", (1,), _run(diffusers.AutoencoderKLCogVideoX, (1, 16, 3, 30, 45), call=_decoded)
    yield "hunyuan", (1,), _run(diffusers.AutoencoderKLHunyuanVideo, (1, 16, 2, 24, 24), call=_decoded)
    yield "modelscope", (1, 2), _run(diffusers.UNet3DConditionModel, (1, 4, 8, 32, 32), (1,), (1, 77, 1024))
    yield "ltx", (1,), _run(diffusers.AutoencoderKLLTXVideo, (1, 128, 3, 8, 12), call=_decoded)
    yield "mochi", (1,), _run(diffusers.AutoencoderKLMochi, (1, 12, 2, 20, 32), call=_decoded)
    yield "sana", (1, 2), _run(diffusers.AutoencoderDC, (1, 3, 512, 512), call=_coded)
    yield "oobleck", (1, 2), _run(diffusers.AutoencoderOobleck, (1, 64, 64), call=_decoded)


def fresh_networks() -> Iterator[Network]:
    """Of families that neither the fit nor the kernels have seen. Once they are studied, they belong above."""
    import diffusers

    model = _transformer
    yield from timm_networks(_FRESH_TIMM)
    yield "sew", (1, 8), _run(model("SEWModel", "SEW"), (1, 120000))
    yield "speech2text", (1, 32), _run(model("Speech2TextModel", "Speech2Text"), (1, 900, 80), call=_encoded)
    yield "superpoint", (1, 8), _run(model("SuperPointForKeypointDetection", "SuperPoint"), (1, 1, 480, 640))
    yield "textnet", (1, 8), _run(model("TextNetModel", "TextNet"), (1, 3, 640, 640))
    yield "zoedepth", (1, 4), _run(model("ZoeDepthForDepthEstimation", "ZoeDepth"), (1, 3, 384, 384))
    yield "vivit", (1, 4), _run(model("VivitModel", "Vivit"), (1, 32, 3, 224, 224))
    yield "allegro", (1,), _run(diffusers.AutoencoderKLAllegro, (1, 4, 3, 20, 20), call=_decoded)
    yield "magvit", (1,), _run(diffusers.AutoencoderKLMagvit, (1, 16, 2, 24, 40), call=_decoded)
    yield "qwen", (1,), _run(diffusers.AutoencoderKLQwenImage, (1, 16, 1, 58, 104), call=_decoded)
    yield "adapter", (1, 4), _run(diffusers.T2IAdapter, (1, 3, 768, 768))


LIBRARIES: dict[str, Callable[[], Iterator[Network]]] = {
    "timm": timm_networks,
    "torchvision": torchvision_networks,
    "transformers": transformers_networks,
    "diffusers": diffusers_networks,
    "fresh": fresh_networks,
}
