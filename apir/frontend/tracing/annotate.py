"""What a model's `forward` can call: `apir.shard` and `apir.fetch`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from apir.errors import Error
from apir.frontend.tracing.recorder import Recorder
from apir.frontend.user_code import running_line
from apir.ir.dims import axis_names, layout_from_axes
from apir.ir.mesh import Mesh

ACTIVE: ContextVar[tuple[Recorder, Mesh] | None] = ContextVar("active_capture", default=None)
EAGER_FALLBACK: ContextVar[Mesh | None] = ContextVar("eager_fallback", default=None)
"""The mesh of the call that is running in eager fallback."""
Fetched = list[tuple[str, torch.Tensor]]
_COLLECTED: ContextVar[Fetched | None] = ContextVar("fetched", default=None)


def shard(x: torch.Tensor, *axes: str | Sequence[str] | None) -> torch.Tensor:
    """Split `x` and its gradient: give an axis, a tuple of axes or None for each dimension.

    In a model that is not compiled, and in a call that runs in eager fallback, it returns `x`.
    """
    active = None if torch.compiler.is_compiling() else ACTIVE.get()
    try:
        if not isinstance(x, torch.Tensor):
            raise Error(f"apir.shard: it takes a tensor, not a {type(x).__name__}")
        if active is None:
            axis_names(x.dim(), axes, "apir.shard")
            if not torch.compiler.is_compiling() and (mesh := EAGER_FALLBACK.get()) is not None:
                layout_from_axes(mesh, x.shape, axes, "apir.shard")
            return x
        recorder, mesh = active
        layout = partial(layout_from_axes, mesh, axes=axes, what="apir.shard")
        layout([1] * x.dim())
    except Error as error:
        raise Error(f"at {running_line()}, {error}") from None

    def annotated(tensor: Any) -> Any:
        if tensor is None:
            return None
        # A view, so that a write to the result reaches `x`, as it does in a model that is not compiled.
        view = torch.ops.aten.alias.default(tensor)
        recorder.node_of(view).all_input_nodes[0].meta["layout"] = layout
        return view

    result = annotated(x)
    if result.grad_fn is not None:
        result.grad_fn.register_prehook(lambda gradients: (annotated(gradients[0]),))
    return result


def fetch(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """Put a copy of the tensor into the logs of the Engine's running step, and return the tensor."""
    if not isinstance(tensor, torch.Tensor) or not isinstance(name, str) or not name:
        raise Error(f"at {running_line()}, apir.fetch takes a tensor and a name, as in apir.fetch(x, 'x')")
    if not torch.compiler.is_compiling() and (collected := _COLLECTED.get()) is not None:
        collected.append((name, tensor.detach().clone()))
    return tensor


@contextlib.contextmanager
def collecting() -> Iterator[Fetched]:
    collected: Fetched = []
    token = _COLLECTED.set(collected)
    try:
        yield collected
    finally:
        _COLLECTED.reset(token)


def deliver(fetched: Iterable[tuple[str, torch.Tensor]]) -> None:
    """What a captured call fetched, to whoever collects around it."""
    if (collected := _COLLECTED.get()) is not None:
        collected += fetched
