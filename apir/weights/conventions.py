"""How modules initialize themselves in PyTorch and in Hugging Face's libraries."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from apir.weights.slots import Slot, slots_of

Init = Callable[[nn.Module], Any]

OF_ITSELF = ("reset_parameters", "_reset_parameters", "_init_weights")
_OF_EACH_MODULE_INSIDE = "_init_weights"


class Step(NamedTuple):
    """The calls that initialize one module. They may also write to the modules inside it."""

    path: str
    calls: list[Callable[[], Any]]
    reach: list[Slot]
    left_alone: list[Slot]


def steps_of(model: nn.Module, init: Init | None) -> list[Step]:
    """Children come before their parents, as in `model.apply`."""
    steps: list[Step] = []
    taken: set[int] = set()
    for path, module, enclosing in _children_first("", model, None, set()):
        calls: list[Callable[[], Any]] = []
        if init is None:
            calls += [getattr(module, name) for name in OF_ITSELF if _takes(getattr(module, name, None))]
        if (outer := init or enclosing) is not None:
            calls.append(partial(outer, module))
        if calls:
            # Models tie a weight after initializing it, and keep the first holder's: the embedding's, not the head's.
            own = [] if init else slots_of(module, path, recurse=False)
            steps.append(Step(path, calls, slots_of(module, path), [slot for slot in own if id(slot.tensor) in taken]))
            taken.update(id(slot.tensor) for slot in own)
    return steps


def _children_first(
    path: str, module: nn.Module, enclosing: Init | None, seen: set[nn.Module]
) -> Iterator[tuple[str, nn.Module, Init | None]]:
    seen.add(module)
    if _takes(method := getattr(module, _OF_EACH_MODULE_INSIDE, None), module):
        enclosing = method
    for name, child in module.named_children():
        if child not in seen:
            yield from _children_first(f"{path}.{name}".lstrip("."), child, enclosing, seen)
    yield path, module, enclosing


def _takes(method: Any, *args: Any) -> bool:
    try:
        inspect.signature(method).bind(*args)
    except (TypeError, ValueError):
        return False
    return True
