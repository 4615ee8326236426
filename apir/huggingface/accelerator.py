"""Accelerate's `Accelerator` on a mesh."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import accelerate  # type: ignore[import-untyped]
import safetensors.torch
import torch
from accelerate.state import AcceleratorState, DistributedType, PartialState, do_nothing  # type: ignore[import-untyped]
from torch import nn

from apir.accelerators import own_device
from apir.driver.api import no_sync
from apir.driver.compiled import compiled_forward
from apir.driver.publishing import give_values
from apir.engine.adapters import (
    Ranks,
    compile_on,
    gathered,
    identity_of,
    in_shards,
    keep_metrics_local,
    move_in_shards,
    set_autocast,
)
from apir.engine.context import Job
from apir.errors import Error
from apir.huggingface.broadcasts import broadcast_among
from apir.launchers import local_rank
from apir.overrides import overridden
from apir.runtime.torch_internals import without_torch_compile_wrapper
from apir.tensor import full
from apir.tune.job.settings import current_order

HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_OTHER_PARALLELISM = ("deepspeed_plugin", "deepspeed_plugins", "fsdp_plugin", "megatron_lm_plugin", "torch_tp_plugin")
_OTHER_KINDS = ("DEEPSPEED", "FSDP", "MEGATRON_LM", "PARALLELISM_CONFIG")


class Accelerator(accelerate.Accelerator):
    """Every rank runs the loop of one device, with the same global batches, and rank 0 logs and writes the files."""

    def __init__(self, *args: Any, mesh: Any = None, **options: Any) -> None:
        """`mesh` is that of `apir.compile`. A model that is compiled already keeps its mesh and options."""
        _refuse_other_parallelism(options)
        super().__init__(*args, **options)
        if self.mixed_precision not in ("no", *HALVES):
            raise Error(f"apir cannot follow the mixed precision {self.mixed_precision}; use bf16 or fp16")
        timeout = getattr(self.init_handler, "timeout", None)
        self._mesh = mesh
        self._ranks = ranks = Ranks.of(mesh, own_device(self.device), timeout and timeout.total_seconds())
        # For one process, the state's own methods would wait for nobody, and run a function on every rank.
        methods: dict[str, Any] = {"wait_for_everyone": ranks.barrier}
        methods |= dict.fromkeys(("on_process", "on_main_process", "on_last_process"), partial(_on, "process_index"))
        methods |= dict.fromkeys(("on_local_process", "on_local_main_process"), partial(_on, "local_process_index"))
        as_on_one_device(PartialState(), ranks, device=ranks.device, **methods)
        if not ranks.world.is_embedded:
            keep_metrics_local()
        ranks.barrier()

    @property
    def dispatch_batches(self) -> bool:
        """Otherwise rank 0 alone would load an iterable dataset."""
        return False

    def prepare_model(self, model: nn.Module, device_placement: bool | None = None, *args: Any, **kwargs: Any) -> Any:
        if next(model.parameters(), None) is not None:
            moves = self.device_placement if device_placement is None else device_placement
            move_in_shards(compile_on(Job(self._mesh, {}), model, self.device if moves else None))
            if self.native_amp and getattr(self.autocast_handler, "enabled", True):
                set_autocast(model, self.device.type, HALVES[self.mixed_precision])
            # Accelerate then neither moves nor wraps it.
            vars(model)["_is_accelerate_prepared"] = True
            self.wait_for_everyone()
        return super().prepare_model(model, device_placement, *args, **kwargs)

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        """Its state follows the parameters' shards."""
        prepared = super().prepare_optimizer(optimizer, device_placement=False)
        if prepared is not optimizer:
            optimizer.register_load_state_dict_pre_hook(in_shards)
            if optimizer.state:
                optimizer.load_state_dict(optimizer.state_dict())
        return prepared

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        self.wait_for_everyone()
        return super().prepare_data_loader(*args, **kwargs)

    def unwrap_model(self, model: nn.Module, keep_fp32_wrapper: bool = True, *args: Any, **kwargs: Any) -> Any:
        """It stays on the mesh."""
        if not keep_fp32_wrapper and compiled_forward(without_torch_compile_wrapper(model)) is not None:
            set_autocast(model, self.device.type, None)
        return super().unwrap_model(model, keep_fp32_wrapper, *args, **kwargs)

    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        syncs_anyway = self.gradient_state.plugin_kwargs.get("sync_each_batch")
        return contextlib.nullcontext() if syncs_anyway else no_sync(model)

    def check_trigger(self) -> bool:
        return any(self._ranks.votes(super().check_trigger()))

    def gather(self, tensor: Any) -> Any:
        return super().gather(full(tensor))

    def gather_for_metrics(self, input_data: Any, *args: Any, **kwargs: Any) -> Any:
        return super().gather_for_metrics(full(input_data), *args, **kwargs)

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return super().reduce(full(tensor), *args, **kwargs)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """Full tensors on the CPU, on every rank."""
        give_values(model)
        return gathered(super().get_state_dict(model, unwrap), rank=None)

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        """If `obj` holds sharded tensors, every rank calls it."""
        self._save(obj, f, self.project_configuration.save_on_each_node, safe_serialization)

    def save_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        if current_order() is not None:
            return
        give_values(model)
        state = self._for_writers(super().get_state_dict(model))
        with mock.patch.object(self, "get_state_dict", lambda _: state):
            super().save_model(model, *args, **kwargs)
        self.wait_for_everyone()

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """One file's tensors are gathered at a time, and only where they are written. A search's trial writes none."""
        if current_order() is not None:
            return None
        for model in self._models:
            give_values(model)
        with (
            mock.patch.object(self, "get_state_dict", super().get_state_dict),
            overridden(accelerate.checkpointing, "save", self._save),
        ):
            folder = super().save_state(*args, **kwargs)
        self.wait_for_everyone()
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        for model in self._models:
            give_values(model)
        with overridden(accelerate.checkpointing, "load_model", _load_model):
            super().load_state(*args, **kwargs)
        # These are in a file for each rank, and fewer ranks may have saved.
        self.step: int = self._ranks.broadcast(self.step)
        self.wait_for_everyone()

    def _save(self, obj: Any, f: Any, save_on_each_node: bool = False, safe_serialization: bool = False) -> None:
        if current_order() is None:
            accelerate.utils.save(self._for_writers(obj), f, save_on_each_node, safe_serialization)

    def _for_writers(self, state: Any) -> Any:
        return gathered(state, None if self.project_configuration.save_on_each_node else 0)


def as_on_one_device(state: Any, ranks: Ranks, **others: Any) -> None:
    """Accelerate keeps one `PartialState` for the process. The rank stays in it, to decide who logs and saves."""
    alone = {"distributed_type": DistributedType.NO, "num_processes": 1, "backend": None}
    alone |= {"process_index": ranks.mesh.rank, "local_process_index": local_rank(), **others}
    vars(state).update(alone)
    if AcceleratorState._shared_state:
        AcceleratorState._shared_state.update(alone)
    broadcast_among(ranks)


def _refuse_other_parallelism(options: dict[str, Any]) -> None:
    given = [name for name in (*_OTHER_PARALLELISM, "parallelism_config") if options.get(name) is not None]
    variables = (f"ACCELERATE_USE_{kind}" for kind in _OTHER_KINDS)
    for name in (*given, *(name for name in variables if os.environ.get(name, "").lower() == "true")):
        raise Error(f"apir.huggingface.Accelerator cannot follow {name}; use the mesh and apir.compile")


def _on(attribute: str, function: Callable[..., Any], index: int = 0) -> Callable[..., Any]:
    return function if getattr(PartialState(), attribute) == index else do_nothing


def _load_model(model: nn.Module, path: Any, strict: bool = True, device: str = "cpu") -> None:
    """The file has one name of each tied weight. safetensors would look for the others by their addresses."""
    state, own = safetensors.torch.load_file(path), model.state_dict()
    stored = {identity_of(own[name]): value for name, value in state.items() if name in own}
    tied = {name: stored[key] for name, value in own.items() if (key := identity_of(value)) in stored}
    model.load_state_dict(tied | state, strict=strict)
