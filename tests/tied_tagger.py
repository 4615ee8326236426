"""A model that every axis splits, and its data, for the loops of other libraries."""

from unittest import mock

import torch
import torch.nn.functional as F
from models import VOCABULARY
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from apir.driver.placing import Placing

AXES = ("dp=2", "fsdp=2", "tp=2", "pp=2", "sp=2")


class TiedTagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 4), nn.Linear(4, VOCABULARY, bias=False)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)) for _ in range(2))
        self.head.weight = self.embed.weight

    def forward(self, ids):
        hidden = self.embed(ids)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden)


def loss_of(logits, tags):
    return F.cross_entropy(logits.flatten(0, 1), tags.flatten())


def loader(count=11, **options):
    """In batches of 4, so the last is short and odd."""
    ids, tags = torch.randint(VOCABULARY, (2, count, 4), generator=torch.Generator().manual_seed(count))
    return DataLoader(TensorDataset(ids, tags), batch_size=4, **options)


def optimizer_and_scheduler(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)


def seed_by_rank(rank):
    """As in a script that seeds nothing, or each rank in its own way."""
    torch.manual_seed(5 + rank)


def as_from_another_device():
    """The weights get provisional layouts when the model is set up, as on their way from the CPU to a GPU."""
    park_on = Placing.park_on
    return mock.patch.object(Placing, "park_on", lambda self, world, _: park_on(self, world, torch.device("cpu", 0)))
