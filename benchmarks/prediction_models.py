"""Three models that stress different things, each with a batch, and the ways in which they are run."""

from collections.abc import Callable
from typing import Any

import llama
import torch
import torch.nn.functional as F
from torch import Tensor, nn

Example = tuple[nn.Module, tuple[Tensor, ...]]


class Supervised(nn.Module):
    def __init__(self, loss: Callable[[Tensor, Tensor], Tensor], *layers: nn.Module) -> None:
        super().__init__()
        self.loss, self.layers = loss, nn.Sequential(*layers)

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return self.loss(self.layers(x), target)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def language_model(quick: bool) -> Example:
    """Attention, and many small ops between products."""
    ids = torch.randint(llama.VOCABULARY, (llama.ROWS, llama.LENGTH + 1))
    return llama.Llama(), (ids[:, :-1].contiguous(), ids[:, 1:].contiguous())


def convolutional(quick: bool) -> Example:
    """Few weights and large activations."""
    width = 32

    def block() -> nn.Module:
        return Residual(nn.Conv2d(width, 2 * width, 3, padding=1), nn.ReLU(), nn.Conv2d(2 * width, width, 3, padding=1))

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)
    model = Supervised(F.cross_entropy, nn.Conv2d(3, width, 3, padding=1), *(block() for _ in range(4)), *head)
    return model, (torch.randn(32, 3, 24, 24), torch.randint(10, (32,)))


def wide(quick: bool) -> Example:
    """Large weights and few rows."""
    width, rows = (32, 8) if quick else (768, 128)

    def block() -> nn.Module:
        return Residual(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    return Supervised(F.mse_loss, *(block() for _ in range(4))), (torch.randn(rows, width), torch.randn(rows, width))


MODELS = {"Llama": language_model, "ConvNet": convolutional, "wide MLP": wide}
_PLAIN: list[tuple[str, dict[str, Any]]] = [("dp=2", {}), ("tp=2", {}), ("fsdp=2", {}), ("pp=2", {"microbatches": 4})]
CONFIGURATIONS = {
    "Llama": [*_PLAIN, ("fsdp=2", {"recompute": "full"}), ("pp=2", {"microbatches": 4, "schedule": "zbv"})],
    "ConvNet": [*_PLAIN, ("pp=2", {"microbatches": 2, "schedule": "gpipe"})],
    "wide MLP": [*_PLAIN, ("fsdp=2", {"microbatches": 2, "zero_stage": 1})],
}
