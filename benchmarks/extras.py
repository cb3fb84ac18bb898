"""What a layer's extras cost on an NVIDIA GPU: as miopy plans them, and as passes of their own."""

from dataclasses import replace

import miopy
from miopy.dispatch.engine import Engine
from miopy.extras import Extras
from miopy.problem import ConvProblem, with_extras
from miopy.search.candidates import DEFAULT_WORKSPACE_LIMIT, Candidate
from miopy.search.measure.trial import Trial
from miopy.solvers import extending
from miopy.stats import Stats

LEAKY = Extras(input_activation=miopy.Activation("leaky_relu", slope=0.1))
NORM = Extras(input_activation=miopy.Activation("swish"), input_terms="image")
IMAGE, BATCH = Extras(moments="image"), Extras(moments="batch")
# Channels last: the input's shape, the filters, and the taps along each axis.
LAYERS = [
    ("Leaky ReLU before", LEAKY, (8, 1600, 256), 256, 11),
    ("Leaky ReLU before", LEAKY, (8, 25600, 64), 64, 11),
    ("Leaky ReLU before", LEAKY, (8, 102400, 32), 32, 3),
    ("A norm's terms and SiLU before", NORM, (1, 1024, 1024, 128), 128, 3),
    ("A norm's terms and SiLU before", NORM, (1, 512, 512, 256), 256, 3),
    ("Moments of each image", IMAGE, (1, 1024, 1024, 128), 128, 3),
    ("Moments of each image", IMAGE, (1, 512, 512, 256), 256, 3),
    ("Moments of each image", IMAGE, (1, 128, 128, 512), 512, 3),
    ("Moments of each image", IMAGE, (2, 96, 96, 96, 32), 32, 3),
    ("Moments of the batch", BATCH, (64, 56, 56, 64), 64, 3),
    ("Moments of the batch", BATCH, (64, 56, 56, 64), 256, 1),
    ("Moments of the batch", BATCH, (64, 28, 28, 128), 512, 1),
    ("Moments of the batch", BATCH, (64, 14, 14, 256), 1024, 1),
]


def staged(
    engine: Engine, extras: Extras, x_shape: tuple[int, ...], filters: int, taps: int
) -> tuple[Trial, list[Candidate]]:
    """The plain layer, the same with passes, and the first choice for the extras. The last two are verified."""
    rank = len(x_shape) - 2
    w_shape, layout = (filters, *[taps] * rank, x_shape[-1]), f"N{'DHW'[-rank:]}C"
    plain = ConvProblem(x_shape=x_shape, w_shape=w_shape, padding=taps // 2, layout=layout, dtype="bfloat16", bias=True)
    problem = with_extras(plain, extras)
    alone, chosen = (engine.finder.first_choice(each, DEFAULT_WORKSPACE_LIMIT) for each in (plain, problem))
    with_passes = replace(alone, plan=extending.completed(alone.plan, problem, engine.device))
    trial = Trial(problem, engine.compiler, Stats())
    if fault := trial.verify(with_passes) or trial.verify(chosen):
        raise SystemExit(f"{problem}: {fault}")
    return trial, [alone, with_passes, chosen]


def main() -> None:
    engine = miopy.Handle(find_mode="fast")._current_cuda_engine()
    print("| Extra | Input | Filters | Taps | Plain µs | With passes | As planned |\n|---|---|--:|--:|--:|--:|--:|")
    for name, extras, x_shape, filters, taps in LAYERS:
        trial, candidates = staged(engine, extras, x_shape, filters, taps)
        times = (f"{seconds * 1e6:.1f}" for seconds in trial.race(candidates))
        print("|", " | ".join([name, " x ".join(map(str, x_shape)), str(filters), str(taps), *times]), "|")


if __name__ == "__main__":
    main()
