"""The warm path's one guard."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from miopy.dispatch.prepared import remember
from miopy.torch import compat, observing, settings

# A shortcut takes a call's tensors and checks nothing of their form. If it cannot serve after all, it changes
# nothing and gives None. One with an attribute `final` names a quicker one there, once that exists.
Shortcut = Callable[..., Any]

_MOST_SHAPES, _MOST_OF_ONE_SHAPE = 256, 32


def final_of(shortcut: Any) -> Any:
    return getattr(shortcut, "final", shortcut)


class Wrapped:
    """The shortcut that `wrap` makes of another, and in the end of that one's final form."""

    def __init__(self, inner: Shortcut, wrap: Callable[[Shortcut], Shortcut]) -> None:
        self._inner, self._wrap, self._so_far = inner, wrap, wrap(inner)
        self.final: Shortcut | None = None

    def __call__(self, *tensors: Any) -> Any:
        result = self._so_far(*tensors)
        if self.final is None and (inner := final_of(self._inner)) is not None:
            self.final = self._wrap(inner)
        return result


class _Known(NamedTuple):
    fits: Callable[[Sequence[Any]], bool]
    shortcut: Shortcut


class Site(ABC):
    """A computation whose arguments are all fixed but its tensors.

    The first call on tensors of some form makes every check. Later ones that are like it in all but their values,
    and run under the same switches, would pass those checks too, and take a shortcut.
    """

    def __init__(self) -> None:
        # By the first tensor's shape.
        self._known: dict[torch.Size, list[_Known]] = {}
        self._latest: tuple[Callable[[Sequence[Any]], bool], Shortcut] | None = None

    @abstractmethod
    def _checked(self, tensors: tuple[Any, ...]) -> tuple[Any, Shortcut | None]:
        """The result by the long way, and a shortcut for such tensors, if there is one yet."""

    def run(self, *tensors: Any) -> Any:
        if (latest := self._latest) and latest[0](tensors):
            result = latest[1](*tensors)
        elif type(tensors[0]) is not Tensor or tensors[0].is_nested:
            return self._checked(tensors)[0]
        elif known := self._fitting(tensors):
            final = final_of(known.shortcut)
            self._latest = final and (known.fits, final)
            result = (final or known.shortcut)(*tensors)
        else:
            result = None
        return self._learn(tensors) if result is None else result

    def shortcut_for(self, *tensors: Any) -> Shortcut | None:
        """So that a caller with a guard of its own need not pass this one too."""
        if type(tensors[0]) is not Tensor or not settings.is_unobserved(tensors):
            return None
        known = self._fitting(tensors)
        return known.shortcut if known else None

    def forget(self) -> None:
        self._known, self._latest = {}, None

    def _fitting(self, tensors: tuple[Any, ...]) -> _Known | None:
        for known in self._known.get(tensors[0].shape, ()):
            if known.fits(tensors):
                return known
        return None

    def _learn(self, tensors: tuple[Any, ...]) -> Any:
        if tensors[0].is_cuda and (index := tensors[0].get_device()) != compat.cuda_device():
            with torch.cuda.device(index):  # Shortcuts serve only on the current device.
                return self.run(*tensors)
        shape, self._latest = tensors[0].shape, None
        result, found = self._checked(tensors)
        others = [each for each in self._known.get(shape, ()) if not each.fits(tensors)]
        if found is not None and settings.is_unobserved(tensors) and observing.observer is None:
            known = [_Known(settings.guard_of(tensors), found), *others]
            remember(self._known, shape, known[:_MOST_OF_ONE_SHAPE], _MOST_SHAPES)
        elif shape in self._known:
            self._known[shape] = others
        return result
