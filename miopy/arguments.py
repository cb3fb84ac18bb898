"""Turns the many ways to spell an argument into one, or says what is wrong with it."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from miopy.errors import BadParameterError

Shape = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]

# Far beyond any device, yet small enough that products of sizes fit in a kernel's 64 bits.
LARGEST_SIZE = 2**44


def is_sequence(given: Any) -> bool:
    if type(given) in (tuple, list, int):  # The usual cases, without the slow test for an abstract class.
        return type(given) is not int
    if isinstance(given, np.ndarray):
        return given.ndim > 0
    return isinstance(given, Sequence) and not isinstance(given, str | bytes)


def integer(argument: str, given: Any, least: int, most: int = LARGEST_SIZE) -> int:
    if type(given) is int and least <= given <= most:
        return given
    try:
        value = None if isinstance(given, bool) else operator.index(given)
    except TypeError:
        value = None
    if value is None or value < least:
        raise BadParameterError(f"{argument} has {given!r}; it takes integers of at least {least}")
    if value > most:
        raise BadParameterError(f"{argument} has {value}; it takes integers of at most {most}")
    return value


def flag(argument: str, given: Any) -> bool:
    if not isinstance(given, (int, np.bool_, np.integer)) or given not in (0, 1):
        raise BadParameterError(f"{argument} is {given!r}; it must be True or False")
    return bool(given)


def choice(argument: str, given: Any, options: Sequence[str]) -> str:
    """The option that `given` names, in whatever case."""
    if type(given) is str and given in options:
        return given
    for option in options:
        if isinstance(given, str) and given.lower() == option.lower():
            return option
    raise BadParameterError(f"{argument} is {given!r}; it must be one of {', '.join(options)}")


def shape(argument: str, given: Any) -> Shape:
    if not is_sequence(given):
        raise BadParameterError(f"{argument} is {given!r}; it must be a sequence of sizes")
    return tuple(integer(argument, size, 0) for size in given)


def per_axis(argument: str, given: Any, rank: int, least: int) -> Shape:
    return tuple(integer(argument, value, least) for value in _each_axis(argument, given, rank))


def padding_pairs(given: Any, rank: int, least_after: int = 0) -> Padding:
    """Explicit padding as one (before, after) pair per axis."""
    pairs = []
    for cells in _each_axis("padding", given, rank):
        pair = cells if is_sequence(cells) else (cells, cells)
        if len(pair) != 2:
            raise BadParameterError(f"padding is {given!r}; each axis takes an integer or a (before, after) pair")
        pairs.append((integer("padding", pair[0], 0), integer("padding", pair[1], least_after)))
    return tuple(pairs)


def _each_axis(argument: str, given: Any, rank: int) -> list[Any]:
    values = list(given) if is_sequence(given) else [given]
    if len(values) not in (1, rank):
        raise BadParameterError(f"{argument} is {given!r}; it takes one value, or {rank}: one per spatial axis")
    return values * (rank // len(values))


def named_padding(name: str, sizes: Shape, span: Shape, stride: Shape) -> Padding:
    if choice("padding (if not numbers)", name, ("same", "valid")) == "valid":
        return ((0, 0),) * len(sizes)
    axes = zip(sizes, span, stride, strict=True)
    totals = [max((size - 1) // step * step + cells - size, 0) for size, cells, step in axes]
    return tuple((total // 2, total - total // 2) for total in totals)
