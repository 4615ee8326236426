"""The sharding rules, traits and decompositions of PyTorch's ops, by family. Importing a family registers it."""

from apir.dialect.rules import (  # noqa: F401
    batched,
    bitsandbytes,
    convolution,
    ctc,
    embedding,
    grouped,
    indexing,
    losses,
    matmul,
    norms,
    pointwise,
    reductions,
    views,
)
