"""Calling a function of the model's from the prologue.

With other data it may take a path that no trace has seen. If it does more there than to make tensors from its
arguments, that is prevented or undone, and its guard fails.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from apir.errors import Error
from apir.frontend import torch_internals as internals
from apir.frontend.guards.allow_list import GENERATORS
from apir.frontend.guards.bytecode import analyze, reachable, variables
from apir.frontend.guards.side_effects import (
    StateRef,
    StateSnapshot,
    global_generators,
    is_only_thread,
    reachable_tensors,
    state_refs_in,
    variable_ref,
)
from apir.frontend.prologue import HOST
from apir.frontend.structure import TreeNode, flatten, unflatten
from apir.frontend.tracing.dependence import mapped
from apir.frontend.user_code import is_user_file
from apir.rng import default_generator

_READS_NO_DATA = {
    *(getattr(Tensor, name).__get__ for name in ("dtype", "device", "shape", "ndim")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
}


@dataclass(repr=False)
class AheadCall:
    """A step's function. It takes the leaves of the arguments, and gives the tensors of the result."""

    function: FunctionType
    arguments: TreeNode | None
    codes: dict[CodeType, dict[str, Any]] = field(default_factory=dict)
    """Its own and those that the trace saw it call, with their globals."""
    result: Any = None
    _without_generators: set[CodeType] = field(default_factory=set)

    def __call__(self, *leaves: Any) -> list[Any]:
        args, kwargs = unflatten(self.arguments, iter(leaves).__next__)
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        roots = [each for each in leaves if not isinstance(each, Tensor)]
        roots += [namespace.get(name) for namespace, name in self._globals]
        roots = [each for each in roots if not isinstance(each, ModuleType)]
        called: set[CodeType] = set()
        before, snapshot = list(map(internals.TensorState, tensors)), self._snapshot(roots, called)
        random = (generator := default_generator(HOST)).get_state()
        debugger, mode = sys.gettrace(), _OwnTensorsOnly(tensors, roots)

        def on_call(frame: FrameType, *_: Any) -> None:
            called.add(code := frame.f_code)
            if code not in self._without_generators:
                # Beside other threads a draw could not be undone, nor told from theirs.
                if is_user_file(code.co_filename) and _may_draw(frame):
                    mode.refuse("has a random generator at hand")
                self._without_generators.add(code)

        try:
            sys.settrace(on_call)
            with mode:
                returned = self.function(*args, **kwargs)
        finally:
            sys.settrace(debugger)
            if has_drawn := not torch.equal(generator.get_state(), random):
                generator.set_state(random)
            if changes := snapshot.changes():
                snapshot.restore()
        tree, results = flatten(returned, ())
        made = [each for each in results if isinstance(each, Tensor)]
        bases = {id(_base(each)) for each in made}
        if (
            has_drawn
            or changes
            or mode.has_refused
            or any(map(mode.is_state, made))
            or not bases.isdisjoint(id(_base(each)) for each in tensors)
            or outline(tree, results) != self.result
            or list(map(internals.TensorState, tensors)) != before
        ):
            raise Error(f"{self.function.__name__} does something else than when it was traced")
        return [each.to(HOST) for each in made]

    @cached_property
    def _names(self) -> frozenset[str]:
        """A hook for attributes opens `__dict__` for a name that its caller has. It would lead to all of the model."""
        hooks = "__getattribute__", "__getattr__"
        return frozenset(
            name
            for code in self.codes
            for name in analyze(code).names
            if name != "__dict__" or code.co_name not in hooks
        )

    @cached_property
    def _globals(self) -> list[tuple[dict[str, Any], str]]:
        pairs = self.codes.items()
        return [(namespace, name) for code, namespace in pairs for name in {x[0] for x in analyze(code).chains}]

    def _snapshot(self, roots: Sequence[Any], called: Set[CodeType]) -> StateSnapshot:
        """Beside other threads, a change is the function's own if any code that it has `called` has that name."""
        names, is_alone = self._names, is_only_thread()
        holders = (each for each in reachable(roots, names) if not isinstance(each, Tensor | FunctionType | type))
        refs = [ref for each in holders for ref in state_refs_in(each)] + [variable_ref(*x) for x in self._globals]

        def is_own(ref: StateRef, key: Any) -> bool:
            if is_alone or ref.is_generator:
                return is_alone
            return type(key) is not str or key in names or any(key in analyze(x).names for x in called)

        return StateSnapshot(is_own, refs + global_generators() if is_alone else refs)


class _OwnTensorsOnly(TorchFunctionMode):
    """A weight would get no gradient, and a buffer has not had this call's writes."""

    def __init__(self, given: Sequence[Tensor], roots: Sequence[Any]) -> None:
        super().__init__()
        self._own, self._roots, self.has_refused = {id(each): each for each in given}, roots, False

    @cached_property
    def _state(self) -> set[int]:
        with internals.without_function_modes():
            return set(map(id, reachable_tensors(self._roots)))

    def is_state(self, tensor: Tensor) -> bool:
        """No mode sees `from_numpy` make one."""
        return id(tensor) not in self._own and (tensor.requires_grad or id(tensor) in self._state)

    def refuse(self, problem: str) -> NoReturn:
        self.has_refused = True  # The function may catch the error.
        raise Error(f"a function that runs ahead {problem}")

    def _checked(self, item: Any) -> Any:
        if isinstance(item, Tensor) and self.is_state(item):
            self.refuse("uses a tensor of the model's")
        return HOST if type(item) is torch.device else item

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _READS_NO_DATA:
            return function(*args, **kwargs or {})
        result = function(*mapped(self._checked, args), **mapped(self._checked, kwargs or {}))
        for each in result if isinstance(result, tuple) else (result,):
            self._own[id(each)] = each
        return result


def _may_draw(frame: FrameType) -> bool:
    """Whether the names in its code lead to a generator of Python's or NumPy's."""
    found = analyze(frame.f_code)
    modules = [sys.modules.get(each) for name in found.imports for each in (name, name.partition(".")[0])]
    roots = [*variables(frame, [*frame.f_locals, *(chain[0] for chain in found.chains)]), *modules]
    return any(issubclass(type(each), GENERATORS) for each in reachable(roots, found.names))


def _base(tensor: Tensor) -> Tensor:
    return tensor if (base := internals.base_of(tensor)) is None else base


def outline(tree: TreeNode | None, leaves: list[Any]) -> Any:
    return tree, [(each.dtype, each.requires_grad) if isinstance(each, Tensor) else repr(each) for each in leaves]
