"""Hugging Face's `Trainer` on a mesh. It overrides private methods of that class, each of which has a test."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any
from unittest import mock
from weakref import WeakSet

import accelerate  # type: ignore[import-untyped]
import torch
import torch.utils.serialization
import transformers
from accelerate.state import AcceleratorState, DistributedType  # type: ignore[import-untyped]
from torch import Tensor, nn

from apir.comm import World
from apir.containers import map_tensors
from apir.driver.api import no_sync
from apir.driver.compiled import ADAPTED, CompiledForward, compiled_forward
from apir.engine.context import Job
from apir.engine.failures import failing_together
from apir.errors import Error
from apir.huggingface.fused_head import replace_fused_heads
from apir.huggingface.generation_batch import derive_generation_batch
from apir.rng import get_global_states, set_global_states
from apir.tensor import ShardedTensor, full
from apir.tune.job.settings import TrialOrder, current_order

_OTHER_PARALLELISM = (
    *("deepspeed", "fsdp", "parallelism_config", "torch_compile", "auto_find_batch_size"),
    *("use_vllm", "use_transformers_continuous_batching"),
)
_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Trainer(transformers.Trainer):
    """Every rank runs the loop of one device, with the same global batches, and rank 0 logs and writes the files."""

    def __init__(self, *args: Any, mesh: Any = None, **kwargs: Any) -> None:
        """`mesh` is that of `apir.compile`. A model that is compiled already keeps its mesh and options.

        The model is compiled last, since a subclass may load it, wrap it and replace its `forward`.
        """
        self._mesh = mesh
        self._adapted: WeakSet[CompiledForward] = WeakSet()
        self._resumed_state: dict[str, Any] | None = None
        given = [*args, *kwargs.values()]
        for each in given:
            if isinstance(each, transformers.TrainingArguments):
                _refuse_other_parallelism(each)
                derive_generation_batch(each)
        self._set_aside = {each: _take_off(each) for each in given if isinstance(each, nn.Module)}
        try:
            super().__init__(*args, **kwargs)
            self._compile(self.model)
        finally:
            for model in list(self._set_aside):
                self._put_back(model)
        # A subclass may have seeded each process differently.
        states = self._world.gather_objects(get_global_states(self.args.device), "seeding the Trainer")
        set_global_states(states[0], self.args.device)

    def create_accelerator_and_postprocess(self) -> None:
        """Until now a subclass has seen all processes, which take turns at preparing the data."""
        if (order := current_order()) is not None:
            _leave_no_trace(self.args, order)
        _as_on_one_device(self.args, Job(self._mesh, {}).mesh.rank)
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = _Accelerator
        self.accelerator.prepare_model = self._prepare_model

    def call_model_init(self, trial: Any = None) -> nn.Module:
        return self._compile(super().call_model_init(trial))

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        with failing_together(self._world):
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
        self._world.handshake("Trainer.save_model")

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Its first call moves each rank's shards alone."""

    def _prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        """Accelerate's mixed precision would hide the compiled `forward`, and read all outputs. So it goes inside."""
        forward, precision = _forward_of(self._compile(model)), self.accelerator.mixed_precision
        if precision not in ("no", *_HALVES):
            raise Error(f"apir.huggingface.Trainer cannot follow the mixed precision {precision}; use bf16 or fp16")
        own = forward.__wrapped__
        if self.accelerator.native_amp and getattr(own, "func", None) is not _in_mixed_precision:
            mixed = partial(_in_mixed_precision, own, self.args.device.type, _HALVES[precision])
            forward.own_forward = update_wrapper(mixed, own, updated=())
            forward.forget_programs()
        return _Accelerator.prepare_model(self.accelerator, model)

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        """trl has the main process write them for the others, to a folder that may be its own. So each writes them."""
        self._compile(self.model)
        with mock.patch.dict(vars(self.args.distributed_state), process_index=0):
            return super()._precompute_ref_logps(*args, **kwargs)  # type: ignore[misc]

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Tensor:
        """trl's reward functions need not give the same on every rank, as a judge or a timed test does not."""
        rewards = full(super()._calculate_rewards(*args, **kwargs))  # type: ignore[misc]
        self._world.broadcast([rewards], "the Trainer's rewards")
        return rewards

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
        named = self.model.state_dict(keep_vars=True) if state_dict is None else state_dict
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
        self._world.handshake("a checkpoint of the Trainer")

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """Its workers would be seeded by the rank."""
        with mock.patch.dict(vars(self.args.distributed_state), process_index=0):
            return super()._get_dataloader(*args, **kwargs)

    def _gathered(self, state: Any) -> Any:
        return full(state, rank=None if self.args.save_on_each_node else 0, device="cpu")

    def _compile(self, model: nn.Module) -> nn.Module:
        """Any other model, such as a reference, goes on the mesh of the one that is trained."""
        if compiled_forward(model) in self._adapted:
            return model
        if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
            raise Error(
                "the model is spread over several devices; load it with device_map=None, and the mesh does that"
            )
        replace_fused_heads(model)
        _hook_embeddings_once(model)
        self._put_back(model)
        mesh, options = self._mesh, {}
        if compiled_forward(model) is None:
            inner = [self._set_aside.pop(each) for each in model.modules() if self._set_aside.get(each)]
            if inner and mesh is None:
                mesh, options = inner[0].mesh, {"strategy": inner[0].strategy}
            elif self.model is not None and model is not self.model and self.model_init is None:
                mesh = _forward_of(self._compile(self.model)).mesh
        ADAPTED.add(Job(mesh, options).wrap_model(model))
        # Accelerate then neither moves nor wraps it.
        vars(model)["_is_accelerate_prepared"] = True
        forward, device = _forward_of(model), self.args.device
        self._adapted.add(forward)
        if forward.strategy.device is None:
            forward.strategy = dataclasses.replace(forward.strategy, device=device)
            if forward.auto is not None and (request := forward.auto.request) is not None:
                request.strategy = dataclasses.replace(request.strategy, device=device)
        return model

    def _put_back(self, model: nn.Module) -> None:
        if (forward := self._set_aside.pop(model, None)) is not None:
            if (own := vars(model).get("forward")) is not forward.own_forward:
                forward.own_forward = own
                forward.forget_programs()
            model.forward = forward

    @property
    def _forward(self) -> CompiledForward:
        return _forward_of(self.model)

    @property
    def _world(self) -> World:
        return self._forward.home()[0]

    def _leave_meta_device(self) -> None:
        self._forward.placing.give_values({}, *self._forward.home())


class _Accelerator(accelerate.Accelerator):
    @property
    def process_index(self) -> int:
        """Whoever takes this process's part of a batch gets all of it. `is_main_process` still holds on one rank."""
        return 0


def _forward_of(model: nn.Module) -> CompiledForward:
    if (forward := compiled_forward(model)) is None:
        raise Error(f"the Trainer's {type(model).__name__} is not compiled any more; make a new Trainer")
    return forward


def _take_off(model: nn.Module) -> CompiledForward | None:
    if (forward := compiled_forward(model)) is not None:
        del model.forward
        if forward.own_forward is not None:
            model.forward = forward.own_forward
    return forward


def _hook_embeddings_once(model: nn.Module) -> None:
    """transformers adds the same hook whenever checkpointing is switched on, which trl does at every step."""
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            vars(module).setdefault("enable_input_require_grads", partial(_require_input_gradients, module))


def _require_input_gradients(model: transformers.PreTrainedModel) -> None:
    if not getattr(model, "_require_grads_hooks", None):
        type(model).enable_input_require_grads(model)


def _refuse_other_parallelism(args: Any) -> None:
    for name in (name for name in _OTHER_PARALLELISM if getattr(args, name, None)):
        raise Error(f"apir.huggingface.Trainer cannot follow the argument {name}; use the mesh and apir.compile")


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
    if hasattr(args, "model_init_kwargs"):
        # trl would spread a reference model over all the GPUs that a lone process sees.
        args.model_init_kwargs = {"device_map": None} | (args.model_init_kwargs or {})
