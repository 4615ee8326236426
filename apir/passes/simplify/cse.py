"""Common subexpression elimination, where keeping one value costs less than computing two.

%a = aten.view %h {size = [8, 4]}
%b = aten.view %h {size = [8, 4]}      =>      %a = aten.view %h {size = [8, 4]}
%y = aten.mul %a, %b                           %y = aten.mul %a, %a

Sibling layers each reshape and cast their input. As one value it is gathered, and saved for backward, once.
They also each turn the mask into a bias, and in a step of decoding the host feels every such op.
"""

from apir.analysis.dependence import parameter_dependent
from apir.analysis.gradients import all_tangents
from apir.ir import facts
from apir.ir.definition import attrs_key
from apir.ir.graph import Function, Op
from apir.ir.module import Module
from apir.ir.pass_manager import Pass
from apir.ir.sizes import hint
from apir.ir.traits import Trait

LARGEST_SHARED = 2**20
"""In bytes, of a value that does not depend on weights. It may stay alive through all layers."""


class CommonSubexpressionElimination(Pass):
    """Merge equal reshapes and casts of an activation. Without gradients, also small ops on no weight."""

    name = "cse"
    precedes = (facts.LAYOUTS_MATCH,)

    def run(self, module: Module) -> None:
        first: dict[tuple[object, ...], Op] = {}
        small = set() if all_tangents(module) else _small_ops_without_weights(module.entry)
        for op in module.walk():
            is_of_activation = op.has_trait(Trait.RESHAPE, Trait.CAST) and op.operands[0].producer
            if (is_of_activation or op in small) and not op.is_backward:
                earlier = first.setdefault((op.definition, op.operands, op.result.type, attrs_key(op.attrs)), op)
                # Results that are separate tensors in the model stay separate.
                if earlier is not op and op.function and op.function.terminator not in op.result.uses:
                    op.result.replace_uses_with(earlier.result)
                    op.erase()


def _small_ops_without_weights(function: Function) -> set[Op]:
    """The factories and the pointwise ones."""
    from_weights = parameter_dependent(function)
    return {
        op
        for op in function.ops
        if op.name.startswith("aten.") and not op.has_trait(Trait.RANDOM)
        if not op.operands or op.has_trait(Trait.POINTWISE)
        if len(op.results) == 1 and op.result not in from_weights and hint(op.result.type.nbytes) <= LARGEST_SHARED
    }
