"""Ways to walk a config space. A strategy yields the configs to try, and reads the results from its `Search`."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from miopy.solvers.space import Config, Space

_MODEL_SAMPLES = 300


@dataclass
class Search:
    space: Space
    start: Config
    # The cost model's seconds for a config.
    estimate: Callable[[Config], float]
    generator: random.Random
    # Measured seconds so far; infinite where a config failed.
    times: dict[Config, float] = field(default_factory=dict)

    def untried(self, configs: list[Config]) -> list[Config]:
        return [config for config in dict.fromkeys(configs) if config not in self.times]

    def samples(self, count: int) -> list[Config]:
        return self.untried([config for _ in range(count) if (config := self.space.sample(self.generator)) is not None])


Strategy = Callable[[Search], Iterator[Config]]


def exhaustive(search: Search) -> Iterator[Config]:
    return (config for config in search.space if config not in search.times)


def at_random(search: Search) -> Iterator[Config]:
    while configs := search.samples(50):
        yield from configs
    yield from exhaustive(search)


def guided(search: Search) -> Iterator[Config]:
    """Climbs from the best configs so far, with every third trial going to the cost model's next favourite."""
    favourites = iter(sorted(search.samples(_MODEL_SAMPLES), key=search.estimate))
    while True:
        leaders = sorted(search.times, key=search.times.__getitem__)
        near = next((found for leader in leaders if (found := search.untried(search.space.neighbours(leader)))), [])
        favourite = (
            next((config for config in favourites if config not in search.times), None)
            if not near or len(search.times) % 3 == 0
            else None
        )
        if favourite is not None:
            yield favourite
        elif near:
            yield min(near, key=lambda config: search.estimate(config) * math.exp(search.generator.gauss(0, 0.05)))
        else:
            yield from exhaustive(search)
            return


STRATEGIES: dict[str, Strategy] = {"guided": guided, "random": at_random, "exhaustive": exhaustive}
