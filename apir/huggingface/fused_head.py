"""trl's fused LM head as a formula, which the compiler can split and tile.

trl's own is a loop over tiles of the logits. Its length depends on the batch, and on a GPU it launches Triton kernels.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection
from functools import update_wrapper
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class LogProbs:
    """It takes and gives what `trl.kernels.ChunkedLogProbFunction` does."""

    @staticmethod
    def apply(
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        final_logit_softcapping: float | None,
        logit_scale: float,
        outputs: Collection[str],
        support_ids: Tensor | None,
        score_ids: Tensor | None,
        vocab_size: int | None = None,
    ) -> tuple[Tensor | None, ...]:
        softcap, scale = final_logit_softcapping, logit_scale
        if vocab_size not in (None, len(weight)):
            weight, bias = weight[:vocab_size], None if bias is None else bias[:vocab_size]
        logits = F.linear(hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)).float()
        logits = logits if scale == 1 else logits * scale
        logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
        logits = logits if temperature == 1 else logits / temperature
        log_probs = sampled = logits.log_softmax(-1)
        if support_ids is not None:
            counts = torch.zeros_like(logits).scatter_add(1, support_ids.clamp(min=0), (support_ids >= 0).float())
            sampled = log_probs - log_probs.masked_fill(counts == 0, -math.inf).logsumexp(-1, keepdim=True)
        return (
            -F.nll_loss(sampled, targets, reduction="none"),
            _Entropy.apply(log_probs) if "entropy" in outputs else None,
            (2 * log_probs.detach()).logsumexp(-1) if "log_sum_sq_probs" in outputs else None,
            logits.detach().mean(-1) if "mean_logits" in outputs else None,
            _argmax(logits.detach()) == targets if "is_top1" in outputs else None,
            None if score_ids is None else sampled.gather(1, score_ids.clamp(min=0)).masked_fill(score_ids < 0, 0),
        )


class _Entropy(torch.autograd.Function):
    """Autograd's own backward would first expand the gradient, in a layout that may not be that of the logits."""

    @staticmethod
    def forward(ctx: Any, log_probs: Tensor) -> Tensor:
        ctx.save_for_backward(log_probs)
        return -(log_probs.exp() * log_probs).sum(-1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (log_probs,) = ctx.saved_tensors
        return log_probs.exp() * (log_probs + 1) * -gradient[:, None]


def _argmax(logits: Tensor) -> Tensor:
    """PyTorch's would need the whole vocabulary on one rank."""
    ids = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    return torch.where(logits == logits.amax(-1, keepdim=True), ids, logits.shape[1]).amin(-1)


def _never(device: torch.device) -> bool:
    return False


# For Triton, trl also picks out the labelled tokens, which would make shapes depend on the data.
_REPLACED = {"_ChunkedLogProbFunction": LogProbs, "_use_triton": _never}


def _shifting_labels(fused: Callable[..., Any]) -> Callable[..., Any]:
    """trl would cut the last position off the hidden states, which then could not stay split along the sequence."""

    def forward(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_aligned = any(kwargs.get(name) is not None for name in ("shift_labels", "support_ids", "score_ids"))
        if is_aligned or not kwargs.get("fused_lm_head"):
            return fused(model, *args, **kwargs)
        shifted = F.pad(kwargs["labels"][:, 1:], (0, 1), value=-100)
        output = fused(model, *args, **kwargs | {"shift_labels": shifted})
        return type(output)(**{name: each[:, :-1] if each.ndim > 1 else each for name, each in output.items()})

    return forward


def _is_known(forward: FunctionType) -> bool:
    """A kernel that takes other arguments stays, however slow it is on a mesh."""
    _, *theirs = inspect.signature(forward.__globals__["_ChunkedLogProbFunction"].forward).parameters
    return theirs == list(inspect.signature(LogProbs.apply).parameters)[: len(theirs)]


def replace_fused_heads(model: nn.Module) -> None:
    """In a copy of the `forward` that trl has given the model, so that other models keep trl's kernel."""
    for module in model.modules():
        own = getattr(vars(module).get("forward"), "__func__", None)
        if isinstance(own, FunctionType) and _REPLACED.keys() <= set(own.__code__.co_names) and _is_known(own):
            copied = FunctionType(own.__code__, own.__globals__ | _REPLACED, None, own.__defaults__, own.__closure__)
            copied.__kwdefaults__ = own.__kwdefaults__
            module.forward = MethodType(update_wrapper(_shifting_labels(copied), own), module)
