"""Counts the compiles that 200 different shapes cost from an empty home, and times the kernels that they share.

python benchmarks/varying_shapes.py [--mode hybrid] [--layout NHWC] [--speed] [LAYER ...]
"""

import argparse
import random
import statistics
import tempfile
import time

import numpy as np

import miopy
from miopy.bench import workload
from miopy.bench.entrants import our_call

SHAPES = 200
# Channels first: the weights, the other settings, the largest batch and the range of each extent.
LAYERS = {
    "speech": ((64, 40, 5), {"padding": 2}, 16, (50, 1500)),
    "speech-strided": ((64, 64, 3), {"padding": 1, "stride": 2}, 16, (50, 1500)),
    "speech-depthwise": ((64, 1, 15), {"padding": 7, "groups": 64}, 16, (50, 1500)),
    "detection": ((32, 32, 3, 3), {"padding": 1}, 4, (20, 100)),
    "detection-1x1": ((64, 32, 1, 1), {}, 4, (20, 100)),
    "detection-strided": ((32, 16, 3, 3), {"padding": "same", "stride": 2}, 4, (20, 100)),
    "detection-stem": ((32, 3, 7, 7), {"padding": 3, "stride": 2}, 4, (60, 200)),
    "detection-depthwise": ((32, 1, 3, 3), {"padding": 1, "groups": 32}, 4, (20, 100)),
}
CALLS = ("forward", "Convolution", "backward_data", "backward_weights")


def problems_of(name, kind, layout):
    w_shape, settings, most_batch, (least, most) = LAYERS[name]
    generator, shapes = random.Random(0), {}
    while len(shapes) < SHAPES:
        extents = (generator.randint(least, most) for _ in w_shape[2:])
        shapes[generator.randint(1, most_batch), w_shape[1] * settings.get("groups", 1), *extents] = None
    settings = settings | ({"packed_weights": True} if kind == "Convolution" else {"direction": kind})
    return [workload.adjusted(miopy.ConvProblem(x_shape=x, w_shape=w_shape, **settings), None, layout) for x in shapes]


def runner(problem, handle, layer):
    arrays = {name: np.ones(problem.shape_of(name), np.float32) for name in problem.operands}
    return (lambda: layer(arrays["x"])) if layer else our_call(problem, arrays, None, handle)


def seconds(run):
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def measure(name, kind, options):
    problems, (_, settings, *_) = problems_of(name, kind, options.layout), LAYERS[name]
    with tempfile.TemporaryDirectory() as home:
        handle, layer = miopy.Handle(find_mode=options.mode, home=home), None
        if kind == "Convolution":
            w = np.ones(problems[0].w_shape, np.float32)
            layer = miopy.Convolution(w, layout=problems[0].layout, handle=handle, **settings)
        firsts = [seconds(runner(problem, handle, layer)) for problem in problems]
        line = f"{name:20} {kind:17} {handle.stats.compiles:8} {handle.stats.benchmarks:10}"
        if options.speed:
            shared = own = 0
            for problem in problems[-3:]:
                run = runner(problem, handle, layer)
                shared += seconds(run)  # The second call is the last on shared kernels.
                own += statistics.median([seconds(run) for _ in range(6)][1:])
            line += f" {statistics.median(firsts) * 1e3:14.1f} {own / shared:14.2f}"
    print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", default=list(LAYERS), metavar="LAYER", help=", ".join(LAYERS))
    parser.add_argument("--calls", nargs="+", default=CALLS, choices=CALLS)
    parser.add_argument("--mode", default="hybrid")
    parser.add_argument("--layout", default="NCHW")
    parser.add_argument("--speed", action="store_true", help="also time first calls, and shared against own kernels")
    options = parser.parse_args()
    print(f"{'layer':20} {'call':17} compiles benchmarks" + options.speed * "  first call ms   share of own")
    for name in options.layers:
        for kind in options.calls:
            measure(name, kind, options)


if __name__ == "__main__":
    main()
