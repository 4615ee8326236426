"""The prologue of a captured call: the ops behind the values that its Python has read, and guards on those values.

It runs on the host before each call, on full tensors, so every rank arrives at the same program.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from apir.dialect.torch_internals import OpOverload
from apir.frontend.structure import is_internal
from apir.frontend.torch_internals import without_autocast
from apir.ir.sizes import Size, Symbol, terms_of, value_of

HOST = torch.device("cpu")


@dataclass(eq=False)
class Step:
    """Without a function, it stands for the prologue's source numbered `args[0]`."""

    order: int
    function: Callable[..., Any] | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    needs: Sequence[Step] = ()
    """The steps that make its operands, and the last that wrote to each."""
    writes: bool = False


@dataclass(frozen=True)
class Ref:
    """One of the tensors that a step gives."""

    step: Step
    index: int = 0


@dataclass(eq=False)
class Guard:
    """A tensor's values, or its shape, must be `expected`. Where that has a symbol, any number will do."""

    order: int
    ref: Ref
    needs: Sequence[Step]
    is_of_shape: bool
    expected: tuple[Any, ...]


def numbers_in(tensor: Tensor, is_of_shape: bool) -> tuple[Any, ...]:
    return tuple(tensor.shape if is_of_shape else tensor.flatten().tolist())


def steps_behind(steps: Iterable[Step]) -> list[Step]:
    """With these, in order."""
    found, pending = set[Step](), list(steps)
    while pending:
        if (step := pending.pop()) not in found:
            found.add(step)
            pending += step.needs
    return sorted(found, key=lambda step: step.order)


def is_ordinary(tensor: Tensor) -> bool:
    return not is_internal(type(tensor))


def on_host(tensor: Tensor, copies: dict[Any, Any]) -> Tensor:
    """With all its values. `copies` belongs to one call, whose programs share a wait for the device and the ranks."""
    if id(tensor) not in copies:
        full = tensor.detach()
        if not is_ordinary(tensor):
            full = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(full)
        copies[id(tensor)] = tensor, full.to(HOST)
    return copies[id(tensor)][1]


class Evaluation:
    """The tensors of the steps that have run."""

    def __init__(self, source: Callable[[int], Any], size: Callable[[Size], int]) -> None:
        self._source, self._size = source, size
        self.results: dict[Step, Sequence[Any]] = {}

    def __getitem__(self, ref: Ref) -> Any:
        return self.results[ref.step][ref.index]

    def run(self, step: Step) -> None:
        if step.function is None:
            self.results[step] = [self._source(step.args[0])]
            return
        args, kwargs = fx.node.map_aggregate((step.args, step.kwargs), self._argument)
        # Ops were recorded after autocast. A function of the model's runs in the call's own setting.
        with without_autocast() if isinstance(step.function, OpOverload) else nullcontext():
            result = step.function(*args, **kwargs)
        self.results[step] = [
            x for x in (result if isinstance(result, tuple | list) else [result]) if torch.is_tensor(x)
        ]

    def _argument(self, item: Any) -> Any:
        return self[item] if type(item) is Ref else self._size(item) if type(item) is Size else item


class Prologue:
    """It gives the program operands: each tensor whose shape it guards, and an empty one for each symbolic value."""

    def __init__(self, guards: Sequence[Guard]) -> None:
        steps = steps_behind(step for guard in guards for step in guard.needs)
        # Later steps count on what the guards before them have found.
        self._items = sorted(list[Step | Guard]([*steps, *guards]), key=lambda item: item.order)
        self._writes = any(step.writes or not isinstance(step.function, OpOverload | None) for step in steps)
        self.sources: list[int] = [step.args[0] for step in steps if step.function is None]

    def run(self, source: Callable[[int], Any], symbols: dict[Symbol, int]) -> list[Tensor] | None:
        """The operands, or None if a guard fails. `symbols` has the values of those that the arguments give."""

        def own(number: int) -> Any:
            found = source(number)
            return found.clone() if self._writes and isinstance(found, Tensor) else found

        evaluation, operands = Evaluation(own, lambda size: value_of(size, symbols)), list[Tensor]()
        with torch.no_grad():
            for item in self._items:
                if isinstance(item, Guard):
                    if not _passes(item, evaluation[item.ref], symbols, operands):
                        return None
                    continue
                try:
                    evaluation.run(item)
                except Exception:
                    if item.function is None:
                        raise
                    # The model raises this too, or takes another way. A new trace will show which.
                    return None
        return operands


def _passes(guard: Guard, tensor: Tensor, symbols: dict[Symbol, int], operands: list[Tensor]) -> bool:
    numbers = numbers_in(tensor, guard.is_of_shape)
    if tensor.is_floating_point() and not guard.is_of_shape:
        return repr(numbers) == repr(guard.expected)  # As text, NaN equals itself and -0.0 differs from 0.0.
    if len(numbers) != len(guard.expected):
        return False
    for expected, number in zip(guard.expected, numbers):
        if type(expected) is Size and number > 1:
            symbols |= solved(expected, number)
            operands += [] if guard.is_of_shape else [carrier_of(number)]
        elif type(expected) is Size or expected != number:
            return False
    operands += [tensor.clone(memory_format=torch.contiguous_format)] if guard.is_of_shape else []
    return True


def carrier_of(number: int) -> Tensor:
    """A program gets the values of its symbols from the shapes of its arguments."""
    return torch.empty(0, number, dtype=torch.int64, device=HOST)


def solved(size: Size, number: int) -> dict[Symbol, int]:
    """For a size that is a symbol plus a constant."""
    (symbol,) = size.symbols
    return {symbol: number - terms_of(size).get((), 0)}
