"""Tracing `torch.cond` and `torch.while_loop`: each function once, into a graph of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from apir.frontend import torch_internals as internals
from apir.frontend.effects import Snapshot
from apir.frontend.fingerprint import Fingerprint
from apir.frontend.patches import swapped_in_functions
from apir.frontend.places import places_in
from apir.frontend.recorder import Recorder
from apir.frontend.sources import Unwatched
from apir.frontend.substitution import Substitution
from apir.frontend.traced_regions import Region, TracedCond, TracedLoop
from apir.frontend.watcher import Watcher
from apir.ir.definition import variety
from apir.ir.graph import MAX_REGION_DEPTH

MAX_UNROLLED_TRIPS = 256


class ControlFlow(Substitution):
    """Inside a region it also swaps each tensor from outside for the region's own."""

    def __init__(self, recorder: Recorder, watcher: Callable[[], Watcher]) -> None:
        super().__init__(recorder.stand_ins, recorder.refuse)
        self._recorder, self._watcher, self._depth = recorder, watcher, 0

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function is not internals.COND and function is not internals.WHILE_LOOP:
            return function(*self._lifted(args), **self._lifted(kwargs)) if self._depth else function(*args, **kwargs)
        try:
            return self._cond(*args) if function is internals.COND else self._while_loop(*args)
        except RuntimeError as error:
            # If it is a mistake of the model's, running in eager fallback will show that.
            raise self._refuse(f"torch.{function.name()} failed on tensors without data. {error}") from error

    def _lifted(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._recorder.lifted(self._stand_ins.swap(value))
        if type(value) in (tuple, list):
            return type(value)(map(self._lifted, value))
        if type(value) is slice:
            return slice(*self._lifted([value.start, value.stop, value.step]))
        return {key: self._lifted(item) for key, item in value.items()} if type(value) is dict else value

    def _cond(self, predicate: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
        if not isinstance(predicate, Tensor):
            with self:
                return (if_true if predicate else if_false)(*operands)
        first, second = self._region("then", if_true, (), operands), self._region("else", if_false, (), operands)
        if first.structure != second.structure or _summary(first.leaves) != _summary(second.leaves):
            raise self._refuse("the branches of torch.cond differ in the shapes, dtypes or numbers that they return")
        return first.with_tensors(TracedCond(self._recorder, [first, second], [predicate]).apply())

    def _while_loop(self, condition: Any, body: Any, carried: Sequence[Any], others: Sequence[Any]) -> Any:
        if not all(isinstance(each, Tensor) for each in carried):
            return self._unrolled(condition, body, carried, others)
        with torch.no_grad():
            test = self._region("condition", condition, carried, others)
        step = self._region("body", body, carried, others)
        if _summary(test.leaves) != [((), torch.bool)]:
            raise self._refuse("the condition of torch.while_loop returns something other than one boolean tensor")
        if _summary(step.leaves) != _summary(carried):
            raise self._refuse("the body of torch.while_loop changes the shapes or dtypes of what it carries")
        return step.with_tensors(TracedLoop(self._recorder, [test, step], self._lifted(list(carried))).apply())

    def _unrolled(self, condition: Any, body: Any, carried: Sequence[Any], others: Sequence[Any]) -> Any:
        """A loop that counts in Python takes the same trips in every call."""
        returned = None
        with self:
            for _ in range(MAX_UNROLLED_TRIPS + 1):
                if isinstance(goes_on := condition(*carried, *others), Tensor) or (returned is None and not goes_on):
                    break
                if not goes_on:
                    return returned
                returned = body(*carried, *others)
                carried = internals.tree_flatten(returned)[0]
        raise self._refuse(
            f"torch.while_loop carries a Python number, and does not take a fixed 1 to {MAX_UNROLLED_TRIPS} trips. "
            "Carry a tensor"
        )

    def _region(self, name: str, function: Any, carried: Sequence[Tensor], others: Sequence[Any]) -> Region:
        if self._depth == MAX_REGION_DEPTH:
            raise self._refuse(f"torch.cond and torch.while_loop are nested more than {MAX_REGION_DEPTH} deep")
        region = Region(name, self._recorder)
        self._depth += 1
        try:
            with self._without_side_effects(function), region.entered(), swapped_in_functions(self._lifted):
                args = [*map(region.carry, carried), *self._lifted(list(others))]
                with self:
                    returned = function(*args)
                leaves, structure = internals.tree_flatten(returned)
                region.end_forward(self._lifted(leaves), structure)
        finally:
            self._depth -= 1
        return region

    @contextlib.contextmanager
    def _without_side_effects(self, function: Any) -> Iterator[None]:
        """They would happen once, whether or not the region runs."""
        watcher = self._watcher()
        with Unwatched(), internals.untraced():
            reached = Fingerprint(watcher.state)
            start = len(reached.objects)
            reached.add(function)
            local = Snapshot(lambda *_: True, (place for each in reached.objects[start:] for place in places_in(each)))
            lasting = watcher.snapshot()
        try:
            yield
        finally:
            watcher.snapshots.remove(lasting)
        with Unwatched(), internals.untraced():
            changes = [*lasting.changes(), *local.changes()]
            local.restore()
        if changes:
            what = changes[0].place.what.replace("{}", repr(changes[0].key))
            what = f"draws {what} random numbers" if changes[0].place.is_generator else f"changes {what}"
            raise self._refuse(f"a function of torch.cond or torch.while_loop {what}. Do that outside it")


def _summary(leaves: Sequence[Any]) -> list[Any]:
    return [(tuple(each.shape), each.dtype) if isinstance(each, Tensor) else (variety(each), each) for each in leaves]
