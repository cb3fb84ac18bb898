"""Runs steps that follow each other, with no other call between them, behind one guard."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from miopy.torch import channel_terms, host_chain
from miopy.torch.live import Bound, getter
from miopy.torch.sites import Shortcut, Site


class Link(NamedTuple):
    """Values are numbered: the chain's inputs, then each step's result."""

    step: Site
    reads: tuple[int, ...]
    # Those that nothing needs after this step.
    drops: tuple[int, ...]


class Chain(Site):
    def __init__(self, links: list[Link], outputs: list[int]) -> None:
        super().__init__()
        self._links, self._outputs = links, outputs

    def _checked(self, tensors: tuple[Any, ...]) -> tuple[Any, Shortcut | None]:
        values, bounds = list(tensors), []
        for step, reads, drops in self._links:
            operands = [values[place] for place in reads]
            values.append(step.run(*operands))
            if isinstance(bound := step.shortcut_for(*operands), Bound):
                bounds.append(bound)
            for place in drops:
                values[place] = None
        shortcut = (
            _joined(self._links, bounds, self._outputs, len(tensors)) if len(bounds) == len(self._links) else None
        )
        return [values[place] for place in self._outputs], shortcut


def _joined(links: Sequence[Link], bounds: Sequence[Bound], outputs: Sequence[int], inputs: int) -> Shortcut:
    """The terms of its batch norms and biases are worked out first, many layers to a launch."""
    if bounds[0].binding.backend.engine.device.is_cpu:
        return host_chain.joined(links, bounds, outputs, inputs)
    sources = [[link.reads[at] for at in bound.term_places] for link, bound in zip(links, bounds, strict=True)]
    early = [(at, each.terms) for at, each in enumerate(bounds) if each.terms and max(sources[at]) < inputs]
    folders: list[tuple[channel_terms.OnCuda, Callable[..., Any]]] = []
    shared: dict[int, tuple[int, dict[str, int]]] = {}
    for start in range(0, len(early), channel_terms.MOST_LAYERS):
        batch = dict(early[start : start + channel_terms.MOST_LAYERS])
        folder = channel_terms.on_cuda(bounds[0].binding.backend, [*batch.values()])
        shared |= {at: (inputs + len(links) + len(folders), folder.offsets(layer)) for layer, at in enumerate(batch)}
        folders.append((folder, getter([place for at in batch for place in sources[at]])))
    steps = [
        (bound.reading(shared[at][1]), getter((*link.reads, shared[at][0])), inputs + at, link.drops)
        if at in shared
        else (bound.alone, getter(link.reads), inputs + at, link.drops)
        for at, (link, bound) in enumerate(zip(links, bounds, strict=True))
    ]
    results, blanks = getter(outputs), [None] * len(links)

    def shortcut(*tensors: Any) -> Any:
        values = [*tensors, *blanks]
        for folder, read in folders:
            values.append(terms := folder.shortcut(*read(values)))
            if terms is None:
                return None
        for run, read, place, drops in steps:
            values[place] = run(*read(values))
            if values[place] is None:
                return None
            for dropped in drops:
                values[dropped] = None
        return results(values)

    return shortcut
