"""One batch through a trial, and a full pass of evaluation or prediction."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from apir.containers import zip_leaves
from apir.driver.compiled import CompiledForward, Variant
from apir.engine.arguments import takes
from apir.engine.context import Job
from apir.engine.data.batches import ATOMS, is_column, leaves_of
from apir.engine.data.gathering import GlobalBatch
from apir.engine.default_trial import DefaultTrial
from apir.engine.logs import Logs, MetricSummary, logs_of
from apir.engine.trial import Trial
from apir.errors import Error
from apir.frontend.guards.invocation import Invocation
from apir.frontend.tracing.annotate import collecting
from apir.tensor import full
from apir.tune.job.predicting import TrainingCall, states_kept
from apir.tune.job.watching import current_watch

T = TypeVar("T")


def train_step(
    trial: Trial, job: Job, global_batch: GlobalBatch, joined: int, epoch: int, step: int, is_last: bool = False
) -> Logs:
    batch, samples = global_batch.parts[0], sum(global_batch.samples)
    if len(global_batch.parts) > 1:
        if not isinstance(trial, DefaultTrial):
            raise Error(
                "accumulate= joins a trial's batches, and these differ in more than their samples. Pass samples and a "
                "collate_fn, or use context.wrap_optimizer(optimizer, accumulate=...)"
            )
        batch, joined = global_batch, 1

    def weight() -> float:
        return samples if (own := trial.batch_weight(batch)) is None else float(own)

    if (watch := current_watch()) is not None:
        if watch.surveys:
            with_first_call(trial, job, global_batch, joined, watch.survey)
        watch.optimizers = job.optimizers
        inputs = [each for each in leaves_of(global_batch.parts) if isinstance(each, Tensor)]
        watch.begin_batch(job.world, job.device, samples, inputs)
    with job.training(joined, samples, weight, is_last), collecting() as fetched:
        returned = trial.train_batch(batch, epoch, step)
    job.end_batch()
    return logs_of(returned, fetched, "train_batch")


def evaluate(
    trial: Trial, job: Job, global_batches: Iterable[GlobalBatch], between: Callable[[], None] = lambda: None
) -> Logs:
    summary, index = MetricSummary(trial.reducers), -1
    with job.evaluating():
        for index, global_batch in enumerate(global_batches):
            with collecting() as fetched:
                returned = evaluate_batch(trial, global_batch.parts[0], index)
            wanted = [(name, tensor) for name, tensor in fetched if tensor.dim() == 0 or name in trial.reducers]
            summary.add(logs_of(returned, wanted, "evaluate_batch"), global_batch.samples[0])
            between()
        if index < 0:
            raise Error("the data to evaluate on has no samples; if it is an iterator, it may have been used up")
        return summary.result()


def evaluate_batch(trial: Trial, batch: Any, index: int = 0) -> Any:
    method: Callable[..., Any] = trial.evaluate_batch
    if "batch_idx" in inspect.signature(method).parameters:
        return method(batch, batch_idx=index)
    return method(batch) if takes(method, 1) else method(batch, index)


def predict(trial: Trial, job: Job, global_batches: Iterable[GlobalBatch], device: torch.device | str | None) -> Any:
    with job.evaluating():
        keep = partial(_gathered, device)
        outputs = [zip_leaves(keep, [trial.predict_batch(each.parts[0])], is_column) for each in global_batches]
    if not outputs:
        raise Error("the data to predict has no samples; if it is an iterator, it may have been used up")
    return zip_leaves(_in_order, outputs, is_column)


def _gathered(device: torch.device | str | None, found: list[Any]) -> Any:
    """An object such as a cache is copied, with ordinary tensors in the place of its own."""
    if isinstance(value := found[0], (Tensor, *ATOMS)) or is_column(value):
        return full(value, device=device)
    memo: dict[int, Any] = {}
    copy.deepcopy(value, memo)
    originals = memo.get(id(memo), ())
    return copy.deepcopy(value, {id(x): full(x, device=device).clone() for x in originals if isinstance(x, Tensor)})


def _in_order(values: list[Any]) -> Any:
    if all(value is None for value in values):
        return None
    if all(isinstance(value, Tensor) for value in values):
        values = [torch.atleast_1d(value) for value in values]
        if len({value.shape[1:] for value in values}) == 1:
            return torch.cat(values)
    return [sample for value in values for sample in (value if isinstance(value, Tensor | list | tuple) else [value])]


class _Answered(BaseException):
    """It leaves `train_batch`, whatever that catches."""


def with_first_call(
    trial: Trial, job: Job, global_batch: GlobalBatch, joined: int, use: Callable[[TrainingCall], T]
) -> T:
    """Hand the step's first training call to `use`, under its modes, in place of running it.

    Whatever the trial does before that call stays done.
    """
    found: list[T] = []
    batch, samples = global_batch.parts[0], global_batch.samples[0]
    batches = joined if len(global_batch.parts) == 1 else 1

    def answer(forward: CompiledForward, invocations: list[Invocation]) -> NoReturn:
        mesh, strategy = forward.asked_for
        found.append(use(TrainingCall(invocations, samples, mesh, strategy, states_kept(job.optimizers), batches)))
        raise _Answered

    def intercept(forward: CompiledForward, variant: Variant, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.is_grad_enabled() and any(each.requires_grad for each in forward.model.parameters()):
            answer(forward, [Invocation(forward.model, forward.__wrapped__, args, kwargs)])
        return forward.run(args, kwargs, variant)

    with contextlib.suppress(_Answered), contextlib.ExitStack() as stack:
        stack.enter_context(job.training(1, -(-samples // batches), None))
        if isinstance(trial, DefaultTrial):
            with trial.invocations(batch) as invocations:
                answer(job.wrapped(trial.model).forward, invocations)
        for wrapped in map(job.wrapped, job.models):
            stack.enter_context(wrapped.forward.intercepted(partial(intercept, wrapped.forward, Variant())))
        trial.train_batch(batch, 0, 0)
        raise Error("train_batch calls no wrapped model that learns, so there is nothing to tune")
    return found[0]
