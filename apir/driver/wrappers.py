"""Refusing the libraries that would split the batch, or write the files, a second time."""

from __future__ import annotations

from weakref import WeakSet

from torch import nn

from apir.errors import Error
from apir.ir.mesh import launched
from apir.runtime.torch_internals import is_inside_distributed_data_parallel

ADAPTED: WeakSet[nn.Module] = WeakSet()
"""The models of `apir.huggingface.Trainer`."""
_PREPARED = "_is_accelerate_prepared"
_FIX = (
    "In place of transformers.Trainer use the adapter apir.huggingface.Trainer(model, args, ..., mesh=mesh), and in "
    "place of an Accelerator a plain loop or apir.Engine"
)


def refuse_wrappers(model: nn.Module) -> None:
    if is_inside_distributed_data_parallel():
        raise Error(
            "a compiled model syncs its own gradients; drop DistributedDataParallel and use apir.Mesh(dp=...). "
            f"Hugging Face's Trainer and Accelerator add it by themselves. {_FIX}"
        )
    if vars(model).get(_PREPARED) and model not in ADAPTED and (launched() or (0, 1))[1] > 1:
        raise Error(
            "Hugging Face's Trainer or Accelerator has prepared this compiled model, and takes each process for a "
            f"whole replica of it. {_FIX}"
        )
