"""Integer sums are wide enough for their inputs and their result. Python's integers say what is right."""

import itertools

import numpy as np
import pytest

import miopy
from miopy import dtypes, reference
from tests.helpers.support import make_problem, run_solver, solvers_for

TYPES = (*dtypes.INTEGERS, "bool")


def top(dtype):
    return 1 if dtype == "bool" else int(np.iinfo(dtype).max)


@pytest.mark.parametrize("first", TYPES)
def test_sums_hold_every_input_and_the_usual_result_does_too(first):
    for second in TYPES:
        if "uint64" in (first, second) and not {first, second} <= {*dtypes.UNSIGNED}:
            continue
        assert top(dtypes.result_of(first, second)) >= max(top(first), top(second))
        for out in dtypes.INTEGERS:
            problem = miopy.ConvProblem(
                x_shape=(1, 1, 3), w_shape=(1, 1, 3), dtype=first, w_dtype=second, out_dtype=out
            )
            if out != problem.accumulator:
                assert top(problem.accumulator) >= min(3 * top(first) * top(second), top("int64")), problem


def test_narrow_inputs_keep_their_int32():
    for pair in itertools.product(("bool", "int8", "uint8", "int16", "uint16", "int32"), repeat=2):
        problem = miopy.ConvProblem(x_shape=(1, 1, 3), w_shape=(1, 1, 3), dtype=pair[0], w_dtype=pair[1])
        assert problem.accumulator == problem.out_dtype == "int32"


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("x", "w", "options", "expected"),
    [
        (np.uint32([3e9]), np.uint32([1]), {"out_dtype": "uint32"}, 3 * 10**9),
        (np.uint32([3e9, 1]), np.int8([-1, 1]), {}, 1 - 3 * 10**9),
        (np.uint32([4e9]), np.uint32([4e9]), {"out_dtype": "uint64"}, 16 * 10**18),
        (np.uint64([2**64 - 9]), np.bool_([1]), {"bias": np.int8([2])}, 2**64 - 7),
        (np.uint64([1]), np.bool_([1]), {"bias": np.int8([-2])}, 0),
        (np.uint64([2**63 + 5]), np.int64([1]), {"out_dtype": "uint64"}, 2**63 + 5),
        (np.uint64([2**63 + 2**20]), np.int8([1]), {"out_dtype": "float64"}, 2**63 + 2**20),
        (np.uint64([2**62] * 3), np.int64([1] * 3), {"out_dtype": "uint64"}, 3 * 2**62),
        (np.uint64([5]), np.int64([-1]), {"out_dtype": "uint64"}, 0),
        (np.uint64([2**63 + 5, 2**63]), np.int8([-1, 1]), {}, -5),
        (np.int8([2]), np.int8([3]), {"out_dtype": "uint64", "residual": np.uint64([[[2**63]]])}, 2**63 + 6),
        (np.uint64([2**63 + 1]), np.uint8([1]), {"out_dtype": "uint8"}, 255),
        (np.uint64([1]), np.uint8([1]), {"bias": np.int8([-2]), "activation": "relu"}, 0),
        (np.uint16([65535]), np.uint16([65535]), {"out_dtype": "uint32"}, 65535**2),
        (np.int16([32767] * 3), np.int16([32767] * 3), {"out_dtype": "int16"}, 32767),
        (np.int32([2e9, 2e9]), np.int8([1, 1]), {"out_dtype": "float64"}, 4e9),
        (np.int8([-2]), np.int8([3]), {"out_dtype": "int64", "residual": np.int64([[[2**40]]])}, 2**40 - 6),
    ],
)
def test_extreme_values(handle, x, w, options, expected):
    assert miopy.convolution_forward(x[None, None], w[None, None], handle=handle, **options).item() == expected


def test_a_layer_chooses_the_sign_of_its_sums_by_each_input(handle):
    layer = miopy.Convolution(np.int64([[[1]]]), out_dtype="uint64", handle=handle)
    assert [layer(np.uint64([[[x]]])).item() for x in (7, 2**63 + 5, 7)] == [7, 2**63 + 5, 7]


def test_values_that_no_64_bits_hold_are_refused(handle):
    with pytest.raises(miopy.BadParameterError, match=r"w has negative values, and other values .* reach 2\*\*63"):
        miopy.convolution_forward(np.uint64([[[2**63 + 5]]]), np.int64([[[-1]]]), out_dtype="uint64", handle=handle)


@pytest.mark.kernels
@pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])
def test_every_solver_adds_without_a_sign(handle, channels_last):
    problem = make_problem((1, 2, 5, 9), (3, 2, 1, 1), channels_last, stride=2, dtype="uint64", w_dtype="uint8")
    tensors = {"x": np.full(problem.x_shape, 2**63 - 1, np.uint64), "w": np.ones(problem.w_shape, np.uint8)}
    assert {*reference.convolve(problem, tensors).ravel().tolist()} == {2**64 - 2}
    for solver in solvers_for(handle, problem):
        assert {*run_solver(handle, problem, solver, tensors).ravel().tolist()} == {2**64 - 2}, solver.name
