"""One batch through a trial, and a whole pass of evaluation or prediction."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from apir.engine.arguments import takes
from apir.engine.context import Job
from apir.engine.data.batches import ATOMS, is_column, leaves_of, zip_leaves
from apir.engine.data.exchange import Whole
from apir.engine.logs import Logs, Summary, logs_of
from apir.engine.plain import PlainTrial
from apir.engine.surveying import with_first_call
from apir.engine.trial import Trial
from apir.errors import Error
from apir.frontend.fetch import collecting
from apir.tensor import full
from apir.tune.job.watching import current_watch


def train_step(trial: Trial, job: Job, whole: Whole, joined: int, epoch: int, step: int, is_last: bool = False) -> Logs:
    batch, rows = whole.parts[0], sum(whole.rows)
    if len(whole.parts) > 1:
        if not isinstance(trial, PlainTrial):
            raise Error(
                "accumulate= joins a trial's batches, and these differ in more than their rows. Pass rows and a "
                "collate_fn, or use context.wrap_optimizer(optimizer, accumulate=...)"
            )
        batch, joined = whole, 1

    def weight() -> float:
        return rows if (own := trial.batch_weight(batch)) is None else float(own)

    if (watch := current_watch()) is not None:
        if watch.surveys:
            with_first_call(trial, job, whole, joined, watch.survey)
        watch.optimizers = job.optimizers
        watch.begin_batch(job.world, job.device, rows, [x for x in leaves_of(whole.parts) if isinstance(x, Tensor)])
    with job.training(joined, rows, weight, is_last), collecting() as fetched:
        returned = trial.train_batch(batch, epoch, step)
    job.end_batch()
    return logs_of(returned, fetched, "train_batch")


def evaluate(trial: Trial, job: Job, wholes: Iterable[Whole], between: Callable[[], None] = lambda: None) -> Logs:
    summary, index = Summary(trial.reducers), -1
    with job.evaluating():
        for index, whole in enumerate(wholes):
            with collecting() as fetched:
                returned = evaluate_batch(trial, whole.parts[0], index)
            wanted = [(name, tensor) for name, tensor in fetched if tensor.dim() == 0 or name in trial.reducers]
            summary.add(logs_of(returned, wanted, "evaluate_batch"), whole.rows[0])
            between()
        if index < 0:
            raise Error("the data to evaluate on has no rows; if it is an iterator, it may have been used up")
        return summary.result()


def evaluate_batch(trial: Trial, batch: Any, index: int = 0) -> Any:
    method: Callable[..., Any] = trial.evaluate_batch
    if "batch_idx" in inspect.signature(method).parameters:
        return method(batch, batch_idx=index)
    return method(batch) if takes(method, 1) else method(batch, index)


def predict(trial: Trial, job: Job, wholes: Iterable[Whole], device: torch.device | str | None) -> Any:
    with job.evaluating():
        keep = partial(_kept, device)
        outputs = [zip_leaves(keep, [trial.predict_batch(whole.parts[0])]) for whole in wholes]
    if not outputs:
        raise Error("the data to predict has no rows; if it is an iterator, it may have been used up")
    return zip_leaves(_in_order, outputs)


def _kept(device: torch.device | str | None, found: list[Any]) -> Any:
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
    return [row for value in values for row in (value if isinstance(value, Tensor | list | tuple) else [value])]
