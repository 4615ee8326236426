"""Megatron's tensor-parallel plan, written by hand for DTensor: two all-reduces per layer forward, and two backward."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)

_BY_COLUMNS = ("query", "key", "value", "gate", "up", "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
_BY_COLUMNS_IN_GPT2 = ("c_attn", "c_fc")
_BY_ROWS = ("out", "down", "o_proj", "down_proj", "c_proj")


def parallelize(model: nn.Module, words: nn.Module, head: Any, split_embedding: bool, split_logits: bool) -> None:
    """`words` is the embedding of tokens. A head that is tied to it needs `split_embedding`."""
    _replace_conv1d(model)
    is_tied = head.weight is words.weight
    plan: dict[str, ParallelStyle] = {}
    for path, module in model.named_modules():
        name = path.rpartition(".")[2]
        if name in (*_BY_COLUMNS, *_BY_COLUMNS_IN_GPT2):
            plan[path] = ColwiseParallel()
        elif name in _BY_ROWS:
            plan[path] = RowwiseParallel()
        elif module is head:
            layout = Shard(-1) if split_logits else Replicate()
            plan[path] = ColwiseParallel(output_layouts=layout, use_local_output=not split_logits)
        elif module is words and split_embedding:
            plan[path] = RowwiseParallel(input_layouts=Replicate())
        elif hasattr(module, "query") or hasattr(module, "gate"):
            # Without this, each projection of a shared input would all-reduce its own part of that input's gradient.
            plan[path] = PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Replicate())
    parallelize_module(model, init_device_mesh(head.weight.device.type, (dist.get_world_size(),)), plan)
    if is_tied:
        head.weight = words.weight


def _replace_conv1d(model: nn.Module) -> None:
    """DTensor's styles know only `nn.Linear`, and give each rank one stretch of the fused q, k and v."""
    ranks = dist.get_world_size()
    for module in list[Any](model.modules()):
        for name, old in list(module.named_children()):
            if type(old).__name__ != "Conv1D":
                continue
            weight, bias = old.weight.detach().t(), old.bias.detach()
            if name == "c_attn":
                weight, bias = (_by_rank(each, ranks) for each in (weight, bias))
                module.split_size //= ranks
            new = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
            new.weight, new.bias = nn.Parameter(weight.contiguous()), nn.Parameter(bias)
            setattr(module, name, new)


def _by_rank(fused: torch.Tensor, ranks: int) -> torch.Tensor:
    return fused.unflatten(0, (3, ranks, -1)).transpose(0, 1).flatten(0, 2)
