"""One call of the model's own `forward` on sharded tensors.

Its Python must not be able to tell that they are sharded, and all ranks must take the same path through it.
"""

from __future__ import annotations

import pickle
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol

import numpy
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from apir.comm import World
from apir.comm.checksums import checksum
from apir.comm.handshake import user_line
from apir.comm.resharding import describe_drift
from apir.containers import map_tensors, tensors_in, tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from apir.driver.fallback.arguments import EagerArguments, GradientLayouts, with_zero_gradients
from apir.driver.fallback.disguise import Disguise
from apir.driver.fallback.torch_internals import without_modes
from apir.errors import Error
from apir.frontend import torch_internals as internals
from apir.frontend.speculative import fake_call
from apir.frontend.torch_internals import restore_forgotten_arguments
from apir.frontend.tracing.annotate import EAGER_FALLBACK
from apir.rng import fork_rng, get_global_states, set_global_states
from apir.runtime.prefetch import Gathered
from apir.strategy import Strategy
from apir.tensor import ShardedTensor, full


class SubmoduleCalls(Protocol):
    """What compiles the submodules that a model's Python calls."""

    def refresh(self) -> None: ...


@dataclass
class PythonCall:
    """What a submodule finds of the call that it is part of."""

    submodules: SubmoduleCalls | None
    outcomes: dict[str, Any]
    lockstep: Lockstep
    disguise: Disguise
    compiled: list[Any] = field(default_factory=list)
    """The submodules that have run as programs so far."""
    gathered: Gathered = field(default_factory=Gathered)
    thread: int = field(default_factory=threading.get_ident)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a compiled call, whose guards and whose trace must find Python as it usually is."""
        with without_modes(self.lockstep, self.disguise), self.disguise.lifted(), _running(None):
            yield


PYTHON_CALL: ContextVar[PythonCall | None] = ContextVar("python_call", default=None)


@contextmanager
def _running(call: PythonCall | None) -> Iterator[None]:
    token = PYTHON_CALL.set(call)
    try:
        yield
    finally:
        PYTHON_CALL.reset(token)


def run_fallback(
    model: nn.Module,
    arguments: EagerArguments,
    strategy: Strategy,
    world: World,
    device: torch.device,
    what: str,
    submodules: SubmoduleCalls | None = None,
    outcomes: dict[str, Any] | None = None,
    swaps: Mapping[int, Tensor] | None = None,
) -> Any:
    """The parameters must have been placed. Without `submodules`, all of the call runs as Python."""
    if submodules is not None:
        submodules.refresh()
    layouts = GradientLayouts(model.parameters(), world)
    lockstep = Lockstep(model, world, device, what, swaps or {})
    call = PythonCall(submodules, {} if outcomes is None else outcomes, lockstep, Disguise())
    token = EAGER_FALLBACK.set(world.mesh)
    try:
        with shared_generators(world, device, what), arguments.split(strategy, world, device) as (args, kwargs):
            with _running(call), call.disguise.worn(), lockstep:
                returned = arguments.forward(*args, **kwargs)
            lockstep.check()
    finally:
        EAGER_FALLBACK.reset(token)
    layouts.leave_to_programs(lockstep.given_to_programs - lockstep.used_by_python)
    return _with_full_scalars(returned)


def _with_full_scalars(returned: Any) -> Any:
    """A result with one element is replicated, so that one rank alone can print it."""
    tensors = tensors_in(returned)
    small = {id(each): full(each) for each in tensors if isinstance(each, ShardedTensor) and each.numel() == 1}
    return map_tensors(lambda tensor: small.get(id(tensor), tensor), returned) if small else returned


class Lockstep(TorchFunctionMode):
    """It sums up the ops on sharded tensors and parameters, and runs PyTorch's control flow as Python's."""

    def __init__(
        self, model: nn.Module, world: World, device: torch.device, what: str, swaps: Mapping[int, Tensor]
    ) -> None:
        """`swaps` has, by `id`, tensors to be used in the place of others."""
        super().__init__()
        self._world, self._device, self._what, self._swaps = world, device, what, swaps
        self._numbers = {id(parameter): number for number, parameter in enumerate(model.parameters())}
        self._digest = 0
        self.given_to_programs, self.used_by_python = set[int](), set[int]()
        """By id, what may get a gradient in either way."""
        self._unread = {} if world.is_embedded else _attributes_of(model)
        """By id, with their names, the ordinary tensors that modules hold, other than parameters and buffers."""
        self._read: dict[str, Tensor] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        restore_forgotten_arguments(function, kwargs := kwargs or {})
        if self._swaps:
            args, kwargs = self._swapped((args, kwargs))
        if function is internals.COND:
            return self._cond(*args)
        if function is internals.WHILE_LOOP:
            return self._while_loop(*args)
        if isinstance(function, internals.HigherOrderOperator):
            raise Error(f"at {user_line()}, the higher-order op {function.name()} is not supported")
        result = function(*args, **kwargs)
        computes = isinstance(result, Tensor) or type(result) is tuple or function is Tensor.__setitem__
        if computes:
            items = tree_leaves((args, kwargs))
            self.used_by_python.update(self._numbers.keys() & map(id, items))
            if not self._world.is_embedded:
                self._note(getattr(function, "__name__", ""), items)
        return result

    def before_program(self, name: str, tensors: Sequence[Tensor], note: bytes) -> bytes:
        """One handshake shows that the ranks have come the same way to the same program. Returns rank 0's note."""
        self.given_to_programs.update(map(id, tensors))
        if self._world.is_embedded:
            return note
        self._note(name, tensors)
        reply = self._world.handshake(f"a submodule of {self._what}", fingerprint=self._digest, payload=note)
        if reply.differing:
            self._refuse(reply.differing[0])
        return reply.payload

    def check(self) -> None:
        """Other ops may need the same collectives, and would then mix their numbers unnoticed."""
        what, read = self._what, checksum(self._read.values())
        if differing := self._world.handshake(f"the end of {what}", fingerprint=hash((self._digest, read))).differing:
            told = self._world.gather_objects({name: checksum([x]) for name, x in self._read.items()}, what)
            for name, first in told[0].items():
                if told[differing[0]].get(name, first) != first:
                    raise Error(f"in {what} at {user_line()}, {describe_drift(name, differing[0])}")
            self._refuse(differing[0])

    def _refuse(self, rank: int) -> NoReturn:
        raise Error(
            f"in {self._what} at {user_line()}, rank {rank} ran other ops than rank 0. Every rank must take the same "
            "path through the model, with the same numbers: give its own generators one seed on all ranks, and keep "
            "the rank, the clock and the like out of it"
        )

    def _swapped(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._swapped, value))
        if type(value) is dict:
            return {key: self._swapped(item) for key, item in value.items()}
        return self._swaps.get(id(value), value)

    def _note(self, name: str, items: Sequence[Any]) -> None:
        self._read.update(self._unread.pop(id(item)) for item in items if id(item) in self._unread)
        if any(isinstance(item, ShardedTensor) or id(item) in self._numbers for item in items):
            summary = [
                (self._numbers.get(id(item)), item.shape) if isinstance(item, Tensor) else item
                for item in items
                if isinstance(item, Tensor | int | float)
            ]
            self._digest = zlib.crc32(repr((name, summary)).encode(), self._digest)

    def _cond(self, predicate: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
        taken, other = (if_true, if_false) if predicate else (if_false, if_true)
        with self:
            result = taken(*operands)
        return self._as_if_run(other, operands, result)

    def _while_loop(self, condition: Any, body: Any, carried: Sequence[Any], others: Sequence[Any]) -> Any:
        """The functions take the carried values flat, and the body returns them in their containers."""
        returned = None
        with self:
            while condition(*carried, *others):
                carried = tree_leaves(returned := body(*carried, *others))
        if returned is None:
            structure = tree_flatten(self._fake_call(body, (*carried, *others))[0])[1]
            returned = tree_unflatten(carried, structure)
        return self._as_if_run(body, (*carried, *others), returned)

    def _as_if_run(self, function: Callable[..., Any], operands: Sequence[Any], result: Any) -> Any:
        """PyTorch gives the weights of a branch that was not taken a gradient of zeros, and not None."""
        if not torch.is_grad_enabled():
            return result
        read = self._swapped(self._fake_call(function, operands)[1])
        self.used_by_python.update(map(id, read))
        tensors = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        joined = iter(with_zero_gradients(tensors, [each for each in read if each.requires_grad]))
        return tree_map_only(Tensor, lambda _: next(joined), result)

    def _fake_call(self, function: Callable[..., Any], operands: Sequence[Any]) -> tuple[Any, list[Any]]:
        with _running(None):
            return fake_call(function, operands, self._device)


def _attributes_of(model: nn.Module) -> dict[int, tuple[str, Tensor]]:
    return {
        id(value): (f"{path}.{name}".lstrip("."), value)
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if type(value) is Tensor
    }


@contextmanager
def shared_generators(world: World, device: torch.device, what: str) -> Iterator[None]:
    """Rank 0's generators count: PyTorch's, Python's and NumPy's. A rank that was seeded otherwise keeps its own."""
    if world.is_embedded:
        yield
        return
    own, what = get_global_states(device), f"the random numbers of {what}"
    digests = {name: _digest_of(state) for name, state in own.items()}
    if not world.handshake(what, fingerprint=zlib.crc32(repr(digests).encode())).differing:
        yield
        return
    first = world.gather_objects(own if world.ranks[0] == 0 else None, what)[0]
    differing = {name: state for name, state in first.items() if _digest_of(state) != digests[name]}
    with fork_rng(device, only=differing):
        set_global_states(differing, device)
        yield


def _digest_of(state: Any) -> int:
    if isinstance(state, dict):
        state = list(map(_digest_of, state.values()))
    state = state.numpy() if isinstance(state, Tensor) else state
    return zlib.crc32(state.tobytes() if isinstance(state, numpy.ndarray) else pickle.dumps(state))
