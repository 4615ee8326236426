"""Loading a model's weights straight into its pieces."""

from __future__ import annotations

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Iterator, Set
from functools import partial
from typing import Any

from torch import Tensor, nn

from apir.checkpoint.index import Entry, StoredTensor
from apir.checkpoint.parts import Part
from apir.checkpoint.plan import Change, Plan
from apir.checkpoint.ranks import compiled_in, home_of
from apir.checkpoint.reader import Reader
from apir.checkpoint.trees import Node, branches, is_dense, rebuild
from apir.errors import Error
from apir.weights import Initialization, awaits_values
from apir.weights.filling import fill_now, waiting_again_on_failure
from apir.weights.quantized import check_scales
from apir.weights.requests import Request, defer, waiting_for
from apir.weights.slots import Slot, listed, slots_of


class Restore:
    """A request for values, like that of `apir.load_weights`."""

    def __init__(self, reader: Reader, keys: dict[Slot, str]) -> None:
        self._reader, self._keys = reader, keys
        self.slots = self.overwrites = list(keys)
        self.identity = f"apir.load of {len(keys)} tensors"

    def run(self, blank: set[int], needless: Set[int]) -> list[Slot]:
        for slot, key in self._keys.items():
            if id(slot.tensor) not in needless and not slot.tensor.is_meta:
                self._reader.fill(key, slot.tensor)
                blank.discard(id(slot.tensor))
        return []


def plan_model(part: Part, entry: Entry, plan: Plan) -> None:
    model, state, stored, reader = part.thing, part.state(), branches(entry.tree), plan.reader
    slots = {id(slot.tensor): slot for slot in reversed(slots_of(model)) if is_dense(slot.tensor)}
    keys: dict[Slot, str] = {}
    others: dict[str, Node] = {}
    for name, value in state.items():
        if name not in stored:
            continue
        if problem := _misfit(value, stored[name], reader):
            plan.lacks(f"{part.name}.{name}", f"{part.name}.{name} {problem}")
        elif id(value) not in slots:
            others[name] = stored[name]
        else:
            first = keys.setdefault(slots[id(value)], key := stored[name][1])
            if first != key and _contents(reader.index.tensors[first]) != _contents(reader.index.tensors[key]):
                plan.lacks(key, f"{first} and {key} are tied in the model, and were not")
    for name, value in state.items():
        if name not in stored and slots.get(id(value)) not in keys:
            plan.lacks(f"{part.name}.{name}")
    plan.unexpected += [f"{part.name}.{name}" for name in stored if name not in state]
    dtypes = {name: reader.index.tensors[node[1]].dtype for name, node in stored.items() if node[0] == "tensor"}
    fitting = {name for name in state if name in stored and f"{part.name}.{name}" not in plan.missing}
    check_scales(
        {name: (dtype, state[name]) for name, dtype in dtypes.items() if name in fitting and is_dense(state[name])},
        {name: dtype for name, dtype in dtypes.items() if name not in fitting},
        [name for name in state if f"{part.name}.{name}" in plan.missing],
    )
    if state and not keys and not others:
        plan.warnings.append(f"none of the weights of {part.name} were found in {reader.folder}")

    for slot, key in keys.items():
        plan.weight_keys.add(key)
        if not slot.tensor.is_meta:
            reader.check_for(key, slot.tensor)
            plan.overwritten.append(slot.tensor)
    if others:
        plan.before_weights.append(_through_hooks(part, state, others, reader))
    saved = set(map(id, state.values()))
    unsaved = [slot for key, slot in slots.items() if key not in saved and slot.tensor.is_meta]
    plan.weights += [partial(_restore, owner, requests) for owner, requests in _requests(model, keys, unsaved, plan)]


def _misfit(value: Any, node: Node, reader: Reader) -> str | None:
    if not is_dense(value):
        return None
    if node[0] != "tensor":
        return "is a tensor, and was none"
    stored = reader.index.tensors[node[1]]
    if stored.shape != value.shape:
        return f"has the shape {list(value.shape)}, and had {list(stored.shape)}"
    if (stored.dtype.is_floating_point, stored.dtype.is_complex) != (value.is_floating_point(), value.is_complex()):
        return f"is {value.dtype}, and was {stored.dtype}"
    return None


def _contents(tensor: StoredTensor) -> list[Any]:
    return sorted((chunk.offsets, chunk.sizes, chunk.blob.checksum) for chunk in tensor.chunks)


def _through_hooks(part: Part, state: Any, nodes: dict[str, Node], reader: Reader) -> Change:
    """Extra state, and what a hook has made, are for the model's own `load_state_dict`."""
    before = OrderedDict((name, _copy_of(state[name])) for name in nodes)
    after = OrderedDict((name, rebuild(node, reader, state[name])) for name, node in nodes.items())
    for each in (before, after):
        vars(each).update(getattr(state, "__dict__", {}))  # The modules' versions.
    load = partial(part.thing.load_state_dict, strict=False)
    return Change(part.name, partial(load, after), partial(load, before))


def _copy_of(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def _requests(
    model: nn.Module, keys: dict[Slot, str], unsaved: list[Slot], plan: Plan
) -> list[tuple[nn.Module, list[Request]]]:
    """By the compiled module that will place the tensors."""
    found, taken = [], set[int]()
    for owner in dict.fromkeys([*(forward.model for forward in compiled_in(model)), model]):
        slots = [slot for slot in slots_of(owner) if id(slot.tensor) not in taken]
        own = {id(slot.tensor) for slot in slots}
        if not own:
            continue
        taken |= own
        asked = {id(slot.tensor) for request in waiting_for(owner) for slot in request.slots}
        requests: list[Request] = [Restore(plan.reader, {s: key for s, key in keys.items() if id(s.tensor) in own})]
        if to_make := [slot for slot in unsaved if id(slot.tensor) in own - asked]:
            requests.append(Initialization(owner, 0, None, only=to_make))
        asked |= {id(slot.tensor) for request in requests for slot in request.slots}
        blank = [slot.name for slot in slots if slot.tensor.is_meta and id(slot.tensor) not in asked]
        if blank and compiled_in(owner):
            raise Error(
                f"the checkpoint {plan.reader.folder} has no values that fit {listed(blank)}, on the meta device. "
                "To load a part, call apir.initialize(model) first, and pass strict=False"
            )
        found.append((owner, requests))
    return found


@contextlib.contextmanager
def _restore(owner: nn.Module, requests: list[Request]) -> Iterator[None]:
    """A compiled model on the meta device gets its values now, since the files may be gone by its first call."""
    if not awaits_values(owner):
        fill_now(owner, requests, None)
        yield
        return
    forward = next((each for each in compiled_in(owner) if each.model is owner), None)
    with waiting_again_on_failure(owner, home_of(forward)[0] if forward else None):
        defer(owner, requests)
        if forward is not None:
            forward.placing.give_values({}, *home_of(forward))
        yield
