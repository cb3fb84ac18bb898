"""Holds over a hundred architectures of timm, transformers and diffusers against stock PyTorch, at small size.

Each must give stock's result and strides with every convolution on miopy: after convert, in a converted model's
gradients, and under the compile backend. Nothing is timed. Compiling would take hours, so by default all layers share
the universal kernels, and the backend's graphs are traced as for Inductor and then interpreted. The norms'
kernels and the choice of layout serve as they would on tensor cores.
"""

import argparse
import contextlib
import copy
import importlib
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import miopy.torch
from miopy.search.background.scheduler import Scheduler
from miopy.torch import compat
from miopy.torch.compiled.backend import backend
from miopy.torch.fusion import layout, norms

WAYS = ("convert", "gradients", "backend")
# A model, and its keyword arguments.
Made = tuple[nn.Module, dict[str, Any]]

TIMM = """
resnet10t resnet14t resnetblur18 seresnet18 ecaresnet26t resnext26ts skresnet18 resnest14d res2net50_48w_2s tresnet_m
resnetv2_18 resnetv2_50x1_bit resnetv2_50d_gn resnetv2_50d_evos nf_resnet26 nf_regnet_b0 test_nfnet regnetx_002
regnety_002 regnetz_005 efficientnet_b0 tf_efficientnet_lite0 tf_efficientnetv2_b0 efficientnet_cc_b0_4e mixnet_s
mnasnet_050 mobilenetv1_100 mobilenetv2_035 mobilenetv3_small_050 tf_mobilenetv3_small_075 mobilenetv4_conv_small_050
lcnet_035 tinynet_e fbnetc_100 hardcorenas_a ghostnet_050 ghostnetv2_100 rexnet_100 mobileone_s0 repvgg_a0
repghostnet_050 repvit_m0_9 convnext_atto convnextv2_atto convnext_zepto_rms inception_next_atto starnet_s050
fasternet_t0 densenet121 dla46_c dpn48b cs3darknet_s darknet17 ese_vovnet19b_dw hgnetv2_b0 selecsls42 gernet_s
hrnet_w18_small mobilevit_xxs mobilevitv2_050 edgenext_xx_small efficientvit_b0 poolformer_s12 poolformerv2_s12
pvt_v2_b0 focalnet_tiny_srf fastvit_t8 swiftformer_xs mambaout_femto xcit_nano_12_p16_224
test_byobnet test_convnext test_efficientnet_gn test_efficientnet_ln test_resnet
"""

_IMAGE = {"pixel_values": (2, 3, 32, 32)}
_ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
_STAGES = {"hidden_sizes": [8, 16, 16, 32], "depths": [1, 1, 1, 1]}
_SPEECH = _ENCODER | {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
_SPEECH |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
_WAVE, _TOKENS = {"input_values": (2, 400)}, {"input_ids": [[1, 2, 3, 4, 5, 6, 7]]}
_LANGUAGE = {"vocab_size": 16, "hidden_size": 16, "num_hidden_layers": 2}
# By the model's class: its configuration, and its inputs' shapes or values.
TRANSFORMERS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "ResNetModel": (_STAGES | {"embedding_size": 8}, _IMAGE),
    "BitModel": ({"hidden_sizes": [32, 32], "depths": [1, 1], "embedding_size": 8, "num_groups": 2}, _IMAGE),
    "RegNetModel": (_STAGES | {"embedding_size": 8, "groups_width": 8}, _IMAGE),
    "ConvNextModel": (_STAGES, _IMAGE),
    "ConvNextV2Model": (_STAGES, _IMAGE),
    "MobileNetV1Model": ({"depth_multiplier": 0.25}, _IMAGE),
    "MobileNetV2Model": ({"depth_multiplier": 0.25}, _IMAGE),
    "PoolFormerModel": (_STAGES, _IMAGE),
    "SegformerModel": (_STAGES | {"num_attention_heads": [1, 1, 1, 1]}, _IMAGE),
    "ViTModel": (_ENCODER | {"image_size": 32}, _IMAGE),
    "Wav2Vec2Model": (_SPEECH, _WAVE),
    "HubertModel": (_SPEECH | {"feat_extract_norm": "layer"}, _WAVE),
    "WavLMModel": (_SPEECH, _WAVE),
    "Data2VecAudioModel": (_SPEECH, _WAVE),
    "Wav2Vec2ConformerModel": (_SPEECH, _WAVE),
    "SpeechT5HifiGan": ({"upsample_initial_channel": 32}, {"spectrogram": (2, 5, 80)}),
    "EncodecModel": ({"hidden_size": 8, "num_filters": 2, "codebook_size": 1024}, {"input_values": (1, 1, 700)}),
    "WhisperForAudioClassification": (
        {"d_model": 12, "encoder_layers": 1, "encoder_ffn_dim": 8, "max_source_positions": 8},
        {"input_features": (2, 80, 16)},
    ),
    "MambaModel": (_LANGUAGE, _TOKENS),
    "FalconMambaModel": (_LANGUAGE, _TOKENS),
    "ConvBertModel": (_ENCODER | {"vocab_size": 16, "embedding_size": 16}, _TOKENS),
    "SqueezeBertModel": (_ENCODER | {"vocab_size": 16, "embedding_size": 16}, _TOKENS),
}

_WIDTHS = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
_CODER = _WIDTHS | {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
_PICTURE, _NOISE = {"sample": (1, 3, 16, 16)}, {"sample": (1, 4, 8, 8), "timestep": [3]}
_UNET = _WIDTHS | {"in_channels": 4, "out_channels": 4, "attention_head_dim": 4}


def _blocks(down: str, up: str) -> dict[str, Any]:
    return {"down_block_types": (down, "DownBlock2D"), "up_block_types": (up, "UpBlock2D")}


# By the model's class, and after a colon what is special about it.
DIFFUSERS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "AutoencoderKL": (_CODER, _PICTURE),
    "VQModel": (_CODER, _PICTURE),
    "AutoencoderTiny": ({"encoder_block_out_channels": (8,) * 4, "decoder_block_out_channels": (8,) * 4}, _PICTURE),
    "AutoencoderKLWan": ({"base_dim": 4, "z_dim": 4, "num_res_blocks": 1}, {"sample": (1, 3, 5, 16, 16)}),
    "AutoencoderOobleck": (
        {"encoder_hidden_size": 4, "decoder_channels": 4, "decoder_input_channels": 2}
        | {"channel_multiples": [1, 2], "downsampling_ratios": [2, 4]},
        {"sample": (1, 2, 64)},
    ),
    "UNet2DModel": (_UNET | _blocks("AttnDownBlock2D", "AttnUpBlock2D"), _NOISE),
    "UNet2DModel:scale_shift": (
        _UNET
        | _blocks("ResnetDownsampleBlock2D", "ResnetUpsampleBlock2D")
        | {"resnet_time_scale_shift": "scale_shift"},
        _NOISE,
    ),
    "UNet2DConditionModel": (
        _UNET | _blocks("CrossAttnDownBlock2D", "CrossAttnUpBlock2D") | {"cross_attention_dim": 8},
        _NOISE | {"encoder_hidden_states": (1, 3, 8)},
    ),
}


def of_timm(name: str) -> Made:
    return importlib.import_module("timm").create_model(name, num_classes=0), {"x": torch.randn(2, 3, 64, 64)}


def of_library(library: str, name: str, sizes: dict[str, Any], inputs: dict[str, Any]) -> Made:
    kind = getattr(importlib.import_module(library), name.partition(":")[0])
    model = kind(kind.config_class(**sizes)) if library == "transformers" else kind(**sizes)
    return model, {
        key: torch.randn(each) if type(each) is tuple else torch.tensor(each) for key, each in inputs.items()
    }


ARCHITECTURES: dict[str, Callable[[], Made]] = {name: partial(of_timm, name) for name in TIMM.split()} | {
    name: partial(of_library, library, name, *case)
    for library, cases in (("transformers", TRANSFORMERS), ("diffusers", DIFFUSERS))
    for name, case in cases.items()
}


@torch.no_grad()
def bring_to_life(model: nn.Module) -> None:
    """Gains that start at zero, and statistics that start at nought and one, would hide errors."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() and tensor.dim() == 1 and tensor.min() == tensor.max():
            tensor.add_(torch.rand_like(tensor) * 0.2)


def results_of(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and value.is_floating_point():
        yield value
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ():
        yield from results_of(each)


def outcome(model: nn.Module, inputs: dict[str, Any], with_gradients: bool) -> list[Tensor]:
    with torch.set_grad_enabled(with_gradients):
        results = list(results_of(model(**inputs)))
        if not with_gradients:
            return results
        weights = [each for each in model.parameters() if each.dim() > 2 and each.requires_grad]
        loss = sum((each * torch.arange(each.numel()).view(each.shape).cos()).sum() for each in results)
        return [torch.cat([each.flatten() for each in torch.autograd.grad(loss, weights, materialize_grads=True)])]


def strides(tensors: list[Tensor]) -> list[list[int]]:
    return [[stride for stride, size in zip(each.stride(), each.shape, strict=True) if size > 1] for each in tensors]


def verdict(way: str, stock: nn.Module, inputs: dict[str, Any]) -> str:
    """It starts with "ok" if all is well."""
    torch.compiler.reset()
    outcome(stock, inputs, False)  # The older weight norm cannot be copied while its weight wants a gradient.
    ours = torch.compile(stock, backend=backend) if way == "backend" else miopy.torch.convert(copy.deepcopy(stock))
    expected = outcome(stock, inputs, way == "gradients")
    # A rounding can flip a ReLU, which moves a gradient by far more than it moves a result.
    tolerance = 2e-2 if way == "gradients" else 1e-3
    for _ in range(1 if way == "gradients" else 2):
        results = outcome(ours, inputs, way == "gradients")
        for result, wanted in zip(results, expected, strict=True):
            if not (error := float((result - wanted).double().norm() / (wanted.double().norm() + 1e-300))) <= tolerance:
                return f"WRONG by {error:.0e}"
        if way == "backend" and strides(results) != strides(expected):
            # Dynamo misjudges some strides of a batch of one, and then stock's own compiled results lie otherwise too.
            expected = outcome(torch.compile(stock), inputs, False)
        if strides(results) != strides(expected):
            return f"STRIDES {strides(results)}, not {strides(expected)}"
    if way == "gradients":
        return "ok"
    report = miopy.torch.report(ours, **inputs)
    word = "ok" if report.through_miopy == report.total else "SKIPPED"
    return f"{word} {report.through_miopy}/{report.total}, {report.fused} fused"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="ARCHITECTURE", default=ARCHITECTURES)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--own-kernels", action="store_true", help="let each layer get its own kernels")
    parser.add_argument("--inductor", action="store_true", help="let Inductor generate the rest of the backend's code")
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - ARCHITECTURES.keys():
        parser.error(f"{', '.join(sorted(unknown))} is not among {', '.join(ARCHITECTURES)}")

    warnings.simplefilter("ignore", FutureWarning)
    failures = 0
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(norms, "LEAST_ON_CPU", 0))
        patches.enter_context(mock.patch.object(layout, "pays", lambda x: True))
        # Each weight-normed layer has a class of its own, and past this many Dynamo leaves a function to PyTorch.
        patches.enter_context(torch._dynamo.config.patch(recompile_limit=256))
        if not options.own_kernels:
            patches.enter_context(mock.patch.object(Scheduler, "submit", lambda _, job: job))
        if not options.inductor:
            interpret = torch._dynamo.lookup_backend("aot_eager")
            patches.enter_context(
                mock.patch.object(compat, "compile_with_inductor", lambda *given: interpret(*given[:2]))
            )
        print(f"| Architecture | {' | '.join(options.ways)} |\n{'|---' * (1 + len(options.ways))}|")
        for name in options.names:
            torch.manual_seed(0)
            try:
                stock, inputs = ARCHITECTURES[name]()
                bring_to_life(stock.eval())
                cells = [verdict(way, stock, inputs) for way in options.ways]
            except Exception as error:
                cells = [f"ERROR {error!r:.300}"]
            failures += not all(cell.startswith("ok") for cell in cells)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print(f"\n{len(options.names) - failures} of {len(options.names)} agree.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
