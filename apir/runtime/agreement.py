"""The exchange that starts each call: ranks make sure that they do the same thing, and agree on its random numbers."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn

from apir.comm import World
from apir.comm.checksums import checksum
from apir.comm.meeting import user_line
from apir.driver.program import Program
from apir.errors import Error
from apir.frontend.torch_internals import members_of
from apir.kernels.randomness import default_generator
from apir.runtime.drift import Arrays, Balance, history_in, is_read_later, reconcile
from apir.tensor import ShardedTensor, version_of
from apir.tensor.sharded import sample_of


class Agreement:
    """One model's exchanges. They compare the whole inputs, and of its state what is cheap to compare."""

    def __init__(self, model: nn.Module) -> None:
        self.__setstate__({"model": model})
        self._note_new({id(each) for each in (*model.parameters(), *model.buffers())})
        self._replaced()
        self._arrays.may_have_written(list(model.parameters()))

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self._model}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._model: nn.Module = state["model"]
        self._known: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()
        """The names of each module's tensors that have been equal on all ranks."""
        self._parameters: list[int] = []
        self._versions: dict[int, int] = {}
        """By id, the tensors' counts of writes when they were last compared in full."""
        self._compared: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        """Those besides the parameters that the modules had then."""
        self._arrays = Arrays()
        self._calls = 0
        self._confirm: Callable[[], None] | None = None

    def begin(
        self,
        program: Program,
        tensors: Sequence[Tensor],
        input_count: int,
        what: str,
        identity: str,
        is_exact: bool,
        note: bytes = b"",
    ) -> tuple[Tensor | None, bytes]:
        """Returns the program's `random` argument, if it has one: rank 0's seed, or the state of its generator.

        With it comes rank 0's `note`, of at most 8 bytes. `tensors` are the program's leading arguments.
        """
        world, device, draws = program.executable.world, program.executable.device, program.random is not None
        seed = _new_seed() if draws and not is_exact else 0
        if not world.is_embedded:
            split = len(tensors) - input_count
            parameters = [id(tensors[index]) for index in program.parameters]
            may_be_new, self._parameters = not program.calls or parameters != self._parameters, parameters
            names = (arg.attrs["name"] for arg in program.module.entry.args)
            call = _Call(world, what, program.digest, tensors[split:], tensors[:split], names)
            payload = self._meet(call, device, identity, seed.to_bytes(8) + note, may_be_new)
            seed, note = int.from_bytes(payload[:8]), payload[8:]
        program.calls += 1
        if not draws:
            return None, note
        if not is_exact:
            return torch.tensor(seed, device="cpu"), note
        state = default_generator(device).get_state()
        world.broadcast([state], what)
        return state, note

    def confirm(self) -> None:
        """Compare what a device has summed. Its work on the call is queued by now, so it does not fall idle."""
        confirm, self._confirm = self._confirm, None
        if confirm is not None:
            confirm()

    def begin_fallback(
        self, world: World, device: torch.device, inputs: Sequence[Tensor], what: str, identity: str
    ) -> None:
        """Which of the modules' other tensors the model reads is known only afterwards, and checked then."""
        if not world.is_embedded:
            state = dict((*self._model.named_parameters(), *self._model.named_buffers()))
            self._meet(_Call(world, what, b"", inputs, list(state.values()), state), device, identity, b"", True)
            self.confirm()

    def compare_state(self, world: World, what: str) -> None:
        """All of the parameters and buffers, for what takes them from several ranks without calling the model."""
        if not world.is_embedded:
            state = dict((*self._model.named_parameters(), *self._model.named_buffers()))
            reconcile(world, state, self._note_new(set(map(id, state.values()))) | self._replaced(), what)

    def _meet(self, call: _Call, device: torch.device, identity: str, payload: bytes, may_be_new: bool) -> bytes:
        """Returns rank 0's payload."""
        world, self._confirm = call.world, None
        new = self._note_new(set(map(id, call.state))) if may_be_new else set()
        writes = [
            history_in(each) if type(each) is ShardedTensor else version_of(each) - self._versions.get(id(each), 0)
            for each in call.state
        ]
        is_due = self._arrays.may_have_written(call.state) or bool(new)
        fingerprint = hash((zlib.crc32(call.digest), is_due, *writes, *map(history_in, call.inputs)))
        balance = Balance(world, call.inputs, call.state, self._calls, device)
        meeting = world.meet(call.what, identity, fingerprint, payload, by_line=True, balance=balance.now)
        self._calls += 1

        def confirm() -> None:
            if not world.meet(f"the checksums of {call.what}", balance=balance.later()).is_balanced:
                self._compare_in_full(call, self._replaced())

        if is_due or meeting.differing or not meeting.is_balanced:
            new |= set() if meeting.differing else self._replaced()
            self._compare_in_full(call, new | self._note_new(set(map(id, call.state))))
        elif is_read_later(device):
            self._confirm = confirm
        return meeting.payload

    def _compare_in_full(self, call: _Call, new: set[int]) -> None:
        plain = [each for each in call.inputs if not isinstance(each, ShardedTensor)]
        own = call.digest, checksum(plain), list(map(history_in, call.inputs))
        told = call.world.gather_objects((own, self._calls), call.what)
        self._calls = told[0][1]
        if (rank := next((rank for rank, (theirs, _) in enumerate(told) if theirs != told[0][0]), None)) is not None:
            raise Error(
                f"in {call.what} at {user_line()}, rank {rank} has other inputs than rank 0, or a model that computes "
                "something else. Every rank must pass the same whole batch. If each loads its own rows (a "
                "DistributedSampler), wrap them in apir.from_local(batch, mesh); if the batch is random, give every "
                "rank the same seed, and draw nothing on one rank alone"
            )
        reconcile(call.world, dict(zip(call.names, call.state)), new, call.what)
        self._versions = {id(each): version_of(each) for each in call.state}

    def _other_tensors(self) -> WeakValueDictionary[int, Tensor]:
        attributes = (each for module in self._model.modules() for each in vars(module).values())
        return WeakValueDictionary({id(x): x for x in (*self._model.buffers(), *attributes) if type(x) is Tensor})

    def _replaced(self) -> set[int]:
        """Such as a cache that is made anew with `torch.empty`, whose unwritten items differ between ranks."""
        earlier, self._compared = self._compared, self._other_tensors()
        return set(self._compared) - set(earlier)

    def _note_new(self, used: set[int]) -> set[int]:
        """Those of the ids that a module holds under a name that it did not have before."""
        new = set()
        for module in self._model.modules():
            known, attributes = self._known.setdefault(module, set()), vars(module)
            for entries in (*members_of(attributes)[:2], attributes):
                for name in entries.keys() - known:
                    if id(entries[name]) in used:
                        new.add(id(entries[name]))
                        known.add(name)
        return new


def _new_seed() -> int:
    cpu = torch.device("cpu")
    return int(torch.randint(2**62, (), device=cpu, generator=default_generator(cpu)))


class _Call(NamedTuple):
    world: World
    what: str
    digest: bytes
    """Of the computation."""
    inputs: Sequence[Tensor]
    state: Sequence[Tensor]
    names: Iterable[str]
    """Of the state."""


def agree_on_gradients(world: World, gradients: Mapping[int, Tensor], what: str) -> None:
    """The exchange that starts a backward pass, given the outputs' gradients by number."""
    if world.is_embedded:
        return
    own = [history_in(each) if isinstance(each, ShardedTensor) else sample_of(each) for each in gradients.values()]
    if differing := world.meet(what, f"gradients for {sorted(gradients)}", hash(tuple(own))).differing:
        raise Error(
            f"in {what} at {user_line()}, rank {differing[0]} has another loss than rank 0. Every rank must compute it "
            "with the same numbers and plain tensors, such as labels and weights"
        )


def advance_generator(device: torch.device, before: Tensor, after: Tensor) -> None:
    """Leave the generator as the uncompiled model would. A rank that was seeded otherwise keeps its own stream."""
    generator = default_generator(device)
    if torch.equal(generator.get_state(), before):
        generator.set_state(after.cpu())
