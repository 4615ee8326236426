"""Running a model's initializers on its placed tensors.

A `ShardedTensor` behaves as the whole tensor does, and a random op on one draws the whole and keeps a piece. So the
values are those of one device, and only the tensor being drawn is ever whole.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Set

import torch
from torch import Tensor, nn

from apir.errors import Error
from apir.tensor import version_of
from apir.weights.constructors import initialized_by_constructors, resets_again
from apir.weights.conventions import Init, Step, steps_of
from apir.weights.marks import Mark
from apir.weights.seeding import seeded
from apir.weights.slots import Slot, hidden, slots_of
from apir.weights.watching import is_watched

_SKIP_FLAG = "_is_hf_initialized"
"""Hugging Face's initializers skip a tensor that has it, as all do after `from_pretrained`."""


class Initialization:
    def __init__(self, model: nn.Module, seed: int, init: Init | None, only: list[Slot] | None = None) -> None:
        """With `only`, it sets those of the slots that are still blank when it runs, and touches nothing else."""
        self._model, self._seed, self._steps, self._only = model, seed, steps_of(model, init), only
        self.slots = slots_of(model) if only is None else only
        self.identity = f"apir.initialize with seed={seed}" if only is None else "the default initializers"
        self.overwrites: list[Slot] = []
        on_meta = [slot for slot in self.slots if slot.tensor.is_meta] if init is None and only is None else []
        lines = initialized_by_constructors(model) if on_meta else {}
        self.lost = {slot: f"at {lines[slot]}" for slot in on_meta if slot in lines}
        """The tensors that were given other values than the initializers give them, and where."""
        # Asking again is a way to take back a write.
        self._writes = {slot: version_of(slot.tensor) for slot in on_meta if not is_watched(slot.tensor)}

    def run(self, blank: set[int], needless: Set[int]) -> list[Slot]:
        slots = {id(slot.tensor): slot for slot in self.slots if not slot.tensor.is_meta}
        if self._only is not None:
            slots = {key: slot for key, slot in slots.items() if key in blank}
        # What is left out keeps its mark, NaN, which then shows in anything that is computed from it.
        left_out = {key for key in slots.keys() & needless & blank if slots[key].tensor.is_floating_point()}
        wanted = {key: slot for key, slot in slots.items() if key not in left_out}
        if not wanted:
            return []
        # A buffer that has values is often a constant from `__init__`, which nothing could make again.
        marks = {key: Mark(s.tensor, key in blank) for key, s in slots.items() if key in blank or s.is_parameter}
        # These are also the layers that have been added or replaced since the request.
        others = [slot for slot in slots_of(self._model) if id(slot.tensor) not in slots]
        versions = {key: version_of(slot.tensor) for key, slot in slots.items()}
        try:
            with hidden(others), _unflagged([slot.tensor for slot in slots.values()]):
                for step in self._steps:
                    targets = [slot for slot in step.reach if id(slot.tensor) in wanted]
                    if targets or (self._only is None and not step.reach):
                        self._take(step, next(iter(targets or wanted.values())).tensor.device)
            missed = {key for key, mark in marks.items() if key not in needless and mark.remains()}
            self._note_lost_writes({key: version_of(slots[key].tensor) - versions[key] for key in wanted})
            self.lost = {slot: where for slot, where in self.lost.items() if id(slot.tensor) not in missed}
            missed |= {id(slot.tensor) for slot in self.lost} & (slots.keys() - needless)
        finally:
            for mark in marks.values():
                mark.erase()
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

    def _take(self, step: Step, device: torch.device) -> None:
        # A stream for each module, so that leaving one out changes no other.
        seed = int.from_bytes(hashlib.blake2b(repr((self._seed, step.path)).encode(), digest_size=8).digest())
        stream = seeded(seed, device)
        with hidden(step.left_alone), stream, device, torch.autocast(device.type, enabled=False):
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
