"""Runs steps that follow each other, with no other call between them, behind one guard."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol
from weakref import ref

from miopy.torch import channel_terms, host_chain
from miopy.torch.live import Bound
from miopy.torch.sites import Shortcut, Site
from miopy.torch.straight_line import Recorder, StraightLine, Value


class Runnable(Protocol):
    """As a Site. Its result is never None, and its form follows from its operands' forms."""

    def run(self, *tensors: Any) -> Any: ...

    def shortcut_for(self, *tensors: Any) -> Shortcut | None: ...


class Link(NamedTuple):
    """Values are numbered: the chain's inputs, then each step's result."""

    step: Runnable
    reads: tuple[int, ...]
    # Those that nothing needs after this step.
    drops: tuple[int, ...]


class Chain(Site):
    """A step whose shortcut is a Bound may run twice in a call. Any other runs once, so it may write to its operands.

    No step may write to a tensor that a later one's channel terms come from.
    """

    def __init__(self, links: list[Link], outputs: list[int]) -> None:
        super().__init__()
        self._links, self._outputs = links, outputs

    def _checked(self, tensors: tuple[Any, ...]) -> tuple[Any, Shortcut | None]:
        values, shortcuts = dict(enumerate(tensors)), []
        for place, (step, reads, drops) in enumerate(self._links, len(tensors)):
            operands = [values[at] for at in reads]
            values[place] = step.run(*operands)
            shortcuts.append(step.shortcut_for(*operands))
            for at in drops:
                values[at] = None
        shortcut = joined(self, self._links, shortcuts, self._outputs, len(tensors))
        return [values[place] for place in self._outputs], shortcut


def joined(
    site: Site, links: Sequence[Link], shortcuts: Sequence[Shortcut | None], outputs: Sequence[int], inputs: int
) -> Shortcut:
    """For a site whose links have just run. It forgets its shortcuts when one of theirs refuses midway."""
    known = [shortcut or _Learning(link.step, ref(site)) for link, shortcut in zip(links, shortcuts, strict=True)]
    return StraightLine(_Joined([*links], known, [*outputs], inputs, ref(site)).body)


class _Learning:
    """Stands for a step that has no shortcut yet."""

    def __init__(self, step: Runnable, chain: ref[Site]) -> None:
        self._step, self._chain = step, chain
        self.final: Shortcut | None = None

    def __call__(self, *tensors: Any) -> Any:
        result = self._step.run(*tensors)
        if self.final is None:
            self.final = self._step.shortcut_for(*tensors)
            if isinstance(self.final, Bound) and (chain := self._chain()):
                chain.forget()  # So that it joins its neighbours.
        return result


class _Joined:
    def __init__(
        self, links: list[Link], shortcuts: list[Shortcut], outputs: list[int], inputs: int, chain: ref[Site]
    ) -> None:
        self._outputs, self._inputs, self._chain = outputs, inputs, chain
        self._links, self._shortcuts = dict(enumerate(links, inputs)), dict(enumerate(shortcuts, inputs))
        self._bounds = {place: each for place, each in self._shortcuts.items() if isinstance(each, Bound)}
        self._last_reader = {at: place for place, link in self._links.items() for at in link.reads}
        self._last_reader |= dict.fromkeys(outputs, inputs + len(links))
        # The terms of the batch norms are worked out first, many layers to a launch.
        early = [
            (at, each.terms) for at, each in self._bounds.items() if each.terms and max(self._sources(at)) < inputs
        ]
        self._folders: list[tuple[channel_terms.OnCuda, list[int]]] = []
        for start in range(0, len(early), channel_terms.MOST_LAYERS):
            batch = dict(early[start : start + channel_terms.MOST_LAYERS])
            backend = self._bounds[early[start][0]].binding.backend
            self._folders.append((channel_terms.on_cuda(backend, [*batch.values()]), [*batch]))
            for layer, place in enumerate(batch):
                self._shortcuts[place] = self._bounds[place].reading(self._folders[-1][0].offsets(layer))

    def body(self, record: Recorder, *given: Value) -> tuple[Value, ...]:
        values = dict(enumerate(given))
        terms: dict[int, list[Value]] = {}
        for folder, places in self._folders:
            made = record(folder.shortcut, *[given[at] for place in places for at in self._sources(place)])
            terms |= {place: [made] for place in places}
        for _, grouped in itertools.groupby(self._links, self._kind_of):
            places = [*grouped]
            if places[0] > self._inputs:
                kept = {at: values[at] for at in range(self._inputs, places[0]) if self._is_read(at, places[0])}
                record.checkpoint(partial(self._resumed, places[0], given, kept), *kept.values())
            if self._kind_of(places[0]) == "cpu":
                values |= self._on_host(record, places, values)
                continue
            for place in places:
                shortcut, operands = self._shortcuts[place], [values[at] for at in self._links[place].reads]
                values[place] = record(shortcut, *operands, *terms.get(place, ()))
        return tuple(values[place] for place in self._outputs)

    def _kind_of(self, place: int) -> object:
        """Equal for neighbours that can share a checkpoint."""
        if place not in self._bounds:
            return place
        if not self._bounds[place].binding.backend.engine.device.is_cpu:
            return "gpu"
        return "cpu" if host_chain.can_queue(self._bounds[place], self._links[place].reads, self._inputs) else place

    def _sources(self, place: int) -> list[int]:
        return [self._links[place].reads[at] for at in self._bounds[place].term_places]

    def _is_read(self, value: int, start: int) -> bool:
        return self._last_reader.get(value, 0) >= start

    def _on_host(self, record: Recorder, places: list[int], values: Mapping[int, Value]) -> dict[int, Value]:
        """As a chain of their own."""
        links = [self._links[place] for place in places]
        inputs = [*dict.fromkeys(at for link in links for at in link.reads if at < places[0])]
        outputs = [place for place in places if self._is_read(place, places[-1] + 1)]
        number = {at: new for new, at in enumerate(inputs + places)}.__getitem__
        links = [
            Link(step, tuple(map(number, reads)), tuple(number(at) for at in drops if at >= places[0]))
            for step, reads, drops in links
        ]
        joined = host_chain.joined(links, [self._bounds[at] for at in places], [*map(number, outputs)], len(inputs))
        results = record(joined, *[values[at] for at in inputs])
        return {place: record(operator.itemgetter(at), results) for at, place in enumerate(outputs)}

    def _resumed(
        self, start: int, given: Sequence[Value], kept: Mapping[int, Value], variables: Mapping[Value, Any]
    ) -> list[Any]:
        if chain := self._chain():
            chain.forget()
        values = {at: variables[name] for at, name in (*enumerate(given), *kept.items())}
        for place in range(start, self._inputs + len(self._links)):
            step, reads, drops = self._links[place]
            values[place] = step.run(*[values[at] for at in reads])
            values |= dict.fromkeys(drops)
        return [values[place] for place in self._outputs]
