"""The sharding rules and canonical forms of PyTorch's ops, by family. Importing a family registers it."""

from apir.dialect.rules import (  # noqa: F401
    attention,
    creation,
    indexing,
    lookups,
    losses,
    norms,
    pointwise,
    products,
    reductions,
    slices,
    softmax,
    views,
)
