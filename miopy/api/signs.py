"""Sums have 64 bits at most, which hold negative numbers or those from 2^63 on. Near uint64, the values decide."""

from collections.abc import Callable

import numpy as np

from miopy import dtypes
from miopy.dispatch.arrays import kinds
from miopy.dispatch.arrays.backend import Array, Arrays
from miopy.errors import BadParameterError
from miopy.problem import ConvProblem


def is_in_doubt(problem: ConvProblem) -> bool:
    """An int64 result is not, since it wraps as int32 does."""
    if problem.dtype in dtypes.FLOATS or problem.w_dtype in dtypes.FLOATS or problem.out_dtype == "int64":
        return False
    types = (problem.dtype, problem.w_dtype, problem.out_dtype, problem.residual_dtype, problem.accumulator)
    return "uint64" in types


def retyped(problem: ConvProblem, arrays: Arrays, to_host: Callable[[Array], np.ndarray]) -> tuple[Array, Array] | None:
    """The two operands in the type whose sums hold these values, unless the problem's own do."""
    addends = () if problem.scale else ("bias",) if problem.activation_dtype in dtypes.FLOATS else ("bias", "residual")
    values = {name: to_host(arrays[name]) for name in (*problem.operands, *addends) if name in arrays}
    negative = [name for name, each in values.items() if each.min(initial=0) < 0]
    first, second, *others = (each.max(initial=0).item() for each in values.values())
    is_huge = max(first, second, first * second, *others) >= 2**63
    if negative and is_huge:
        raise BadParameterError(
            f"{negative[0]} has negative values, and other values or their products reach 2**63; no 64-bit sum holds "
            'both. Convert the inputs to float64, or give out_dtype="int64" for sums that wrap'
        )
    # Several terms below 2^63 may add up to more.
    may_be_huge = first * second * (problem.elements_of("w") // problem.result_channels) + sum(others) >= 2**63
    if not (negative if problem.accumulator == "uint64" else not negative and (is_huge or may_be_huge)):
        return None
    one, other = (values[name].astype("int64" if negative else "uint64") for name in problem.operands)
    return kinds.placed_like(arrays[problem.operands[0]], one), other
