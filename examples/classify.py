"""Classifies a photo of a cat with a pretrained ResNet-18, every convolution in miopy.

Needs `pip install '.[examples]'`. With PyTorch installed, it also checks the logits against PyTorch's.
"""

import argparse
import importlib.util
import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file
from skimage import data, transform

import miopy

Weights = dict[str, np.ndarray]

EPSILON = 1e-5
# Each residual block's name and stride.
BLOCKS = [(f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1) for stage in (1, 2, 3, 4) for block in (0, 1)]


def photo() -> np.ndarray:
    """The middle of scikit-image's cat, normalised as in training."""
    image = transform.resize(data.cat(), (236, 355), order=3, anti_aliasing=True)[6:230, 65:289]
    return ((image - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)[None].astype(np.float32)


def logits_with_miopy(weights: Weights, x: np.ndarray) -> np.ndarray:
    def layer(x: np.ndarray, conv: str, norm: str, stride: int = 1, **epilogue: object) -> np.ndarray:
        # Batch norm folds into the weights and a bias.
        scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + EPSILON)
        w = weights[f"{conv}.weight"] * scale[:, None, None, None]
        bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
        return miopy.convolution_forward(x, w, bias, stride=stride, padding=w.shape[-1] // 2, **epilogue)

    x = layer(x, "conv1", "bn1", stride=2, activation="relu")
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), axis=(2, 3))
    x = windows[:, :, ::2, ::2].max(axis=(4, 5))
    for name, stride in BLOCKS:
        shortcut = x if stride == 1 else layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        x = layer(x, f"{name}.conv1", f"{name}.bn1", stride, activation="relu")
        x = layer(x, f"{name}.conv2", f"{name}.bn2", residual=shortcut, activation="relu")
    return x.mean(axis=(2, 3)) @ weights["fc.weight"].T + weights["fc.bias"]


def logits_with_pytorch(arrays: Weights, image: np.ndarray) -> np.ndarray:
    import torch
    from torch.nn import functional

    weights = {name: torch.tensor(array) for name, array in arrays.items()}

    def layer(x: torch.Tensor, conv: str, norm: str, stride: int = 1) -> torch.Tensor:
        w = weights[f"{conv}.weight"]
        statistics = (weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(functional.conv2d(x, w, None, stride, w.shape[-1] // 2), *statistics, eps=EPSILON)

    x = functional.max_pool2d(layer(torch.tensor(image), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for name, stride in BLOCKS:
        shortcut = x if stride == 1 else layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        x = layer(x, f"{name}.conv1", f"{name}.bn1", stride).relu()
        x = (layer(x, f"{name}.conv2", f"{name}.bn2") + shortcut).relu()
    return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"]).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", help="a local model.safetensors of timm/resnet18.a1_in1k")
    parser.add_argument("--labels", help="a local config.json whose id2label names ImageNet's classes")
    options = parser.parse_args()
    weights = load_file(options.weights or hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    labels = json.loads(Path(options.labels or hf_hub_download("microsoft/resnet-50", "config.json")).read_text())

    image = photo()
    (logits,) = logits_with_miopy(weights, image)
    odds = np.exp(logits - logits.max())
    print(f"On {miopy.default_handle().device.name}:")
    for index in np.argsort(-logits)[:3]:
        print(f"  {odds[index] / odds.sum():6.1%}  {labels['id2label'][str(index)]}")
    if importlib.util.find_spec("torch"):
        difference = np.abs(logits - logits_with_pytorch(weights, image)).max()
        print(f"Largest difference from PyTorch's logits: {difference:.1e}")
        if not difference < 1e-3:
            sys.exit("The logits disagree.")


if __name__ == "__main__":
    main()
