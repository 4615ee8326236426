"""The uses of PyTorch's private API in intercepting the calls of submodules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from apir.dialect.torch_internals import saved_tensors_hooks
from apir.frontend.torch_internals import global_hooks, hooks_of

_INTERCEPTOR = "_compiled_call_impl"
"""`Module.compile` uses it. Unlike a replaced `forward`, it stays behind when the module alone is copied or saved."""


def interceptor_of(module: nn.Module) -> Any:
    return vars(module).get(_INTERCEPTOR)


def intercept(module: nn.Module, interceptor: Callable[..., Any] | None) -> None:
    """Send `module(...)` to the interceptor, or with None no longer."""
    vars(module).pop(_INTERCEPTOR, None)
    if interceptor is not None:
        vars(module)[_INTERCEPTOR] = interceptor


def usual_call(module: nn.Module) -> Callable[..., Any]:
    return module._call_impl


def call_around(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run the module's hooks as usual, around another `forward`."""
    state = vars(module)
    if not any(hooks_of(state)) and not any(global_hooks()):
        return forward(*args, **kwargs)
    state["forward"] = once = _Once(state, forward)
    try:
        return module._call_impl(*args, **kwargs)
    finally:
        once.leave()


class _Once:
    """A module's `forward`, until it is called."""

    def __init__(self, state: dict[str, Any], forward: Callable[..., Any]) -> None:
        self._state, self._forward, self._own = state, forward, state.get("forward")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.leave()
        return self._forward(*args, **kwargs)

    def leave(self) -> None:
        if self._state.get("forward") is self:
            del self._state["forward"]
            if self._own is not None:
                self._state["forward"] = self._own


def is_under_checkpoint() -> bool:
    """In the first run of `torch.utils.checkpoint` without reentry, or in its second."""
    hooks = saved_tensors_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"
