"""Small float64 models with awkward sizes, and batches for them."""

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY = 23


def stirred(model):
    """No bias at 0 and no scale at 1, which would hide a term that is added twice."""
    with torch.no_grad():
        for parameter in model.double().parameters():
            if not parameter.is_meta:
                parameter += torch.randn_like(parameter) / 10
    return model


def rows(*counts, width=6):
    return [tuple(torch.randn(2, count, width, dtype=torch.float64)) for count in counts]


def sentences(*shapes):
    """Ids and labels. About a third of the labels are ignored, so rows weigh differently."""
    ids = [torch.randint(VOCABULARY, shape) for shape in shapes]
    ignored = [(torch.rand(shape) < 0.3).index_fill(1, torch.tensor(0), False) for shape in shapes]
    return [(each, each.roll(-1, 1).masked_fill(mask, -100)) for each, mask in zip(ids, ignored)]


class Residual(nn.Module):
    def __init__(self, width=6, hidden=11):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Stack(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers or [Residual() for _ in range(3)])
        stirred(self)

    def forward(self, x, target=None):
        return self.layers(x) if target is None else F.mse_loss(self.layers(x), target)


class Attention(nn.Module):
    """One fused projection for grouped queries, keys and values."""

    def __init__(self, groups, per_group, head_size):
        super().__init__()
        width, self.head_size = groups * per_group * head_size, head_size
        self.sizes = [width, groups * head_size, groups * head_size]
        self.qkv, self.out = nn.Linear(width, sum(self.sizes)), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = (t.unflatten(-1, (-1, self.head_size)).transpose(1, 2) for t in self.qkv(x).split(self.sizes, -1))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, groups, per_group, head_size, dropout):
        super().__init__()
        width = groups * per_group * head_size
        self.first_norm, self.attention = nn.LayerNorm(width), Attention(groups, per_group, head_size)
        self.second_norm, self.dropout = nn.RMSNorm(width), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(width, 3 * width), nn.Linear(3 * width, width)

    def forward(self, x):
        x = x + self.dropout(self.attention(self.first_norm(x)))
        return x + self.down(self.dropout(F.gelu(self.up(self.second_norm(x)))))


class Transformer(nn.Module):
    def __init__(self, depth=2, groups=3, per_group=2, head_size=4, dropout=0.0, tied=True):
        super().__init__()
        width = groups * per_group * head_size
        self.embed, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY, bias=False)
        self.layers = nn.Sequential(*(Layer(groups, per_group, head_size, dropout) for _ in range(depth)))
        if tied:
            self.embed.weight = self.head.weight
        stirred(self)

    def forward(self, ids, labels):
        logits = self.head(self.layers(self.embed(ids)))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits
