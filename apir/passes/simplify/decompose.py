"""Decompose ops into the canonical ones, which have sharding rules. Aliases decompose into nothing.

%a = aten.detach %x
%b = aten.unsqueeze %a {dim = 0}      =>      %b = aten.view %x {size = [1, 8]}
"""

from apir.dialect.aten import AtenOp
from apir.dialect.decompose import canonical_form, inline
from apir.ir import facts
from apir.ir.builder import Rebuild
from apir.ir.graph import Function
from apir.ir.module import Module
from apir.ir.pass_manager import Pass


class Decompose(Pass):
    """Decompose ops into those that have sharding rules, and remove aliases."""

    name = "decompose"
    guarantees = (facts.CANONICAL,)
    precedes = (facts.LAYOUTS_MATCH,)

    def run(self, module: Module) -> None:
        module.entry = _decomposed(module.entry)


def _decomposed(function: Function) -> Function:
    rebuild = Rebuild(function)
    for op in function.ops:
        definition, builder = op.definition, rebuild.builder.like(op)
        if isinstance(definition, AtenOp) and (
            form := canonical_form(definition, op.operand_types, op.attrs, function.device)
        ):
            operands = [rebuild.values[operand] for operand in op.operands]
            rebuild.values.update(zip(op.results, inline(form, builder, operands)))
        else:
            builder.copy(op, rebuild.values, op.attrs_with(_decomposed))
    return rebuild.finish()
