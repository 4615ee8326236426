"""A scaler that the Engine drives, and that a trial written for a plain loop may also call."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from apir.engine.data.batches import leaves_of


class Scaling:
    """`context.backward(scaler.scale(loss))` must not scale twice, nor `scaler.update()` update twice."""

    def __init__(self, scaler: torch.amp.GradScaler, is_driven: Callable[[], bool]) -> None:
        """`is_driven` says whether the context has been asked to step in this batch."""
        self.scaler, self._is_driven = scaler, is_driven
        self._scale, self.update = (partial(getattr(type(scaler), name), scaler) for name in ("scale", "update"))
        self._scaled: list[Any] = []
        """The autograd nodes of what the trial has scaled in this batch."""
        vars(scaler).update(scale=self._scale_for_trial, update=self._update_for_trial)

    def forget(self) -> None:
        self._scaled.clear()

    def scaled_once(self, loss: Tensor) -> Tensor:
        waiting, seen = [loss.grad_fn] if self._scaled else [], set()
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                if node in self._scaled:
                    return loss
                seen.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]
        scaled: Tensor = self._scale(loss)
        return scaled

    def _scale_for_trial(self, outputs: Any) -> Any:
        scaled = self._scale(outputs)
        self._scaled += [leaf.grad_fn for leaf in leaves_of(scaled) if isinstance(leaf, Tensor)]
        return scaled

    def _update_for_trial(self, new_scale: Any = None) -> None:
        if new_scale is not None or not self._is_driven():
            self.update(new_scale)
