"""The latency and the bandwidth of each collective, as a rank's program meets them: between its own kernels."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from apir.comm import Link, Steps, World
from apir.cost.measuring import timing
from apir.cost.measuring.timing import beyond, now
from apir.cost.transfers import KINDS, bytes_sent, rounds

_WHAT = "measuring the links"
_REFERENCE = "all_gather"
_ALONE, _COMPUTING, _BOTH = "bucket", "computing", "bucket while computing"
SMALL, LARGE = "small", "large"
Times = dict[tuple[str, str], float]
"""By kind and size."""


def message_bytes(size: str, members: int, device: torch.device) -> int:
    return members * 4 * (16 if size == SMALL else (2**19 if device.type == "cpu" else 2**24) // members)


def time_links(world: World, groups: Mapping[int, tuple[int, ...]], device: torch.device) -> Times:
    """`groups` holds that of each rank of this process."""
    return world.run({rank: _time(world.link(rank), groups[rank], device) for rank in world.ranks})[world.ranks[0]]


def link_figures(seconds: Times, members: int, device: torch.device) -> dict[str, Any]:
    latencies, rates = {}, {}
    for kind in KINDS:
        latencies[kind] = seconds[kind, SMALL] / (1 if kind == "send" else rounds(kind, members))
        sent = bytes_sent(kind, message_bytes(LARGE, members, device), members)
        rates[kind] = sent / beyond(seconds[kind, LARGE], seconds[kind, SMALL])
    alone, computing, both = (seconds[name, LARGE] for name in (_ALONE, _COMPUTING, _BOTH))
    return {
        "bandwidth": rates[_REFERENCE],
        "latency": latencies[_REFERENCE],
        "overlap": min(max((alone + computing - both) / min(alone, computing), 0.0), 1.0),
        "speeds": {kind: each / rates[_REFERENCE] for kind, each in rates.items()},
        "overheads": {kind: each / latencies[_REFERENCE] for kind, each in latencies.items()},
    }


def _time(link: Link, group: tuple[int, ...], device: torch.device) -> Steps[Times]:
    blank = torch.ones((), dtype=torch.float32, device=device)
    messages = {size: blank.new_ones(message_bytes(size, len(group), device) // 4) for size in (SMALL, LARGE)}
    matrix = blank.new_ones((256, 256) if device.type == "cpu" else (2048, 2048))
    plan = [(kind, size) for kind in KINDS for size in messages] + [(n, LARGE) for n in (_ALONE, _COMPUTING, _BOTH)]
    samples = defaultdict(list)
    for _ in range(1 + 2 * timing.ROUNDS):
        for kind, size in plan:
            # What the last probe left uneven between the ranks is not this one's.
            yield from link.all_reduce(blank, group, "sum", _WHAT)
            torch.mm(matrix, matrix)
            start = now(device)
            yield from _probe(kind, link, group, messages[size], matrix)
            samples[kind, size].append(now(device) - start)
    return {key: statistics.median(times[1:]) for key, times in samples.items()}


def _probe(kind: str, link: Link, group: tuple[int, ...], x: Tensor, matrix: Tensor) -> Steps[None]:
    parts, place = list(x.chunk(len(group))), group.index(link.rank)
    if kind == "all_reduce":
        yield from link.all_reduce(x, group, "sum", _WHAT)
    elif kind == "all_gather":
        outs = list(torch.empty_like(x).chunk(len(group)))
        yield from link.start_all_gather([parts[place]], [outs], group, _WHAT).wait()
    elif kind == "reduce_scatter":
        yield from link.reduce_scatter(parts, group, "sum", _WHAT)
    elif kind == "all_to_all":
        yield from link.all_to_all(parts, [part.shape for part in parts], group, _WHAT)
    elif kind == "send":
        receive = link.start_recv(x.shape, x.dtype, x.device, group[place - 1], _WHAT)
        send = link.send(x, group[(place + 1) % len(group)], _WHAT)
        yield from receive.wait()
        yield from send.wait()
    else:
        pending = link.start_all_reduce([] if kind == _COMPUTING else [x], group, "sum", _WHAT)
        for _ in range(0 if kind == _ALONE else 6):
            torch.mm(matrix, matrix)
        yield from pending.wait()
