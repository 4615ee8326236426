"""Running a model's initializers on its sharded tensors.

A random op on a `ShardedTensor` draws the full tensor and keeps a shard. So the values are those of one device, and
only one tensor at a time is full.
"""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Set
from functools import partial
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from apir.errors import Error
from apir.materialize.constructors import INITIALIZERS, initialized_by_constructors, resets_again
from apir.materialize.slots import Slot, hidden, local_shards, slots_of, written
from apir.materialize.watching import is_watched
from apir.rng import default_generator, fork_rng, own_generator
from apir.strategy import BUILT_FOR
from apir.tensor import version_of

_SKIP_FLAG = "_is_hf_initialized"
"""Hugging Face's initializers skip a tensor that has it, as all do after `from_pretrained`."""
Init = Callable[[nn.Module], Any]

_SENTINEL_BYTE = 0xA5


class Initialization:
    def __init__(self, model: nn.Module, seed: int, init: Init | None, only: list[Slot] | None = None) -> None:
        """With `only`, it sets those of the slots that are still blank when it runs, and touches nothing else."""
        self._model, self._seed, self._steps, self._only = model, seed, _steps_of(model, init), only
        self.slots = slots_of(model) if only is None else only
        self.identity = f"apir.initialize with seed={seed}" if only is None else "the default initializers"
        self.overwrites: list[Slot] = []
        without_values = (slot for slot in self.slots if slot.tensor.is_meta and BUILT_FOR not in vars(slot.tensor))
        on_meta = list(without_values) if init is None and only is None else []
        lines = initialized_by_constructors(model) if on_meta else {}
        self.lost = {slot: f"at {lines[slot]}" for slot in on_meta if slot in lines}
        """The tensors that were given other values than the initializers give them, and where."""
        # Asking again is a way to take back a write.
        self._writes = {slot: version_of(slot.tensor) for slot in on_meta if not is_watched(slot.tensor)}

    def run(self, blank: set[int], needless: Set[int]) -> list[Slot]:
        slots = {id(slot.tensor): slot for slot in self.slots if not slot.tensor.is_meta}
        if self._only is not None:
            slots = {key: slot for key, slot in slots.items() if key in blank}
        # What is left out keeps its sentinel, NaN, which then shows in anything that is computed from it.
        left_out = {key for key in slots.keys() & needless & blank if slots[key].tensor.is_floating_point()}
        wanted = {key: slot for key, slot in slots.items() if key not in left_out}
        if not wanted:
            return []
        # A buffer that has values is often a constant from `__init__`, which nothing could make again.
        sentinels = {
            key: _Sentinel(s.tensor, key in blank) for key, s in slots.items() if key in blank or s.is_parameter
        }
        # These are also the layers that have been added or replaced since the request.
        others = [slot for slot in slots_of(self._model) if id(slot.tensor) not in slots]
        versions = {key: version_of(slot.tensor) for key, slot in slots.items()}
        try:
            with hidden(others), _unflagged([slot.tensor for slot in slots.values()]):
                for step in self._steps:
                    targets = [slot for slot in step.reach if id(slot.tensor) in wanted]
                    if targets or (self._only is None and not step.reach):
                        self._run_step(step, next(iter(targets or wanted.values())).tensor.device)
            missed = {key for key, sentinel in sentinels.items() if key not in needless and sentinel.remains()}
            self._note_lost_writes({key: version_of(slots[key].tensor) - versions[key] for key in wanted})
            self.lost = {slot: where for slot, where in self.lost.items() if id(slot.tensor) not in missed}
            missed |= {id(slot.tensor) for slot in self.lost} & (slots.keys() - needless)
        finally:
            for sentinel in sentinels.values():
                sentinel.erase()
        blank -= slots.keys() - needless - missed
        return [slots[key] for key in missed]

    def _note_lost_writes(self, made: dict[int, int]) -> None:
        """A tensor that had more writes than the initializers have now `made` had some from elsewhere."""
        runs = Counter(id(slot.tensor) for slot in self._writes)
        for module in filter(resets_again, self._model.modules()) if self._writes else ():
            runs.update(id(slot.tensor) for slot in slots_of(module))
        for slot, writes in self._writes.items():
            if (key := id(slot.tensor)) in made and writes > max(1, made[key]) * runs[key]:
                self.lost.setdefault(slot, "before apir.initialize")

    def _run_step(self, step: _InitStep, device: torch.device) -> None:
        # A stream for each module, so that leaving one out changes no other.
        seed = int.from_bytes(hashlib.blake2b(repr((self._seed, step.path)).encode(), digest_size=8).digest())
        with hidden(step.left_alone), _seeded(seed, device), device, torch.autocast(device.type, enabled=False):
            for call in step.calls:
                try:
                    _keeping_objects(call, step.reach)
                except Exception as error:
                    error.add_note(f"while apir was initializing {step.path or 'the model itself'}")
                    raise


def _keeping_objects(call: Callable[[], object], slots: list[Slot]) -> None:
    """What an initializer assigns is copied into the old tensor, which optimizers and ties refer to."""
    before = {slot: slot.tensor for slot in slots}
    try:
        call()
        assigned = {slot: new for slot, old in before.items() if (new := slot.entries.get(slot.attribute)) is not old}
    finally:
        for slot, old in before.items():
            slot.entries[slot.attribute] = old
    for slot, new in assigned.items():
        is_tie = slot.is_parameter and any(new is old for old in before.values())
        if new is None or new.shape != slot.tensor.shape or is_tie:
            raise Error(f"an initializer removes, resizes or ties {slot.name}; do that before apir.initialize")
        slot.tensor.copy_(new)


@contextlib.contextmanager
def _unflagged(tensors: list[Tensor]) -> Iterator[None]:
    flagged = [tensor for tensor in tensors if vars(tensor).pop(_SKIP_FLAG, False)]
    try:
        yield
    finally:
        for tensor in flagged:
            setattr(tensor, _SKIP_FLAG, True)


class _InitStep(NamedTuple):
    """The calls that initialize one module. They may also write to the modules inside it."""

    path: str
    calls: list[Callable[[], Any]]
    reach: list[Slot]
    left_alone: list[Slot]


def _steps_of(model: nn.Module, init: Init | None) -> list[_InitStep]:
    """Children come before their parents, as in `model.apply`."""
    steps: list[_InitStep] = []
    taken: set[int] = set()
    for path, module, enclosing in _children_first("", model, None, set()):
        calls: list[Callable[[], Any]] = []
        if init is None:
            calls += [getattr(module, name) for name in INITIALIZERS if _takes(getattr(module, name, None))]
        if (outer := init or enclosing) is not None:
            calls.append(partial(outer, module))
        if calls:
            # Models tie a weight after initializing it, and keep the first holder's: the embedding's, not the head's.
            own = [] if init else slots_of(module, path, recurse=False)
            tied = [slot for slot in own if id(slot.tensor) in taken]
            steps.append(_InitStep(path, calls, slots_of(module, path), tied))
            taken.update(id(slot.tensor) for slot in own)
    return steps


def _children_first(
    path: str, module: nn.Module, enclosing: Init | None, seen: set[nn.Module]
) -> Iterator[tuple[str, nn.Module, Init | None]]:
    """`enclosing` is the nearest `_init_weights(module)`, which Hugging Face's models call for each module inside."""
    seen.add(module)
    if _takes(method := getattr(module, "_init_weights", None), module):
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


class _Sentinel:
    """A value that initializing a tensor must overwrite. Counting writes would miss `.data`, and partial writes.

    It covers all of a blank tensor. Of one with values, it covers one element per shard, and can put that back.
    """

    def __init__(self, tensor: Tensor, is_blank: bool) -> None:
        self._tensor, self._is_blank = tensor, is_blank
        self._saved = [] if is_blank else [part.clone() for part in self._parts()]
        for part in self._parts():
            if _has_nan(part):
                part.fill_(torch.nan)
            else:
                _bits(part).copy_(_pattern(part))
        written(tensor)

    def remains(self) -> bool:
        return any(map(_is_marked, self._parts()))

    def erase(self) -> None:
        for part, saved in zip(self._parts(), self._saved):
            if _is_marked(part):
                part.copy_(saved)
        written(self._tensor)

    def _parts(self) -> list[Tensor]:
        shards = [shard for _, shard in local_shards(self._tensor) if shard.numel()]
        return shards if self._is_blank else [shard[(-1,) * shard.dim()] for shard in shards]


def _is_marked(part: Tensor) -> bool:
    if _has_nan(part):
        return bool(part.isnan().any())
    same = _bits(part) == _pattern(part)
    # In a narrow integer, the pattern is a likely value too.
    return bool(same.all() if part.dtype.itemsize < 4 and part.dtype != torch.bool else same.any())


def _has_nan(part: Tensor) -> bool:
    return part.is_floating_point() or part.is_complex()


def _bits(part: Tensor) -> Tensor:
    return part.view(torch.uint8) if part.dtype == torch.bool else part


def _pattern(part: Tensor) -> Tensor:
    raw = torch.full([part.dtype.itemsize], _SENTINEL_BYTE, dtype=torch.uint8, device=part.device)
    return raw.view(_bits(part).dtype)[0]


@contextlib.contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    is_apart = device.type != "cpu" and threading.active_count() > 1
    with fork_rng(None if is_apart else device), own_generator(device) if is_apart else contextlib.nullcontext():
        random.seed(seed)
        numpy.random.seed(seed % 2**32)
        for each in {torch.device("cpu"), device}:
            default_generator(each).manual_seed(seed)
        yield
