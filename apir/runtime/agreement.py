"""The exchange that starts each call: ranks make sure that they do the same thing, and agree on its random numbers."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from apir.errors import Error
from apir.runtime.comm import World
from apir.runtime.program import Program
from apir.runtime.randomness import default_generator
from apir.runtime.tensor import ShardedTensor

CALLS_CHECKED_FIRST = 4
THEN_CHECKED_EVERY = 64


def agree(
    program: Program, inputs: Sequence[Tensor], what: str, identity: str, is_exact: bool, note: bytes = b""
) -> tuple[Tensor | None, bytes]:
    """Returns the program's `random` argument, if it has one: rank 0's seed, or the state of its generator.

    With it comes rank 0's `note`, of at most 8 bytes.
    """
    world, draws = program.executable.world, program.random is not None
    seed = int(torch.randint(2**62, (), device="cpu")) if draws and not is_exact else 0
    payload = meet_for_call(world, program.digest, program.calls, inputs, what, identity, seed.to_bytes(8) + note)
    seed, note = int.from_bytes(payload[:8]), payload[8:]
    program.calls += 1
    if not draws:
        return None, note
    if not is_exact:
        return torch.tensor(seed, device="cpu"), note
    state = default_generator(program.executable.device).get_state()
    world.broadcast([state], what)
    return state, note


def meet_for_call(
    world: World, digest: bytes, calls: int, inputs: Sequence[Tensor], what: str, identity: str, payload: bytes = b""
) -> bytes:
    """Returns rank 0's payload. `calls` counts the earlier calls of this kind."""
    fingerprint = zlib.crc32(digest)
    if not world.is_embedded and (calls < CALLS_CHECKED_FIRST or calls % THEN_CHECKED_EVERY == 0):
        for tensor in (tensor for tensor in inputs if not isinstance(tensor, ShardedTensor)):
            fingerprint = zlib.crc32(_bytes_of(tensor), fingerprint)
    meeting = world.meet(what, identity, fingerprint, payload, by_line=True)
    if meeting.differing:
        raise Error(
            f"in {what}, rank {meeting.differing[0]} has other inputs than rank 0, or a model that computes something "
            "else. Every rank must pass the same whole batch. If each loads its own rows (a DistributedSampler), "
            "wrap them in apir.from_local(batch, mesh); if the batch is random, give every rank the same seed"
        )
    return meeting.payload


def advance_generator(device: torch.device, before: Tensor, after: Tensor) -> None:
    """Leave the generator as the uncompiled model would. A rank that was seeded otherwise keeps its own stream."""
    generator = default_generator(device)
    if torch.equal(generator.get_state(), before):
        generator.set_state(after.cpu())


def _bytes_of(tensor: Tensor) -> memoryview:
    dense = tensor.detach().resolve_conj().resolve_neg().to("cpu").clone(memory_format=torch.contiguous_format)
    return dense.view(-1).view(torch.uint8).numpy().data
