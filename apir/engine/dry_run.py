"""Dry runs of a step's forward calls, to compile them or estimate their cost. They change no state."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn

from apir.cost.cluster import Cluster
from apir.cost.step.records import Estimate, Resting, StageEstimate
from apir.driver.api import explain
from apir.driver.explanation import Explanation
from apir.engine.context import Job
from apir.engine.data.gathering import GlobalBatch
from apir.engine.default_trial import DefaultTrial
from apir.engine.steps import evaluate_batch
from apir.engine.trial import Trial
from apir.errors import Error
from apir.frontend.capture import is_inside_a_call
from apir.frontend.inner_tensors import flat_parameters
from apir.rng import fork_rng


def dry_run(trial: Trial, job: Job, global_batch: GlobalBatch, mode: str, epoch: int, step: int) -> None:
    batch, samples = global_batch.parts[0], global_batch.samples[0]
    with fork_rng(job.device), _buffers_kept(job):
        if mode != "train":
            with job.evaluating():
                (trial.predict_batch if mode == "predict" else partial(evaluate_batch, trial))(batch)
        elif isinstance(trial, DefaultTrial):
            with job.training(1, samples, None):
                trial.loss_of(batch)
        else:
            with _trial_kept(trial, job), job.training(1, samples, None):
                trial.train_batch(batch, epoch, step)


def estimate_cost(
    trial: Trial, job: Job, global_batch: GlobalBatch, cluster: Cluster | None, epoch: int, step: int
) -> Estimate:
    if isinstance(trial, DefaultTrial):
        with job.training(1, global_batch.samples[0], None):
            return trial.explain(global_batch.parts[0]).estimate(cluster)
    calls: list[tuple[nn.Module, Any]] = []

    def note(model: nn.Module, *_: Any) -> None:
        if not is_inside_a_call():
            calls.append((model, explain(model)))

    with contextlib.ExitStack() as stack:
        for model in job.models:
            stack.enter_context(model.register_forward_hook(note))
        dry_run(trial, job, global_batch, "train", epoch, step)
    if not calls or not all(isinstance(each, Explanation) for _, each in calls):
        raise Error("train_batch has no predicted cost: it calls no wrapped model, or one that runs in eager fallback")
    return _one_after_another([(model, each.estimate(cluster)) for model, each in calls])


def _one_after_another(calls: list[tuple[nn.Module, Estimate]]) -> Estimate:
    """Each model rests once. Every call's activations may be alive together."""
    estimates, stages = [each for _, each in calls], []
    for index in range(max(len(each.stages) for each in estimates)):
        own = [(model, each.stages[index]) for model, each in calls if index < len(each.stages)]
        by_model = {model: stage.resting for model, stage in sorted(own, key=lambda pair: sum(pair[1].resting))}
        resting = Resting(*map(sum, zip(*by_model.values())))
        peak = sum(resting) + sum(stage.peak_memory - sum(stage.resting) for _, stage in own)
        names = ("compute", "exposed", "idle", "flops", "traffic")
        totals: dict[str, Any] = {name: sum(getattr(stage, name) for _, stage in own) for name in names}
        stages.append(StageEstimate(resting, peak, **totals))
    collectives = [exchange for each in estimates for exchange in each.collectives]
    return Estimate(sum(each.step_time for each in estimates), stages, collectives)


@contextlib.contextmanager
def _buffers_kept(job: Job) -> Iterator[None]:
    buffers = [
        (module, name, buffer, buffer.clone())
        for model in job.models
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if not buffer.is_meta
    ]
    try:
        yield
    finally:
        with torch.no_grad():
            for module, name, buffer, value in buffers:
                setattr(module, name, buffer.copy_(value))


@contextlib.contextmanager
def _trial_kept(trial: Trial, job: Job) -> Iterator[None]:
    """Even without steps, it may average or clamp weights, step a scheduler, or count."""

    def refuse(*_: Any) -> NoReturn:
        raise Error("a train_batch that steps an optimizer itself cannot make a dry run; use context.step_optimizer")

    with contextlib.ExitStack() as stack:
        for thing in (trial, *job.schedulers):
            stack.callback(thing.load_state_dict, copy.deepcopy(thing.state_dict()))
        stack.callback(vars(trial).update, dict(vars(trial)))
        for optimizer in job.optimizers:
            stack.enter_context(optimizer.register_step_pre_hook(refuse))
            for group in optimizer.param_groups:
                stack.callback(group.update, copy.deepcopy({key: group[key] for key in group.keys() - {"params"}}))
        for parameter in (each for model in job.models for each in flat_parameters(model).values() if not each.is_meta):
            gradient = None if parameter.grad is None else parameter.grad.clone()
            stack.callback(_put_back, parameter, parameter.detach().clone(), gradient, parameter.requires_grad)
        yield


def _put_back(parameter: torch.Tensor, value: torch.Tensor, gradient: torch.Tensor | None, learns: bool) -> None:
    with torch.no_grad():
        parameter.copy_(value).requires_grad_(learns)
        parameter.grad = None if gradient is None else torch.empty_like(parameter).copy_(gradient)
