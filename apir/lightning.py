"""A strategy for Lightning's `Trainer` and for `Fabric`."""

from __future__ import annotations

import contextlib
import copy
from typing import Any

import torch
from torch import nn

from apir.accelerators import own_device
from apir.driver.api import no_sync
from apir.driver.compiled import compiled_forward
from apir.driver.publishing import give_values
from apir.engine.adapters import (
    Ranks,
    compile_on,
    gathered,
    in_shards,
    keep_metrics_local,
    move_in_shards,
)
from apir.engine.context import Job
from apir.errors import Error
from apir.ir.mesh import Mesh
from apir.launchers import local_rank
from apir.tensor import full
from apir.tune.job.settings import current_order

try:
    from lightning import fabric, pytorch
    from lightning.fabric.strategies.strategy import _BackwardSyncControl
    from lightning.fabric.utilities.data import _auto_add_worker_init_fn
    from lightning.fabric.utilities.rank_zero import rank_zero_only
    from lightning.fabric.utilities.seed import pl_worker_init_function
    from lightning_utilities import apply_to_collection
    from torchmetrics import Metric
except ImportError as error:
    raise Error("apir.lightning needs lightning: pip install 'apir[lightning]'") from error

__all__ = ["Strategy"]

_OfTrainer = pytorch.strategies.ParallelStrategy
# Of Fabric's strategies, only this one has both `no_backward_sync` and no need of `launch`.
_OfFabric = fabric.strategies.DataParallelStrategy


class _NoSync(_BackwardSyncControl):
    def no_backward_sync(self, module: nn.Module, enabled: bool) -> contextlib.AbstractContextManager[None]:
        return no_sync(module) if enabled else contextlib.nullcontext()


class _ByOwner:
    """A method that the two bases define in different ways. It is that of the one whose loop has the strategy."""

    def __set_name__(self, kind: type, name: str) -> None:
        self._name = name

    def __get__(self, strategy: Strategy | None, kind: type) -> Any:
        return self if strategy is None else getattr(strategy._base, self._name).__get__(strategy)


class Strategy(_OfTrainer, _OfFabric):  # type: ignore[misc]
    """Every rank runs the loop of one device, with the same global batches, and rank 0 logs and writes the files."""

    strategy_name = "apir"
    backward: Any = _ByOwner()
    load_checkpoint: Any = _ByOwner()
    optimizer_step: Any = _ByOwner()
    tensor_init_context: Any = _ByOwner()

    def __init__(self, mesh: Any = None, **options: Any) -> None:
        """They are those of `apir.compile`. With neither, a model that is compiled already keeps its own."""
        _OfTrainer.__init__(self)
        _OfFabric.__init__(self)
        self._mesh, self._options, self._backward_sync_control = mesh, options, _NoSync()
        self._timeout = options.get("timeout")
        vars(rank_zero_only)["rank"] = self.global_rank

    # The ranks.

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices
        return self.parallel_devices[0]

    @property
    def global_rank(self) -> int:
        return Mesh().rank

    @property
    def local_rank(self) -> int:
        return local_rank()

    @property
    def world_size(self) -> int:
        """Scripts multiply their batch size by it, and divide their data."""
        return 1

    @property
    def distributed_sampler_kwargs(self) -> Any:
        return None

    @property
    def _ranks(self) -> Ranks:
        return Ranks.of(self._mesh, self.root_device, self._timeout)

    @property
    def _base(self) -> Any:
        return _OfTrainer if isinstance(self.accelerator, pytorch.accelerators.Accelerator) else _OfFabric

    def _configure_launcher(self) -> None:
        """The launcher has started the processes. Of the devices that Lightning has found, each takes its own."""
        devices = self.parallel_devices
        assert devices
        own = devices[self.local_rank] if self.local_rank < len(devices) else devices[0].type
        self.parallel_devices = [own_device(self._options.get("device") or own)]
        if not self._ranks.world.is_embedded:
            keep_metrics_local()
        self.barrier()

    def barrier(self, name: str | None = None) -> None:
        self._ranks.barrier()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self._ranks.broadcast(obj, src)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return (min if all else max)(self._ranks.votes(decision))

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """As on one device, where a tensor covers the whole batch already."""
        return full(tensor)

    all_reduce: Any = reduce
    all_gather: Any = reduce

    # Models, optimizers and data.

    def setup_module(self, module: nn.Module) -> Any:
        if next(module.parameters(), None) is None or isinstance(module, Metric):
            return module.to(self.root_device)
        move_in_shards(compile_on(Job(self._mesh, self._options), module, self.root_device))
        for metric in (each for each in module.modules() if isinstance(each, Metric)):
            metric.to(self.root_device)
        self.barrier()
        return module

    _setup_model: Any = setup_module
    module_to_device: Any = setup_module

    def model_to_device(self) -> None:
        """`_setup_model` follows, and moves only the shards."""

    def setup_optimizer(self, optimizer: Any) -> Any:
        optimizer.register_load_state_dict_pre_hook(in_shards)
        return optimizer

    def setup_optimizers(self, trainer: pytorch.Trainer) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            self.setup_optimizer(optimizer)

    def process_dataloader(self, dataloader: Any) -> Any:
        """With `seed_everything(workers=True)`, its workers would be seeded by the rank."""
        seeding = getattr(dataloader, "worker_init_fn", None)
        if getattr(seeding, "func", None) is pl_worker_init_function:
            dataloader.worker_init_fn = None
        _auto_add_worker_init_fn(dataloader, rank=0)
        self.barrier()
        return dataloader

    def block_backward_sync(self) -> Any:
        assert self.model is not None
        return no_sync(self.model)

    def pre_backward(self, closure_loss: torch.Tensor) -> None:
        assert self.model is not None
        if (forward := compiled_forward(self.model)) is not None and forward.is_undecided:
            raise Error('"auto" plans for a call of forward, and training_step makes none; give the Strategy a Mesh')

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return full(super().validation_step(*args, **kwargs))

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return full(super().test_step(*args, **kwargs))

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return full(super().predict_step(*args, **kwargs))

    def teardown(self) -> None:
        """The model stays on the mesh."""
        for part in (self.precision_plugin, self.precision, self.accelerator, self.checkpoint_io):
            assert part is not None
            part.teardown()

    # Checkpoints are Lightning's own, with full tensors. A search's trial leaves them alone.

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        (self._save_for_trainer if self._base is _OfTrainer else self._save_for_fabric)(*args, **kwargs)

    def _save_for_trainer(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if current_order() is not None:
            return
        if (name := pytorch.LightningModule.CHECKPOINT_HYPER_PARAMS_KEY) in checkpoint:
            checkpoint = checkpoint | {name: apply_to_collection(checkpoint[name], nn.Module, _full_copy)}
        _OfTrainer.save_checkpoint(self, gathered(checkpoint), filepath, storage_options)

    def _save_for_fabric(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        self._save_for_trainer(self._convert_stateful_objects_in_state(state, filter or {}), path, storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        if current_order() is None:
            super().remove_checkpoint(filepath)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        return self.get_module_state_dict(self.lightning_module)

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        give_values(module)
        return module.state_dict()

    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        """The Trainer loads before it sets the model up."""
        assert self.lightning_module is not None
        self.load_module_state_dict(self.setup_module(self.lightning_module), checkpoint["state_dict"], strict)

    def load_module_state_dict(self, module: nn.Module, state_dict: dict[str, Any], strict: bool = True) -> None:
        give_values(module)
        module.load_state_dict(state_dict, strict=strict)


def _full_copy(module: nn.Module) -> nn.Module | None:
    """On rank 0, of a module that `save_hyperparameters` has kept. That rank alone could not pickle its shards."""
    own = list(module.parameters())
    if (values := gathered(own)) is None:
        return None
    return copy.deepcopy(
        module, {id(each): nn.Parameter(value, each.requires_grad) for each, value in zip(own, values)}
    )
