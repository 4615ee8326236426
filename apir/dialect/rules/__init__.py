"""The sharding rules and canonical forms of PyTorch's ops, by family. Importing a family registers it."""

from apir.dialect.rules import (  # noqa: F401
    attention,
    batch_norm,
    convolution,
    creation,
    grouped,
    indexing,
    linalg,
    lookups,
    losses,
    norms,
    ordering,
    pointwise,
    pooling,
    products,
    reductions,
    rowwise,
    slices,
    softmax,
    views,
)
