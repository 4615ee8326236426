"""Likely graphs of a call that cannot be captured. They never run: they only show how the weights are used."""

from __future__ import annotations

import builtins
import contextlib
import logging
import random
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy
import torch
from torch import fx

from apir.errors import Error
from apir.frontend.assembly import assemble
from apir.frontend.effects import tensors_in
from apir.frontend.guessing import Guesses, GuessingRecorder, GuessingSubstitution
from apir.frontend.invocation import Invocation
from apir.frontend.recorder import Recorder
from apir.frontend.refusal import Refusal
from apir.frontend.stand_ins import Substitution
from apir.frontend.trace import Trace
from apir.ir.location import Location
from apir.ir.mesh import Mesh
from apir.ir.module import Module, Role

MAX_ATTEMPTS = 6


class Sketch(NamedTuple):
    module: Module
    tensors: list[torch.Tensor]
    """For the module's leading arguments."""
    parameters: set[int]
    """The `id` of each that it uses."""
    is_certain: bool
    """Whether it is the whole call, with nothing guessed."""


def sketches(invocation: Invocation, mesh: Mesh, device: torch.device) -> list[Sketch]:
    """Ways through the model, until they have met every parameter. The one that meets most is first."""
    found: list[Sketch] = []
    missing = set(map(id, invocation.model.parameters()))
    unusual: dict[Location, bool] = {}
    otherwise = False
    for attempt in range(MAX_ATTEMPTS):
        guesses = Guesses(unusual, otherwise)
        with _quiet(guesses):
            trace = _GuessedTrace(invocation, mesh, device, guesses, attempt)
        is_only_way = guesses.last is None and not trace.draws
        # What the IR cannot hold, or a graph that broke off inside an op, gives no sketch.
        with contextlib.suppress(Error, KeyError):
            function, stand_ins = assemble(trace, False, device)
            used = {id(each.real) for each in stand_ins if each.role == Role.PARAMETER}
            tensors = [each.real for each in stand_ins]
            found.append(Sketch(Module(mesh, function), tensors, used, is_only_way and trace.is_complete))
            missing -= used
        if is_only_way or not missing:
            break
        if trace.is_complete or guesses.last is None:
            otherwise = not otherwise
        else:
            unusual[guesses.last[0]] = not guesses.last[1]
    return sorted(found, key=lambda sketch: -len(sketch.parameters))


class _GuessedTrace(Trace):
    """Forward alone, as far as it gets."""

    def __init__(self, invocation: Invocation, mesh: Mesh, device: torch.device, guesses: Guesses, seed: int) -> None:
        self._guesses, self._seed = guesses, seed
        super().__init__(invocation, mesh, device, range(len(invocation.inputs)))

    def _modes(self) -> tuple[Recorder, Substitution]:
        return GuessingRecorder(self.stand_ins, self._paths, self._guesses), GuessingSubstitution(
            self.stand_ins, Refusal
        )

    def _run(self) -> None:
        self._prepare()
        self.watcher.is_guessing = True
        random.seed(self._seed)
        numpy.random.seed(self._seed)
        start, returned, self.is_complete = self.watcher.snapshot(), [], False
        # A guess may lead where the real call never goes, such as to an exit on an infinite loss.
        with contextlib.suppress(Exception, SystemExit):
            tensors = tensors_in(self._forward(), self._invocation.state)
            returned, self.is_complete = [self._recorder.node_of(tensor) for tensor in tensors], True
        self.draws = any(change.place.is_generator for change in start.changes())
        graph = self._recorder.graph
        ends = [node for node in graph.nodes if _is_end(node)]
        self.outputs, self.views = list(dict.fromkeys([*returned, *ends])), {}
        self.end_of_forward = graph.placeholder("end_of_forward")
        self.nodes = list(graph.nodes)


def _is_end(node: fx.Node) -> bool:
    """Whether a tensor goes into no other. It may be what the model keeps, or branches on."""
    if "geometry" not in node.meta or node.op == "placeholder":
        return False
    source: Any = node.args[0]
    return not any(user.users for result in source.users for user in result.users)


@contextlib.contextmanager
def _quiet(guesses: Guesses) -> Iterator[None]:
    """Nothing that is made up is printed or logged."""
    with (
        mock.patch.object(builtins, "print", lambda *args, **kwargs: None),
        mock.patch.object(logging.Logger, "handle", lambda *args: None),
        mock.patch.object(random, "random", lambda: 0.0 if guesses.is_unusual() else 0.999),
    ):
        yield
