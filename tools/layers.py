"""Collects the distinct convolutions of real networks, which are built on PyTorch's meta device and so cost nothing.

    python -m tools.layers timm torchvision transformers diffusers fresh > layers.jsonl

Each layer gets a layout, a direction and a batch, drawn from its shape. A third of the families are marked as held out,
and `tools.fit` leaves those alone. `fresh`, which goes last, gives the layers of other families that those lack.
"""

import argparse
import json
import random
import sys
import zlib
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from miopy.bench.workload import adjusted
from miopy.problem import ConvProblem
from tools.networks import LIBRARIES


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


def _drawn(problem: ConvProblem, batches: tuple[int, ...], count: int) -> list[ConvProblem]:
    pick = random.Random(str(problem)).choice
    drawn: dict[ConvProblem, None] = {}
    while len(drawn) < count:
        direction = pick(["forward", "forward", "backward_data", "backward_weights"])
        batch = pick(batches) * problem.x_shape[0]
        drawn[adjusted(problem, batch, pick(["NCHW", "NHWC"]), direction=direction)] = None
    return list(drawn)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("libraries", nargs="+", choices=LIBRARIES)
    parser.add_argument("--draws", type=int, choices=range(1, 7), default=1, help="how many problems a layer gives")
    settings, seen = parser.parse_args(), set()
    for library in settings.libraries:
        for family, batches, run in LIBRARIES[library]():
            try:
                with torch.device("meta"), torch.no_grad(), _Listener() as listener:
                    run()
            except Exception as error:  # Some networks read a tensor's values.
                print(f"{family} stopped after {len(listener.problems)} layers: {error!r:.100}", file=sys.stderr)
            line = {"family": family, "held_out": library == "fresh" or zlib.crc32(family.encode()) % 3 == 0}
            for problem in (each for each in listener.problems if each not in seen):
                seen.add(problem)
                for drawn in _drawn(problem, batches, settings.draws):
                    marks = {"library": library, "problem": drawn.model_dump(exclude_defaults=True)}
                    print(json.dumps(line | marks))


if __name__ == "__main__":
    main()
