"""The types in which a problem's sums are added, and then activated."""

import math
from typing import TYPE_CHECKING

from miopy import dtypes

if TYPE_CHECKING:
    from miopy.problem import ConvProblem


def accumulator(problem: "ConvProblem") -> str:
    usual = dtypes.accumulator_of(problem.dtype, problem.w_dtype)
    return usual if usual in dtypes.FLOATS else _of_integers(problem, usual)


def activation_dtype(problem: "ConvProblem") -> str:
    if problem.accumulator in dtypes.FLOATS:
        return problem.accumulator
    if problem.out_dtype not in dtypes.FLOATS and problem.scale:
        return "float64" if dtypes.size_of(problem.out_dtype) >= 4 else "float32"
    if problem.out_dtype not in dtypes.FLOATS:
        is_wide = problem.out_dtype in dtypes.BEYOND_INT32 or problem.residual_dtype in dtypes.BEYOND_INT32
        return "int64" if is_wide and problem.accumulator == "int32" else problem.accumulator
    return "float64" if problem.out_dtype == "float64" else "float32"


def _of_integers(problem: "ConvProblem", usual: str) -> str:
    """32 bits where they suffice or the result has no more, and no sign where the sums need its bit."""
    pair = (problem.dtype, problem.w_dtype)
    product = math.prod(map(dtypes.largest_magnitude, pair))
    if usual == "int32":
        # Dot-product instructions add bytes in 32 bits, which hold 33,000 products of any size.
        if problem.out_dtype == "int32" or max(map(dtypes.size_of, pair)) == 1:
            return "int32"
        largest = product * math.prod(problem.w_shape) // problem.w_extents.outer
        return "int32" if largest < 2**31 and problem.out_dtype not in dtypes.BEYOND_INT32 else "int64"
    return "uint64" if product >= 2**63 and problem.out_dtype != "int64" and {*pair} <= {*dtypes.UNSIGNED} else "int64"
