"""Times the first call on each layer of a workload: from an empty home, and again in a later process.

Every figure comes from a process of its own, once the device is open. The drivers' own caches start empty too.
python benchmarks/first_call.py [WORKLOAD] [--mode hybrid] [--every 1] [--layout NCHW] [--packed]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

import miopy
from miopy.bench import workload


def first_call(problem):
    """Its seconds beyond those of a warm call, and the work that it did."""
    handle = miopy.Handle()
    x, w = np.ones(problem.x_shape, np.float32), np.ones(problem.w_shape, np.float32)
    options = {name: getattr(problem, name) for name in ("stride", "padding", "dilation", "groups", "layout")}
    stamps = [time.perf_counter()]
    layer = miopy.Convolution(w, handle=handle, **options) if problem.packed_weights else None
    for _ in range(4):
        layer(x) if layer else miopy.convolution_forward(x, w, handle=handle, **options)
        stamps.append(time.perf_counter())
    first, *warm = np.diff(stamps)
    return {"seconds": first - min(warm), "compiles": handle.stats.compiles, "benchmarks": handle.stats.benchmarks}


def in_new_process(problem, mode, home):
    folders = dict.fromkeys(("MIOPY_HOME", "POCL_CACHE_DIR", "CUDA_CACHE_PATH"), home)
    command = [sys.executable, __file__, "--problem", problem.model_dump_json()]
    variables = os.environ | folders | {"MIOPY_FIND_MODE": mode}
    return json.loads(subprocess.run(command, env=variables, check=True, stdout=subprocess.PIPE).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="resnet50")
    parser.add_argument("--mode", default="hybrid")
    parser.add_argument("--every", type=int, default=1, help="take every so many layers")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--layout", default="NCHW")
    parser.add_argument("--packed", action="store_true", help="call a Convolution")
    parser.add_argument("--problem", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.problem:
        print(json.dumps(first_call(miopy.ConvProblem(**json.loads(options.problem)))))
        return
    layers = workload.load(options.workload, options.batch, options.layout, packed_weights=options.packed)
    firsts, laters = [], []
    print(f"{'layer':64} first s  compiles  benchmarks  later ms")
    for layer in layers[:: options.every]:
        with tempfile.TemporaryDirectory() as home:
            first, later = (in_new_process(layer.problem, options.mode, home) for _ in range(2))
        assert later["compiles"] == later["benchmarks"] == 0, later
        firsts.append(first["seconds"])
        laters.append(later["seconds"] * 1e3)
        counts = f"{first['compiles']:9} {first['benchmarks']:11}"
        print(f"{layer.problem.geometry_text:64} {firsts[-1]:7.2f} {counts} {laters[-1]:9.1f}", flush=True)
    print(f"From an empty home: mean {statistics.mean(firsts):.2f} s, most {max(firsts):.2f} s")
    print(f"In a later process: mean {statistics.mean(laters):.1f} ms, most {max(laters):.1f} ms")


if __name__ == "__main__":
    main()
