"""Random problems for the property-based tests."""

import random

from hypothesis import strategies as st

import miopy
from miopy import dtypes
from miopy.activation import DEFAULTS
from miopy.extras import Extras
from miopy.problem import PADDING_MODES, with_extras
from tests.helpers.support import make_problem

DIRECTIONS = ("forward", "forward", "backward_data", "backward_weights")
TYPES = ("float32", "float32", "float32", "float16", "bfloat16", "float64", "int8", "uint8", "int32", "int64")

# Hypothesis favours tiny values, which a dozen examples cannot afford, so it only draws the seed.
generators = st.integers(0, 2**32).map(random.Random)


def random_problem(
    generator, accept=lambda problem: True, types=TYPES, directions=DIRECTIONS, long_rows=False, **fixed
):
    pick = generator.choice
    while True:
        rank, groups = pick([1, 2, 2, 2, 3]), pick([1, 1, 1, 2, 3, 8])
        channels, filters = pick([1, 1, 3, 4, 8, 16, 19, 32, 64]), pick([1, 1, 2, 5, 8, 16, 37, 64, 96])
        taps = [1] * rank if generator.random() < 0.3 else [pick([1, 2, 3, 3, 5]) for _ in range(rank)]
        taps = [3] * rank if generator.random() < 0.2 else taps
        if generator.random() < 0.15:  # Many small groups.
            channels = filters = pick([1, 1, 4, 16, 32])
            groups = pick([16, 48]) if channels == 1 else 4
        sizes = [pick([1, 4, 7, 8, 12, 17, 40][: 9 - 2 * rank]) for _ in range(rank)]
        settings = {
            "stride": [pick([1, 1, 2, 3]) for _ in range(rank)] if generator.random() < 0.6 else 1,
            "dilation": [pick([1, 1, 1, 2]) for _ in range(rank)],
            "padding": [(pick([0, 0, 1, 2]), pick([0, 0, 1, 3])) for _ in range(rank)],
            "padding_mode": pick(PADDING_MODES + ("zeros",) * 5),
            "groups": groups,
            "direction": pick(directions),
            "dtype": pick(types),
        }
        if long_rows:
            rank, channels, filters = 1, pick([1, 1, 3]), pick([1, 1, 2])
            sizes, taps = [pick([5, 64, 131, 750, 2048])], [pick([1, 3, 4, 9, 32, 45, 128, 301])]
            padding = [(pick([0, 3, taps[0] - 1]), pick([0, 0, taps[0] // 2, taps[0] + 1]))]
            settings |= {"stride": 1, "dilation": pick([1, 1, 2]), "padding": padding}
        if len(types) > 1 and generator.random() < 0.3:
            settings[pick(["w_dtype", "out_dtype"])] = pick(["float32", "float16", "bfloat16", "int8"])
        if settings["direction"] in ("forward", "backward_data") and generator.random() < 0.5:
            settings |= {name: generator.random() < 0.5 for name in ("bias", "residual", "packed_weights")}
            settings["activation"] = pick([*DEFAULTS])
            settings["scale"] = settings["bias"] == settings["packed_weights"]
        if settings["dtype"] in ("int8", "uint8") and rank == 2 and channels * groups % 4 == 0:
            settings |= pick([{}, {"layout": "NCHW4"}])
        x_shape, w_shape = [pick([1, 2, 3]), channels * groups, *sizes], [filters * groups, channels, *taps]
        try:
            problem = make_problem(
                x_shape, w_shape, pick([False, True]), pick([None, None, 0, 1, 2]), **settings | fixed
            )
        except miopy.BadParameterError:
            continue
        if problem.flops <= 2e7 and accept(problem):
            return problem


def with_random_extras(problem):
    """For half of the float problems that have an epilogue. The problem is their seed."""
    pick = random.Random(str(problem)).choice
    if not problem.has_epilogue or not {problem.dtype, problem.out_dtype} <= {*dtypes.FLOATS} or pick([False, True]):
        return problem
    before = pick([None, None, "leaky_relu", pick([name for name in DEFAULTS if name != "prelu"])])
    bias_dtype, factor = pick([None, *dtypes.HALVES]), pick([1, 1, 1 / 3, -2])
    extras = Extras(bias_dtype, before and miopy.Activation(before), pick([False, True]), factor)
    moments = pick([None, "image", "batch"]) if problem.out_dtype in ("float32", *dtypes.HALVES) else None
    terms = pick([None, "image", "batch"]) if before and problem.dtype != "float64" else None
    return with_extras(problem, extras._replace(moments=moments, input_terms=terms))
