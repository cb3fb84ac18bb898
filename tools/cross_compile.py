"""Compiles the default kernels of a sample of layers for devices that are not here.

    python -m tools.cross_compile [--quick] [TARGET ...]

It fails on a kernel that does not build, takes more local memory than there is, or spills in its main loop.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from miopy.bench import workload
from miopy.device import Device
from miopy.kernels import Source, render
from miopy.problem import ConvProblem
from miopy.search import candidates
from miopy.solvers import registry
from tools import compilers


class Target(NamedTuple):
    device: Device
    compile: Callable[[Source, Device, Path], compilers.Compiled]
    # For one work-group, by the vendor's documents and not by miopy's table.
    local_kib: int


def _gpu(name: str, units: int, group_size: int, local_kib: int, **more: Any) -> Device:
    return Device(name, "", "999", "gpu", units, 1700, 1, group_size, local_kib << 10, 4 << 30, 16 << 30, False, **more)


def _nvidia(sm: int, units: int, local_kib: int, launcher: str = "cuda") -> Target:
    return Target(
        _gpu(f"sm_{sm}", units, 1024, 48, sm=sm, launcher=launcher, is_untried=sm != 90),
        compilers.for_nvidia,
        local_kib,
    )


def _x86(name: str, width: int) -> Target:
    device = replace(_gpu(name, 8, 8192, 256), platform="Intel(R) OpenCL", kind="cpu", vector_width=width)
    return Target(device, compilers.for_x86, 256)


TARGETS = {
    "sm_75": _nvidia(75, 40, 48),
    "sm_80": _nvidia(80, 108, 163),
    "sm_86-opencl": _nvidia(86, 82, 48, "opencl"),
    "sm_89": _nvidia(89, 128, 99),
    "sm_90": _nvidia(90, 132, 227),
    "sm_100": _nvidia(100, 148, 227),
    "sm_120": _nvidia(120, 170, 99),
    "gfx90a": Target(_gpu("gfx90a", 104, 256, 64, lanes=64, multiply_adds=64), compilers.for_amd, 64),
    "gfx1100": Target(_gpu("gfx1100", 48, 256, 64, lanes=32, multiply_adds=128), compilers.for_amd, 64),
    "tgllp": Target(_gpu("tgllp", 96, 512, 64, lanes=32, multiply_adds=8), compilers.for_intel_gpu, 64),
    "avx2": _x86("core-avx2", 8),
    "avx512": _x86("skx", 16),
}

# A workload, a layer's place in it, and settings. The type is float16 on a GPU unless it is given.
_SAMPLE: list[tuple[str, int, dict[str, Any]]] = [
    ("resnet50", 2, {}),
    ("resnet50", 0, {}),
    ("resnet50", 13, {"dtype": "float32", "layout": "NCHW"}),
    ("mobilenet_v2", 7, {}),
    ("resnet50", 16, {"direction": "backward_weights"}),
    ("resnet50", 6, {"direction": "backward_data"}),
    ("resnet50", 3, {}),
    ("resnet50", 20, {}),
    ("resnet50", 10, {"layout": "NCHW"}),
    ("resnet50", 9, {"dtype": "int8"}),
    ("vgg16", 5, {"dtype": "float32"}),
    ("large_depthwise", 1, {"layout": "NCHW"}),
    ("large_depthwise", 1, {}),
    ("resnext50_grouped", 0, {}),
    ("sequence_depthwise", 0, {"layout": "NCHW"}),
    ("unet3d", 3, {"batch": 1}),
    ("image_filter", 1, {"batch": 1, "dtype": "float32", "layout": "NCHW"}),
]
_QUICK = 4


def _problems(device: Device, count: int) -> Iterator[ConvProblem]:
    usual: dict[str, Any] = {"batch": 32, "layout": "NHWC", "dtype": "float16"}
    usual |= {"batch": 8, "dtype": "float32"} if device.is_cpu else {}
    for name, place, settings in _SAMPLE[:count]:
        yield workload.load(name, **usual | settings)[place].problem


def default_sources(problem: ConvProblem, device: Device) -> list[Source]:
    """Those of the cost model's first choice."""
    limit = candidates.DEFAULT_WORKSPACE_LIMIT
    plans = (
        candidates.within_limit(solver, solver.default_config(problem, device), problem, device, limit).plan
        for solver in registry.applicable(problem, device)
    )
    plan = min((each for each in plans if candidates.fits(each, device, limit)), key=lambda each: each.seconds)
    return [render(launch, device) for launch in plan.launches]


def fault(target: Target, source: Source) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.cl").write_text(source.text)
        try:
            compiled = target.compile(source, target.device, Path(folder))
        except compilers.CompileError as error:
            return f"does not build: {error}"
    if compiled.local_bytes > target.local_kib << 10:
        return f"takes {compiled.local_bytes} bytes of local memory, of {target.local_kib << 10}"
    return f"spills in its main loop: {compiled.spills[0]} (of {len(compiled.spills)})" if compiled.spills else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)}; all by default")
    parser.add_argument("--quick", action="store_true", help=f"only the first {_QUICK} layers")
    options, failures = parser.parse_args(), 0
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"no such target: {', '.join(unknown)}")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for name in options.targets or TARGETS:
            target = TARGETS[name]
            problems = _problems(target.device, _QUICK if options.quick else len(_SAMPLE))
            sources = {source: problem for problem in problems for source in default_sources(problem, target.device)}
            faults = {source: pool.submit(fault, target, source) for source in sources}
            found = {source: text for source, future in faults.items() if (text := future.result())}
            print(f"{name}: {len(sources) - len(found)} of {len(sources)} kernels pass", flush=True)
            for source, text in found.items():
                print(f"  {source.kernel} for {sources[source]} {text}", flush=True)
            failures += len(found)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
