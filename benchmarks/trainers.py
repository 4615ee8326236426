"""The ways to train the Llama on two ranks: apir, and PyTorch's own tool for each axis."""

import contextlib
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from llama import LAYERS, Llama, make_optimizer, token_loss
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

import apir

RANKS = 2
MICROBATCHES = 4

# A step takes the whole batch and returns the losses that this rank computed. Their mean over all ranks is the loss.
Step = Callable[[Tensor, Tensor], list[Tensor]]
Trainer = Callable[[Llama], Step]


def ordinary_loop(model: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> Step:
    optimizer = optimizer or make_optimizer(model.parameters())

    def step(ids: Tensor, labels: Tensor) -> list[Tensor]:
        loss = model(ids, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return [loss]

    return step


def own_rows(model: nn.Module) -> Step:
    step, rank = ordinary_loop(model), dist.get_rank()
    return lambda ids, labels: step(ids.chunk(RANKS)[rank], labels.chunk(RANKS)[rank])


def with_apir(model: Llama, axis: str) -> Step:
    microbatches = MICROBATCHES if axis == "pp" else None
    return ordinary_loop(apir.compile(model, apir.Mesh(**{axis: RANKS}), microbatches=microbatches))


def with_apir_on_default_kernels(model: Llama, axis: str) -> Step:
    """apir with the peers' own matrix-product kernel, so that only the parallelism differs."""
    loop = with_apir(model, axis)

    def step(ids: Tensor, labels: Tensor) -> list[Tensor]:
        with torch.backends.mkldnn.flags(enabled=False):
            return loop(ids, labels)

    return step


def with_ddp(model: Llama, bucket_mb: int) -> Step:
    wrapped = DistributedDataParallel(
        model, bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True, static_graph=True, forward_sync_buffers=False
    )
    return own_rows(wrapped)


def with_fsdp2(model: Llama, wraps_ends: bool) -> Step:
    """A group for each layer. Without groups of their own, the embedding and the head stay gathered all step."""
    mesh = init_device_mesh(model.head.weight.device.type, (RANKS,))
    for part in (*model.layers, *((model.embed, model.head) if wraps_ends else ()), model):
        fully_shard(part, mesh=mesh)
    return own_rows(model)


def with_dtensor(model: Llama, split_embedding: bool, split_loss: bool) -> Step:
    """Megatron's plan: two all-reduces per layer forward, and two backward."""
    # Without this, each projection of a shared input would all-reduce its own part of that input's gradient.
    shared_input = partial(PrepareModuleInput, input_layouts=Replicate(), desired_input_layouts=Replicate())
    plan: dict[str, ParallelStyle] = {
        **{f"layers.*.{name}": shared_input() for name in ("attention", "mlp")},
        **{f"layers.*.attention.{name}": ColwiseParallel() for name in ("query", "key", "value")},
        **{f"layers.*.mlp.{name}": ColwiseParallel() for name in ("gate", "up")},
        **{f"layers.*.{name}": RowwiseParallel() for name in ("attention.out", "mlp.down")},
        "head": ColwiseParallel(
            output_layouts=Shard(-1) if split_loss else Replicate(), use_local_output=not split_loss
        ),
    }
    if split_embedding:
        plan["embed"] = RowwiseParallel(input_layouts=Replicate())
    parallelize_module(model, init_device_mesh(model.head.weight.device.type, (RANKS,)), plan)
    # One fused update cannot mix DTensors with plain tensors.
    split = [parameter for parameter in model.parameters() if isinstance(parameter, DTensor)]
    plain = [parameter for parameter in model.parameters() if not isinstance(parameter, DTensor)]
    loop = ordinary_loop(model, make_optimizer(split, plain))

    def step(ids: Tensor, labels: Tensor) -> list[Tensor]:
        with loss_parallel() if split_loss else contextlib.nullcontext():
            return loop(ids, labels)

    return step


def with_pipelining(model: Llama) -> Step:
    """Half of the layers on each rank, which is the most even cut between layers."""
    rank, layers, cut = dist.get_rank(), list(model.layers), LAYERS // RANKS
    part = nn.Sequential(*([model.embed, *layers[:cut]] if rank == 0 else [*layers[cut:], model.norm, model.head]))
    schedule = Schedule1F1B(PipelineStage(part, rank, RANKS, model.head.weight.device), MICROBATCHES, token_loss)
    optimizer = make_optimizer(part.parameters())

    def step(ids: Tensor, labels: Tensor) -> list[Tensor]:
        losses: list[Tensor] = []
        if rank == 0:
            schedule.step(ids)
        else:
            schedule.step(target=labels, losses=losses, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        return losses

    return step


# The best settings depend on the machine, so all of these run and apir has to match the fastest.
PEERS: dict[str, dict[str, Trainer]] = {
    "dp": {
        "DistributedDataParallel, 25 MB buckets": partial(with_ddp, bucket_mb=25),
        "DistributedDataParallel, 5 MB buckets": partial(with_ddp, bucket_mb=5),
    },
    "fsdp": {
        "fully_shard, layers": partial(with_fsdp2, wraps_ends=False),
        "fully_shard, layers, embedding and head": partial(with_fsdp2, wraps_ends=True),
    },
    "tp": {
        "DTensor, split embedding and loss": partial(with_dtensor, split_embedding=True, split_loss=True),
        "DTensor, split embedding, gathered logits": partial(with_dtensor, split_embedding=True, split_loss=False),
        "DTensor, whole embedding, split loss": partial(with_dtensor, split_embedding=False, split_loss=True),
    },
    "pp": {"pipelining, Schedule1F1B": with_pipelining},
}
