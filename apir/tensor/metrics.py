"""torchmetrics adds up the states of all processes. That is wrong for a metric that has seen the global batch.

A metric that was given a sharded tensor has seen it. States that differ are of each rank's own samples. Equal states
may be either, so they are an error if adding them up would change the result.
"""

from __future__ import annotations

import copy
import gc
import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch

from apir.comm import World
from apir.comm.checksums import checksum
from apir.containers import tensors_in
from apir.errors import Error
from apir.tensor.sharded import ShardedTensor

_IS_GLOBAL = "_has_seen_global_batch"
_world: World | None = None


def count_samples_once(world: World) -> None:
    """From now on, for all metrics of the process. torchmetrics may be imported later, or never."""
    global _world
    if not world.is_embedded and world.mesh.size > 1:
        if _world is None:
            sys.meta_path.insert(0, _ImportWatcher())
        _world = world
        _patch_if_imported()


class _ImportWatcher:
    """It finds nothing. The package imports many modules after that of the base class."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if name.startswith("torchmetrics."):
            _patch_if_imported()


def _patch_if_imported() -> None:
    if kind := getattr(sys.modules.get("torchmetrics.metric"), "Metric", None):
        _patch(kind)


@cache
def _patch(kind: Any) -> None:
    wrap_update, own_sync = kind._wrap_update, kind.sync

    @wraps(own_sync)
    def sync(
        metric: Any,
        dist_sync_fn: Any = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Any = None,
    ) -> None:
        # Whoever says how to sync, or among whom, has each rank's own samples.
        is_default = not (dist_sync_fn or process_group or metric.process_group or metric._is_synced)
        is_available = distributed_available or metric.distributed_available_fn
        if should_sync and is_default and is_available and is_available():
            should_sync = _has_own_samples(metric, own_sync)
        own_sync(metric, dist_sync_fn, process_group, should_sync, distributed_available)

    kind.sync, kind._wrap_update = sync, lambda metric, update: _noting(metric, wrap_update(metric, update))
    for metric in [each for each in gc.get_objects() if kind in type(each).__mro__ and "update" in vars(each)]:
        metric.update = _noting(metric, metric.update)


def _noting(metric: Any, update: Callable[..., None]) -> Callable[..., None]:
    @wraps(update)
    def noting(*args: Any, **kwargs: Any) -> None:
        is_global = any(isinstance(each, ShardedTensor) for each in tensors_in((args, kwargs)))
        if is_global or not metric.update_called:
            vars(metric)[_IS_GLOBAL] = is_global
        update(*args, **kwargs)

    return noting


def _has_own_samples(metric: Any, sync: Callable[..., None]) -> bool:
    if vars(metric).get(_IS_GLOBAL):
        return False
    assert _world is not None
    name, states = type(metric).__name__, tensors_in(metric.metric_state)
    if len(set(_world.gather_objects(checksum(states), f"{name}.compute"))) > 1:
        return True
    alone, added = copy.copy(metric), copy.copy(metric)
    sync(added, distributed_available=lambda: True)
    results = [type(metric).compute(each) for each in (alone, added)]
    try:
        torch.testing.assert_close(*results, rtol=1e-4, atol=0, equal_nan=True)
    except (AssertionError, TypeError):
        raise Error(
            f"every process has the same state of {name}, and torchmetrics would add them up. If each has seen the "
            f"global batch, as in a compiled model's outputs, make it with {name}(sync_on_compute=False). If each has "
            "seen samples of its own, make it with process_group=torch.distributed.group.WORLD"
        ) from None
    return False
