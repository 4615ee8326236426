"""Remove dead code and aliases, and decompose ops into those that have rules.

%a = aten.detach %x
%b = aten.unsqueeze %a {dim = 0}       =>      %c = aten.view %x {size = [8]}
%c = aten.view %b {size = [-1]}
"""

from dataclasses import dataclass

from apir.dialect.aten import AtenOp
from apir.dialect.decompose import canonical_form, inline
from apir.ir import facts
from apir.ir.builder import Builder, Rebuild
from apir.ir.definition import attrs_key
from apir.ir.graph import Function, Op, Value
from apir.ir.module import Module
from apir.ir.pipeline import Pass
from apir.ir.rewriter import apply_patterns, pattern
from apir.passes.simplify.slice_gradients import join_slice_gradients
from apir.passes.simplify.token_order import in_token_order


@pattern("aten.t(aten.t(x))")
def transposed_twice(builder: Builder, x: Value) -> Value:
    return x


@pattern("aten.t(aten.transpose(x, a, b))", "aten.transpose(aten.t(x), a, b)")
def matrix_transposed_twice(builder: Builder, x: Value, a: int, b: int) -> Value | None:
    return x if (a - b) % 2 else None


@pattern("aten.view.default(aten.view.default(x))")
def viewed_twice(builder: Builder, x: Value, op: Op) -> Value:
    shape = op.result.type.shape
    return x if shape == x.type.shape else builder.aten.view(x, shape)


@dataclass
class Canonicalize(Pass):
    """Remove dead code and aliases, and decompose ops into those that have rules."""

    name = "canonicalize"
    guarantees = (facts.CANONICAL,)
    precedes = (facts.LAYOUTS_MATCH,)

    def run(self, module: Module) -> None:
        module.entry.erase_dead_ops()
        module.entry = _decomposed(module.entry)
        apply_patterns(module, [transposed_twice, matrix_transposed_twice, viewed_twice])
        is_stale = False
        for function in module.entry.nested():
            _merge_repeats(function)
            is_stale |= join_slice_gradients(function)
        if is_stale:
            module.entry = _decomposed(module.entry)
        module.entry = in_token_order(module.entry)
        module.entry.erase_dead_ops()


def _decomposed(function: Function) -> Function:
    rebuild = Rebuild(function)
    for op in function.ops:
        definition = op.definition
        form = isinstance(definition, AtenOp) and canonical_form(
            definition, op.operand_types, op.attrs, function.device
        )
        if form:
            operands = [rebuild.values[operand] for operand in op.operands]
            rebuild.values.update(zip(op.results, inline(form, rebuild.builder.like(op), operands)))
        elif definition.regions:
            rebuild.builder.like(op).copy(op, rebuild.values, op.attrs_with(_decomposed))
        else:
            rebuild.copy(op)
    return rebuild.finish()


def _merge_repeats(function: Function) -> None:
    """Sibling layers each view and cast their input. As one value it is gathered, and kept for backward, once."""
    first: dict[tuple[object, ...], Op] = {}
    for op in function.ops:
        if op.name in ("aten.view", "aten._to_copy") and not op.is_backward and op.operands[0].producer:
            earlier = first.setdefault((op.definition, op.operands, op.result.type, attrs_key(op.attrs)), op)
            if earlier is not op and function.terminator not in op.result.uses:
                op.result.replace_uses_with(earlier.result)
