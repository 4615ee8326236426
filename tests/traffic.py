"""What an embedded step sends, and how much memory it takes."""

from collections import Counter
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
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    held = peak = 0
    for event in sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        held += event.nbytes() if event.name() == "[memory]" else 0
        peak = max(peak, held)
    return peak
