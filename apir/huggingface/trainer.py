"""Hugging Face's `Trainer` on a mesh. It overrides private methods of that class, each of which has a test."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any
from unittest import mock

import torch
import torch.utils.serialization
import transformers
from accelerate.state import AcceleratorState, DistributedType  # type: ignore[import-untyped]
from torch import Tensor, nn

from apir.containers import map_tensors
from apir.driver.api import no_sync
from apir.driver.compiled import ADAPTED, CompiledForward
from apir.engine.context import Job
from apir.engine.failures import failing_together
from apir.errors import Error
from apir.tensor import ShardedTensor, full
from apir.tune.job.settings import TrialOrder, current_order

_OTHER_PARALLELISM = ("deepspeed", "fsdp", "parallelism_config", "torch_compile", "auto_find_batch_size")
_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Trainer(transformers.Trainer):
    """Every rank runs the loop of one device, with the same global batches, and rank 0 logs and writes the files."""

    def __init__(self, model: Any = None, args: Any = None, *others: Any, mesh: Any = None, **options: Any) -> None:
        """`mesh` is that of `apir.compile`. A model that is compiled already keeps its mesh and options."""
        args = transformers.TrainingArguments() if args is None else args
        for name in (name for name in _OTHER_PARALLELISM if getattr(args, name, None)):
            raise Error(f"apir.huggingface.Trainer cannot follow the argument {name}; use the mesh and apir.compile")
        self._mesh, self._device = mesh, args.device
        self._resumed_state: dict[str, Any] | None = None
        if (order := current_order()) is not None:
            _leave_no_trace(args, order)
        _as_on_one_device(args, Job(mesh, {}).mesh.rank)
        super().__init__(None if model is None else self._compiled(model), args, *others, **options)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        return self._compiled(super().call_model_init(trial))

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        with failing_together(self._job.world):
            return super().train(resume_from_checkpoint if current_order() is None else None, *args, **kwargs)

    def training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if self.accelerator.sync_gradients else no_sync(model):
            loss = full(super().training_step(model, *args, **kwargs))
        if self._resumed_state is not None:
            assert self.optimizer is not None
            state, self._resumed_state = self._resumed_state, None
            _load_in_shards(self.optimizer, state)
        return loss

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """With a cast for evaluation, Trainer would also move the model."""
        for name, dtype in _HALVES.items():
            if getattr(self.args, f"{name}_full_eval") and not self.is_in_train:
                self._forward.model.to(dtype)
        with mock.patch.multiple(self.args, bf16_full_eval=False, fp16_full_eval=False):
            return super().evaluation_loop(*args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        return full(super().prediction_step(*args, **kwargs))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if current_order() is None:
            super().save_model(output_dir, _internal_call)
        self._job.world.handshake("Trainer.save_model")

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Its first call moves each rank's shards alone."""

    def _wrap_model(self, *args: Any, **kwargs: Any) -> Any:
        """Accelerate's mixed precision would hide the compiled `forward`, and read all outputs. So it goes inside."""
        forward, precision = self._forward, self.accelerator.mixed_precision
        if precision not in ("no", *_HALVES):
            raise Error(f"apir.huggingface.Trainer cannot follow the mixed precision {precision}; use bf16 or fp16")
        own = forward.__wrapped__
        if self.accelerator.native_amp and getattr(own, "func", None) is not _in_mixed_precision:
            mixed = partial(_in_mixed_precision, own, self._device.type, _HALVES[precision])
            forward.own_forward = update_wrapper(mixed, own, updated=())
            forward.forget_programs()
        return super()._wrap_model(*args, **kwargs)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._leave_meta_device()
        super()._load_from_checkpoint(*args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """The optimizer's state stays in its file until the first call has placed the parameters."""
        keep = partial(setattr, self, "_resumed_state")
        with (
            torch.utils.serialization.config.patch("load.mmap", True),  # type: ignore[attr-defined]
            mock.patch.object(self.optimizer, "load_state_dict", keep),
        ):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        self._leave_meta_device()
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
        # Accelerate then neither moves nor wraps it.
        vars(model)["_is_accelerate_prepared"] = True
        forward = self._forward
        if forward.strategy.device is None:
            forward.strategy = dataclasses.replace(forward.strategy, device=self._device)
            if forward.auto is not None and (request := forward.auto.request) is not None:
                request.strategy = dataclasses.replace(request.strategy, device=self._device)
        return model

    @property
    def _forward(self) -> CompiledForward:
        return self._job.wrapped(self._job.models[0]).forward

    def _leave_meta_device(self) -> None:
        self._forward.placing.give_values({}, *self._forward.home())


def _in_mixed_precision(
    forward: Callable[..., Any], device_type: str, dtype: torch.dtype, /, *args: Any, **kwargs: Any
) -> Any:
    with torch.autocast(device_type, dtype):
        output = forward(*args, **kwargs)
    return map_tensors(lambda x: x.float() if x.dtype in (torch.bfloat16, torch.float16) else x, output)


def _load_in_shards(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """`load_state_dict` alone would move all of the state to the device, or keep using the file's memory."""
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    for number, parameter in zip(numbers, (each for group in optimizer.param_groups for each in group["params"])):
        state = saved["state"].get(number, {})
        for name, value in [(name, value) for name, value in state.items() if isinstance(value, Tensor)]:
            if isinstance(parameter, ShardedTensor) and value.dim() and value.shape == parameter.shape:
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
            else:
                state[name] = value.clone()
    optimizer.load_state_dict(saved)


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
