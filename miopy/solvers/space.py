"""Configs, and the spaces that they are drawn from."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field


class Config(Mapping[str, int]):
    """A solver's tunable parameters: an immutable mapping of names to integers, also read as attributes."""

    def __init__(self, values: Mapping[str, int] | None = None, /, **more: int) -> None:
        self.__dict__.update(values or {}, **more)

    def __getattr__(self, name: str) -> int:
        raise AttributeError(f"config has no parameter {name!r}")

    def __setattr__(self, name: str, value: int) -> None:
        raise AttributeError("a config is immutable")

    def __getitem__(self, name: str) -> int:
        value: int = self.__dict__[name]
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(self.__dict__)

    def __len__(self) -> int:
        return len(self.__dict__)

    def __hash__(self) -> int:
        return hash(frozenset(self.__dict__.items()))

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.__dict__.items())

    def __repr__(self) -> str:
        return f"Config({str(self).replace(' ', ', ')})"


Choices = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Space:
    """The legal configs: each parameter's values in ascending order, and a test of their combination."""

    choices: Choices = field(default_factory=dict)
    allows: Callable[[Config], bool] = lambda config: True

    def __contains__(self, config: Config) -> bool:
        return (
            config.keys() == self.choices.keys()
            and all(value in self.choices[name] for name, value in config.items())
            and self.allows(config)
        )

    def __iter__(self) -> Iterator[Config]:
        return filter(self.allows, combinations(self.choices))

    def extended(self, choices: Choices, allows: Callable[[Config], bool] = lambda config: True) -> "Space":
        return Space({**self.choices, **choices}, lambda config: allows(config) and self.allows(config))

    def sample(self, generator: random.Random) -> Config | None:
        """A random legal config, or None if they are too rare to hit."""
        for _ in range(2000):
            config = Config({name: generator.choice(values) for name, values in self.choices.items()})
            if self.allows(config):
                return config
        return None

    def neighbours(self, config: Config, reach: int = 1) -> list[Config]:
        """The legal configs that differ in one parameter, by at most `reach` places in its list."""
        near = []
        for name, values in self.choices.items():
            place = values.index(config[name])
            others = (*values[max(place - reach, 0) : place], *values[place + 1 : place + 1 + reach])
            near += [Config(config, **{name: value}) for value in others]
        return list(filter(self.allows, near))

    def first_legal(self, *wishes: Mapping[str, int]) -> Config:
        """The first legal wish. Each later one changes the one before; missing parameters take their least value."""
        config = Config({name: values[0] for name, values in self.choices.items()})
        for wish in wishes:
            config = Config(config, **{name: at_most(self.choices[name], value) for name, value in wish.items()})
            if self.allows(config):
                return config
        return next(iter(self))


def size_of(choices: Choices) -> int:
    """The number of combinations, legal or not."""
    return math.prod(map(len, choices.values()))


def places_of(config: Config, choices: Choices) -> tuple[int, ...]:
    """Each parameter's place in its list of values."""
    return tuple(values.index(config[name]) for name, values in choices.items())


def config_at(places: Sequence[int], choices: Choices) -> Config:
    return Config({name: values[place] for (name, values), place in zip(choices.items(), places, strict=True)})


def combinations(choices: Choices) -> Iterator[Config]:
    return (Config(dict(zip(choices, values, strict=True))) for values in itertools.product(*choices.values()))


def at_most(values: Sequence[int], limit: float) -> int:
    """The largest value within the limit, or else the least."""
    return max((value for value in values if value <= limit), default=values[0])


def covering(values: Sequence[int], extent: int) -> tuple[int, ...]:
    """The values up to the first that covers the extent: a larger one could only add idle work."""
    count = sum(value < extent for value in values) + 1
    return tuple(values[:count])
