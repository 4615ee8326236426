"""Hugging Face's `Trainer` on a mesh. It overrides private methods of that class and of trl's, each with a test."""

from __future__ import annotations

import contextlib
import os
from functools import partial
from typing import Any
from unittest import mock
from weakref import WeakSet

import accelerate  # type: ignore[import-untyped]
import torch
import torch.utils.serialization
import transformers
from accelerate.utils import is_peft_model  # type: ignore[import-untyped]
from torch import Tensor, nn

from apir.accelerators import own_device
from apir.comm import World
from apir.driver.api import no_sync
from apir.driver.compiled import CompiledForward, compiled_forward
from apir.driver.publishing import give_values, save_pretrained
from apir.engine.adapters import Ranks, compile_on, gathered, in_shards, set_autocast
from apir.engine.context import Job
from apir.engine.failures import failing_together
from apir.errors import Error
from apir.huggingface.accelerator import HALVES, as_on_one_device
from apir.huggingface.fused_head import replace_fused_heads
from apir.huggingface.generation_batch import derive_generation_batch
from apir.tensor import full
from apir.tune.job.settings import TrialOrder, current_order

_REFUSED = (
    *("deepspeed", "fsdp", "parallelism_config", "torch_compile", "auto_find_batch_size"),
    *("use_vllm", "use_transformers_continuous_batching"),
)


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
        for arguments in (each for each in given if isinstance(each, transformers.TrainingArguments)):
            for name in (name for name in _REFUSED if getattr(arguments, name, None)):
                raise Error(
                    f"apir.huggingface.Trainer cannot follow the argument {name}; use the mesh and apir.compile"
                )
            derive_generation_batch(arguments)
        self._set_aside = {each: own for each in given if isinstance(each, nn.Module) and (own := _take_off(each))}
        try:
            super().__init__(*args, **kwargs)
            self._compile(self.model)
        finally:
            for model in list(self._set_aside):
                self._put_back(model)
        # It undoes any seeding by the rank.
        self._ranks.barrier()

    def create_accelerator_and_postprocess(self) -> None:
        """Until now a subclass has seen all processes, which take turns at preparing the data."""
        args: Any = self.args
        if (order := current_order()) is not None:
            _leave_no_trace(args, order)
        self._ranks = ranks = Ranks.of(self._mesh, own_device(args.device))
        as_on_one_device(args.distributed_state, ranks, wait_for_everyone=ranks.barrier)
        args._n_gpu, args.accelerator_config.dispatch_batches = min(args.n_gpu, 1), False
        if hasattr(args, "model_init_kwargs"):
            # trl would spread a reference model over all the GPUs that a lone process sees.
            args.model_init_kwargs = {"device_map": None} | (args.model_init_kwargs or {})
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = _Accelerator
        self.accelerator.prepare_model = self._prepare_model

    def call_model_init(self, trial: Any = None) -> nn.Module:
        return self._compile(super().call_model_init(trial)).model

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        with failing_together(self._world):
            return super().train(resume_from_checkpoint if current_order() is None else None, *args, **kwargs)

    def training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if self.accelerator.sync_gradients else no_sync(model):
            loss = full(super().training_step(model, *args, **kwargs))
        if self._resumed_state is not None:
            assert self.optimizer is not None
            state, self._resumed_state = self._resumed_state, None
            self.optimizer.load_state_dict(in_shards(self.optimizer, state))
        return loss

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """With a cast for evaluation, Trainer would also move the model."""
        for name, dtype in HALVES.items():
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

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        give_values(self._forward.model)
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
        """No rank holds all the weights, unless other code than `save_pretrained` is to write them."""
        give_values(model := self._forward.model)
        with contextlib.ExitStack() as stack:
            is_stock = super()._save.__code__ is transformers.Trainer._save.__code__ and not self.args.save_on_each_node
            if is_stock and (isinstance(model, transformers.PreTrainedModel) or is_peft_model(model)):
                save_pretrained(model, (output_dir or self.args.output_dir,), {"state_dict": state_dict}, self._world)
                stack.enter_context(mock.patch.dict(vars(model), save_pretrained=lambda *_, **__: None))
            else:
                state_dict = self._for_writers(model.state_dict() if state_dict is None else state_dict)
            # The arguments are pickled with this state, and must open without apir.
            stack.enter_context(mock.patch.dict(vars(self.args.distributed_state))).pop("wait_for_everyone", None)
            if self.args.should_save:
                super()._save(output_dir, state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self.optimizer is not None
        state = self._for_writers(self.optimizer.state_dict())
        with mock.patch.object(self.optimizer, "state_dict", lambda: state):
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if self.args.should_save:
            super()._save_rng_state(output_dir)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        self._world.handshake("a checkpoint of the Trainer")

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """Its workers would be seeded by the rank."""
        with self._as_main_process():
            return super()._get_dataloader(*args, **kwargs)

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        """trl has the main process write them for the others, to a folder that may be its own. So each writes them."""
        self._compile(self.model)
        with self._as_main_process():
            return super()._precompute_ref_logps(*args, **kwargs)  # type: ignore[misc]

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Tensor:
        """trl's reward functions need not give the same on every rank, as a judge or a timed test does not."""
        rewards = full(super()._calculate_rewards(*args, **kwargs))  # type: ignore[misc]
        self._world.broadcast([rewards], "the Trainer's rewards")
        return rewards

    def _prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        self._compile(model)
        if (precision := self.accelerator.mixed_precision) not in ("no", *HALVES):
            raise Error(f"apir.huggingface.Trainer cannot follow the mixed precision {precision}; use bf16 or fp16")
        if self.accelerator.native_amp:
            set_autocast(model, self.args.device.type, HALVES[precision])
        return _Accelerator.prepare_model(self.accelerator, model)

    def _compile(self, model: Any) -> CompiledForward:
        """Any other model, such as a reference, goes on the mesh of the one that is trained."""
        if (forward := compiled_forward(model)) is not None and forward in self._adapted:
            return forward
        if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
            raise Error("the model is spread over several devices; load it with device_map=None, and give a mesh")
        replace_fused_heads(model)
        _hook_embeddings_once(model)
        self._put_back(model)
        mesh, options = self._mesh, {}
        wrapped = [self._set_aside.pop(each) for each in model.modules() if each in self._set_aside]
        if wrapped and mesh is None:
            mesh, options = _mesh_of(wrapped[0]), {"strategy": wrapped[0].strategy}
        elif model is not self.model and self.model_init is None and compiled_forward(model) is None:
            mesh = _mesh_of(self._forward)
        self._adapted.add(forward := compile_on(Job(mesh, options), model, self.args.device))
        # Accelerate then neither moves nor wraps it.
        vars(model)["_is_accelerate_prepared"] = True
        return forward

    def _put_back(self, model: nn.Module) -> None:
        if (forward := self._set_aside.pop(model, None)) is not None:
            if (own := vars(model).get("forward")) is not forward.own_forward:
                forward.own_forward = own
                forward.forget_programs()
            model.forward = forward

    @property
    def _forward(self) -> CompiledForward:
        return self._compile(self.model)

    @property
    def _world(self) -> World:
        return self._forward.home()[0]

    def _for_writers(self, state: Any) -> Any:
        return gathered(state, None if self.args.save_on_each_node else 0)

    def _as_main_process(self) -> contextlib.AbstractContextManager[Any]:
        return mock.patch.dict(vars(self.args.distributed_state), process_index=0)


class _Accelerator(accelerate.Accelerator):
    @property
    def process_index(self) -> int:
        """Whoever takes this process's part of a batch gets all of it. `is_main_process` still holds on one rank."""
        return 0


def _take_off(model: nn.Module) -> CompiledForward | None:
    if (forward := compiled_forward(model)) is not None:
        del model.forward
        if forward.own_forward is not None:
            model.forward = forward.own_forward
    return forward


def _mesh_of(forward: CompiledForward) -> Any:
    if forward.is_undecided:
        raise Error('"auto" plans for one model, and this trainer has another or wraps it; give a Mesh')
    return forward.own_mesh if forward.override else forward.mesh


def _hook_embeddings_once(model: nn.Module) -> None:
    """transformers adds the same hook whenever checkpointing is switched on, which trl does at every step."""
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            vars(module).setdefault("enable_input_require_grads", partial(_require_input_gradients, module))


def _require_input_gradients(model: transformers.PreTrainedModel) -> None:
    if not getattr(model, "_require_grads_hooks", None):
        type(model).enable_input_require_grads(model)


def _leave_no_trace(args: Any, order: TrialOrder) -> None:
    """A search's trial writes no checkpoints and reports to no tracker. Its other files go to the trial's folder."""
    args.save_strategy, args.load_best_model_at_end = type(args.save_strategy)("no"), False
    args.report_to, args.push_to_hub, args.output_dir = [], False, os.path.join(order.folder, "trainer")
