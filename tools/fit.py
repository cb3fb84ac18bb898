"""Fits the coefficients of the GPU cost models to sweeps, and says how well the choice then does.

    python -m tools.fit sweep.jsonl --write

The fit is robust least squares on the logarithm of the times, with a weak pull towards today's values. Layers that are
marked as held out only appear in the report.
"""

import argparse
import functools
import itertools
import json
import math
import re
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from miopy.device import Device
from miopy.problem import ConvProblem
from miopy.search.candidates import candidate_of
from miopy.solvers import registry
from miopy.solvers.generic import depthwise_cost, depthwise_reduction_cost
from miopy.solvers.nvidia import depthwise_rolling, tensor_cost, tma_cost
from miopy.solvers.space import Config

H100 = Device(
    "NVIDIA H100 80GB HBM3",
    "NVIDIA CUDA",
    "580 (OpenCL 3.0 CUDA 13.0)",
    "gpu",
    132,
    1980,
    1,
    1024,
    49152,
    80 << 30,
    80 << 30,
    True,
    90,
    0,
    "cuda",
)
# By the kernel that each prices.
_MODELS = {
    "gemm_tma": tma_cost,
    "weight_gradient_tma": tma_cost,
    "gemm_tensor": tensor_cost,
    "depthwise": depthwise_cost,
    "depthwise_reduction": depthwise_reduction_cost,
    "depthwise_rolling": depthwise_rolling,
}
_PULL = 0.1
_SHARED_WEIGHT = 0.5


class Sample(NamedTuple):
    layer: int
    held_out: bool
    seconds: float
    # The estimate for all launches but the one that `model` prices, and that one's under given coefficients.
    others: float
    model: ModuleType | None
    estimate: Callable[[Any], float]


def layers_in(paths: list[Path]) -> list[dict[str, Any]]:
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def samples_of(layers: list[dict[str, Any]]) -> Iterator[Sample]:
    for place, layer in enumerate(layers):
        problem = ConvProblem(**layer["problem"])
        for timing in layer["timings"]:
            solver: Any = registry.solver_named(timing["solver"])
            if (config := Config(timing["config"])) not in solver.space(problem, H100):
                continue
            launches = candidate_of(solver, config, problem, H100).plan.launches
            model = next((_MODELS[each.kernel] for each in launches if each.kernel in _MODELS), None)
            others = sum(each.seconds for each in launches if each.kernel not in _MODELS)
            estimate = _estimator(model, solver, problem, config)
            yield Sample(place, layer.get("held_out", False), timing["seconds"], others, model, estimate)


def _estimator(model: ModuleType | None, solver: Any, problem: ConvProblem, config: Config) -> Callable[[Any], float]:
    if model is None:
        return lambda cycles: 0.0
    work = solver.work(problem, H100, config)
    return lambda cycles: model.seconds(work, H100, cycles)


def fitted(samples: list[Sample], start: dict[Any, Any]) -> dict[Any, Any]:
    """What decides a choice is how a layer's candidates differ, so an error that they share counts for less."""
    layer = np.unique([each.layer for each in samples], return_inverse=True)[1]
    weights = np.clip(
        [(each.seconds / 3e-5) ** 0.25 for each in samples], 0.7, 2
    )  # Long layers decide a network's time.
    given = np.concatenate(list(start.values()))
    others, times = np.array([[each.others, each.seconds] for each in samples]).T

    @functools.lru_cache(maxsize=4 * len(start))  # A step changes one model's coefficients.
    def estimates(model: ModuleType, cycles: Any) -> np.ndarray:
        return np.array([each.estimate(cycles) if each.model is model else 0.0 for each in samples])

    def by_model(values: list[float]) -> dict[Any, Any]:
        left = iter(values)
        return {model: type(cycles)(*itertools.islice(left, len(cycles))) for model, cycles in start.items()}

    def errors(changes: np.ndarray) -> np.ndarray:
        cycles = by_model((given * np.exp(changes)).tolist())
        own = np.log((others + sum(itertools.starmap(estimates, cycles.items()))) / times)
        shared = (np.bincount(layer, own) / np.bincount(layer))[layer]
        return np.concatenate([weights * (own - (1 - _SHARED_WEIGHT) * shared), _PULL * changes])

    changes = least_squares(errors, np.zeros(len(given)), loss="soft_l1", f_scale=0.15, max_nfev=15).x
    return by_model([float(f"{value:.3g}") for value in given * np.exp(changes)])


def report(samples: list[Sample], layers: list[dict[str, Any]], cycles: dict[Any, Any]) -> None:
    """Of the candidates that were timed, the one with the least estimate against the fastest, and against cuDNN."""
    by_layer: dict[int, list[tuple[float, float]]] = {}
    for each in samples:
        by_layer.setdefault(each.layer, []).append((each.others + each.estimate(cycles.get(each.model)), each.seconds))
    for held_out in (False, True):
        own = {place: pairs for place, pairs in by_layer.items() if layers[place].get("held_out", False) == held_out}
        if not own:
            continue
        errors = [abs(math.log(estimate / time)) for pairs in own.values() for estimate, time in pairs]
        losses = [min(pairs)[1] / min(time for _, time in pairs) for pairs in own.values()]
        ratios = [peer / min(pairs)[1] for place, pairs in own.items() if (peer := layers[place]["peer_seconds"])]
        print(
            f"{'held out' if held_out else 'fitted'}: {len(own)} layers, median error {statistics.median(errors):.1%}; "
            f"the choice takes {statistics.geometric_mean(losses):.3f} of the best, and at worst {max(losses):.2f}; "
            f"of {len(ratios)} beside cuDNN, "
            + ", ".join(f"{sum(r < b for r in ratios)} below {b}" for b in (1, 0.8, 0.5))
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweeps", type=Path, nargs="+")
    parser.add_argument("--write", action="store_true", help="put the coefficients in the source")
    settings = parser.parse_args()
    layers = layers_in(settings.sweeps)
    samples, cycles = list(samples_of(layers)), {model: model.CYCLES for model in _MODELS.values()}
    report(samples, layers, cycles)
    cycles = fitted([each for each in samples if each.model and not each.held_out], cycles)
    for model in cycles:
        print(cycles[model])
        if settings.write:
            text = (path := Path(str(model.__file__))).read_text()
            head, tail = text.split("class Cycles(")
            for name, value in cycles[model]._asdict().items():
                tail = re.sub(rf"(?m)^(    {name}: float = ).*", rf"\g<1>{value}", tail, count=1)
            path.write_text(f"{head}class Cycles({tail}")
    report(samples, layers, cycles)


if __name__ == "__main__":
    main()
