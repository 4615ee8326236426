"""The uses of PyTorch's private API in running a compiled call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.nn.parallel import DistributedDataParallel

_F = TypeVar("_F", bound=Callable[..., Any])


@contextlib.contextmanager
def bare_kernels() -> Iterator[None]:
    """Generated code holds its own backward pass and its own casts, so autograd and autocast stay out of it."""
    with torch.set_grad_enabled(False), torch._C._DisableAutocast(), torch._C._AutoDispatchBelowADInplaceOrView():
        yield


def hidden_from_torch_compile(function: _F) -> _F:
    return cast(_F, torch._disable_dynamo(function))


def without_torch_compile_wrapper(model: nn.Module) -> nn.Module:
    return model._modules.get("_orig_mod") or model


def is_inside_distributed_data_parallel() -> bool:
    return DistributedDataParallel._get_active_ddp_module() is not None


def is_transformed(tensors: Iterable[Tensor] = ()) -> bool:
    """Whether forward-mode differentiation or a transform of `torch.func` is running, or batches one of the tensors."""
    is_active = torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    return is_active or any(map(torch._C._functorch.is_legacy_batchedtensor, tensors))


def backward_retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def after_backward(function: Callable[[], None]) -> None:
    """Call it when the running backward pass is over."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


@functools.cache
def before_partial_backward(check: Callable[[list[GradientEdge], list[GradientEdge]], None]) -> None:
    """From now on `autograd.grad` and `backward(inputs=)` first call it with their outputs and inputs, leaves aside."""
    run = torch.autograd._engine_run_backward

    def edges(values: Iterable[Any]) -> list[GradientEdge]:
        made = (GradientEdge(x.grad_fn, x.output_nr) if isinstance(x, Tensor) else x for x in values)  # type: ignore[arg-type]
        return [each for each in made if isinstance(each, GradientEdge) and each.node is not None]

    def checked(
        outputs: Any, gradients: Any, retains: bool, creates: bool, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if sources := edges(inputs or ()):
            check(edges(outputs), sources)
        return run(outputs, gradients, retains, creates, inputs, *args, **kwargs)

    torch.autograd._engine_run_backward = checked  # type: ignore[assignment]


def watches_gradient(tensor: Tensor) -> bool:
    return tensor.retains_grad or bool(tensor._backward_hooks)


def only_accumulates(parameter: Tensor) -> bool:
    """Whether the running backward pass adds this tensor's gradient to `.grad`, with no hook to see it."""
    if not parameter.is_leaf or parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
        return False
    try:
        return torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(parameter).node)
    except RuntimeError:  # It refuses to say under `autograd.grad`, which accumulates nothing.
        return False


def lazy_clone(tensor: Tensor, lent: Container[int] = ()) -> Tensor:
    """A clone that shares the tensor's memory until either is written to, if the one that is written to may move."""
    if _may_move(tensor, lent):
        with contextlib.suppress(RuntimeError):
            return torch._lazy_clone(tensor)
    return tensor.clone()


def _may_move(tensor: Tensor, lent: Container[int]) -> bool:
    """Not if its memory is `lent`, is also NumPy's, a file's or another process's, or is a much larger block."""
    storage = tensor.untyped_storage()
    is_own = storage.resizable() and not (tensor.is_cpu and storage.is_shared()) and storage._cdata not in lent
    return is_own and storage.nbytes() <= 2 * tensor.nbytes


def scale_in_place(tensors: list[Tensor], factor: float | Tensor) -> None:
    if tensors:
        torch._foreach_mul_(tensors, factor)
