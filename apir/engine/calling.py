"""Which parts of a batch go to the model, which is the label, and where the model's own loss is."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from apir.errors import Error

LABEL_NAMES = ("labels", "label", "targets", "target")


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    label: Any


class Convention:
    def __init__(self, forward: Callable[..., Any], has_loss: bool) -> None:
        self._has_loss, self._signature = has_loss, inspect.signature(forward)
        self._inputs: int | None = None
        """How many items of a labelled tuple went to the model."""

    def split(self, batch: Any, needs_label: bool = True) -> Arguments:
        if isinstance(batch, Mapping):
            label = next((batch[name] for name in LABEL_NAMES if name in batch), dict(batch))
            spare = [name for name, value in batch.items() if name in LABEL_NAMES or value is None]
            unwanted = [name for name in spare if not self._fits(self._signature.bind_partial, **{name: None})]
            return Arguments((), {name: value for name, value in batch.items() if name not in unwanted}, label)
        items = tuple(batch) if isinstance(batch, list | tuple) else (batch,)
        label = items[-1] if len(items) > 1 else None
        if self._has_loss and needs_label:
            if len(items) < 2:
                raise Error(
                    "with loss=, a batch is a dict or a tuple whose last item is the label, but it has one item"
                )
            items, self._inputs = items[:-1], len(items) - 1
        elif len(items) > 1 and self._ends_with_label(items):
            items = items[:-1]
        if len(items) == 1 and isinstance(items[0], Mapping) and self._fits(self._signature.bind, **items[0]):
            return Arguments((), dict(items[0]), label)
        return Arguments(items, {}, label)

    def _ends_with_label(self, items: tuple[Any, ...]) -> bool:
        if not self._has_loss:
            return items[-1] is None and not self._fits(self._signature.bind, *items)
        if self._inputs is not None:
            return len(items) > self._inputs
        return isinstance(items[0], Mapping) or self._fits(self._signature.bind, *items[:-1])

    @staticmethod
    def _fits(bind: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
        try:
            bind(*args, **kwargs)
        except TypeError:
            return False
        return True


def own_loss(output: Any) -> Tensor | None:
    if isinstance(output, Mapping):
        output = output.get("loss")
    elif hasattr(output, "loss"):
        output = output.loss
    elif isinstance(output, list | tuple) and output:
        output = output[0]
    return output if is_number(output) else None


def is_number(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.dim() == 0 or value.shape == (1,))
