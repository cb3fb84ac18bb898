"""On a kind of device that was never tested, a filter's kernels first run on a small array, beside NumPy."""

import functools
import math

import numpy as np

from miopy.arguments import Shape
from miopy.dispatch.arrays.backend import ArrayBackend
from miopy.errors import DeviceError
from miopy.ndimage.planning import RESULT, SOURCE, Filter, plan_of
from miopy.plan import Plan
from miopy.runtime.executable import Executable
from miopy.solvers.common.filter_passes import Pass, grown

_PAD_MODES = {"nearest": "edge", "wrap": "wrap", "reflect": "symmetric", "mirror": "reflect"}
# From the last long axis backwards. A shorter axis may hold channels, whose number a kernel is compiled for.
_TRIAL_EXTENTS, _LONGEST_KEPT = (301, 37), 17


def needs_plain_kernels(backend: ArrayBackend, work: Filter, shape: Shape, source: np.dtype, result: np.dtype) -> bool:
    """Whether the fast ones fail here. If the plain ones do too, that is an error."""
    engine = backend.engine
    if not engine.device.is_untried:
        return False
    shape = _shrunk(shape, work)
    for name, is_plain in (("The fast image filter", False), ("The plain image filter", True)):
        plan, tables = plan_of(work, shape, source.name, result.name, engine.device, is_plain)
        trial = functools.partial(_is_right, backend, work, plan, tables, shape, source, result)
        if engine.finder.vetting.accepts(name, plan, trial):
            return is_plain
    raise DeviceError(f"no kernel for this filter works on {engine.device.name}; `miopy check` writes a report")


def _shrunk(shape: Shape, work: Filter) -> Shape:
    lost = {reach.axis: max(-reach.growth, 0) for each in work.passes for reach in each.reaches}
    long_axes = [axis for axis, extent in enumerate(shape) if extent > _LONGEST_KEPT]
    most = dict(zip(reversed(long_axes), _TRIAL_EXTENTS, strict=False))
    return tuple(min(extent, most.get(axis, _LONGEST_KEPT) + lost.get(axis, 0)) for axis, extent in enumerate(shape))


def _is_right(
    backend: ArrayBackend,
    work: Filter,
    plan: Plan,
    tables: dict[str, np.ndarray],
    shape: Shape,
    source: np.dtype,
    result: np.dtype,
) -> bool:
    real, imaginary = np.random.default_rng(0).integers(0, 2 if source.kind == "b" else 100, (2, *shape))
    x = (real + 1j * imaginary if source.kind == "c" else real).astype(source)
    stream, got = backend.stream, np.full(grown(shape, work.passes), 77, result)
    buffers = {name: stream.upload(array) for name, array in (tables | {SOURCE: x, RESULT: got}).items()}
    executable = Executable(plan, backend.engine.compiler)
    with stream.lock:
        executable.run(stream, buffers)
    stream.download(buffers[RESULT], got)
    gain = math.prod(1 if each.kind == "box" else max(np.abs(each.weights).sum(), 1) for each in work.passes)
    largest = gain * max(100, abs(work.fill))
    with np.errstate(all="ignore"):
        expected = _filtered(work, x, result)
        if result.kind in "fc":
            return np.allclose(got, expected, rtol=0, atol=1e-5 * largest, equal_nan=True) or not np.isfinite(largest)
    # C leaves open what a sum beyond its integers converts to. A box's running sum may round a fill otherwise.
    slack = work.passes[0].kind == "box" and work.fill.real % 1 != 0
    return not largest < 2**31 or bool((np.abs(got.astype(np.int64) - expected.astype(np.int64)) <= slack).all())


def _filtered(work: Filter, x: np.ndarray, result: np.dtype) -> np.ndarray:
    def stored(x: np.ndarray, each: Pass) -> np.ndarray:
        sums = _sums(x, each, work.fill if x.dtype.kind == "c" else work.fill.real)
        whole = sums if result.kind in "fc" else sums.astype(np.int64)
        return whole.astype(np.uint8 if result.kind == "b" else result)

    if work.joining == "chain":
        return functools.reduce(stored, work.passes, x).astype(result)
    terms = [stored(x, each).astype(result) for each in work.passes]
    return functools.reduce(np.add, terms) if work.joining == "sum" else terms[0] + 1j * terms[1]


def _sums(x: np.ndarray, each: Pass, fill: complex) -> np.ndarray:
    """In SciPy's order, on which an integer result can turn."""
    shape, x, weights = grown(x.shape, (each,)), x.astype(np.result_type(x, np.float64)), each.weights
    for axis, taps, before, mode, growth in each.reaches:
        places = np.arange(x.shape[axis])
        widths, cut = (max(before, 0), max(taps - 1 - before + growth, 0)), max(-before, 0)
        if mode == "constant":
            places = np.pad(places, widths, constant_values=-1)
            x = np.insert(x, x.shape[axis], fill, axis)
        else:
            places = np.pad(places, widths, _PAD_MODES[mode])  # type: ignore[call-overload]
        x = x.take(places[cut:], axis)

    def under(tap: int) -> np.ndarray:
        at = np.unravel_index(tap, [reach.taps for reach in each.reaches])
        starts = {reach.axis: start for reach, start in zip(each.reaches, at, strict=True)}
        return x[tuple(slice(starts.get(axis, 0), starts.get(axis, 0) + size) for axis, size in enumerate(shape))]

    last = len(weights) - 1
    if each.kind == "line":
        sign = each.pairing
        first = last // 2 if sign else last
        pairs = ((under(tap) + sign * under(last - tap) if sign else under(tap)) * weights[tap] for tap in range(first))
        total: np.ndarray = sum(pairs, under(first) * weights[first])
    else:
        total = sum((under(tap) * weight for tap, weight in enumerate(weights) if weight), np.zeros(shape))
    return total / len(weights) if each.kind == "box" else total
