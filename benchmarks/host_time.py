"""The host's time for each call on a tiny warm layer, PyTorch's beside miopy's. The device keeps ahead of both."""

import argparse
import copy
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import miopy.torch

CALLS, ROUNDS = 100, 11
# The fixed cost of entering a compiled model, or autograd's engine, is shared among this many layers.
LAYERS = 10

Way = Callable[[], Tensor]


def ways(layer: nn.Conv2d, x: Tensor, conv2d: Callable[..., Tensor]) -> dict[str, tuple[Way, int]]:
    """Each with the convolutions that it runs."""
    w, bias, leaf, dy = layer.weight, layer.bias, x.clone().requires_grad_(), torch.ones_like(x)
    compiled = torch.compile(nn.Sequential(*[copy.deepcopy(layer) for _ in range(LAYERS)]).eval())
    alone = torch.compile(copy.deepcopy(layer))
    layers = [[(each.detach() * 1.5).requires_grad_() for each in layer.parameters()] for _ in range(LAYERS)]

    def gradients(layers: list[list[Tensor]]) -> Way:
        inputs = [leaf, *(each for parameters in layers for each in parameters)]

        def way() -> Tensor:
            y = leaf
            for parameters in layers:
                y = conv2d(y, *parameters, padding=1)
            return torch.autograd.grad(y, inputs, dy)[1]

        return way

    return {
        "miopy.torch.conv2d": (lambda: conv2d(x, w, bias, padding=1), 1),
        "A converted layer, inference": (lambda: layer(x), 1),
        f"The same under torch.compile, one of {LAYERS}": (lambda: compiled(x), LAYERS),
        "The same under torch.compile, alone": (lambda: alone(x), 1),
        f"Forward and both gradients, one of {LAYERS}": (gradients(layers), LAYERS),
        "Forward and both gradients, alone": (gradients(layers[:1]), 1),
    }


def microseconds(way: Way, layers: int, wait: Callable[[], None]) -> float:
    wait()
    started = time.perf_counter()
    for _ in range(CALLS // layers):
        way()
    return (time.perf_counter() - started) / CALLS * 1e6


def parsed(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float16")
    parser.add_argument("--bias", action="store_true")
    parser.add_argument("--channels-first", action="store_true")
    parser.add_argument("--autocast", action="store_true", help="the weights are float32, and cast in each call")
    return parser.parse_args(arguments)


def rows(options: argparse.Namespace, before_timing: Callable[[], None] = lambda: None) -> Iterator[str]:
    dtype, order = getattr(torch, options.dtype), torch.contiguous_format
    form = {"device": options.device, "memory_format": order if options.channels_first else torch.channels_last}
    torch.backends.cudnn.benchmark = True
    layer = nn.Conv2d(16, 16, 3, padding=1, bias=options.bias).eval()
    layer.to(dtype=torch.float32 if options.autocast else dtype, **form)
    x = torch.randn(1, 16, 8, 8).to(dtype=dtype, **form)
    wait = torch.cuda.synchronize if x.is_cuda else lambda: None
    theirs = ways(layer, x, nn.functional.conv2d)
    ours = ways(miopy.torch.convert(copy.deepcopy(layer)), x, miopy.torch.conv2d)
    # A model's step casts each weight once, so autocast's cache would not serve it.
    with torch.autocast(options.device, dtype, enabled=options.autocast, cache_enabled=False):
        for name in theirs:
            with torch.set_grad_enabled("gradients" in name):
                expected = theirs[name][0]().float()
                if max((ours[name][0]() - expected).norm() for _ in range(3)) > 0.05 * expected.norm():
                    sys.exit(f"{name}: the results disagree")
        before_timing()
        for name in theirs:
            with torch.set_grad_enabled("gradients" in name):
                samples = [[microseconds(*side[name], wait) for side in (theirs, ours)] for _ in range(ROUNDS + 1)]
            stock, converted = map(statistics.median, zip(*samples[1:], strict=True))
            yield f"| {name} | {stock:.1f} | {converted:.1f} | {stock / converted:.2f} |"


def main() -> None:
    os.environ.setdefault("MIOPY_WORKERS", "0")  # Each first call waits for its own kernels.
    print("| Way | PyTorch µs | miopy µs | Ratio |\n|---|--:|--:|--:|", *rows(parsed()), sep="\n")


if __name__ == "__main__":
    main()
