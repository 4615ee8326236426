"""One submodule's compiled `forward`. It takes the path of any call, but its parameters are the model's business."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor, nn

from apir.driver.compiled import Args, CompiledForward, Kwargs, Variant, compiled_forward
from apir.driver.fallback.run import Lockstep, PythonCall
from apir.driver.placing import Placing
from apir.driver.submodules.like_layers import LayerCache, LikeLayers
from apir.frontend.graph_break import GraphBreak
from apir.frontend.inner_tensors import flat_parameters
from apir.ir.types import TensorType
from apir.rng import default_generator
from apir.runtime.accumulation import AccumulationInParts
from apir.runtime.agreement import Agreement
from apir.runtime.entry import EntryPoint
from apir.runtime.prefetch import GatherHistory, Prefetch
from apir.strategy import Strategy
from apir.tensor import type_of


class Submodule:
    def __init__(self, owner: CompiledForward, module: nn.Module, path: str, layers: LikeLayers) -> None:
        self.module, self.path, self._owner = module, path, owner
        self.parts = max(round(_size(owner.model) / max(_size(module), 1)), 1)
        """How many such submodules would make up the model."""
        self.forward = forward = CompiledForward(module, owner.mesh, _strategy_for(owner, module, self.parts))
        forward.options, forward.submodules, forward.cluster = {"parts": self.parts}, owner.submodules, owner.cluster
        forward.placing = _AsPlaced(module)
        forward.accumulation = self._accumulation = AccumulationInParts(owner.accumulation)
        # Over fsdp they are scattered at once in any case, to save memory.
        self._can_defer = any(axis.name != "fsdp" and axis.size > 1 for axis in owner.mesh.data_axes)
        self._accumulation.shares_weights = self._can_defer and 2 * _size_of_tied(module, owner.model) > _size(module)
        self._gathers, self._has_backward = GatherHistory(), False
        self._next: GatherHistory | None = None
        """Of the submodule that ran after this one the last time."""
        self._variant = Variant()
        self._variant.programs = LayerCache(layers)
        self._variant.graph_breaks.warn = owner.graph_breaks.warn  # type: ignore[method-assign]

    def run_directly(self, args: Args, kwargs: Kwargs) -> Any:
        """For the script. It is a call of the model in all but name."""
        self.forward.agreement, self._variant.function = self._owner.agreement, self._python()
        return self.forward.run(args, kwargs, self._variant)

    def run_within(self, call: PythonCall, args: Args, kwargs: Kwargs) -> Any:
        """For Python that runs in eager fallback, and that goes on into the submodule if that has a break too."""
        self._variant.function = python = self._python()
        self.forward.agreement = cast(Agreement, _InLockstep(call.lockstep, self.path))
        self._variant.prefetch = self._prefetch(call)
        self._accumulation.shares_weights |= self._can_defer and self.path in call.outcomes
        with call.paused():
            try:
                returned = self.forward.run(args, kwargs, self._variant, fullgraph=True)
            except GraphBreak as graph_break:
                call.outcomes[self.path] = reason = str(graph_break)
                self.forward.last, self.forward.outcomes = None, {"": reason}
            else:
                self._note_run(call)
                return returned
            finally:
                self._variant.prefetch = None
        return python(*args, **kwargs)

    def _prefetch(self, call: PythonCall) -> Prefetch | None:
        if self._owner.mesh.get("fsdp", 1) == 1:
            return None
        before = next((each._gathers for each in reversed(call.compiled) if each._has_backward), None)
        return Prefetch(self._gathers, {"forward": self._next, "backward": before}, call.gathered)

    def _note_run(self, call: PythonCall) -> None:
        last = self._variant.last
        assert last is not None
        call.outcomes.setdefault(self.path, last)
        self._has_backward, self._next = bool(last.program.gradients), None
        if call.compiled:
            call.compiled[-1]._next = self._gathers
        call.compiled.append(self)

    def _python(self) -> Any:
        return self.module.forward if (own := compiled_forward(self.module)) is None else own.__wrapped__


def _size(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters() if not nn.parameter.is_lazy(each))


def _size_of_tied(module: nn.Module, model: nn.Module) -> int:
    """Of its parameters that modules outside it hold too."""
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    uses.subtract(id(each) for _, each in module.named_parameters(remove_duplicate=False))
    return sum(each.numel() for each in module.parameters() if uses[id(each)] > 0)


def _strategy_for(owner: CompiledForward, module: nn.Module, parts: int) -> Strategy:
    """Without the options that name things in the model. The Python around it draws as one device does."""
    strategy = dataclasses.replace(owner.strategy, shard={}, inputs={}, stages=None, autotune=False, rng="exact")
    if strategy.memory is not None:
        # Its share of its stage's memory is that of its weights.
        strategy = dataclasses.replace(
            strategy, memory=int(strategy.memory) // max(parts // owner.mesh.get("pp", 1), 1)
        )
    if parts == 1 or len({type_of(each).stages for each in flat_parameters(module).values()}) > 1:
        return strategy
    # Within one stage, micro-batches would fill no pipeline, and all would be kept until backward.
    return dataclasses.replace(strategy, microbatches=1, schedule=Strategy.schedule, virtual_stages=None)


class _AsPlaced(Placing):
    """The parameters stay where they are."""

    def __init__(self, module: nn.Module) -> None:
        self.model, self.parked = module, set()

    @property
    def placed(self) -> dict[str, TensorType]:  # type: ignore[override]
        return {name: type_of(each) for name, each in flat_parameters(self.model).items()}

    def give_values(self, *_: Any, **__: Any) -> bool:
        return False

    place_for = place_all = give_values


class _InLockstep:
    """In place of an `Agreement`: the call around it has compared inputs and state, and made the generators equal."""

    def __init__(self, lockstep: Lockstep, path: str) -> None:
        self._lockstep, self._path = lockstep, path

    def begin(
        self,
        program: EntryPoint,
        tensors: Sequence[Tensor],
        input_count: int,
        what: str,
        identity: str,
        is_exact: bool,
        note: bytes,
    ) -> tuple[Tensor | None, bytes]:
        note = self._lockstep.before_program(f"{self._path} {identity} {program.digest.hex()}", tensors, note)
        program.calls += 1
        return None if program.random is None else default_generator(program.executable.device).get_state(), note

    def confirm(self) -> None:
        pass

    def repeat_seed(self) -> None:
        pass
