"""From a batch to the model's output and its loss."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, NamedTuple

from torch import Tensor

from apir.driver.compiled import CompiledForward
from apir.driver.explanation import Explanation
from apir.engine.calling import Arguments, Convention, is_number, own_loss
from apir.engine.means import ROWS, Means, Terms
from apir.engine.variants import Caller, Variants
from apir.errors import Error
from apir.frontend.invocation import Invocation
from apir.frontend.refusal import Refusal
from apir.frontend.torch_internals import global_hooks, hooks_of
from apir.ir.mesh import STAGE_AXIS

Loss = Callable[[Any, Any], Tensor]
_LABEL = "apir_label"


class Outcome(NamedTuple):
    output: Any
    label: Any
    loss: Tensor | None
    terms: Terms


class _NotCaptured(Exception):
    """With the loss inside it, the call would run in eager fallback."""


class Objective:
    def __init__(self, variants: Variants, loss: Loss | None) -> None:
        self._variants, self._loss = variants, loss
        self._convention = Convention(variants.main.__wrapped__, loss is not None)
        self._can_capture_loss = True

    def predict(self, batch: Any) -> Any:
        args, kwargs, _ = self._convention.split(batch, needs_label=False)
        return self._variants.model(*args, **kwargs)

    def __call__(self, batch: Any, keeps_output: bool = False, counts: bool = False) -> Outcome:
        """`counts` asks for the terms of the loss."""
        variants, arguments = self._variants, self._convention.split(batch)
        variants.main.decide(arguments.args, arguments.kwargs)
        # With the loss inside the call, each micro-batch is done with before the next, and no logits are kept.
        is_cut = (
            variants.main.mesh.get(STAGE_AXIS, 1) > 1 or variants.microbatches or variants.main.strategy.microbatches
        )
        is_cut = is_cut and not keeps_output
        if self._loss is None and (is_cut or counts):
            return self._inside(arguments, keeps_output or self._has_hooks(), counts)
        if is_cut and self._can_capture_loss and not self._has_hooks():
            try:
                return self._inside(arguments, False, counts)
            except _NotCaptured:
                self._can_capture_loss = False
        output = variants.model(*arguments.args, **arguments.kwargs)
        with Means() if counts else contextlib.nullcontext() as means:
            loss = _loss_of(self._loss, output, arguments.label)
        return Outcome(output, arguments.label, loss, means.terms(loss) if means and loss is not None else [])

    def explain(self, batch: Any) -> Explanation:
        args, kwargs, label = self._convention.split(batch)
        self._variants.main.decide(args, kwargs)
        labelled = kwargs if self._loss is None else kwargs | {_LABEL: label}
        found = _WithLoss(self._loss, False, False, self._variants.main, None).explain(args, labelled)
        if isinstance(found, str) and self._loss is not None:
            found = Caller(self._variants.main, None, None).explain(args, kwargs)
        if isinstance(found, str):
            raise Error(f"a call that runs in eager fallback has no predicted cost, and apir {found}")
        return found

    def invocations(self, batch: Any) -> list[Invocation]:
        """The call with the loss inside it, and for a loss that cannot be captured, the call alone."""
        (args, kwargs, label), main = self._convention.split(batch), self._variants.main
        labelled = kwargs if self._loss is None else kwargs | {_LABEL: label}
        with_loss = _WithLoss(self._loss, False, False, main, None).function
        return [
            Invocation(main.model, with_loss, args, labelled),
            Invocation(main.model, main.__wrapped__, args, kwargs),
        ]

    def _inside(self, arguments: Arguments, keeps_output: bool, counts: bool) -> Outcome:
        make = partial(_WithLoss, self._loss, keeps_output, counts)
        variant: _WithLoss = self._variants.get((keeps_output, counts), make)
        variant.label = {} if self._loss is None else {_LABEL: arguments.label}
        with self._variants.main.intercepted(variant):
            output = self._variants.model(*arguments.args, **arguments.kwargs)
        (loss, terms), variant.found, variant.label = variant.found, (None, []), {}
        if keeps_output and (hooked := own_loss(output)) is not loss:
            loss, terms = hooked, [] if hooked is None else [(hooked, ROWS)]
        return Outcome(output, arguments.label, loss, terms)

    def _has_hooks(self) -> bool:
        """Hooks on the model itself must see its output, and may change it."""
        return any(hooks_of(vars(self._variants.model))[1:]) or any(global_hooks())


class _WithLoss(Caller):
    def __init__(
        self, loss: Loss | None, keeps_output: bool, counts: bool, main: CompiledForward, microbatches: int | None
    ) -> None:
        forward = main.__wrapped__
        self.function = update_wrapper(partial(_with_loss, forward, loss, keeps_output, counts), forward, updated=())
        super().__init__(main, self.function, microbatches)
        self._is_optional = loss is not None
        self.label: dict[str, Any] = {}
        self.found: tuple[Tensor | None, Terms] = None, []

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fullgraph = self._is_optional and self.variant.last is None
        try:
            output, loss, terms = self.main.run(args, kwargs | self.label, self.variant, fullgraph)
        except Refusal:
            if fullgraph:
                raise _NotCaptured from None
            raise
        self.found = loss, terms
        return output


def _with_loss(
    forward: Callable[..., Any], function: Loss | None, keeps_output: bool, counts: bool, /, *args: Any, **kwargs: Any
) -> tuple[Any, Tensor | None, Terms]:
    label = kwargs.pop(_LABEL, None)
    with Means() if counts else contextlib.nullcontext() as means:
        output = forward(*args, **kwargs)
        loss = _loss_of(function, output, label)
    return output if keeps_output else None, loss, means.terms(loss) if means and loss is not None else []


def _loss_of(function: Loss | None, output: Any, label: Any) -> Tensor | None:
    if function is None:
        return own_loss(output)
    if not is_number(loss := function(output, label)):
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise Error(f"loss= must return a tensor with one number, not {found}")
    return loss
