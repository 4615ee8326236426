"""Backward passes and optimizer steps, with accumulation, clipping and loss scaling."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from apir.engine.data.batches import leaves_of
from apir.runtime.torch_internals import scale_in_place

Clip = float | Callable[[list[Tensor]], Any] | None
Weight = Callable[[], float]
_FUNCTION = "function"
"""What a checkpoint holds in place of a `clip` function."""


@dataclass
class AccumulationWindow:
    """The batches whose gradients one optimizer has not used yet."""

    optimizer: Optimizer
    length: int
    batches: int = 0
    weight: float = 0.0
    clip: Clip = None
    lacks_clip: bool = False
    """From a load until `step_optimizer` gives the function again."""

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]


class OptimizerStepper:
    """Where optimizers accumulate, a loss counts with its batch's weight, and a step divides by their sum."""

    def __init__(self) -> None:
        self.windows: dict[Optimizer, AccumulationWindow] = {}
        self._scaling: _LossScaling | None = None
        self.was_asked_to_step = False
        self._unit: float | None = None
        """The first batch's weight. Weights are relative to it, so that gradients keep their size."""
        self._weight, self._is_last = 1.0, False
        self._unscaled: set[Optimizer] = set()
        self._loaded: dict[str, Tensor] = {}
        """Gradients from a checkpoint. A parameter on the meta device can take one only after its first call."""

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        return None if self._scaling is None else self._scaling.scaler

    def use(self, scaler: torch.amp.GradScaler) -> None:
        self._scaling = _LossScaling(scaler, lambda: self.was_asked_to_step)

    def begin_batch(self, weight: Weight, is_last: bool) -> None:
        self._is_last, self.was_asked_to_step = is_last, False
        if any(window.length > 1 for window in self.windows.values()):
            own = weight()
            self._unit = self._unit or own
            self._weight = own / (self._unit or 1)

    def backward(self, loss: Tensor, **options: Any) -> None:
        self._take_loaded()
        if self._weight:
            loss = loss if self._weight == 1 else loss * self._weight
            (loss if self._scaling is None else self._scaling.scaled_once(loss)).backward(**options)

    def add(self, window: AccumulationWindow, clip: Clip) -> bool:
        """Count this batch. Returns whether the optimizer is due."""
        window.batches, window.weight, window.clip = window.batches + 1, window.weight + self._weight, clip
        window.lacks_clip = False
        return window.batches >= window.length or self._is_last

    def step(self, window: AccumulationWindow) -> None:
        self._take_loaded()
        optimizer, parameters = window.optimizer, window.parameters
        if window.weight not in (0, 1):
            scale_gradients(parameters, 1 / window.weight)
        window.batches, window.weight = 0, 0.0
        scaler = self.scaler if self.scaler and any(each.grad is not None for each in parameters) else None
        if scaler is not None:
            if optimizer in self._unscaled:
                self.update_scale()
            scaler.unscale_(optimizer)
            self._unscaled.add(optimizer)
        if callable(window.clip):
            window.clip(parameters)
        elif window.clip is not None:
            torch.nn.utils.clip_grad_norm_(parameters, window.clip)
        if scaler is None:
            optimizer.step()
        else:
            scaler.step(optimizer)
        optimizer.zero_grad()

    def end_batch(self) -> None:
        if self._scaling is not None:
            self._scaling.scaled.clear()
        self.update_scale()

    def update_scale(self) -> None:
        if self._scaling is None or not self._unscaled:
            return
        scaler = self._scaling.scaler
        waiting = [each for each in self._parameters().values() if each.grad is not None]
        before = scaler.get_scale() if waiting else None
        self._scaling.update()
        self._unscaled.clear()
        if before is not None and (after := scaler.get_scale()) != before:
            scale_gradients(waiting, after / before)

    def state_dict(self) -> dict[str, Any]:
        gradients = {name: each.grad for name, each in self._parameters().items() if each.grad is not None}
        windows = [
            (each.batches, each.weight, _FUNCTION if callable(each.clip) or each.lacks_clip else each.clip)
            for each in self.windows.values()
        ]
        return {"unit": self._unit, "windows": windows, "gradients": gradients | self._loaded}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._unit, self._loaded = state["unit"], dict(state["gradients"])
        for window, saved in zip(self.windows.values(), state["windows"]):
            window.batches, window.weight, clip = saved
            window.clip, window.lacks_clip = (None, True) if clip == _FUNCTION else (clip, False)
            window.optimizer.zero_grad()

    def _take_loaded(self) -> None:
        if self._loaded:
            for name, parameter in self._parameters().items():
                if name in self._loaded and not parameter.is_meta:
                    parameter.grad = torch.empty_like(parameter).copy_(self._loaded.pop(name))

    def _parameters(self) -> dict[str, Tensor]:
        """Each once, by its optimizer's number and its own."""
        names = {
            id(parameter): (f"{number}-{index}", parameter)
            for number, window in enumerate(self.windows.values())
            for index, parameter in enumerate(window.parameters)
        }
        return dict(names.values())


def scale_gradients(parameters: list[Tensor], factor: float) -> None:
    scale_in_place([each.grad for each in parameters if each.grad is not None], factor)


class _LossScaling:
    """A scaler that the Engine drives, and that a trial may also call, without scaling or updating twice."""

    def __init__(self, scaler: torch.amp.GradScaler, is_driven: Callable[[], bool]) -> None:
        """`is_driven` says whether the context has been asked to step in this batch."""
        self.scaler, self._is_driven = scaler, is_driven
        self._scale, self.update = (partial(getattr(type(scaler), name), scaler) for name in ("scale", "update"))
        self.scaled: list[Any] = []
        """The autograd nodes of what the trial has scaled in this batch."""
        vars(scaler).update(scale=self._scale_for_trial, update=self._update_for_trial)

    def scaled_once(self, loss: Tensor) -> Tensor:
        waiting, seen = [loss.grad_fn] if self.scaled else [], set()
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                if node in self.scaled:
                    return loss
                seen.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]
        return self._scale(loss)

    def _scale_for_trial(self, outputs: Any) -> Any:
        scaled = self._scale(outputs)
        self.scaled += [leaf.grad_fn for leaf in leaves_of(scaled) if isinstance(leaf, Tensor)]
        return scaled

    def _update_for_trial(self, new_scale: Any = None) -> None:
        if new_scale is not None or not self._is_driven():
            self.update(new_scale)
