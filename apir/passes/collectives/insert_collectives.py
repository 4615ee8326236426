"""Expand each `dist.reshard` into a chain of collectives.

%p: f32[8, 16@x] partial(y)                           %a = dist.reduce_scatter %p {axis = y, ...} : f32[8@y, 16@x]
%r = dist.reshard %p {to = f32[8@y, 16]}       =>     %r = dist.all_gather %a {axis = x} : f32[8@y, 16]
"""

from dataclasses import dataclass

from apir.analysis.routes import follow, route
from apir.ir import facts
from apir.ir.builder import Builder
from apir.ir.module import Module
from apir.ir.pipeline import Pass


@dataclass
class InsertCollectives(Pass):
    """Expand each dist.reshard into a chain of collectives."""

    name = "insert-collectives"
    needs = (facts.LAYOUTS_MATCH,)
    guarantees = (facts.COLLECTIVES_EXPLICIT,)
    precedes = (facts.PIPELINE_SPLIT,)

    def run(self, module: Module) -> None:
        for op in module.walk():
            if op.name == "dist.reshard":
                source, target = op.operands[0], op.result.type
                op.result.replace_uses_with(
                    follow(Builder.before(op), source, route(source.type, target), target.stages)
                )
                op.erase()
