"""The last changes to a rank's function before it becomes Python: fewer passes over memory, and less memory.

They come after backward is pruned, when each value's last use is known. `check=True` runs their result.
"""

from __future__ import annotations

from collections.abc import Callable

from apir.ir.graph import Function, Op
from apir.passes.lowering.streamline.fusing import fuse_gradient_ops
from apir.passes.lowering.streamline.overwriting import overwrite_spare_values


def streamlined(function: Function, is_special: Callable[[Op], bool] = lambda _: False) -> Function:
    """A copy that is no longer valid IR: its ops write to their operands.

    `is_special` tells the matrix products that have a faster kernel than the one that adds to a total.
    """
    copy = function.copy()
    fuse_gradient_ops(copy, is_special)
    overwrite_spare_values(copy)
    return copy
