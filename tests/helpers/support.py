"""What the tests share: running one solver under hostile conditions, and the error bound that it must meet."""

import math
import os
import subprocess
import sys
import textwrap
from dataclasses import replace

import numpy as np

import miopy
from miopy import dtypes, layouts, reference
from miopy.activation import as_activation, parameter_array
from miopy.bench.entrants import our_call
from miopy.problem import extras_of, with_extras
from miopy.runtime.executable import Executable
from miopy.search.candidates import candidate_of
from miopy.search.measure.verification import moments_agree
from miopy.solvers import registry
from miopy.solvers.common.epilogue import PARAMETERS
from miopy.solvers.common.winograd_tiles import why_no_transform
from miopy.solvers.generic.fft import LEAST_TAPS

GUARD_BYTES = 256
SUBNORMAL_STEP = {"float16": 2.0**-24, "float8_e4m3fn": 2.0**-9}


def make_problem(x_shape, w_shape, channels_last=False, weights=None, **settings):
    """A problem from channels-first shapes. `weights` indexes (OIHW, OHWI, HWIO)."""
    rank = len(w_shape) - 2
    layout = settings.pop("layout", layouts.data_layouts(rank)[channels_last])
    weight_layout = layouts.weight_layouts(rank)[channels_last if weights is None else weights]
    return miopy.ConvProblem(
        x_shape=layouts.shape_of(layouts.Extents(*x_shape[:2], tuple(x_shape[2:])), layout),
        w_shape=layouts.shape_of(layouts.Extents(*w_shape[:2], tuple(w_shape[2:])), weight_layout),
        layout=layout,
        weight_layout=weight_layout,
        **settings,
    )


def random_array(shape, dtype="float32", seed=0):
    generator = np.random.default_rng(seed)
    if dtype in dtypes.FLOATS:
        return generator.standard_normal(shape).astype(dtypes.NUMPY[dtype])
    least, most = {"int8": (-128, 128), "uint8": (0, 256), "bool": (0, 2)}.get(dtype, (0, 100))
    return generator.integers(least, most, shape).astype(dtype)


def random_tensors(problem):
    names = problem.inputs
    return {name: random_array(problem.shape_of(name), problem.dtype_of(name), seed) for seed, name in enumerate(names)}


def activation_of(problem):
    if problem.activation == "prelu":
        return miopy.Activation("prelu", slope=np.linspace(-1, 1, problem.result_channels))
    return as_activation(problem.activation)


def disguised(handle, **capabilities):
    """The handle, planning as if for another device. Its kernels still run on the real one."""
    engine = handle._engine
    engine.device = engine.runtime.device = engine.finder.device = replace(engine.device, **capabilities)
    if not engine.device.is_cpu:
        handle._host._in_place = False
    if not engine.device.is_cpu and engine.device.platform == "Intel(R) OpenCL":
        # Vectorising a GPU's work-items would take half the time of compiling, and no GPU does it that way.
        compile_, size = engine.runtime.compile, "reqd_work_group_size(GROUP_SIZE, 1, 1)"
        engine.runtime.compile = lambda source: compile_(
            replace(source, text=source.text.replace(size, f"{size}, intel_vec_len_hint(1)"))
        )
    return handle


def run_solver(handle, problem, solver, tensors, config=None, run_time_sizes=False):
    """Runs one plan with its result and scratch full of NaN, and checks that it writes past neither."""
    engine, stream = handle._engine, handle._host.stream
    config = solver.default_config(problem, engine.device) if config is None else config
    assert config in solver.space(problem, engine.device)
    plan = candidate_of(solver, config, problem, engine.device).plan
    executable = Executable(plan.with_run_time_sizes() if run_time_sizes else plan, engine.compiler)
    parameters = parameter_array(activation_of(problem), problem.result_channels, problem.activation_dtype)
    buffers = {name: stream.upload(array) for name, array in (tensors | {PARAMETERS: parameters}).items()}
    buffers |= executable.pack(stream, buffers)
    written = {problem.result: problem.bytes_of(problem.result), **plan.scratch}
    written |= {"moments": problem.bytes_of("moments")} if extras_of(problem).moments else {}
    memory = {name: np.full(nbytes + GUARD_BYTES, 255, np.uint8) for name, nbytes in written.items()}
    buffers |= {name: stream.upload(array) for name, array in memory.items()}
    with stream.lock:
        stream.run(executable.steps, buffers)
    for name, array in memory.items():
        stream.download(buffers[name], array)
        assert (array[-GUARD_BYTES:] == 255).all(), f"{solver.name} {config} wrote past the end of {name}"
    result = memory[problem.result][:-GUARD_BYTES].view(dtypes.NUMPY[problem.out_dtype])
    result = result.reshape(problem.shape_of(problem.result))
    if "moments" in memory:
        got = memory["moments"][:-GUARD_BYTES].view(np.float32).reshape(problem.shape_of("moments"))[:, 0]
        expected = reference.moments(problem, result)
        wrong = ~moments_agree(got, expected)
        assert not wrong.any(), f"{solver.name} {config} on {problem}: moments {got[wrong][0]}, {expected[wrong][0]}"
    return result


def largest_possible_sum(problem, sizes):
    """The largest input times the largest sum of one filter, from the magnitudes of the tensors."""
    source, name = ("x", "y") if problem.result == "w" else problem.operands
    filters = reference.channels_first(problem, name, sizes[name])
    sums = filters.reshape(*filters.shape[:2], -1).sum(2) if filters.size else np.zeros((1, 1))
    if problem.result == "x":
        sums = sums.reshape(problem.groups, -1, sums.shape[1])
    scale = sizes["scale"].max() if "scale" in sizes else 1
    return scale * sizes[source].max(initial=0) * sums.sum(0 if problem.result == "w" else 1).max()


def assert_within_bound(problem, tensors, result, traits=None, label=""):
    """Holds a result to the bound that docs/numerics.md states."""
    if traits is None:
        transforms = problem.math != "strict"
        is_long = len(problem.stride) == 1 and problem.w_extents.spatial[0] >= LEAST_TAPS and problem.result != "b"
        traits = miopy.Traits(winograd=transforms and not why_no_transform(problem), fft=transforms and is_long)
    expected = reference.convolve(problem, tensors, activation_of(problem))
    assert result.shape == expected.shape
    assert result.dtype == dtypes.NUMPY[problem.out_dtype]
    if problem.activation_dtype not in dtypes.FLOATS:
        np.testing.assert_array_equal(result, dtypes.convert(expected, problem.out_dtype), err_msg=label)
        return
    sizes = {name: np.abs(array.astype(np.float64)) for name, array in tensors.items()}
    extras, first = extras_of(problem), problem.operands[0]
    if extras.input_activation:
        values = reference.as_multiplied(
            problem, first, reference.channels_first(problem, first, tensors[first]), tensors
        )
        # A shift can cancel a product, whose rounding then counts.
        values = np.abs(values) + bool(extras.input_terms) * (problem.dtype == "float32")
        sizes[first] = np.moveaxis(values, 1, -1) if layouts.is_channels_last(problem.layout) else values
    plain = with_extras(problem.replace(activation=None), extras._replace(input_activation=None, input_terms=None))
    magnitude = np.abs(reference.convolve(plain, sizes))
    terms = problem.elements_of("w") if problem.result in "xy" else problem.elements_of("y")
    roundoff = dtypes.UNIT_ROUNDOFF
    relative = (math.sqrt(terms / problem.result_channels) + 8) * roundoff[problem.activation_dtype]
    if traits.winograd:  # An element's error then follows the whole tile's magnitude.
        magnitude = 8 * magnitude.max(initial=0)
    relative += {None: 0, "tf32": 2.0**-11, "bf16": 2.0**-7}[traits.reduced_precision] + traits.short_sums * 2.0**-8
    if extras.input_activation:  # An activated value next to a tie may round either way.
        relative += max(roundoff[problem.dtype], 16 * roundoff[problem.activation_dtype]) / 2
    bound = 2 * relative * magnitude + 16 * roundoff[problem.activation_dtype] * bool(problem.activation)
    if traits.fft:
        bound += 32 * roundoff[problem.accumulator] * largest_possible_sum(problem, sizes)
    if problem.out_dtype in dtypes.FLOATS:
        bound += roundoff[problem.out_dtype] * np.abs(expected) + SUBNORMAL_STEP.get(problem.out_dtype, 0)
        rounded = dtypes.convert(expected, problem.out_dtype).astype(np.float64)
        expected = np.where(np.isinf(rounded), rounded, expected)
    else:
        limits = np.iinfo(problem.out_dtype)
        bound, expected = bound + 0.5, expected.clip(limits.min, limits.max)
    got = result.astype(np.float64)
    with np.errstate(invalid="ignore"):
        wrong = ~((got == expected) | (np.abs(got - expected) <= bound))
    assert not wrong.any(), (
        f"{label} on {problem}: {wrong.sum()} of {wrong.size} wrong, first at {np.argwhere(wrong)[0]}: "
        f"{got[wrong][0]} for {expected[wrong][0]}"
    )


def check_solver(handle, problem, solver, config=None, run_time_sizes=False):
    tensors = random_tensors(problem)
    result = run_solver(handle, problem, solver, tensors, config, run_time_sizes)
    assert_within_bound(problem, tensors, result, solver.traits(problem), f"{solver.name} [{config}]")


def solver_names(family):
    """The registered solvers that lie in one folder of miopy/solvers."""
    package = f"miopy.solvers.{family}."
    return [name for name, solver in registry.solvers().items() if type(solver).__module__.startswith(package)]


def solvers_for(handle, problem):
    return registry.applicable(problem, handle.device)


def call(problem, tensors, handle, **more):
    """The public call that amounts to the problem."""
    return our_call(problem, tensors, activation_of(problem), handle, **more)()


def python(code, *arguments, timeout=120, **environment):
    """Runs a script in a new process, and gives the finished process."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=timeout)
