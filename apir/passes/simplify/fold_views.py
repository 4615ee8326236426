"""Fold chains of views.

%a = aten.view %x {size = [1, 2, 4]}
%b = aten.view %a {size = [8]}      =>      %b = aten.view %x {size = [8]}
"""

from apir.ir import facts
from apir.ir.builder import Builder
from apir.ir.graph import Op, Value
from apir.ir.patterns import PatternPass, pattern


@pattern("aten.t(aten.t(x))", "aten.t(aten.transpose(x, a, b))", "aten.transpose(aten.t(x), a, b)")
def transposed_twice(builder: Builder, x: Value, a: int = 0, b: int = 1) -> Value | None:
    return x if (a - b) % 2 else None


@pattern("trait.reshape(trait.reshape(x))")
def reshaped_twice(builder: Builder, x: Value, op: Op) -> Value:
    shape = op.result.type.shape
    return x if shape == x.type.shape else builder.aten.view(x, shape)


class FoldViews(PatternPass):
    """Make two reshapes one, and remove transposes that cancel."""

    name = "fold-views"
    precedes = (facts.LAYOUTS_MATCH,)
    patterns = (transposed_twice, reshaped_twice)
