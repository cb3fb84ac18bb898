"""Random cases for Hopper's warp-specialised kernels, with the aligned channels and widths that real layers have."""

import miopy
from miopy.solvers import registry
from tests.helpers.strategies import with_random_extras
from tests.helpers.support import make_problem

_SIZES = {1: (8, 50, 64, 136, 301), 2: (3, 7, 8, 12, 16, 19), 3: (2, 3, 4, 8)}


def random_case(generator, device, most_flops=2e7):
    """A problem, the solver for it, and a config: half of the time one that the default could be."""
    pick = generator.choice
    while True:
        rank, direction = pick([1, 2, 2, 2, 3]), pick(["forward", "forward", "backward_data", "backward_weights"])
        channels, filters = pick([3, 8, 16, 20, 32, 48, 64, 72, 96, 128]), pick([1, 3, 8, 12, 32, 40, 64, 96, 160])
        taps = [pick([1, 3, 3])] * rank if generator.random() < 0.6 else [pick([1, 2, 3, 4]) for _ in range(rank)]
        stride = pick([1, 1, 1, 2, 2, pick([3, 4, 8]), [pick([1, 2]) for _ in range(rank)], taps])
        settings = {"direction": direction, "stride": stride, "dilation": pick([1, 1, 1, 2])}
        settings["padding"] = pick([0, [count // 2 for count in taps], [(pick([0, 1]), pick([0, 2])) for _ in taps]])
        settings["dtype"] = pick(["float16", "float16", "bfloat16", "bfloat16", "float32", "float8_e4m3fn"])
        settings |= pick([{}, {}, {}, {"out_dtype": "float32"}]) | pick([{}] * 9 + [{"padding_mode": "reflect"}])
        if direction != "backward_weights" and generator.random() < 0.5:
            settings |= {name: generator.random() < 0.5 for name in ("scale", "bias", "residual", "packed_weights")}
            settings["activation"] = pick([None, "relu", "prelu", "swish"])
        groups = settings["groups"] = pick([1, 1, 1, 1, 2, 3, 11])
        sizes = [pick(_SIZES[rank]) for _ in taps]
        shapes = [pick([1, 2, 5]), groups * channels, *sizes], [groups * filters, channels, *taps]
        try:
            problem = make_problem(*shapes, pick([False, True]), pick([None, None, 0, 1, 2]), math="tf32", **settings)
        except miopy.BadParameterError:
            continue
        problem = with_random_extras(problem)
        solver = registry.solvers()["WeightGradientTma" if direction == "backward_weights" else "ImplicitGemmHalo"]
        if problem.flops > most_flops or registry.refusal(solver, problem, device):
            continue
        likely = pick(solver.shortlist(problem, device))[1]
        return problem, solver, pick([likely, solver.space(problem, device).sample(generator) or likely])
