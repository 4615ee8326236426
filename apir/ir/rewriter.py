"""Declarative rewrites.

@pattern("aten.t(aten.t(x))")
def transposed_twice(builder, x):
    return x
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, ClassVar

from apir.errors import Error
from apir.ir.builder import Builder, reinfer_types
from apir.ir.definition import OpDef
from apir.ir.graph import Function, Op, Value
from apir.ir.matching import Captures, read_pattern
from apir.ir.module import Module
from apir.ir.pass_manager import Pass

Replacement = Value | Sequence[Value] | None
_ROOT = "op"
_REWRITES_PER_OP, _SPARE_REWRITES = 10, 1000


class Pattern:
    """One or more ways to write a computation, and the function that builds its replacement."""

    def __init__(self, texts: Sequence[str], build: Callable[..., Replacement]) -> None:
        self.name, self._build, self._roots = getattr(build, "__name__", texts[0]), build, []
        signature = inspect.signature(build)
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        self._takes = set(list(signature.parameters)[1:])
        for text in texts:
            root, names = read_pattern(text)
            if _ROOT in names:
                raise Error(f"the pattern {text!r} cannot capture {_ROOT!r}: that name stands for the matched op")
            try:
                signature.bind(None, **self._arguments(dict.fromkeys(names), None))
            except TypeError as error:
                raise Error(f"{self.name} must take the builder, then names from {text!r}: {error}") from None
            self._roots.append(root)

    def accepts(self, definition: OpDef) -> bool:
        return any(root.accepts(definition) for root in self._roots)

    def rewrite(self, op: Op, changes_layouts: bool = False) -> list[Op] | None:
        """Replace the op if it matches. Returns the new ops, or None if nothing changed."""
        for root in self._roots:
            captures: Captures = {}
            if not root.matches(op, captures):
                continue
            previous = op._previous
            try:
                values = self._checked(self._build(Builder.before(op), **self._arguments(captures, op)), op)
            except Error as error:
                raise Error(f"the pattern {self.name} failed on {op.name} at {op.location}: {error}") from error
            # Another layout would change the types of later ops, and types never change.
            if values is not None and not changes_layouts and tuple(each.type for each in values) != op.result_types:
                values = None
            made = []
            while (previous := previous._next) is not op:
                made.append(previous)
            if values is None:
                for each in reversed(made):
                    each.erase()
                continue
            for old, new in zip(op.results, values):
                new.name = new.name or old.name
                old.replace_uses_with(new)
            op.erase()
            _erase_dead([*made, *(operand.producer for operand in op.operands)])
            return made
        return None

    def _arguments(self, captures: Captures, op: Op | None) -> dict[str, Any]:
        taken = {name: value for name, value in captures.items() if self._takes_all or name in self._takes}
        return taken | {_ROOT: op} if _ROOT in self._takes else taken

    @staticmethod
    def _checked(replacement: Replacement, op: Op) -> tuple[Value, ...] | None:
        if op.function is None:
            raise Error("it must return the replacement, and leave erasing to the rewriter")
        if replacement is None:
            return None
        values = tuple(replacement) if isinstance(replacement, list | tuple) else (replacement,)
        if not all(isinstance(value, Value) for value in values):
            raise Error(f"it must return a value, a tuple of values or None, not {replacement!r}")
        types = [value.type for value in values]
        if [each.replicated for each in types] != [each.replicated for each in op.result_types]:
            raise Error(f"it returned {types} in place of {list(op.result_types)}")
        return None if set(values) & set(op.results) else values


def pattern(text: str, /, *alternatives: str) -> Callable[[Callable[..., Replacement]], Pattern]:
    """Decorate a function that builds the replacement for whatever matches one of the texts.

    It takes a builder, then any of the captured names, and `op` for the outermost op. It returns a value for each
    result of that op, or None to decline. An argument that the text leaves out must have its default.
    """
    if not all(isinstance(each, str) for each in (text, *alternatives)):
        raise Error('apir.pattern takes text, as in @apir.pattern("aten.neg(aten.neg(x))")')
    return lambda build: Pattern((text, *alternatives), build)


def apply_patterns(target: Module | Function, patterns: Iterable[Pattern], changes_layouts: bool = False) -> int:
    """Rewrite until nothing matches, trying the patterns in order. Returns the number of rewrites.

    With `changes_layouts` a replacement may have another layout, and the caller must then use `reinfer_types`.
    """
    patterns = list(patterns)
    for each in patterns:
        if not isinstance(each, Pattern):
            raise Error(f"{each!r} is not a pattern; decorate it with @apir.pattern(...)")
    functions = target.functions if isinstance(target, Module) else [target]
    return sum(_rewrite_function(each, patterns, changes_layouts) for outer in functions for each in outer.nested())


def _rewrite_function(function: Function, patterns: list[Pattern], changes_layouts: bool) -> int:
    limit = _SPARE_REWRITES + _REWRITES_PER_OP * len(function.ops)
    count, before = 0, -1
    candidates = cache(lambda definition: [each for each in patterns if each.accepts(definition)])
    # Users come after what they use, so one sweep does nearly all. The next catches what depended on use counts.
    while count > before:
        before, pending = count, function.ops[::-1]
        while pending:
            op = pending.pop()
            for each in candidates(op.definition):
                if op.function and (made := each.rewrite(op, changes_layouts)) is not None:
                    pending += reversed(made)
                    if (count := count + 1) > limit:
                        raise Error(
                            f"the pattern {each.name} still matches {op.name} at {op.location} after {limit} rewrites; "
                            "it must return None for what it, or another pattern, has just built"
                        )
    return count


def _erase_dead(pending: list[Op | None]) -> None:
    while pending:
        op = pending.pop()
        if op and op.function and op.is_dead:
            op.erase()
            pending += [operand.producer for operand in op.operands]


class PatternPass(Pass):
    """A pass that applies its `patterns` until none matches."""

    patterns: ClassVar[Sequence[Pattern]]
    changes_layouts: ClassVar[bool] = False
    """Accept replacements in another layout, and infer the later types again. Only before `propagate-sharding`."""

    def run(self, module: Module) -> None:
        if not isinstance(getattr(self, "patterns", None), list | tuple):
            raise Error(f"the pass {self.name} needs `patterns`, a list of functions decorated with @apir.pattern")
        if apply_patterns(module, self.patterns, self.changes_layouts) and self.changes_layouts:
            module.functions = [reinfer_types(function) for function in module.functions]
