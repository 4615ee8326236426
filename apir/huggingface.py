"""Hugging Face's `Trainer` on a mesh. It overrides private methods of that class, each of which has a test."""

from __future__ import annotations

import contextlib
import os
from typing import Any
from unittest import mock

from torch import nn

from apir.driver.api import no_sync
from apir.driver.compiled import ADAPTED
from apir.engine.context import Job
from apir.engine.failures import failing_together
from apir.errors import Error
from apir.tensor import full
from apir.tune.job.settings import TrialOrder, current_order

try:
    import transformers
    from accelerate.state import AcceleratorState, DistributedType  # type: ignore[import-untyped]
except ImportError as error:
    raise Error("apir.huggingface needs transformers and accelerate: pip install 'apir[huggingface]'") from error

__all__ = ["Trainer"]

_OTHER_PARALLELISM = ("deepspeed", "fsdp", "parallelism_config", "torch_compile", "auto_find_batch_size")


class Trainer(transformers.Trainer):
    """Every rank runs the loop of one device, with the same global batches, and rank 0 logs and writes the files."""

    def __init__(self, model: Any = None, args: Any = None, *others: Any, mesh: Any = None, **options: Any) -> None:
        """`mesh` is that of `apir.compile`. A model that is compiled already keeps its mesh and options."""
        args = transformers.TrainingArguments() if args is None else args
        for name in (name for name in _OTHER_PARALLELISM if getattr(args, name, None)):
            raise Error(f"apir.huggingface.Trainer cannot follow the argument {name}; use the mesh and apir.compile")
        self._mesh = mesh
        if (order := current_order()) is not None:
            _leave_no_trace(args, order)
        _as_on_one_device(args, Job(mesh, {}).mesh.rank)
        super().__init__(None if model is None else self._compiled(model.to(args.device)), args, *others, **options)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        return self._compiled(super().call_model_init(trial).to(self.args.device))

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        with failing_together(self._job.world):
            return super().train(resume_from_checkpoint if current_order() is None else None, *args, **kwargs)

    def training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if self.accelerator.sync_gradients else no_sync(model):
            return full(super().training_step(model, *args, **kwargs))

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        return full(super().prediction_step(*args, **kwargs))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if current_order() is None:
            super().save_model(output_dir, _internal_call)
        self._job.world.handshake("Trainer.save_model")

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        named = self._job.models[0].state_dict(keep_vars=True) if state_dict is None else state_dict
        # Tied weights must stay one tensor, or the file would hold each of their names.
        distinct = {id(value): value.detach() if isinstance(value, nn.Parameter) else value for value in named.values()}
        gathered = self._gathered(distinct)
        if self.args.should_save:
            super()._save(output_dir, {name: gathered[id(value)] for name, value in named.items()})

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self.optimizer is not None
        gathered = self._gathered(self.optimizer.state_dict())
        with mock.patch.object(self.optimizer, "state_dict", lambda: gathered):
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if self.args.should_save:
            super()._save_rng_state(output_dir)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        self._job.world.handshake("a checkpoint of the Trainer")

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """Its workers would be seeded by the rank."""
        with mock.patch.dict(vars(self.args.distributed_state), process_index=0):
            return super()._get_dataloader(*args, **kwargs)

    def _gathered(self, state: Any) -> Any:
        return full(state, rank=None if self.args.save_on_each_node else 0, device="cpu")

    def _compiled(self, model: nn.Module) -> nn.Module:
        self._job = Job(self._mesh, {})
        ADAPTED.add(self._job.wrap_model(model))
        return model


def _leave_no_trace(args: Any, order: TrialOrder) -> None:
    """A search's trial writes no checkpoints and reports to no tracker. Its other files go to the trial's folder."""
    args.save_strategy, args.load_best_model_at_end = type(args.save_strategy)("no"), False
    args.report_to, args.push_to_hub, args.output_dir = [], False, os.path.join(order.folder, "trainer")


def _as_on_one_device(args: Any, rank: int) -> None:
    """Accelerate keeps one state for the process. The rank stays in it, to decide who logs and saves."""
    alone = {"distributed_type": DistributedType.NO, "num_processes": 1, "backend": None, "process_index": rank}
    alone["local_process_index"] = int(os.environ.get("LOCAL_RANK", rank))
    vars(args.distributed_state).update(alone)
    if AcceleratorState._shared_state:
        AcceleratorState._shared_state.update(alone)
    args._n_gpu, args.accelerator_config.dispatch_batches = min(args.n_gpu, 1), False
