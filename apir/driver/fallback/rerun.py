"""`create_graph=True`: a captured backward has no derivative, so the call runs again eagerly, under autograd."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NoReturn

import torch
from torch import Tensor, nn

from apir.analysis.dependence import role_of
from apir.comm.handshake import user_line
from apir.driver.fallback.arguments import EagerArguments, GradientLayouts, in_layout
from apir.driver.fallback.run import run_fallback
from apir.driver.program import Program
from apir.driver.program_cache import GraphBreaks
from apir.errors import Error
from apir.frontend.guards.invocation import Invocation
from apir.frontend.structure import flatten, unflatten
from apir.frontend.torch_internals import members_of
from apir.ir.interface import Role
from apir.rng import default_generator, fork_rng
from apir.strategy import Strategy
from apir.tensor import type_of


class Rerun:
    """What it takes to repeat one captured call."""

    def __init__(
        self,
        program: Program,
        invocation: Invocation,
        tensors: Sequence[Tensor],
        random: Tensor | None,
        strategy: Strategy,
        graph_breaks: GraphBreaks,
    ) -> None:
        self._program, self._invocation, self._tensors = program, invocation, tensors
        self._random, self._strategy, self._graph_breaks = random, strategy, graph_breaks
        self._world, self._device = program.executable.world, program.executable.device
        self._unset = program.capture.settable_state(only_guarded=True)
        self._autocast = torch.get_autocast_dtype(self._device.type), torch.is_autocast_enabled(self._device.type)

    def gradients(self, given: Mapping[int, Tensor], before: Mapping[int, Tensor], what: str) -> list[Tensor | None]:
        """For the gradients `given` to outputs. `before` has the old values of the arguments that the call updated."""
        program, call, tensors = self._program, self._invocation, self._tensors
        with torch.autocast(self._device.type, *self._autocast), self._before_the_first_call():
            now = self._check_that_nothing_changed(before, what)
            self._graph_breaks.warn(
                f"backward of {what} runs in eager fallback, which is slower, "
                f"because of create_graph=True at {user_line()}"
            )
            self._world.handshake(f"backward of {what}", f"a graph of the gradients for {sorted(given)}")
            layouts = GradientLayouts(call.model.parameters(), self._world)
            # Autograd is to stop at these: an input may itself come from the parameters, and hooks must run once.
            own = {number: tensors[number].view_as(tensors[number]) for number in program.gradients.values()}
            own |= {number: old.clone() for number, old in before.items()}
            first_input = len(tensors) - len(call.inputs)
            inputs = [own.get(number, tensors[number]) for number in range(first_input, len(tensors))]
            if program.capture.sees_repeated_inputs:
                inputs = [inputs[number] for number in call.first_occurrences()]
            swaps = {id(now[number]): tensor for number, tensor in own.items() if number < first_input}
            repeated = with_copied_arguments(call) if program.capture.changes_arguments else call
            arguments = EagerArguments(call.forward, *repeated.with_inputs(inputs))
            with fork_rng(self._device), swapped(call.model, swaps):
                if self._random is not None:
                    default_generator(self._device).set_state(self._random)
                returned = run_fallback(
                    call.model, arguments, self._strategy, self._world, self._device, what, swaps=swaps
                )
                outputs = program.capture.outputs_in(returned)
        del layouts
        if not given.keys() <= outputs.keys():
            _refuse(what, "it writes to an input, or returns only a view of what gets the gradient")
        sources = [own[number] for number in program.gradients.values()]
        roots, tangents = [outputs[number] for number in given], list(given.values())
        found = torch.autograd.grad(roots, sources, tangents, create_graph=True, allow_unused=True)
        return [
            gradient if number >= first_input else in_layout(gradient, self._world, type_of(tensors[number]))
            for number, gradient in zip(program.gradients.values(), found)
        ]

    def _check_that_nothing_changed(self, written: Mapping[int, Tensor], what: str) -> list[Tensor]:
        """Returns the call's arguments as the model holds them now."""
        program, call = self._program, self._invocation
        if self._random is not None and self._strategy.rng != "exact":
            _refuse(what, 'it would draw other random numbers. Compile the model with rng="exact"')
        for arg in (program.module.entry.args[number] for number in written):
            if role_of(arg) != Role.BUFFER:
                _refuse(what, f"it has written to {arg.name}. Write to a clone, or to a buffer")
        again = call.again()
        if again.key == call.key and program.capture.holds(again):
            now = program.capture.arguments(again)
            if all(new is old or number in written for number, (new, old) in enumerate(zip(now, self._tensors))):
                return now
        _refuse(what, "the model or its settings have changed since. Take the gradient right after the call")

    @contextmanager
    def _before_the_first_call(self) -> Iterator[None]:
        now = self._program.capture.settable_state()
        for change in self._unset:
            change.apply()
        try:
            yield
        finally:
            for change in now:
                change.apply()


def with_copied_arguments(call: Invocation) -> Invocation:
    """The same call on the same tensors, whose containers and objects do not show what it will do to the caller's."""
    of_model = set(map(id, call.state.objects[: call.first_argument_object]))
    tree, leaves = flatten(call.with_inputs(call.inputs), of_model)
    args, kwargs = unflatten(tree, iter(leaves).__next__)
    copied = Invocation(call.model, call.forward, args, kwargs, call.focus)
    copied.ahead = call.ahead
    return copied


@contextmanager
def swapped(model: nn.Module, swaps: Mapping[int, Tensor]) -> Iterator[None]:
    """In the modules themselves, since no mode sees the arguments of an `autograd.Function`."""
    holders = [entries for module in model.modules() for entries in (*members_of(vars(module))[:2], vars(module))]
    found = [(entries, name, old) for entries in holders for name, old in entries.items() if id(old) in swaps]
    for entries, name, old in found:
        entries[name] = swaps[id(old)]
    try:
        yield
    finally:
        for entries, name, old in found:
            entries[name] = old


def _refuse(what: str, problem: str) -> NoReturn:
    raise Error(f"create_graph=True at {user_line()} has to run {what} again, but {problem}")
