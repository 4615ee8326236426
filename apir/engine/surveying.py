"""A step's first training call, as the planner takes it to predict a search's candidates."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

from apir.driver.compiled import CompiledForward
from apir.engine.context import Job
from apir.engine.data.exchange import Whole
from apir.engine.plain import PlainTrial
from apir.engine.trial import Trial
from apir.engine.variants import Caller
from apir.errors import Error
from apir.frontend.invocation import Invocation
from apir.tune.job.predicting import TrainingCall, states_kept

T = TypeVar("T")
Asked = Callable[[CompiledForward, list[Invocation]], NoReturn]


class _Answered(BaseException):
    """It leaves `train_batch`, whatever that catches."""


def with_first_call(trial: Trial, job: Job, whole: Whole, joined: int, use: Callable[[TrainingCall], T]) -> T:
    """`use` runs in place of the call, under its modes. Whatever the trial does before that call stays done."""
    found: list[T] = []
    batch, rows, batches = whole.parts[0], whole.rows[0], joined if len(whole.parts) == 1 else 1

    def answer(main: CompiledForward, invocations: list[Invocation]) -> NoReturn:
        mesh, strategy = main.asked_for
        found.append(use(TrainingCall(invocations, rows, mesh, strategy, states_kept(job.optimizers), batches)))
        raise _Answered

    with contextlib.suppress(_Answered), contextlib.ExitStack() as stack:
        stack.enter_context(job.training(1, -(-rows // batches), None))
        if isinstance(trial, PlainTrial):
            with trial.invocations(batch) as invocations:
                answer(job.variants_of(trial.model).main, invocations)
        for variants in map(job.variants_of, job.models):
            stack.enter_context(variants.main.intercepted(_Intercepted(variants.main, answer)))
        trial.train_batch(batch, 0, 0)
        raise Error("train_batch calls no wrapped model that learns, so there is nothing to tune")
    return found[0]


class _Intercepted(Caller):
    def __init__(self, main: CompiledForward, answer: Asked) -> None:
        super().__init__(main, None, None)
        self._answer = answer

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.is_grad_enabled() and any(each.requires_grad for each in self.main.model.parameters()):
            self._answer(self.main, [Invocation(self.main.model, self.main.__wrapped__, args, kwargs)])
        return super().run(args, kwargs)
