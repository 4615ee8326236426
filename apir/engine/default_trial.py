"""The trial behind `apir.Engine(model, ...)`: one model, one loss and one optimizer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from apir.driver.explanation import Explanation
from apir.engine.arguments import check_positive
from apir.engine.context import Job
from apir.engine.data.batches import leaves_of
from apir.engine.data.gathering import GlobalBatch
from apir.engine.logs import BatchLoss, Logs, is_stateful
from apir.engine.loss import ForwardResult, Loss, LossFunction
from apir.engine.loss_terms import SUM, Terms, as_one_batch, weight_of
from apir.engine.optimizer_step import Clip, scale_gradients
from apir.engine.trial import Trial
from apir.errors import Error
from apir.frontend.guards.invocation import Invocation
from apir.tensor import full

_PRECISIONS = {"bf16": torch.bfloat16, "bfloat16": torch.bfloat16, "fp16": torch.float16, "float16": torch.float16}
_NO_LOSS = (
    'the model returned no loss. Return one (a scalar, .loss or ["loss"]), which may need labels in the batch, '
    "or give the Engine loss="
)


class DefaultTrial(Trial):
    def __init__(
        self,
        context: Job,
        model: nn.Module,
        loss: Loss | None,
        optimizer: torch.optim.Optimizer | None,
        scheduler: Any,
        metrics: Any,
        clip: Clip,
        precision: torch.dtype | str | None,
        step_mode: str | None,
    ) -> None:
        super().__init__(context)
        if loss is not None and not callable(loss):
            raise Error(f"loss must be a function of the output and the label, not a {type(loss).__name__}")
        if clip is not None and not callable(clip):
            check_positive("clip", clip)
        self._dtype = _PRECISIONS.get(name := str(precision).removeprefix("torch."))
        if precision is not None and self._dtype is None and name not in ("fp32", "float32"):
            raise Error(f'precision={precision!r}: give "bf16", "fp16" or None')
        self._clip, self._metrics = clip, _by_name(metrics)
        self.reducers = {name: metric for name, metric in self._metrics.items() if is_stateful(metric)}
        self.optimizer = None if optimizer is None else context.wrap_optimizer(optimizer)
        if scheduler is not None:
            usual = "epoch" if isinstance(scheduler, ReduceLROnPlateau) else "optimizer_step"
            context.wrap_lr_scheduler(scheduler, step_mode or usual)
        self.model = context.wrap_model(model)
        self._device = context.device
        if self._dtype is torch.float16:
            context.wrap_scaler(torch.amp.GradScaler(self._device.type))
        for metric in (each for each in (loss, *self._metrics.values()) if isinstance(each, nn.Module)):
            metric.to(self._device)
        if isinstance(loss, nn.Module) and (learned := [each.detach() for each in loss.parameters()]):
            context.world.broadcast(learned, "the parameters of the loss")
            context.also_saved["loss"] = loss
        self._loss = LossFunction(context.wrapped(model), loss)

    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> Logs:
        if self.optimizer is None:
            raise Error("training needs an optimizer; give the Engine optimizer=")
        if isinstance(batch, GlobalBatch):
            loss = self._backward_in_parts(batch, self.optimizer)
        else:
            loss = self.loss_of(batch)
            self.context.backward(loss)
        self.context.step_optimizer(self.optimizer, self._clip)
        return {"loss": loss}

    def loss_of(self, batch: Any) -> Tensor:
        if (loss := self._forward(batch).loss) is None:
            raise Error(_NO_LOSS)
        return loss

    def explain(self, batch: Any) -> Explanation:
        with self._autocast():
            return self._loss.explain(batch)

    @contextlib.contextmanager
    def invocations(self, batch: Any) -> Iterator[list[Invocation]]:
        with self._autocast():
            yield self._loss.invocations(batch)

    def evaluate_batch(self, batch: Any) -> Logs:
        output, label, loss, terms = self._forward(batch, keeps_output=bool(self._metrics), counts=True)
        if loss is None and not self._metrics:
            raise Error(_NO_LOSS)
        logs: Logs = {} if loss is None else {"loss": BatchLoss([(value.reshape(()), count) for value, count in terms])}
        if self._metrics:
            output, label = full((output, label))
        for name, metric in self._metrics.items():
            logs[name] = (_predictions(output), label) if is_stateful(metric) else metric(output, label)
        return logs

    def predict_batch(self, batch: Any) -> Any:
        with self._autocast():
            return self._loss.predict(batch)

    def _backward_in_parts(self, global_batch: GlobalBatch, optimizer: torch.optim.Optimizer) -> Tensor:
        """For ready batches of different shapes. Each counts with the number of things that its loss is the mean of."""
        done: list[tuple[Terms, int]] = []
        unit, total = 0.0, 0.0
        for part, samples in zip(global_batch.parts, global_batch.samples):
            if not (terms := self._forward(part, counts=True).terms):
                raise Error(_NO_LOSS)
            if done and len(terms) != len(done[0][0]):
                raise Error("the loss has other terms in each of the accumulated batches; give them one shape")
            done.append((terms, samples))
            loss, count = terms[0]
            if len(terms) == 1 and (weight := weight_of(count, samples)):
                unit = unit or weight
                total = unit if isinstance(count, str) and count == SUM else total + weight
                self.context.backward(loss * (weight / unit))
        loss = as_one_batch(done).reshape(())
        if len(done[0][0]) > 1:
            # Each term has its own count, and the weights are known only now.
            self.context.backward(loss)
        elif total:
            scale_gradients([each for group in optimizer.param_groups for each in group["params"]], unit / total)
        return loss

    def _forward(self, batch: Any, keeps_output: bool = False, counts: bool = False) -> ForwardResult:
        with self._autocast():
            return self._loss(batch, keeps_output, counts)

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._dtype is None else torch.autocast(self._device.type, self._dtype)


def _by_name(metrics: Any) -> dict[str, Any]:
    if metrics is None or (isinstance(metrics, Mapping) and not is_stateful(metrics)):
        named = dict(metrics or {})
    else:
        listed = list(metrics) if isinstance(metrics, list | tuple) else [metrics]
        named = {getattr(each, "__name__", type(each).__name__): each for each in listed}
        if len(named) < len(listed):
            raise Error("two metrics have the same name; pass a dict from names to metrics")
    for name, metric in named.items():
        if name == "loss" or not (callable(metric) or is_stateful(metric)):
            raise Error(
                f"the metric {name!r} must be a function of the output and the label, or a torchmetrics object, and "
                'have another name than "loss"'
            )
    return named


def _predictions(output: Any) -> Any:
    """A torchmetrics object takes one tensor: the first that is no loss."""
    return next((leaf for leaf in leaves_of(output) if isinstance(leaf, Tensor) and leaf.dim()), output)
