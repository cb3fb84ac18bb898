"""What miopy keeps on a module between calls."""

import weakref
from typing import Any

_ATTRIBUTE = "_miopy_cache"


class _Cache(dict[Any, Any]):
    def __init__(self, owner: object) -> None:
        self.owner = weakref.ref(owner)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # Pickles and deep copies start without one.


def cache_of(module: object) -> dict[Any, Any]:
    cache: _Cache | None = module.__dict__.get(_ATTRIBUTE)
    if cache is None or cache.owner() is not module:
        cache = module.__dict__[_ATTRIBUTE] = _Cache(module)
    return cache
