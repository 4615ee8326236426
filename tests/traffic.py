"""What an embedded step sends, and how much memory it takes."""

from collections import Counter
from itertools import accumulate
from unittest import mock

import torch

from apir.comm import embedded


def traffic(step, peers=None):
    """The bytes that rank 0 sends, by kind of collective."""
    sent, send = Counter(), embedded._EmbeddedTransport.send

    def counting(transport, x, peer, channel, what):
        if transport.rank == 0 and (peers is None or peer in peers):
            sent[what.split()[0]] += x.nbytes
        return send(transport, x, peer, channel, what)

    with mock.patch.object(embedded._EmbeddedTransport, "send", counting):
        step()
    return sent


def peak_bytes(step):
    """How far tensor memory rises during the step, over all ranks."""
    return max(_levels(step))


def kept_bytes(step):
    """How much tensor memory the step's result keeps alive, over all ranks."""
    results = []
    return _levels(lambda: results.append(step()))[-1]


def _levels(step):
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return list(accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))
