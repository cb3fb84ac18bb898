"""Collects the distinct convolutions of real networks, which are built on PyTorch's meta device and so cost nothing.

    python -m tools.layers timm torchvision transformers diffusers > layers.jsonl

Each layer gets a layout, a direction and a batch, drawn from its shape. A third of the families are marked as held out,
and `tools.fit` leaves those alone. Once those have been looked at, `fresh` gives networks of yet other families.
"""

import functools
import json
import random
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from miopy.bench.workload import adjusted
from miopy.problem import ConvProblem

# A family's name, the batches that people run it at, and what builds and calls a network.
Network = tuple[str, tuple[int, ...], Callable[[], Any]]

_TIMM = """resnet18 resnet50d resnetv2_50 resnext50_32x4d seresnet50 res2net50_26w_4s resnest50d regnetx_016 regnety_032
regnetz_b16 efficientnet_b0 efficientnet_b3 efficientnetv2_s mobilenetv3_large_100 mobilenetv4_conv_medium mixnet_m
mnasnet_100 fbnetv3_b ghostnet_100 rexnet_150 lcnet_100 tinynet_a convnext_tiny convnextv2_nano inception_v3
inception_v4 inception_next_tiny xception41 densenet121 dpn68 dla34 hrnet_w18 cspdarknet53 darknet53 ese_vovnet39b
repvgg_a2 mobileone_s1 nfnet_l0 maxvit_tiny_rw_224 coatnet_0_rw_224 mobilevit_s mobilevitv2_100 fastvit_t8
efficientformerv2_s1 efficientvit_b1 poolformer_s12 pvt_v2_b1 focalnet_tiny_srf convmixer_768_32 hgnetv2_b2 repvit_m1_1
selecsls42b tresnet_m vit_base_patch16_224 swin_tiny_patch4_window7_224 davit_tiny caformer_s18 levit_192 rdnet_tiny
efficientnet_b5 regnety_008 hardcorenas_c skresnet34 gernet_m nextvit_small hgnet_tiny edgenext_small"""
_FRESH = """botnet26t_256 sequencer2d_s starnet_s2 fasternet_t1 mambaout_tiny swiftformer_s shvit_s3 twins_svt_small
xcit_tiny_12_p16_224 visformer_small gcvit_xxtiny pit_s_224 coat_lite_tiny semnasnet_100 spnasnet_100 repghostnet_100
nasnetalarge pnasnet5large cs3darknet_m ecaresnet26t gcresnext26ts halonet26t vovnet39a senet154 volo_d1_224"""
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


def fresh_networks() -> Iterator[Network]:
    return timm_networks(_FRESH)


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


def transformers_networks() -> Iterator[Network]:
    import transformers

    def model(name: str, config: str) -> Callable[[], Any]:
        return lambda: getattr(transformers, name)(getattr(transformers, f"{config}Config")())

    yield "wav2vec", (1, 8), _run(model("Wav2Vec2Model", "Wav2Vec2"), (1, 160000))
    yield "whisper", (1, 8), _run(model("WhisperModel", "Whisper"), (1, 80, 3000), call=lambda net, x: net.encoder(x))
    yield "hifigan", (1, 8), _run(model("SpeechT5HifiGan", "SpeechT5HifiGan"), (1, 300, 80))
    yield "dac", (1, 4), _run(model("DacModel", "Dac"), (1, 1, 65536), call=lambda net, x: net.decoder(net.encoder(x)))
    yield "segformer", (1, 8), _run(model("SegformerForSemanticSegmentation", "Segformer"), (1, 3, 512, 512))
    yield "dpt", (1, 8), _run(model("DPTForDepthEstimation", "DPT"), (1, 3, 384, 384))
    yield "upernet", (1, 4), _run(model("UperNetForSemanticSegmentation", "UperNet"), (1, 3, 512, 512))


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
    yield (
        "cogvideo",
        (1,),
        _run(diffusers.AutoencoderKLCogVideoX, (1, 16, 3, 30, 45), call=lambda net, z: net.decoder(z)),
    )


class _Listener(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.problems: list[ConvProblem] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is torch.ops.aten.convolution.default:
            x, w, _, stride, padding, dilation, is_transposed, _, groups = args
            shapes: dict[str, Any] = {
                "x_shape": tuple((result if is_transposed else x).shape),
                "w_shape": tuple(w.shape),
            }
            steps = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
            self.problems.append(ConvProblem(**shapes, **steps, dtype="float16"))
        return result


def main() -> None:
    seen = set()
    for library in sys.argv[1:]:
        for family, batches, run in globals()[f"{library}_networks"]():
            try:
                with torch.device("meta"), torch.no_grad(), _Listener() as listener:
                    run()
            except Exception as error:  # Some networks read a tensor's values.
                print(f"{family} stopped after {len(listener.problems)} layers: {error!r:.100}", file=sys.stderr)
            for problem in (each for each in listener.problems if each not in seen):
                seen.add(problem)
                pick = random.Random(str(problem)).choice
                direction = pick(["forward", "forward", "backward_data", "backward_weights"])
                batch = pick(batches) * problem.x_shape[0]
                drawn = adjusted(problem, batch, pick(["NCHW", "NHWC"]), direction=direction)
                line = {"family": family, "held_out": library == "fresh" or zlib.crc32(family.encode()) % 3 == 0}
                print(json.dumps(line | {"problem": drawn.model_dump(exclude_defaults=True)}))


if __name__ == "__main__":
    main()
