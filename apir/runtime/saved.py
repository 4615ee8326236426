"""What a rank keeps for backward under `saved_tensors_hooks`: each tensor is packed as soon as it is made."""

from __future__ import annotations

from collections.abc import Callable, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _Packed(NamedTuple):
    item: Any
    dtype: torch.dtype


class Hooks:
    """The caller's pair of hooks, for one call."""

    def __init__(self, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> None:
        self._pack, self._unpack = pack, unpack
        self.is_checkpoint = getattr(pack, "__module__", None) == "torch.utils.checkpoint"
        self.is_forward = True
        self._token: Any = None
        self._error: Exception | None = None

    def pack(self, value: Any) -> Any:
        """A hook may round, so it never gets a seed or a generator's state."""
        if type(value) is list:
            return list(map(self.pack, value))
        if not isinstance(value, Tensor) or value.dtype == torch.uint8 or self._error is not None:
            return value
        if value.dtype == torch.int64 and not value.dim():
            return value
        try:
            return _Packed(self._pack(value.detach()), value.dtype)
        except Exception as error:
            # Other ranks wait for this one.
            self._error = error
            return value

    def unpack(self, value: Any) -> Any:
        if type(value) is list:
            return list(map(self.unpack, value))
        return self._unpack(value.item).detach().to(value.dtype) if type(value) is _Packed else value

    def end_forward(self, device: torch.device, run: Any) -> None:
        """A checkpoint gets one tensor that carries the whole run, since its second call may use another program."""
        error, self._error, self.is_forward = self._error, None, False
        if error is not None:
            raise error
        token = torch.ones(1, device=device)
        vars(token).update({"run": run} if self.is_checkpoint else {})
        self._token = self._pack(token)

    def begin_backward(self) -> Any:
        """The run that a checkpoint has repeated. Any hook that calls the model does so now, on all ranks alike."""
        return vars(self._unpack(self._token)).get("run")


class Store(dict[str, Any]):
    """It stands in for a dict that generated code reads and writes. The keys in `late` are packed last."""

    def __init__(self, hooks: Hooks, late: Set[str], read_by_backward: Set[str]) -> None:
        super().__init__()
        self._hooks, self._late, self._backward = hooks, late, read_by_backward

    def __setitem__(self, key: str, value: Any) -> None:
        is_kept = self._hooks.is_forward and key in self._backward and key not in self._late
        super().__setitem__(key, self._hooks.pack(value) if is_kept else value)

    def __getitem__(self, key: str) -> Any:
        # A checkpoint lets each tensor be unpacked only once.
        super().__setitem__(key, value := self._hooks.unpack(super().__getitem__(key)))
        return value

    def pop(self, key: str, /, *default: Any) -> Any:
        return self._hooks.unpack(super().pop(key, *default))

    def copy(self) -> Store:
        copied = Store(self._hooks, self._late, self._backward)
        copied.update(self.items())
        return copied

    def end_forward(self) -> None:
        kept = {key: value for key, value in self.items() if key in self._backward}
        self.clear()
        self.update({key: self._hooks.pack(value) if key in self._late else value for key, value in kept.items()})
