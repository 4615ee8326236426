"""Small mixtures of experts, written in the ways that people write them."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HIDDEN = 4, 12


class Experts(nn.Module):
    """`style` names the method that applies the chosen experts to the tokens."""

    def __init__(self, style, count=4, chosen=2, favoured=False):
        super().__init__()
        self.style, self.count, self.chosen = style, count, chosen
        self.router = nn.Linear(WIDTH, count)
        self.up = nn.Parameter(torch.randn(count, WIDTH, 2 * HIDDEN) / 2)
        self.up_bias = nn.Parameter(torch.randn(count, 2 * HIDDEN))
        self.down = nn.Parameter(torch.randn(count, WIDTH, HIDDEN) / 4)
        if favoured:
            self.router.bias.data[:chosen] += 30

    def forward(self, x):
        tokens = x.flatten(0, 1)
        gates, ids = self.router(tokens).softmax(-1).topk(self.chosen)
        return x + getattr(self, self.style)(tokens, gates, ids).view(x.shape)

    def activate(self, h):
        gate, value = h.chunk(2, -1)
        return F.silu(gate) * value

    def in_order(self, rows, ordered, counts, activate=None):
        ends = counts.cumsum(0, dtype=torch.int32)
        h = torch._grouped_mm(rows, self.up, ends) + self.up_bias[ordered]
        return torch._grouped_mm((activate or self.activate)(h), self.down.mT, ends)

    def sorted(self, tokens, gates, ids, activate=None):
        ordered, order = ids.flatten().sort()
        counts = torch.histc(ordered.float(), self.count, 0, self.count - 1)
        rows = self.in_order(tokens[order // self.chosen], ordered, counts, activate)
        rows = torch.empty_like(rows).index_copy(0, order, rows)
        return (rows.view(*gates.shape, -1) * gates[..., None]).sum(1)

    def inverted(self, tokens, gates, ids):
        order = ids.flatten().argsort()
        counts = F.one_hot(ids, self.count).sum((0, 1))
        rows = self.in_order(tokens.repeat_interleave(self.chosen, 0)[order], ids.flatten()[order], counts)
        return (rows[order.argsort()].view(*gates.shape, -1) * gates[..., None]).sum(1)

    def scattered(self, tokens, gates, ids):
        ordered, order = ids.flatten().sort(stable=True)
        counts = ordered.new_zeros(self.count).scatter_add(0, ordered, torch.ones_like(ordered))
        index = (order // self.chosen)[:, None].expand(-1, WIDTH)
        rows = self.in_order(tokens.gather(0, index), ordered, counts)
        return torch.zeros_like(tokens).scatter_add(0, index, rows * gates.flatten()[order, None])

    def split(self, tokens, gates, ids, counts=None):
        order = ids.flatten().argsort()
        counts = torch.bincount(ids.flatten(), minlength=self.count) if counts is None else counts
        chunks = zip(tokens[order // self.chosen].split(counts.tolist()), self.up, self.up_bias, self.down)
        rows = torch.cat([F.linear(self.activate(x @ up + bias), down) for x, up, bias, down in chunks])
        return torch.zeros_like(tokens).index_add(0, order // self.chosen, rows * gates.flatten()[order, None])

    def marked(self, tokens, gates, ids):
        marks = tokens.new_zeros(len(tokens), self.count).scatter(1, ids, 1)
        return self.split(tokens, gates, ids, marks.long().sum(0))

    def interleaved(self, tokens, gates, ids):
        def activate(h):
            pairs = h.view(-1, HIDDEN, 2)
            return F.layer_norm(h[:, ::2].clamp(max=1) * pairs[..., 1], (HIDDEN,))

        return self.sorted(tokens, gates, ids, activate)

    def by_position(self, tokens, gates, ids):
        """A row's place in the sorted order counts, so the sort has to stay."""
        return self.sorted(tokens, gates, ids, lambda h: self.activate(h) * torch.linspace(0, 1, len(h))[:, None])

    def picked(self, tokens, gates, ids):
        flat = ids.flatten()
        h = torch.bmm(tokens.repeat_interleave(self.chosen, 0)[:, None], self.up[flat])[:, 0] + self.up_bias[flat]
        rows = torch.einsum("snk,sk->sn", self.down[flat], self.activate(h))
        return (rows.view(*gates.shape, -1) * gates[..., None]).sum(1)

    def dense(self, tokens, gates, ids):
        h = torch.einsum("td,edh->eth", tokens, self.up) + self.up_bias[:, None]
        weights = tokens.new_zeros(len(tokens), self.count).scatter(1, ids, gates)
        return torch.einsum("etd,te->td", torch.bmm(self.activate(h), self.down.mT), weights)

    def looped(self, tokens, gates, ids):
        mixed = torch.zeros_like(tokens)
        for number in range(self.count):
            rows, slots = torch.where(ids == number)
            h = self.activate(tokens[rows] @ self.up[number] + self.up_bias[number])
            mixed.index_add_(0, rows, h @ self.down[number].T * gates[rows, slots, None])
        return mixed


class Mixture(nn.Module):
    def __init__(self, style, layers=1, **options):
        super().__init__()
        self.embed = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.Sequential(*(Experts(style, **options) for _ in range(layers)))

    def forward(self, x):
        return self.layers(self.embed(x)).sin().mean()
