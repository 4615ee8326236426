"""Common subexpression elimination, for the reshapes and casts of activations.

%a = aten.view %h {size = [8, 4]}
%b = aten.view %h {size = [8, 4]}      =>      %a = aten.view %h {size = [8, 4]}
%y = aten.mul %a, %b                           %y = aten.mul %a, %a

Sibling layers each reshape and cast their input. As one value it is gathered, and saved for backward, once.
"""

from apir.ir import facts
from apir.ir.definition import attrs_key
from apir.ir.graph import Op
from apir.ir.module import Module
from apir.ir.pass_manager import Pass
from apir.ir.traits import Trait


class CommonSubexpressionElimination(Pass):
    """Merge equal reshapes and casts of one activation, in the forward pass."""

    name = "cse"
    precedes = (facts.LAYOUTS_MATCH,)

    def run(self, module: Module) -> None:
        first: dict[tuple[object, ...], Op] = {}
        for op in module.walk():
            if op.has_trait(Trait.RESHAPE, Trait.CAST) and not op.is_backward and op.operands[0].producer:
                earlier = first.setdefault((op.definition, op.operands, op.result.type, attrs_key(op.attrs)), op)
                # Results that are separate tensors in the model stay separate.
                if earlier is not op and op.function and op.function.terminator not in op.result.uses:
                    op.result.replace_uses_with(earlier.result)
                    op.erase()
