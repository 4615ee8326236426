"""Moving the quantized layers of a twin into the model, in place of its own."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from apir.checkpoint import adapters
from apir.checkpoint.quantized import PackedLayers
from apir.checkpoint.ties import is_optimized
from apir.errors import Error
from apir.frontend.torch_internals import CALL_HOOKS, members_of

_BASE, _LAYOUT = "base_layer", "fan_in_fan_out"
"""The attributes of one of PEFT's layers that describe the layer inside it."""


@contextlib.contextmanager
def grafted(model: nn.Module, packed: PackedLayers, where: str) -> Iterator[None]:
    """If the body raises, the model has its old layers again."""
    base = adapters.base_of(model)
    # Adapters wrap a layer, so that several modules have its path. The outermost is first.
    places: dict[str | None, list[str]] = {}
    for path, _ in base.named_modules(remove_duplicate=False):
        places.setdefault(adapters.name_in_base(model, f"{path}."), []).append(path)
    paths = {path: places.get(f"{path}.", []) for path in packed.ordinary}
    layers = {path: packed.twin.get_submodule(path) for path in paths}
    for path, layer in layers.items():
        _check(base, paths[path], packed.ordinary[path], layer, f"{where} has a quantized {path}")
    old = {path: base.get_submodule(paths[path][-1]) for path in paths}
    if is_optimized(each for layer in old.values() for each in layer.parameters() if each.requires_grad):
        raise Error(f"{where} has quantized layers, which replace the model's. Load it before making the optimizer")
    if any(len(each) > 1 for each in paths.values()):
        adapters.adapt_like(packed.twin, model, where)

    with contextlib.ExitStack() as undoing:
        for path, layer in layers.items():
            _inherit(layer, old[path])
            parent, _, name = paths[path][-1].rpartition(".")
            _update(members_of(vars(base.get_submodule(parent)))[2], {name: layer}, undoing)
            if len(paths[path]) > 1:
                _convert_wrapper(base.get_submodule(paths[path][0]), packed.twin.get_submodule(path), undoing)
        # Other models may have been built from the same config.
        shared, config = base.config, copy.copy(base.config)
        for module in (each for each in model.modules() if vars(each).get("config") is shared):
            _update(vars(module), {"config": config}, undoing)
        for path, attributes, settings in packed.marks:
            for inner in map(base.get_submodule, places.get(f"{path}.", [])[-1:]):
                _update(vars(inner), attributes, undoing)
                _update(vars(inner.config), settings, undoing)
        yield
        undoing.pop_all()


def _check(base: nn.Module, paths: list[str], ordinary: nn.Module, quantized: nn.Module, what: str) -> None:
    """The model must have there what its config makes, or what an earlier load has left."""
    if not paths:
        raise Error(f"{what}, which the model lacks")
    if len(paths) > 2:
        raise Error(f"{what}, of which the model's adapters keep a copy to train")
    layer = base.get_submodule(paths[-1])
    shapes = [{name: each.shape for name, each in x.named_parameters()} for x in (layer, ordinary, quantized)]
    if (type(layer), shapes[0]) not in ((type(ordinary), shapes[1]), (type(quantized), shapes[2])):
        raise Error(f"{what}, and the model's is not the {type(ordinary).__name__} that its config makes")


def _inherit(layer: nn.Module, old: nn.Module) -> None:
    vars(layer).update((name, vars(old)[name]) for name in CALL_HOOKS)
    layer.train(old.training)
    trained = {name for name, each in old.named_parameters() if each.requires_grad}
    for name, parameter in layer.named_parameters():
        parameter.requires_grad &= name in trained


def _convert_wrapper(wrapper: nn.Module, like: nn.Module, undoing: contextlib.ExitStack) -> None:
    """PEFT has a class for the adapters of each format. The adapters themselves stay."""
    own, theirs = (members_of(vars(each))[2] for each in (wrapper, like))
    if _BASE not in theirs:
        raise Error(f"PEFT has no {type(wrapper).__name__} for a {type(like).__name__}")
    undoing.callback(setattr, wrapper, "__class__", type(wrapper))
    wrapper.__class__ = type(like)
    _update(vars(wrapper), {k: x for k, x in vars(like).items() if k not in vars(wrapper) or k == _LAYOUT}, undoing)
    _update(own, {name: each for name, each in theirs.items() if name not in own or each is theirs[_BASE]}, undoing)


def _update(entries: dict[str, Any], changes: Mapping[str, Any], undoing: contextlib.ExitStack) -> None:
    undoing.callback(entries.update, {name: entries[name] for name in changes if name in entries})
    for name in changes.keys() - entries.keys():
        undoing.callback(entries.pop, name, None)
    entries.update(changes)
