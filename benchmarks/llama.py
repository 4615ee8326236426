"""The model, data and optimizer that every side of the step-time benchmark trains. All plain PyTorch."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LAYERS, WIDTH, HEADS, HIDDEN, VOCABULARY = 4, 512, 8, 1408, 4096
HEAD_SIZE = WIDTH // HEADS
ROWS, LENGTH = 8, 64


class Attention(nn.Module):
    cos: Tensor
    sin: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        frequencies = 10_000 ** (-torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        angles = torch.outer(torch.arange(LENGTH), frequencies).repeat(1, 2)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def rotate(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * self.cos + torch.cat([-second, first], -1) * self.sin

    def forward(self, x: Tensor) -> Tensor:
        # The number of heads is left open, because a hand-written tensor-parallel plan passes in only its own.
        query, key, value = (
            project(x).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2) for project in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(self.rotate(query), self.rotate(key), value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(WIDTH, eps=1e-5), Attention()
        self.mlp_norm, self.mlp = nn.RMSNorm(WIDTH, eps=1e-5), FeedForward()

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.norm = nn.RMSNorm(WIDTH, eps=1e-5)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, ids: Tensor, labels: Tensor) -> Tensor:
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return token_loss(self.head(self.norm(x)), labels)


def token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def make_model(device: torch.device) -> Llama:
    """The same weights at every call, on every rank."""
    torch.manual_seed(0)
    return Llama().to(device)


def make_optimizer(*groups: Iterable[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.AdamW([{"params": list(group)} for group in groups], lr=1e-4, fused=True)


def make_batches(count: int, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """Ids and labels. Tokens follow Zipf's law: there is something to learn, so a wrong gradient shows in the loss."""
    generator = torch.Generator().manual_seed(0)
    odds = (1 / torch.arange(1, VOCABULARY + 1))[torch.randperm(VOCABULARY, generator=generator)].expand(ROWS, -1)
    texts = (torch.multinomial(odds, LENGTH + 1, True, generator=generator).to(device) for _ in range(count))
    return [(text[:, :-1].contiguous(), text[:, 1:].contiguous()) for text in texts]
