"""The things that a user saves or loads, by name."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from apir.checkpoint.serialization import KeyPath, children, dotted, holds
from apir.errors import Error
from apir.frontend.inner_tensors import flat_state_dict
from apir.rng import get_global_states, set_global_states
from apir.runtime.torch_internals import without_torch_compile_wrapper
from apir.storage.paths import AnyPath, RemotePath, is_path, path_of

UNNAMED = "#"
"""With its position, the name of an optimizer's parameter that is in none of the models."""
RESERVED = "apir"
MODEL, OPTIMIZER, OBJECT, VALUE = "model", "optimizer", "object", "value"
_USUAL_NAMES = {
    "model": nn.Module,
    "optimizer": Optimizer,
    "scheduler": torch.optim.lr_scheduler.LRScheduler,
    "scaler": torch.amp.GradScaler,
}


@dataclass
class StatePart:
    path: KeyPath
    thing: Any
    holder: Any = None
    """The container that it came in."""

    @property
    def name(self) -> str:
        return dotted(self.path)

    @cached_property
    def kind(self) -> str:
        if isinstance(self.thing, nn.Module):
            return MODEL
        # One that wraps several others may have a state of its own form.
        if isinstance(self.thing, Optimizer) and {"state", "param_groups"} <= set(self.thing.state_dict()):
            return OPTIMIZER
        return OBJECT if _has_state(self.thing) else VALUE

    def state(self) -> Any:
        if self.kind == MODEL:
            # The parameters themselves, so that ties show, and no alias keeps one from being placed.
            return flat_state_dict(self.thing.state_dict(keep_vars=True))
        if isinstance(self.thing, torch.Generator):
            return self.thing.get_state()
        return self.thing if self.kind == VALUE else self.thing.state_dict()

    def set_state(self, state: Any) -> None:
        if isinstance(self.thing, torch.Generator):
            self.thing.set_state(state)
        elif self.kind != VALUE:
            self.thing.load_state_dict(state)
        else:
            self.thing = _assigned(self.thing, state)
            if isinstance(self.holder, MutableMapping | list):
                self.holder[self.path[-1]] = self.thing  # type: ignore[index]


def path_and_state(given: Sequence[Any], what: str) -> tuple[AnyPath, Mapping[str, Any]]:
    """The path comes first, or last as for `torch.save`. Things without a name are called as the Engine calls them."""
    is_last = [is_path(each) for each in (*given[:1], *given[-1:])] == [False, True]
    path, *things = (given[-1], *given[:-1]) if is_last else given or (None,)
    checked, things = checked_path(path, what), [each for each in things if each is not None]
    if len(things) == 1 and isinstance(things[0], Mapping):
        return checked, things[0]
    state: dict[str, Any] = {}
    for thing in things:
        name = next((name for name, kind in _USUAL_NAMES.items() if isinstance(thing, kind)), None)
        if name is None or name in state:
            kind = f"a second {name}" if name else f"a {type(thing).__name__}"
            raise Error(f"{what} takes {kind} only by name, as in {what}(path, model=model, step=step)")
        state[name] = thing
    return checked, state


def parts_of(state: Mapping[str, Any], named: dict[str, Any], what: str, weights_only: bool) -> list[StatePart]:
    parts: dict[str, StatePart] = {}
    for part in (*_open(state, ()), *_open(named, ())):
        if part.path[0] == RESERVED or parts.setdefault(part.name, part) is not part:
            raise Error(f"{what}: the name {part.name!r} is {'reserved' if part.path[0] == RESERVED else 'used twice'}")
    models = [part for part in parts.values() if part.kind == MODEL]
    for part in models:
        if lazy := [name for name, each in part.thing.named_parameters() if nn.parameter.is_lazy(each)]:
            raise Error(f"{what}: {part.name}.{lazy[0]}, of a lazy module, has no shape yet; call the model once")
    if weights_only and not models:
        raise Error(f"{what} with weights_only=True needs a model, as in {what}(path, model=model, weights_only=True)")
    return models if weights_only else list(parts.values())


def checked_path(path: Any, what: str) -> AnyPath:
    text = str(path) if isinstance(path, RemotePath) else os.fspath(path) if is_path(path) else None
    if not isinstance(text, str) or not text or "\0" in text:
        given = repr(text) if isinstance(text, str) else f"a {type(path).__name__}"
        raise Error(f"{what} takes the path of the checkpoint first, not {given}")
    return found if isinstance(found := path_of(text), RemotePath) else found.resolve()


def _open(container: Any, path: KeyPath) -> Iterator[StatePart]:
    for key, thing in children(container):
        if isinstance(container, Mapping) and not isinstance(key, str):
            raise Error(f"the things in a checkpoint need strings as names, not {key!r}")
        if not _has_state(thing) and holds(thing, _has_state):
            yield from _open(thing, (*path, key))
        else:
            inner = without_torch_compile_wrapper(thing) if isinstance(thing, nn.Module) else thing
            yield StatePart((*path, key), inner, container)


def _has_state(thing: Any) -> bool:
    methods = (getattr(type(thing), name, None) for name in ("state_dict", "load_state_dict"))
    return isinstance(thing, torch.Generator) or all(map(callable, methods))


def _assigned(old: Any, new: Any) -> Any:
    """Tensors, dicts and lists change in place, so that all who hold them see it."""
    if isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape:
        return old.copy_(new)
    others = dict(children(old))
    if isinstance(old, MutableMapping) and isinstance(new, Mapping):
        items = {key: _assigned(others.get(key), value) for key, value in new.items()}
        old.clear()
        old.update(items)
    elif type(old) is type(new) and type(old) in (list, tuple):
        values = [_assigned(others.get(index), value) for index, value in enumerate(new)]
        if isinstance(old, tuple):
            return tuple(values)
        old[:] = values
    else:
        return new
    return old


def parameters_of(optimizer: Optimizer, parts: Sequence[StatePart]) -> dict[str, Tensor]:
    """In the optimizer's order. A name starts with its model's only if no one model has them all."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    models = {p.name: {id(each): name for name, each in p.thing.named_parameters()} for p in parts if p.kind == MODEL}
    found = set().union(*models.values()) & set(map(id, parameters))
    names = next((own for own in models.values() if found <= own.keys()), None)
    if names is None:
        names = {key: f"{model}.{name}" for model, own in reversed(models.items()) for key, name in own.items()}
    # A parameter that is listed twice has its name once.
    return {names.pop(id(each), f"{UNNAMED}{place}"): each for place, each in enumerate(parameters)}


def named_state(state: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """An optimizer's state by parameter name, as `torch.distributed.checkpoint.state_dict` has it."""
    by_number = dict(reversed(list(zip(parameter_numbers(state), names))))
    rest = iter(names)
    return state | {
        "state": {by_number.get(key, key): own for key, own in state["state"].items()},
        "param_groups": [group | {"params": [next(rest) for _ in group["params"]]} for group in state["param_groups"]],
    }


def parameter_numbers(state: dict[str, Any]) -> list[int]:
    return [number for group in state["param_groups"] for number in group["params"]]


class _GlobalGenerators:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def state_dict(self) -> dict[str, Any]:
        states = get_global_states(self._device)
        python, of_numpy = states.pop("python"), states.pop("numpy")
        return {"torch": states, "numpy": _without_arrays(of_numpy), "python": python}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_global_states({**state["torch"], "numpy": state["numpy"], "python": state["python"]}, self._device)


def generators_part(device: torch.device) -> StatePart:
    return StatePart((RESERVED, "generators"), _GlobalGenerators(device))


def _without_arrays(state: Any) -> Any:
    """`torch.load` refuses arrays by default, and a converted checkpoint should open with it."""
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, numpy.ndarray) else state
