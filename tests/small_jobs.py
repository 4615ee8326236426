"""The smallest models and datasets that show what the Engine does."""

import random

import numpy
import torch
import torch.nn.functional as F
from models import VOCABULARY, sentences, stirred
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, IterableDataset, TensorDataset


class Tagger(nn.Module):
    """With `penalty`, its loss is a mean over tokens plus a mean over rows."""

    def __init__(self, penalty=0.0, dropout=0.0):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 4), nn.Linear(4, VOCABULARY)
        self.penalty, self.dropout = penalty, dropout

    def forward(self, ids, tags=None):
        hidden = F.dropout(self.embed(ids), self.dropout, self.training)
        logits = self.head(hidden)
        if tags is None:
            return {"logits": logits}
        loss = F.cross_entropy(logits.flatten(0, 1), tags.flatten())
        if self.penalty:
            loss += self.penalty * hidden[:, 0].square().mean()
        return {"loss": loss, "logits": logits}


def seeded(kind, *args, **kwargs):
    torch.manual_seed(1)
    return stirred(kind(*args, **kwargs))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def points(count):
    torch.manual_seed(2)
    return TensorDataset(*torch.randn(2, count, 3, dtype=torch.float64))


def ragged(*lengths):
    torch.manual_seed(3)
    return [{"ids": ids[0], "tags": tags[0]} for ids, tags in sentences(*((1, length) for length in lengths))]


def padded(rows):
    fills = {"ids": 0, "tags": -100}
    return {name: pad_sequence([row[name] for row in rows], True, fill) for name, fill in fills.items()}


def noise():
    return torch.tensor([torch.rand(()), random.random(), numpy.random.rand()])


class Augmented(Dataset):
    def __init__(self, count, first=0):
        self.count, self.first, self.loaded = count, first, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.loaded.append(index)
        return {"index": self.first + index, "noise": noise()}


class Stream(IterableDataset):
    def __init__(self, indices):
        self.indices = indices

    def __iter__(self):
        return ({"index": index, "noise": noise()} for index in self.indices)


def indices_in(batches):
    return [batch["index"].tolist() for batch in batches]
