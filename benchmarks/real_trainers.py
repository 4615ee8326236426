"""The ways to train an unedited Hugging Face Llama under bfloat16 autocast: apir, PyTorch's tools, and an expert."""

from collections.abc import Callable, Iterable
from typing import Any

import megatron
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn.parallel import DistributedDataParallel
from trainers import Step

import apir

IGNORED = -100
MAX_NORM = 1.0
MICROBATCHES = 2
# A GPU needs larger matmuls to run at its full rate.
CHUNK_TOKENS = {"cpu": 512, "cuda": 4096}
matmul_dtype = torch.bfloat16
"""That of every side. `--float32` sets it."""


def collated(ids: Tensor, positions: Tensor) -> dict[str, Tensor]:
    """What a collator gives: a mask, or for packed rows the position of each token in its document."""
    if not positions.numel():
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, IGNORED)}


def make_optimizer(*groups: Iterable[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.AdamW([{"params": list(group)} for group in groups], lr=3e-4, fused=True)


def _autocast(ids: Tensor) -> torch.autocast:
    return torch.autocast(ids.device.type, torch.bfloat16, enabled=matmul_dtype == torch.bfloat16)


def _next_tokens(labels: Tensor) -> Tensor:
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED)


def _loop(model: nn.Module, loss_of: Callable[[Tensor, Tensor], Tensor] | None = None) -> Step:
    optimizer = make_optimizer(model.parameters())

    def step(ids: Tensor, positions: Tensor) -> list[Tensor]:
        with _autocast(ids):
            loss = loss_of(ids, positions) if loss_of else model(**collated(ids, positions)).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return [loss.detach()]

    return step


def _on_own_rows(step: Step) -> Step:
    rank, size = dist.get_rank(), dist.get_world_size()
    return lambda *batch: step(*(each.tensor_split(size)[rank] for each in batch))


def with_apir(model: Any, axis: str, backend: str) -> Step:
    mesh = apir.Mesh(**{axis: dist.get_world_size()})
    return _loop(apir.compile(model, mesh, backend=backend, microbatches=MICROBATCHES if axis == "pp" else None))


def uncompiled(model: Any) -> Step:
    return _loop(model)


def with_torch_compile(model: Any) -> Step:
    model.compile()
    return _loop(model)


def with_ddp(model: Any) -> Step:
    wrapped = DistributedDataParallel(
        model, gradient_as_bucket_view=True, static_graph=True, forward_sync_buffers=False
    )
    return _on_own_rows(_loop(wrapped))


def _fully_sharded(model: Any) -> Any:
    mesh = init_device_mesh(model.device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(param_dtype=matmul_dtype, reduce_dtype=torch.float32)
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh, mp_policy=policy)
    return model


def with_fsdp2(model: Any) -> Step:
    return _on_own_rows(_loop(_fully_sharded(model)))


@torch.compile(dynamic=False)
def _chunk_loss(logits: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted cross entropy of some tokens, and its gradient."""
    log_odds = logits.float().log_softmax(1)
    is_target = targets[:, None] == torch.arange(logits.shape[1], device=logits.device)
    picked = log_odds.gather(1, targets.clamp(min=0)[:, None]).squeeze(1)
    return -(picked * weights).sum(), ((log_odds.exp() - is_target.float()) * weights[:, None]).to(logits.dtype)


class _HeadAndLoss(torch.autograd.Function):
    """Holds one chunk of logits at a time, and makes the gradients while it has them."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        weights = (targets != IGNORED) / (targets != IGNORED).sum()
        hidden_grad, head_grad = torch.empty_like(hidden), torch.zeros_like(head, dtype=torch.float32)
        total, size = weights.new_zeros(()), CHUNK_TOKENS[hidden.device.type]
        for chunk in (slice(start, start + size) for start in range(0, len(hidden), size)):
            loss, logits_grad = _chunk_loss(hidden[chunk] @ head.T, targets[chunk], weights[chunk])
            total += loss
            torch.mm(logits_grad, head, out=hidden_grad[chunk])
            head_grad += logits_grad.T @ hidden[chunk]
        ctx.save_for_backward(hidden_grad, head_grad.to(head.dtype))
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden_grad, head_grad = ctx.saved_tensors
        return hidden_grad.mul_(grad), head_grad.mul_(grad), None


def as_an_expert(model: Any) -> Step:
    """The model edited by hand: compiled layers, a chunked loss, and no mask. On several ranks, with FSDP2."""

    def forward(ids: Tensor) -> Tensor:
        hidden = model.model(input_ids=ids).last_hidden_state.flatten(0, 1)
        head = model.lm_head.weight.to(matmul_dtype)
        return _HeadAndLoss.apply(hidden.to(matmul_dtype), head, _next_tokens(ids).flatten())

    model.forward = forward
    for layer in model.model.layers:
        layer.compile()
    if dist.get_world_size() > 1:
        _fully_sharded(model)
    return _on_own_rows(_loop(model, lambda ids, _: model(ids)))


def with_dtensor(model: Any) -> Step:
    megatron.parallelize(model, model.model.embed_tokens, model.lm_head, split_embedding=True, split_logits=True)
    # Neither a fused update nor a norm can mix DTensors with plain tensors.
    groups = [[each for each in model.parameters() if isinstance(each, DTensor) == kind] for kind in (True, False)]
    optimizer = make_optimizer(*groups)

    def step(ids: Tensor, positions: Tensor) -> list[Tensor]:
        with loss_parallel():
            with _autocast(ids):
                loss = model(**collated(ids, positions)).loss
            loss.backward()
        split, plain = ([each.grad for each in group] for group in groups)
        norm = torch.hypot(nn.utils.get_total_norm(split).full_tensor(), nn.utils.get_total_norm(plain))  # type: ignore[attr-defined]
        for group in groups:
            nn.utils.clip_grads_with_norm_(group, MAX_NORM, norm)
        optimizer.step()
        optimizer.zero_grad()
        return [loss.detach().full_tensor()]

    return step


class _Stage(nn.Module):
    """The first or the second half of the model, by the work of its matmuls."""

    def __init__(self, model: Any, is_first: bool) -> None:
        super().__init__()
        self.body, self.head, layers = model.model, None if is_first else model.lm_head, model.model.layers
        head_in_layers = model.lm_head.weight.numel() / sum(each.numel() for each in layers[0].parameters())
        cut = min(round((len(layers) + head_in_layers) / 2), len(layers))
        self.body.layers = layers[:cut] if is_first else layers[cut:]
        if is_first:
            self.body.norm = nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        with _autocast(x):
            given = {"input_ids": x} if self.head is None else {"inputs_embeds": x}
            mask = torch.ones(x.shape[:2], dtype=torch.long, device=x.device)
            hidden = self.body(**given, attention_mask=mask).last_hidden_state
            return hidden if self.head is None else self.head(hidden)


def with_pipelining(model: Any) -> Step:
    rank, tied = dist.get_rank(), model.lm_head.weight
    part = _Stage(model, is_first=rank == 0)
    stage = pipelining.PipelineStage(part, rank, 2, model.device)
    optimizer = make_optimizer(part.parameters())
    schedule = pipelining.Schedule1F1B(
        stage,
        MICROBATCHES,
        lambda logits, targets: F.cross_entropy(logits.float().flatten(0, 1), targets.flatten()) / MICROBATCHES,
        scale_grads=False,
    )

    def step(ids: Tensor, positions: Tensor) -> list[Tensor]:
        losses: list[Tensor] = []
        if rank == 0:
            schedule.step(ids)
        else:
            schedule.step(target=_next_tokens(ids), losses=losses, return_outputs=False)
        dist.all_reduce(tied.grad)
        counted: list[Any] = [each.grad for each in part.parameters() if each is not tied or rank == 0]
        square = nn.utils.get_total_norm(counted).square().to(ids.device)
        dist.all_reduce(square)
        nn.utils.clip_grads_with_norm_(part.parameters(), MAX_NORM, square.sqrt())
        optimizer.step()
        optimizer.zero_grad()
        return [each.detach() * MICROBATCHES for each in losses]

    return step
