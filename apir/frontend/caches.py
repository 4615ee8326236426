"""Functions under `functools.cache` and `lru_cache`. A hit runs no Python, so their results count as state."""

from __future__ import annotations

import functools
import gc
from typing import Any

CACHED_FUNCTION = type(functools.cache(len))


def results_in(cached: Any) -> list[Any]:
    """In the order in which they were stored. Only the garbage collector is told of them."""
    held = gc.get_referents(cached)
    if cached.cache_info().currsize == 0:
        return []
    if cached.cache_info().maxsize is None:
        return list(next(each for each in held if type(each) is dict).values())
    # Each entry shows as its key, its result and the class of its link, and the dict of links follows them.
    links = [at for at, each in enumerate(held) if type(each) is type and each.__name__ == "_lru_list_elem"][:-1]
    results = {id(held[at - 2]): held[at - 1] for at in links}
    return [results.get(id(key)) for key in list(held[links[-1] + 1])]
