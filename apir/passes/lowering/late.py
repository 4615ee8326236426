"""The late passes, which end the pipeline.

Which outputs get a gradient is known only when backward runs, and with it each value's last use. So the passes from
the first late one on run once for each such case, on a copy of the lowered module.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence, Set
from contextlib import AbstractContextManager, nullcontext

from apir.ir import facts
from apir.ir.graph import Function
from apir.ir.module import Module
from apir.ir.pass_manager import Observer, Pass, Pipeline, is_builtin

FUSED = "fused"
BACKWARD_PRUNED = "backward-pruned"
ROWS_BLOCKED = "rows-blocked"
KERNELS_OUTLINED = "kernels-outlined"
KERNELS_SELECTED = "kernels-selected"
GRADIENT_OPS_FUSED = "gradient-ops-fused"
MICROBATCH_SUMS_FUSED = "microbatch-sums-fused"
MEMORY_RECYCLED = "memory-recycled"
BUFFERS_REUSED = "buffers-reused"
UPDATED_IN_PLACE = "updated-in-place"


class LatePass(Pass):
    """Its `rewrite` must hold for all values of dynamic sizes: the program's guards are final by now."""

    is_late = True
    needs = (facts.LOWERED,)

    def run(self, module: Module) -> None:
        with without_new_guards(module):
            self.rewrite(module)

    def rewrite(self, module: Module) -> None:
        raise NotImplementedError


def specialized(
    module: Module,
    late: Pipeline,
    tangents: Set[int] | None = None,
    is_needed: Callable[[Function], bool] = lambda _: True,
    observers: Sequence[Observer] = (),
) -> Module:
    """The module after the late passes, for a call that brings these tangents, or all. The original stays as it is.

    It may lack the functions that are not needed. A user's pass sees them all, and is verified.
    """
    if not len(late):
        return module
    is_trusted = all(map(is_builtin, late)) and not observers
    result = with_functions(module, [each for each in module.functions[1:] if not is_trusted or is_needed(each)])
    late = late.with_options("prune-backward", tangents=None if tangents is None else tuple(sorted(tangents)))
    with without_new_guards(module):
        return late.run(result, observers, verify_each=not is_trusted)


def with_functions(module: Module, functions: Sequence[Function]) -> Module:
    """A copy of the module that has copies of these functions after its entry."""
    result = copy.copy(module)
    result.functions = [function.copy() for function in (module.entry, *functions)]
    result.options, result.guarantees = module.options.copy(), list(module.guarantees)
    return result


def without_new_guards(module: Module) -> AbstractContextManager[None]:
    table = module.sizes
    return nullcontext() if table is None else table.not_recording()
