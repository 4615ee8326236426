"""Checks that a module is well formed, by inferring every type again."""

from apir.errors import Error
from apir.ir.graph import Function, Op
from apir.ir.module import Module
from apir.ir.types import covers

LAYOUTS_MATCH = "layouts-match"
"""The guarantee that no op needs communication other than that which the IR spells out."""


class VerifyError(Error):
    def __init__(self, op: Op, problem: str) -> None:
        super().__init__(f"{op.name} at {op.location}: {problem}" if op.location.file else f"{op.name}: {problem}")
        self.op, self.problem = op, problem


def verify(module: Module) -> None:
    for function in module.functions:
        _verify_function(function, LAYOUTS_MATCH in module.guarantees)


def _verify_function(function: Function, layouts_match: bool) -> None:
    defined = set(function.args)
    for op in (*function.ops, function.terminator):
        for index, operand in enumerate(op.operands):
            if operand not in defined:
                raise VerifyError(op, f"operand {index} is not defined before it in @{function.name}")
        if op is not function.terminator:
            _verify_types(op, layouts_match)
        for name in op.definition.regions:
            _verify_region(op, op.attrs[name], layouts_match)
        defined.update(op.results)


def _verify_region(op: Op, region: Function, layouts_match: bool) -> None:
    if any(arg.type.stages is not None for arg in region.args) or any(each.stages is not None for each in region.ops):
        raise VerifyError(op, "a region runs where its op does, so nothing in it names stages")
    if found := next((each for each in region.ops if each.name.startswith("pipe.")), None):
        raise VerifyError(found, "it cannot be in a region")
    _verify_function(region, layouts_match)


def _verify_types(op: Op, layouts_match: bool) -> None:
    try:
        inferred = op.definition.infer_meta(op.operand_types, op.attrs, op.site)
        op.definition.verify(op)
        needed = op.definition.operand_types(op.operand_types, op.attrs, op.site) if layouts_match else ()
    except Error as error:
        raise VerifyError(op, str(error)) from error
    if inferred != op.result_types:
        raise VerifyError(op, f"its results are {list(op.result_types)}, but its operands give {list(inferred)}")
    for index, (given, wanted) in enumerate(zip(op.operand_types, needed)):
        if given.on(None) != wanted.on(None) or not covers(given.stages, wanted.stages):
            raise VerifyError(op, f"operand {index} is {given}, but it needs {wanted}; reshard it first")
