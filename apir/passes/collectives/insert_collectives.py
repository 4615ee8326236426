"""Expand each `dist.reshard` into a chain of collectives.

%p: f32[8, 16@x] partial(y)                           %a = dist.reduce_scatter %p {axis = y, ...} : f32[8@y, 16@x]
%r = dist.reshard %p {to = f32[8@y, 16]}       =>     %r = dist.all_gather %a {axis = x} : f32[8@y, 16]
"""

from apir.analysis.routes import Hop, route
from apir.ir import facts
from apir.ir.builder import Builder
from apir.ir.graph import Op, Value
from apir.ir.patterns import PatternPass, pattern
from apir.ir.types import Stages


@pattern("trait.reshard(x)")
def expand_reshard(builder: Builder, x: Value, op: Op) -> Value:
    target = op.result.type
    return emit_route(builder, x, route(x.type, target), target.stages)


class InsertCollectives(PatternPass):
    """Expand each dist.reshard into a chain of collectives."""

    name = "insert-collectives"
    needs = (facts.LAYOUTS_MATCH,)
    guarantees = (facts.COLLECTIVES_EXPLICIT,)
    precedes = (facts.PIPELINE_SPLIT,)
    patterns = (expand_reshard,)


def emit_route(builder: Builder, value: Value, hops: tuple[Hop, ...], stages: Stages) -> Value:
    """Emit the hops, and leave the result on exactly these stages."""
    for hop in hops:
        builder.stages = hop.result.stages
        value = builder.create(hop.op, [value], hop.attrs).result
    if value.type.stages != stages:
        builder.stages = stages
        value = builder.create("dist.transfer", [value]).result
    return value
