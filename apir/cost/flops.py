# ruff: noqa: I001
from apir.cost.collectives import PER_BYTE_SENT  # noqa: F401  # MOVED
from apir.cost.ops import PER_WEIGHT  # noqa: F401  # MOVED
from apir.cost.ops import multiplications  # noqa: F401  # MOVED
from apir.cost.ops import relative_cost as work  # noqa: F401  # MOVED
from apir.dialect.experts import computes  # MOVED
from apir.ir.graph import Op  # MOVED
from apir.ir.traits import Trait  # MOVED


def is_product(op: Op) -> bool:  # MOVED
    return computes(op, Trait.CONTRACTION)  # MOVED
