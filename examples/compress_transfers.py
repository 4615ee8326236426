"""A custom pass: halve the bytes that cross between pipeline stages, for when the link between them is slow.

    %t = dist.transfer %h : f32[8, 64] on(1)   =>   %0 = aten._to_copy %h {dtype = bf16} : bf16[8, 64] on(0)
                                                    %1 = dist.transfer %0 : bf16[8, 64] on(1)
                                                    %t = aten._to_copy %1 {dtype = f32} : f32[8, 64] on(1)

In Python, as `main` below does, or on the command line:

    apir-opt examples/compress_transfers.py:build --mesh pp=2 --load examples/compress_transfers.py --check \\
        -p canonicalize,plan-axes,assign-stages,propagate-sharding,insert-collectives,compress-transfers
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import apir


@dataclass
class CompressTransfers(apir.PatternPass):
    """Send activations and their gradients between stages in bfloat16."""

    name = "compress-transfers"
    needs = ("collectives-explicit",)
    precedes = ("pipeline-split",)

    min_elements: int = 1024
    """Smaller values, such as the loss, cost little and travel as they are."""
    tolerance: float = 0.02
    """The pass changes results on purpose. `check=True` holds it to this much."""

    @property
    def patterns(self) -> list[Any]:  # type: ignore[override]
        @apir.pattern("dist.transfer(x)")
        def in_bfloat16(builder: apir.Builder, x: apir.Value, op: apir.Op) -> apir.Value | None:
            held = x.type
            if held.dtype not in (torch.float32, torch.float64) or held.numel < self.min_elements:
                return None
            # Rounding is not linear, so it cannot pass over a partial sum. Weights stay exact.
            if held.partials or x.producer is None:
                return None
            builder.stages = held.stages
            narrow = builder.aten._to_copy(x, dtype=torch.bfloat16)
            builder.stages = op.stages
            return builder.aten._to_copy(builder.dist.transfer(narrow), dtype=held.dtype)

        return [in_bfloat16]


class Regressor(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(4)))

    def forward(self, x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(self.layers(x), target)


def build() -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    return Regressor(), (torch.randn(32, 64), torch.randn(32, 64))


def main() -> None:
    torch.manual_seed(0)
    model, batch = build()
    exact = model(*batch).item()
    passes = apir.default_passes().insert_after("insert-collectives", CompressTransfers())
    loss = apir.compile(model, apir.Mesh(pp=2), passes=passes, check=True)(*batch)
    loss.backward()
    print(apir.explain(model))
    print(f"loss: {loss.item():.6f}, and {exact:.6f} uncompiled")


if __name__ == "__main__":
    main()
