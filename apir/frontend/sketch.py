"""Likely graphs of a call that cannot be captured. They never run: they only show how the weights are used."""

from __future__ import annotations

import contextlib
import logging
import random
from functools import partial
from inspect import isroutine
from types import FrameType
from typing import Any, NamedTuple

import numpy
import torch
from torch import fx

from apir.errors import Error
from apir.frontend.allowed import GENERATORS, PYTHONS
from apir.frontend.assembly import assemble
from apir.frontend.effects import tensors_in
from apir.frontend.fingerprint import Fingerprint
from apir.frontend.guessing import Guesses, GuessingRecorder, GuessingSubstitution
from apir.frontend.invocation import Invocation
from apir.frontend.mentions import Mentions, mentions, steps
from apir.frontend.overrides import overridden
from apir.frontend.recorder import Recorder
from apir.frontend.refusal import Refusal
from apir.frontend.sources import Source
from apir.frontend.substitution import Substitution
from apir.frontend.trace import Trace
from apir.frontend.watcher import Watcher
from apir.ir.location import Location
from apir.ir.mesh import Mesh
from apir.ir.module import Module, Role

MAX_ATTEMPTS = 6
_NUMPYS = numpy.random.rand.__self__  # type: ignore[attr-defined]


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
        with overridden(logging.Logger, "handle", lambda *_: None):
            trace = _GuessedTrace(invocation, mesh, device, guesses, attempt)
        is_only_way = guesses.last is None and not trace.watcher.draws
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


class _GuessingWatcher(Watcher):
    """It lets the code read anything and draw from generators of its own, and stops it before it does harm."""

    def __init__(self, state: Fingerprint, refuse: Any, guesses: Guesses, seed: int) -> None:
        super().__init__(state, refuse)
        self.shadows.replacements["print"] = lambda *args, **kwargs: None
        self.draws, self._guesses = False, guesses
        self._generators = {id(PYTHONS): random.Random(seed), id(_NUMPYS): numpy.random.RandomState(seed)}

    def _learn(self, frame: FrameType, source: Source) -> Mentions:
        for chain in mentions(frame.f_code).chains if source is Source.USER else ():
            *_, (holder, name) = steps(frame.f_globals, chain)
            method = holder.get(name) if type(holder) is dict else None
            if isroutine(method) and id(getattr(method, "__self__", None)) in self._generators:
                self.shadows.enter_context(overridden(holder, name, partial(self._draw, method)))
        return super()._learn(frame, source)

    def _draw(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        self.draws = True
        if method.__self__ is PYTHONS and method.__name__ == "random":
            return 0.0 if self._guesses.is_unusual() else 0.999
        return getattr(self._generators[id(method.__self__)], method.__name__)(*args, **kwargs)

    def _on_hazard(self, value: Any, problem: str) -> None:
        # Putting a generator back would undo another thread's draws.
        if not (self.writes.is_alone and isinstance(getattr(value, "__self__", value), GENERATORS)):
            self._stop(problem)
        self.draws = True

    def _is_lenient(self) -> bool:
        return True


class _GuessedTrace(Trace):
    """Forward alone, as far as it gets."""

    watcher: _GuessingWatcher

    def __init__(self, invocation: Invocation, mesh: Mesh, device: torch.device, guesses: Guesses, seed: int) -> None:
        self._guesses, self._seed = guesses, seed
        super().__init__(invocation, mesh, device, range(len(invocation.inputs)))

    def _modes(self) -> tuple[Recorder, Substitution]:
        return GuessingRecorder(self.stand_ins, self._paths, self._guesses), GuessingSubstitution(
            self.stand_ins, Refusal
        )

    def _new_watcher(self, state: Fingerprint) -> Watcher:
        return _GuessingWatcher(state, self._recorder.refuse, self._guesses, self._seed)

    def _run(self) -> None:
        self._prepare()
        returned, self.is_complete = [], False
        # A guess may lead where the real call never goes, such as to an exit on an infinite loss.
        with contextlib.suppress(Exception, SystemExit):
            tensors = tensors_in(self._forward(), self._invocation.state)
            returned, self.is_complete = [self._recorder.node_of(tensor) for tensor in tensors], True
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
