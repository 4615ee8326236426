"""Write part of an input or a buffer in place, as the model does, so that a step of decoding copies no cache.

%new = aten.index_copy %cache, %at, %k      =>      %new = kernel.update %cache, %at, %k {op = "aten.index_copy"}
return (%new {role = "update", of = 0})

Only where no other op reads the old values, and there is no backward. A run that fails a check undoes its writes.
"""

from __future__ import annotations

from collections import defaultdict

from apir.analysis.dependence import results_with
from apir.analysis.gradients import all_tangents
from apir.dialect.inplace import why_not_update
from apir.ir.builder import replace_op
from apir.ir.graph import Value
from apir.ir.interface import Role
from apir.ir.module import Module
from apir.passes.lowering import late


class UpdateInPlace(late.LatePass):
    """Write part of an updated input or buffer, such as a key-value cache, without copying the rest."""

    name = "update-in-place"
    guarantees = (late.UPDATED_IN_PLACE,)

    def rewrite(self, module: Module) -> None:
        entry = module.entry
        if all_tangents(module) or module.microbatches > 1:
            return
        readers: dict[str, list[Value]] = defaultdict(list)
        for arg in (arg for function in module.functions[1:] for arg in function.args if arg.uses):
            readers[arg.attrs.get("slot", "")].append(arg)
        for number in results_with(entry, Role.UPDATE):
            attrs = entry.result_attrs[number]
            # Embedded ranks share the memory of a replica, so all must write the same, or none.
            olds = [] if attrs.get("rebinds") else readers[f"arg{attrs['of']}"]
            for old in olds if all(_is_only_updated(each, f"result{number}") for each in olds) else ():
                (op,) = old.uses
                replace_op(op, "kernel.update", {"op": op.definition.full_name, **op.attrs, "overwrites": (0,)})


def _is_only_updated(old: Value, slot: str) -> bool:
    op = old.uses[0]
    if op.operands[0] is not old or why_not_update(op.definition, op.attrs, old):
        return False
    assert op.function is not None
    stored = zip(op.function.results, op.function.result_attrs)
    return any(result is op.result and attrs.get("slot") == slot for result, attrs in stored)
