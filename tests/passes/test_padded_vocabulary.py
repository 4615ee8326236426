"""Logits that are cut back to the real vocabulary stay split by it."""

import copy

import torch
import torch.nn.functional as F
from traffic import traffic
from training import assert_same, gradients

import apir


class Padded(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(64, 8, dtype=torch.float64)

    def forward(self, ids):
        logits = F.linear(self.embed(ids).tanh(), self.embed.weight)[..., :57]
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten())


def test_the_logits_are_never_gathered():
    eager, ids = Padded(), torch.randint(57, (4, 6))
    model = apir.compile(copy.deepcopy(eager), apir.Mesh(tp=2))
    sent = traffic(lambda: model(ids).backward())
    eager(ids).backward()
    assert_same(gradients(model), gradients(eager))
    assert len(apir.local(model.embed.weight)) == 29 + 4
    assert set(sent) == {"all_reduce"} and sent.total() < 4 * 6 * 57 * 8 / 2
