"""Tracing past the places where a model needs data, by making the data up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from apir.frontend import torch_internals as internals
from apir.frontend.patches import as_plain_tensors, swapped_in_functions, tracing_settings
from apir.frontend.recorder import Recorder
from apir.frontend.refusal import Refusal
from apir.frontend.sources import running_line
from apir.frontend.stand_ins import StandIns
from apir.frontend.substitution import Substitution
from apir.ir.location import Location
from apir.ir.module import Role

MAX_REPEATS = 1000
_READS_DATA = (torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.__format__, torch.Tensor.__repr__)


class Guesses:
    """Answers, by line, to what the model asks of its data. The usual one is no: most checks look for trouble."""

    def __init__(self, unusual: Mapping[Location, bool], otherwise: bool) -> None:
        self._unusual, self._otherwise = unusual, otherwise
        self.last: tuple[Location, bool] | None = None
        self._repeats: Counter[Location] = Counter()

    def is_unusual(self) -> bool:
        """A line that asks again and again gets both answers in turn, so that its loop ends."""
        line = running_line()
        self.last = line, self._unusual.get(line, self._otherwise)
        self._repeats[line] += 1
        if self._repeats[line] > MAX_REPEATS:
            raise Refusal(f"no guess ends the loop at {line}")
        return self.last[1] != (self._repeats[line] % 3 == 0)

    def note_progress(self) -> None:
        self._repeats.clear()


class GuessingRecorder(Recorder):
    def __init__(self, stand_ins: StandIns, module_paths: dict[int, str], guesses: Guesses) -> None:
        super().__init__(stand_ins, module_paths)
        self._guesses = guesses

    def add_placeholder(self, tensor: torch.Tensor) -> fx.Node:
        if self.stand_ins.by_fake[id(tensor)].role == Role.PARAMETER:
            self._guesses.note_progress()
        return super().add_placeholder(tensor)

    def _record(self, op: Any, args: Any, kwargs: Any) -> Any:
        return super()._record(op, args, {name: value for name, value in kwargs.items() if name != "generator"})

    def _read_value(self, op: Any, args: Any, kwargs: Any) -> Any:
        is_unusual = self._guesses.is_unusual()
        if op is not internals.READS_A_NUMBER or args[0].dtype == torch.bool:
            return is_unusual
        return (float if args[0].is_floating_point() else int)(not is_unusual)

    def _shape_by_data(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Masks keep everything. To the graph, the results are further inputs."""
        with internals.untraced():
            args, kwargs = fx.node.map_aggregate((args, kwargs), _ones)
            results = op(*args, **kwargs)
        if isinstance(results, torch.Tensor):
            return self.stand_ins.make(results, Role.INPUT, []).fake
        return tuple(self.stand_ins.make(each, Role.INPUT, []).fake for each in results)


class GuessingSubstitution(Substitution):
    """It follows every branch of `torch.cond`, and leaves out what `Substitution` refuses."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _READS_DATA:
            with internals.untraced():
                return function(_ones(args[0]).contiguous(), *args[1:], **kwargs or {})
        if function is internals.COND:
            with self:
                return [branch(*args[3]) for branch in args[1:3]][0]  # noqa: RUF015
        if function is internals.WHILE_LOOP:
            with self:
                args[0](*args[2], *args[3])
                return args[1](*args[2], *args[3])
        try:
            return super().__torch_function__(function, types, args, kwargs)
        except Refusal:
            return None


def sketch_of(function: Callable[..., Any], operands: Sequence[Any], device: torch.device) -> tuple[Any, list[Any]]:
    """What a function without side effects returns, without data, and the operands and other tensors that it uses."""
    stand_ins = StandIns(device)
    substitution = GuessingSubstitution(stand_ins, Refusal)
    with (
        tracing_settings(device),
        swapped_in_functions(stand_ins.swap),
        as_plain_tensors(),
        stand_ins.fake_mode,
        substitution,
    ):
        returned = function(*stand_ins.swap(tuple(operands)))
    return returned, [each.real for each in stand_ins.by_fake.values()]


def _ones(item: Any) -> Any:
    return torch.ones((), dtype=item.dtype, device="cpu").expand(item.shape) if isinstance(item, torch.Tensor) else item
