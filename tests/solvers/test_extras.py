"""What only a network's layers ask for: a 16-bit bias, an activation before, a second residual and a factor."""

import pickle

import numpy as np
import pytest

import miopy
from miopy import reference
from miopy.db import records
from miopy.extras import Extras
from miopy.problem import extras_of, with_extras
from miopy.search.candidates import DEFAULT_WORKSPACE_LIMIT
from miopy.search.find import policy
from miopy.search.measure.verification import TrialData, reference_at
from miopy.solvers import extending, registry, universal
from tests.helpers.support import check_solver, make_problem, random_tensors, run_solver

pytestmark = pytest.mark.kernels

LEAKY = miopy.Activation("leaky_relu", slope=0.1)
ALL = Extras("bfloat16", LEAKY, addend=True, factor=1 / 3)


def layer(x_shape=(2, 8, 40), w_shape=(7, 8, 3), channels_last=True, extras=ALL, **settings):
    usual = {"padding": 1, "bias": True, "residual": True, "dtype": "bfloat16"}
    return with_extras(make_problem(x_shape, w_shape, channels_last, **usual | settings), extras)


def test_the_reference_follows_the_formula():
    problem = layer((1, 1, 3), (1, 1, 1), padding=0, dtype="float32", activation="relu")
    tensors = {"x": [-10, 2, -90], "w": [2], "bias": [1], "residual": [3, 3, 3], "addend": [4, 1, 1]}
    tensors = {name: np.float32(values).reshape(problem.shape_of(name)) for name, values in tensors.items()}
    np.testing.assert_allclose(reference.convolve(problem, tensors).ravel(), [2, 3, 0])
    np.testing.assert_allclose(reference_at(problem, tensors, np.arange(3)), [2, 3, 0])


@pytest.mark.parametrize("direction", ["forward", "backward_data"])
def test_the_sampled_reference_takes_each_groups_terms(direction):
    extras = ALL._replace(input_terms="image")
    problem = layer((2, 6, 5), (4, 3, 3), extras=extras, groups=2, direction=direction)
    tensors = random_tensors(problem)
    whole = reference.convolve(problem, tensors).ravel()
    np.testing.assert_allclose(reference_at(problem, tensors, np.arange(whole.size)), whole, atol=1e-12)


def test_a_trial_notices_wrong_moments():
    problem = layer(extras=Extras(moments="image"))
    data = TrialData(problem)
    result = reference.convolve(problem, data.tensors).astype(data.result_dtype)
    count, mean, variance = np.moveaxis(reference.moments(problem, result), -1, 0)
    moments = np.stack([mean, 0 * mean, variance * count, count], -1)[:, None]
    assert data.moments_fault(result, moments) is None
    assert all(data.moments_fault(result, moments + 0.1 * change) for change in np.eye(4))


def test_a_trial_notices_each_extra_that_is_left_out():
    problem = layer()
    data = TrialData(problem)

    def fault(**changes):
        result = reference.convolve(with_extras(problem, ALL._replace(**changes)), data.tensors)
        return data.fault(result.astype(data.result_dtype), miopy.Traits())

    assert fault() is None
    assert all([fault(input_activation=None), fault(addend=False), fault(factor=1.0)])


@pytest.mark.parametrize("direction", ["forward", "backward_data"])
def test_the_solvers_of_this_device(handle, direction):
    extras = ALL._replace(moments="image", input_terms="batch" if direction == "forward" else "image")
    problem = layer(channels_last=direction == "forward", extras=extras, direction=direction)
    for solver in registry.applicable(problem, handle.device)[:2]:
        check_solver(handle, problem, solver)


def test_the_universal_kernel(target):
    for extras in (ALL, Extras("float16")):
        check_solver(target, layer(extras=extras, dtype="float32"), universal.Universal())


@pytest.mark.parametrize("direction", ["forward", "backward_data"])
def test_weights_that_lie_channels_first(as_gpu, direction):
    problem = layer((2, 6, 5, 7), (10, 3, 2, 3), extras=Extras(reorders_weights=True), groups=2, direction=direction)
    assert problem.shape_of("w") == (10, 3, 2, 3)
    check_solver(as_gpu, problem, registry.solver_named("ImplicitGemm"))
    lying = with_extras(problem, Extras()).replace(w_shape=(10, 3, 2, 3), weight_layout="OIHW")
    tensors, variant = random_tensors(problem), universal.variant_of(problem, as_gpu.device)
    np.testing.assert_array_equal(reference.convolve(problem, tensors), reference.convolve(lying, tensors))
    assert universal.stand_in(problem, as_gpu.device, variant, 0) == universal.stand_in(
        lying, as_gpu.device, variant, 0
    )


@pytest.mark.parametrize("name", ["ImplicitGemmHalo", "ImplicitGemmMma"])
def test_on_tensor_cores(as_hopper, name):
    problem, solver = layer(w_shape=(24 if name == "ImplicitGemmHalo" else 7, 8, 3)), registry.solver_named(name)
    if reason := registry.refusal(solver, problem, as_hopper.device):
        pytest.skip(reason)
    check_solver(as_hopper, problem, solver)


def test_records_are_those_of_the_plain_problem(fresh):
    problem = layer((1, 1, 16), (1, 1, 1), padding=0, dtype="float32")
    plain = with_extras(problem, Extras())
    assert plain != problem
    assert repr(plain) != repr(problem)
    assert (records.problem_key(problem), problem.model_dump()) == (records.problem_key(plain), plain.model_dump())
    assert pickle.loads(pickle.dumps(problem)) == problem == problem.replace(stride=1)
    assert extras_of(problem.replace(bias=False, residual=False)) == Extras(None, LEAKY, factor=1 / 3)

    finder = fresh()._engine.finder
    queue = finder.by_estimate([registry.solver_named("DirectGeneral")], plain, DEFAULT_WORKSPACE_LIMIT)
    finder.time(plain, DEFAULT_WORKSPACE_LIMIT, queue)
    choice = policy.choose(finder, problem, "frozen", 0)
    assert choice.is_ranked
    assert choice.candidate.plan.workspace_bytes == problem.bytes_of("x")


class Affine(miopy.Solver):
    name = "Affine"
    SOURCE = """KERNEL void affine(global const float *x, global const float *w, global const float *bias,
                                   global float *y, Sizes sizes) { y[item_id()] = x[item_id()] * *w + *bias; }"""

    def why_not(self, problem, device):
        return None if problem == make_problem((1, 1, 9), (1, 1, 1), bias=True) else "it takes one problem"

    def plan(self, problem, device, config):
        return miopy.Plan((miopy.Launch("affine", ("x", "w", "bias", "y"), 9, 1, source=self.SOURCE),))


def test_a_plug_in_is_given_what_it_knows(handle):
    problem = with_extras(make_problem((1, 1, 9), (1, 1, 1), bias=True), Extras("bfloat16", LEAKY))
    assert registry.refusal(Affine(), problem, handle.device) is None
    tensors = random_tensors(problem)
    result = run_solver(handle, problem, Affine(), tensors)
    np.testing.assert_allclose(result, reference.convolve(problem, tensors), 1e-5)
    assert "factor" in extending.why_not(Affine(), with_extras(problem, Extras(factor=2)))


@pytest.mark.parametrize(
    ("settings", "extras", "message"),
    [
        ({"dtype": "int8"}, Extras(factor=2), "needs floats"),
        ({"direction": "backward_weights"}, Extras(input_activation=LEAKY), "forward or backward_data"),
        ({}, Extras(input_activation=miopy.Activation("prelu", slope=1)), "prelu"),
        ({}, Extras(factor=np.nan), "finite"),
    ],
)
def test_impossible_extras_are_refused(settings, extras, message):
    with pytest.raises(miopy.BadParameterError, match=message):
        with_extras(make_problem((1, 1, 4), (1, 1, 1), **settings), extras)
