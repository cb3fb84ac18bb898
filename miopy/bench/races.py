"""Times one problem's entrants side by side, and checks each one's result."""

import importlib.util
import itertools
import statistics
import time
from dataclasses import dataclass, field
from typing import Any

import pyopencl.array as cl_array

from miopy.api.handle import Handle
from miopy.bench.entrants import OURS, Entrant, our_call
from miopy.dtypes import FLOAT8
from miopy.problem import ConvProblem
from miopy.runtime.opencl import OpenCLStream
from miopy.search.measure.verification import TrialData
from miopy.solvers.base import Traits

QUEUE = "miopy (OpenCL queue)"
CALLS_PER_SAMPLE = 10
# By its third call a shape has its own kernel.
WARMING_CALLS = 3

_ROUNDS = 5
_TURN_SECONDS = 0.03
# Long enough for the last entrant's idle threads to stop spinning.
PAUSE_SECONDS = 0.025


@dataclass
class Race:
    # Seconds per call, by entrant.
    seconds: dict[str, float] = field(default_factory=dict)
    # What was wrong with an entrant's result.
    faults: dict[str, str] = field(default_factory=dict)

    def check(self, entrant: Entrant, result: object, data: TrialData) -> None:
        # Any entrant may use whatever arithmetic the problem's math mode allows.
        rounding = data.problem.math if data.problem.math in ("tf32", "bf16") else None
        allowed = Traits(
            winograd=data.problem.math != "strict" or not entrant.name.startswith(OURS),
            reduced_precision=rounding,
            short_sums=data.problem.dtype == FLOAT8 and data.problem.math != "strict",
        )
        if fault := data.fault(entrant.to_numpy(result), allowed):
            self.faults[entrant.name] = fault


def installed(*modules: str) -> bool:
    return all(importlib.util.find_spec(module) for module in modules)


def on_cpu(problem: ConvProblem, handle: Handle) -> Race:
    """Wall time with NumPy arrays in and out. Entrants take turns, so that all meet the same disturbances."""
    data, race = TrialData(problem), Race()
    entrants = [Entrant(OURS, our_call(problem, data.tensors, data.activation, handle))]
    if installed("torch"):
        from miopy.bench import quantized_peer, torch_peers
        from miopy.dispatch.arrays.torch_cpu import as_tensor

        # PyTorch's own allocations are aligned, as a real model's would be.
        entrants += torch_peers.entrants(
            problem, {name: as_tensor(array).clone() for name, array in data.tensors.items()}
        )
        entrants += quantized_peer.entrants(problem, data.tensors)
    if installed("cv2"):
        from miopy.bench import opencv_peer

        entrants += opencv_peer.entrants(problem, data.tensors)
    if installed("onnx", "onnxruntime"):
        from miopy.bench import onnx_peer

        entrants += onnx_peer.entrants(problem, data.tensors, handle.device.compute_units)
    for entrant in entrants:
        race.check(entrant, _warmed(entrant), data)
    samples: dict[str, list[float]] = {entrant.name: [] for entrant in entrants}
    for _ in range(_ROUNDS):
        for entrant in entrants:
            samples[entrant.name].append(_turn(entrant))
        # A peer that is far behind another can take minutes, and will not be the one that counts.
        lead = min((min(times) for name, times in samples.items() if name != OURS), default=0)
        entrants = [each for each in entrants if each.name == OURS or min(samples[each.name]) < 10 * lead + 0.5]
    race.seconds = {name: statistics.median(times) for name, times in samples.items()}
    return race


def _warmed(entrant: Entrant) -> object:
    """The result of the kernel that is about to be timed."""
    for _ in range(WARMING_CALLS - 1 if entrant.name.startswith(OURS) else 0):
        entrant.run()
    return entrant.run()


def _turn(entrant: Entrant) -> float:
    time.sleep(PAUSE_SECONDS)
    stamps = [time.perf_counter()]
    while len(stamps) < 3 or stamps[-1] - stamps[0] < _TURN_SECONDS:
        entrant.run()
        stamps.append(time.perf_counter())
    # The first call wakes the threads.
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(stamps[1:]))


def on_queue(data: TrialData, handle: Handle, race: Race, **options: Any) -> None:
    """Device time on pyopencl arrays: ten calls back to back on a profiling queue, gaps included."""
    problem, stream = data.problem, handle._engine.runtime.timing_stream()
    assert isinstance(stream, OpenCLStream)
    arrays = {
        name: cl_array.Array(stream.queue, array.shape, array.dtype, data=stream.upload(array))
        for name, array in data.tensors.items()
    }
    out = cl_array.empty(stream.queue, problem.shape_of(problem.result), data.result_dtype)
    entrant = Entrant(QUEUE, our_call(problem, arrays, data.activation, handle, out=out, **options), handle._to_host)
    race.check(entrant, _warmed(entrant), data)
    samples = []
    for _ in range(_ROUNDS):
        ends = [entrant.run().events[-1] for _ in range(CALLS_PER_SAMPLE + 1)]
        stream.finish()
        samples.append((ends[-1].profile.end - ends[0].profile.end) * 1e-9 / CALLS_PER_SAMPLE)
    race.seconds[QUEUE] = statistics.median(samples)
