"""The ways to train a language model on two ranks: apir, and PyTorch's own tool for each axis."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import megatron
import torch
import torch.distributed as dist
from language_models import LanguageModel, matrix_weights
from llama import make_optimizer
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn.parallel import DistributedDataParallel

import apir

RANKS = 2
MICROBATCHES = 4

# A step takes the whole batch and returns the losses that this rank computed. Their mean over all ranks is the loss.
Step = Callable[[Tensor, Tensor], list[Tensor]]
Trainer = Callable[[Any], Step]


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


def with_apir(model: nn.Module, axis: str, **options: Any) -> Step:
    options.setdefault("microbatches", MICROBATCHES if axis == "pp" else None)
    return ordinary_loop(apir.compile(model, apir.Mesh(**{axis: RANKS}), **options))


def with_ddp(model: LanguageModel, bucket_mb: int) -> Step:
    wrapped = DistributedDataParallel(
        model, bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True, static_graph=True, forward_sync_buffers=False
    )
    return own_rows(wrapped)


def with_fsdp2(model: LanguageModel, wraps_ends: bool) -> Step:
    """A group for each layer. Without groups of their own, the embedding and the head stay gathered all step."""
    mesh = init_device_mesh(model.head.weight.device.type, (RANKS,))
    for part in (*model.layers, *((model.embed, model.head) if wraps_ends else ()), model):
        fully_shard(part, mesh=mesh)
    return own_rows(model)


def with_dtensor(model: LanguageModel, split_embedding: bool, split_loss: bool, is_compiled: bool) -> Step:
    words = next(module for module in model.embed.modules() if isinstance(module, nn.Embedding))
    megatron.parallelize(model, words, model.head, split_embedding, split_loss)
    if is_compiled:
        # Backward fails if compiled code is given the result of a collective that is still under way.
        for module in [words] * split_embedding + [model.head] * (not split_loss):
            module.register_forward_hook(lambda _module, _inputs, output: output.clone())
    # One fused update cannot mix DTensors with plain tensors.
    split = [parameter for parameter in model.parameters() if isinstance(parameter, DTensor)]
    plain = [parameter for parameter in model.parameters() if not isinstance(parameter, DTensor)]
    loop = ordinary_loop(model, make_optimizer(split, plain))

    def step(ids: Tensor, labels: Tensor) -> list[Tensor]:
        # PyTorch's cache on disk would give one rank the code that has another's part of the vocabulary.
        own_code = torch.compiler.config.patch(cache_key_tag=f"rank {dist.get_rank()}")  # type: ignore[attr-defined]
        with own_code, loss_parallel() if split_loss else contextlib.nullcontext():
            return loop(ids, labels)

    return step


def with_pipelining(model: LanguageModel, schedule_class: Any, ranks: Sequence[int]) -> Step:
    """`ranks` gives the rank of each stage."""
    own, device, shared = dist.get_rank(), model.head.weight.device, model.head.weight
    parts = {index: part for index, part in enumerate(_even_stages(model, ranks)) if ranks[index] == own}
    stages = [pipelining.PipelineStage(part, index, len(ranks), device) for index, part in parts.items()]
    loss, syncs_tied = model.loss, model.is_tied and ranks[0] != ranks[-1]
    optimizer = make_optimizer(nn.ModuleList(parts.values()).parameters())
    # Scaling the loss costs less than the schedule's scaling of each stage's gradients.
    schedule = schedule_class(
        stages if len(stages) > 1 else stages[0],
        MICROBATCHES,
        lambda logits, labels: loss(logits, labels) / MICROBATCHES,
        scale_grads=False,
    )
    tied = [shared] if syncs_tied else []

    def step(ids: Tensor, labels: Tensor) -> list[Tensor]:
        losses: list[Tensor] = []
        last = {"target": labels, "losses": losses} if ranks[-1] == own else {}
        schedule.step(*([ids] if ranks[0] == own else []), **last, return_outputs=False)
        for weight in tied:
            dist.all_reduce(weight.grad)
        optimizer.step()
        optimizer.zero_grad()
        return [each.detach() * MICROBATCHES for each in losses]

    return step


def _even_stages(model: LanguageModel, ranks: Sequence[int]) -> list[nn.Module]:
    """The cuts between layers that leave the least work to the busier rank, and then to the largest stage."""
    units = [model.embed, *model.layers, nn.Sequential(model.norm, model.head)]

    def cost(stages: list[list[nn.Module]]) -> tuple[int, int]:
        works = [sum(map(matrix_weights, stage)) for stage in stages]
        return max(sum(work for work, at in zip(works, ranks) if at == rank) for rank in ranks), max(works)

    cuts = itertools.combinations(range(1, len(units)), len(ranks) - 1)
    choices = ([units[start:end] for start, end in itertools.pairwise((0, *each, len(units)))] for each in cuts)
    return [nn.Sequential(*stage) for stage in min(choices, key=cost)]


def peers(axis: str, is_tied: bool, is_compiled: bool) -> dict[str, Trainer]:
    """The best settings depend on the machine and the model, so all of these are tried. For `pp`, 1F1B is first."""
    found: dict[str, Trainer] = {}
    if axis == "dp":
        found = {f"DistributedDataParallel, {mb} MB buckets": partial(with_ddp, bucket_mb=mb) for mb in (25, 5)}
    elif axis == "fsdp":
        found["fully_shard, layers"] = partial(with_fsdp2, wraps_ends=False)
        if not is_tied:
            found["fully_shard, layers, embedding and head"] = partial(with_fsdp2, wraps_ends=True)
    elif axis == "tp":
        plans = {"split embedding and loss": (True, True), "split embedding, gathered logits": (True, False)}
        plans |= {} if is_tied else {"whole embedding, split loss": (False, True)}
        for name, (embedding, loss) in plans.items():
            found[f"DTensor, {name}"] = partial(
                with_dtensor, split_embedding=embedding, split_loss=loss, is_compiled=is_compiled
            )
    else:
        schedules: dict[str, tuple[int, ...]] = {"1F1B": (0, 1), "Interleaved1F1B": (0, 1, 0, 1)}
        # These split backward in two, and a compiled layer would run the whole of it for each half.
        schedules |= {} if is_compiled else {"InterleavedZeroBubble": (0, 1, 0, 1), "ZBVZeroBubble": (0, 1, 1, 0)}
        for name, ranks in schedules.items():
            kind = getattr(pipelining, f"Schedule{name}")
            found[f"pipelining, {name}"] = partial(with_pipelining, schedule_class=kind, ranks=ranks)
    return {name: partial(_compiled, trainer) for name, trainer in found.items()} if is_compiled else found


def _compiled(trainer: Trainer, model: LanguageModel) -> Step:
    model.compile_by_parts()
    return trainer(model)
