"""Which calls of a model's submodules are compiled. The rest run as Python, on the sharded parameters."""

from __future__ import annotations

import dataclasses
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from apir.driver.compiled import Args, CompiledForward, Kwargs, compiled_forward, from_other_meshes
from apir.driver.fallback.planning import plan_parameters
from apir.driver.fallback.run import PYTHON_CALL, PythonCall
from apir.driver.submodules import torch_internals as internals
from apir.driver.submodules.like_layers import LikeLayers
from apir.driver.submodules.submodule import Submodule
from apir.errors import Error
from apir.frontend.capture import is_inside_a_call
from apir.frontend.inner_tensors import flat_parameters
from apir.frontend.lock import LOCK
from apir.frontend.structure import flatten
from apir.frontend.torch_internals import is_real
from apir.frontend.tracing.annotate import ACTIVE
from apir.runtime.torch_internals import hidden_from_torch_compile, is_transformed
from apir.signals import signals_held
from apir.tensor import ShardedTensor


class _Interceptor:
    """Where `module(...)` goes."""

    def __init__(self, module: nn.Module, owner: Submodules) -> None:
        self.module, self.owner = module, owner

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or ACTIVE.get() is not None:
            return internals.usual_call(self.module)(*args, **kwargs)
        if (forward := self.owner.compiled_for(self.module, args, kwargs)) is None:
            return internals.usual_call(self.module)(*args, **kwargs)
        return internals.call_around(self.module, forward, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Some modules copy all that they hold."""
        return type(None), ()


class Submodules:
    """Those of one compiled model. Each is compiled at its first call."""

    def __init__(self, owner: CompiledForward) -> None:
        self._owner, self._thread = owner, threading.get_ident()
        self.last: Submodule | None = None
        """The one that the script has called last."""
        self._paths: dict[nn.Module, str] = {}
        self._compiled: dict[nn.Module, Submodule] = {}
        self._layers: dict[tuple[type, str], LikeLayers] = defaultdict(LikeLayers)
        self._compiled_for: Any = None

    def __getstate__(self) -> tuple[CompiledForward, list[nn.Module]]:
        """A copy of the model is still empty when this is copied, so the modules come along."""
        return self._owner, [each for each in self._owner.model.modules() if self._owns(each)]

    def __setstate__(self, state: tuple[CompiledForward, list[nn.Module]]) -> None:
        Submodules.__init__(self, state[0])
        for module in state[1]:
            internals.intercept(module, _Interceptor(module, self))

    def install(self) -> None:
        """Take the calls of all submodules, but for those of a model inside that is compiled itself."""
        for module in _outside_compiled_models(self._owner.model):
            if isinstance(internals.interceptor_of(module), _Interceptor | None):
                internals.intercept(module, _Interceptor(module, self))
        self.refresh()

    def remove(self) -> None:
        for module in filter(self._owns, {*self._paths, *self._owner.model.modules()}):
            internals.intercept(module, None)

    def refresh(self) -> None:
        """Follow the model, whose submodules may have been replaced."""
        paths = {module: path for path, module in self._owner.model.named_modules() if path}
        for module in (each for each in paths if internals.interceptor_of(each) is None):
            internals.intercept(module, _Interceptor(module, self))
        if paths != self._paths:
            self._paths = paths
            self._compiled = {module: each for module, each in self._compiled.items() if paths.get(module) == each.path}

    def find(self, module: nn.Module) -> Submodule | None:
        """None for what has no weights, which is mostly a single op, and for what is not in the model."""
        if self._compiled_for != (wanted := (self._owner.mesh, self._owner.strategy)):
            self._compiled_for, self._compiled = wanted, {}
            self._layers.clear()
        if module not in self._compiled and module in self._paths and next(module.parameters(), None) is not None:
            path = self._paths[module]
            layers = self._layers[type(module), re.sub(r"\b\d+\b", "#", path)]
            self._compiled[module] = Submodule(self._owner, module, path, layers)
        return self._compiled.get(module)

    @hidden_from_torch_compile
    def compiled_for(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Callable[..., Any] | None:
        """What is to run in place of the module's `forward`."""
        if is_transformed() or torch.jit.is_tracing():
            return None
        if (call := PYTHON_CALL.get()) is not None and call.thread == threading.get_ident():
            found = call.submodules.find(module) if isinstance(call.submodules, Submodules) else None
            return None if found is None else partial(_run_within, found, call)
        if is_inside_a_call() or not self._is_a_call_of_the_model(module, args, kwargs):
            return None
        return partial(self._run_directly, module)

    def _is_a_call_of_the_model(self, module: nn.Module, args: Args, kwargs: Kwargs) -> bool:
        """Whether all ranks can be expected to make it together, on real tensors."""
        owner = self._owner
        if compiled_forward(owner.model) is not owner or compiled_forward(module) is not None:
            return False
        # A checkpoint's second run must save what its first did, whichever thread it is on.
        is_own_thread = threading.get_ident() == self._thread and torch.utils.data.get_worker_info() is None
        may_change_mesh = owner.is_undecided or (owner.override is not None and not owner.placing.placed)
        if may_change_mesh or not (is_own_thread or internals.is_under_checkpoint()):
            return False
        parameters, inputs = list(module.parameters()), _tensors_in(args, kwargs)
        if not parameters or not inputs or not all(map(is_real, (*inputs, *parameters))):
            return False
        if any(each.is_meta or each.layout is not torch.strided or each.is_nested for each in inputs):
            return False
        if any(isinstance(each, ShardedTensor) and each.world.mesh != owner.mesh for each in parameters):
            return False
        if not self._is_in_model(module):
            self.refresh()
        return module in self._paths

    def _is_in_model(self, module: nn.Module) -> bool:
        try:
            return self._owner.model.get_submodule(self._paths[module]) is module
        except (KeyError, AttributeError):
            return False

    @hidden_from_torch_compile
    def _run_directly(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._owner.override is not None:
            args, kwargs = from_other_meshes((args, kwargs), self._owner.mesh)
        with LOCK:
            self._place(module, args, kwargs)
            self.last = submodule = self.find(module)
        assert submodule is not None
        return submodule.run_directly(args, kwargs)

    def _place(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        """Before the model's first call. A small module deep inside says too little about the layouts that suit it."""
        owner, placing, path = self._owner, self._owner.placing, self._paths[module]
        names = [f"{path}.{name}" for name in flat_parameters(module)]
        if all(name in placing.placed and name not in placing.parked for name in names):
            return
        inputs, parameters = _tensors_in(args, kwargs), list(module.parameters())
        world, device = owner.home(inputs)
        is_most = 2 * sum(map(Tensor.numel, parameters)) > sum(map(Tensor.numel, owner.model.parameters()))
        with signals_held():
            if "." not in path or is_most:
                strategy = dataclasses.replace(owner.strategy, inputs={})
                call = owner.model, module.forward, args, kwargs
                plan = partial(plan_parameters, call, placing.placed, strategy, world, device)
                try:
                    if placing.place_all(plan, world, device, inputs, within=module):
                        owner.place_copies(world, device)
                    return
                except Error:  # As when `stages` names other modules.
                    pass
            placing.give_values({}, world, device)
            placing.park_on(world, device)

    def _owns(self, module: nn.Module) -> bool:
        return isinstance(found := internals.interceptor_of(module), _Interceptor) and found.owner is self


def last_called(model: nn.Module) -> CompiledForward | None:
    """What `apir.explain` speaks of: a model or a submodule, or the last submodule of a model that was never called."""
    if (forward := compiled_forward(model)) is not None:
        last = forward.submodules.last if isinstance(forward.submodules, Submodules) else None
        return forward if last is None or forward.last or forward.outcomes else last.forward
    interceptor = internals.interceptor_of(model)
    submodule = interceptor.owner.find(model) if isinstance(interceptor, _Interceptor) else None
    return None if submodule is None else submodule.forward


def _run_within(submodule: Submodule, call: PythonCall, /, *args: Any, **kwargs: Any) -> Any:
    return submodule.run_within(call, args, kwargs)


def _tensors_in(args: Args, kwargs: Kwargs) -> list[Tensor]:
    return [leaf for leaf in flatten((args, kwargs))[1] if isinstance(leaf, Tensor)]


def _outside_compiled_models(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if compiled_forward(child) is None:
            yield child
            yield from _outside_compiled_models(child)
