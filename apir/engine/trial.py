"""`apir.Trial`: a training step of the user's own."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from apir.engine.context import Context
from apir.errors import Error


class Trial:
    """Build models, optimizers and schedulers in `__init__`, and hand each to the context. Then add `train_batch`."""

    reducers: Mapping[str, Any] = MappingProxyType({})
    """For metrics that are not to be averaged by samples: "sum", "min", "max", a function of the list of the batches'
    values, or a torchmetrics object, for which a batch's value is the tuple of arguments to its `update`."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> Any:
        """Call `context.backward` and `context.step_optimizer`; return metrics. `batch_idx` counts over all epochs."""
        raise Error(f"{type(self).__name__} has no train_batch(self, batch, epoch_idx, batch_idx)")

    def evaluate_batch(self, batch: Any) -> Any:
        """Return metrics."""
        raise Error(f"{type(self).__name__} has no evaluate_batch(self, batch), so it cannot be evaluated")

    def predict_batch(self, batch: Any) -> Any:
        raise Error(f"{type(self).__name__} has no predict_batch(self, batch), so it cannot predict")

    def batch_weight(self, batch: Any) -> float | None:
        """What the batch's losses are means of, where an optimizer accumulates; by default its samples."""
        return None

    def build_training_data_loader(self) -> Any:
        """The data for a `fit` that is given none."""
        return None

    def build_validation_data_loader(self) -> Any:
        """The data for an `evaluate` that is given none, and for the end of each epoch."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """State of the trial's own, for checkpoints."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
