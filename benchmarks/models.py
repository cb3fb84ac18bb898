"""Whole models: stock PyTorch beside the same model after miopy.torch.convert, for inference and a training step.

Both sides have the same weights and input, take turns, and must agree. A ratio is PyTorch's time over miopy's.

--networks times the libraries' own classes instead. "Eager" is stock eager over plain convert. "Best" is the fastest of
stock's ways (eager or Inductor, each with or without a CUDA graph; weights frozen in inference) over our fastest.
"""

import argparse
import copy
import itertools
import os
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import ways
from networks import CLASSES, LIBRARY_NETWORKS, NETWORKS
from steps import WARM_UP_CALLS, Step, errors, graphed, inference, network, turn
from torch import Tensor, nn

import miopy
import miopy.torch

FORMATS = {"channels_first": torch.contiguous_format, "channels_last": torch.channels_last}
TASKS = ("inference", "training")
# Keeps float16 gradients from vanishing.
LOSS_SCALE = 256


def training(model: nn.Module, x: Tensor, dtype: torch.dtype) -> Step:
    """Forward, backward and SGD, under autocast for a 16-bit type. It gives the first layer's gradient."""
    labels = torch.arange(len(x), device=x.device) % CLASSES
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4 / LOSS_SCALE, momentum=0.9)
    first = next(model.parameters())

    def step() -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
            loss = nn.functional.cross_entropy(model(x), labels)
        (LOSS_SCALE * loss).backward()
        optimizer.step()
        return first.grad

    return step


def race(steps: list[Step], rounds: int, wait: Callable[[], None]) -> str:
    samples = [[turn(step, wait) for step in steps] for _ in range(rounds)]
    theirs, ours = map(statistics.median, zip(*samples, strict=True))
    return f"{theirs * 1e3:.4g} | {ours * 1e3:.4g} | {theirs / ours:.2f}"


def row(name: str, task: str, memory_format: str, options: argparse.Namespace) -> bool:
    """Prints one line of the table. False if miopy strays much further from plain float32 than PyTorch does."""
    torch.manual_seed(0)
    dtype, on_cuda = getattr(torch, options.dtype), options.device == "cuda"
    x = torch.randn(options.batch, 3, 224, 224, device=options.device)
    model = network(NETWORKS[name], x).to(memory_format=FORMATS[memory_format])
    x = x.contiguous(memory_format=FORMATS[memory_format])
    make = {"inference": inference, "training": training}[task]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = make(copy.deepcopy(model), x, torch.float32)()
    peer = copy.deepcopy(model)
    peer = miopy.torch.convert(peer, freeze=True) if options.against_frozen else peer
    steps = [make(peer, x, dtype), make(miopy.torch.convert(model), x, dtype)]
    theirs, ours = errors([step() for step in steps], exact)
    allowed = max(min(3 * theirs, theirs + 0.2), 1e-4 if task == "inference" else 2e-2)
    for step in steps * (WARM_UP_CALLS - 1):
        step()
    wait = torch.cuda.synchronize if on_cuda else lambda: None
    cells = [name, task, memory_format, race(steps, options.rounds, wait)]
    if on_cuda:
        replays = [graphed(step) for step in steps]
        cells.append(race(replays, options.rounds, wait))
        if task == "inference":
            ours = max(ours, *errors([replays[1]()], exact), key=lambda error: (error != error, error))
    print(f"| {' | '.join(cells)} | {theirs:.0e} | {ours:.0e}{'' if ours <= allowed else ' WRONG'} |", flush=True)
    return ours <= allowed


def main(arguments: list[str] | None = None) -> None:
    os.environ.setdefault("MIOPY_WORKERS", "0")  # Each first call waits for its own kernels.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--models", nargs="+", choices=NETWORKS, default=NETWORKS)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--against-frozen", action="store_true", help="the peer is convert(freeze=True), not PyTorch")
    parser.add_argument("--networks", nargs="*", choices=LIBRARY_NETWORKS, help="these, or all, of the libraries' own")
    parser.add_argument("--ways", nargs="+", choices=ways.WAYS, default=ways.WAYS, help="with --networks")
    parser.add_argument("--profile", type=Path, help="with --networks: a folder for each way's kernels and their times")
    options = parser.parse_args(arguments)

    torch.backends.cudnn.benchmark = True
    on_cuda, handle = options.device == "cuda", miopy.default_handle()
    where = torch.cuda.get_device_name() if on_cuda else f"{handle.device.name} ({handle.device.driver_family})"
    if options.networks is not None:
        print(f"{where}, PyTorch {torch.__version__}, {handle.find_mode} mode\n")
        sys.exit(None if ways.table(options.networks or [*LIBRARY_NETWORKS], options) else "A way failed, or is wrong.")
    print(f"{where}, PyTorch {torch.__version__}, {options.dtype}, batch {options.batch}, {handle.find_mode} mode\n")
    peer = "Frozen" if options.against_frozen else "PyTorch"
    times = [f"{peer} ms", "miopy ms", "Ratio"] + [f"Graphed: {peer} ms", "miopy ms", "Ratio"] * on_cuda
    columns = ["Model", "Task", "Format", *times, f"{peer}'s error", "miopy's"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    rows = itertools.product(options.tasks, options.models, options.formats)
    agreed = [row(name, task, memory_format, options) for task, name, memory_format in rows]
    if not all(agreed):
        sys.exit("The results disagree.")


if __name__ == "__main__":
    main()
