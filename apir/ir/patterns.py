"""Declarative rewrites.

    @pattern("aten.t(aten.t(x))")
    def transposed_twice(builder, x):
        return x

Python's parser reads a pattern's text, and nothing in it is evaluated.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import torch

from apir.errors import Error
from apir.ir.builder import Builder, reinfer_types
from apir.ir.definition import OpDef, lookup, variety
from apir.ir.graph import Function, Op, Value
from apir.ir.module import Module
from apir.ir.pass_manager import Pass
from apir.ir.traits import Trait, trait_set

Captures = dict[str, Any]
_TORCH_CONSTANTS = (torch.dtype, torch.memory_format)


@dataclass(frozen=True)
class CaptureTerm:
    """`x`, or `(x := aten.neg(y))`."""

    name: str
    inner: Any = ...


@dataclass(frozen=True)
class CallTerm:
    """Its arguments are terms: `CallTerm`s, `CaptureTerm`s, literals, `...` for anything, or tuples of terms."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_open: bool
    """Written with a last argument `...`: what the text leaves out may be anything."""
    result: int | None


@dataclass(frozen=True)
class OpTerm(CallTerm):
    definitions: tuple[OpDef, ...]

    def accepts(self, definition: OpDef) -> bool:
        return definition in self.definitions

    def matches(self, op: Op, captures: Captures) -> bool:
        if not self.accepts(op.definition):
            return False
        given, defaults = op.definition.arguments(op.operands, op.attrs), op.definition.parameters or {}
        terms = dict(zip(given, self.args)) | self.kwargs
        if len(terms) < len(self.args) + len(self.kwargs) or not terms.keys() <= given.keys():
            return False
        if not self.is_open:
            terms = {name: default for name, default in defaults.items() if name in given} | terms
        on_floats = bool(op.operands) and all(operand.type.dtype.is_floating_point for operand in op.operands)
        return all(_matches(term, given[name], captures, on_floats) for name, term in terms.items())


@dataclass(frozen=True)
class TraitTerm(CallTerm):
    """`trait.view(x)`: any op with the trait. Positional terms match its operands, and keywords its arguments."""

    trait: Trait

    def accepts(self, definition: OpDef) -> bool:
        return self.trait in definition.traits

    def matches(self, op: Op, captures: Captures) -> bool:
        operands = op.operands[: len(self.args)] if self.is_open else op.operands
        if not self.accepts(op.definition) or not _matches(self.args, operands, captures):
            return False
        given = op.definition.arguments(op.operands, op.attrs) if self.kwargs else {}
        return all(name in given and _matches(term, given[name], captures) for name, term in self.kwargs.items())


def _matches(term: Any, given: Any, captures: Captures, on_floats: bool = False) -> bool:
    """Only to an op on floats is 2 the same as 2.0."""
    match term:
        case CaptureTerm(name, inner):
            fits = _matches(inner, given, captures, on_floats)
            return fits and _matches(captures.setdefault(name, given), given, captures)
        case OpTerm() | TraitTerm():
            if not isinstance(given, Value) or (op := given.producer) is None:
                return False
            chosen = op.results if term.result is None else op.results[term.result :][:1]
            return chosen == (given,) and term.matches(op, captures)
        case list() | tuple():
            is_as_long = isinstance(given, list | tuple) and len(given) == len(term)
            return is_as_long and all(_matches(x, y, captures, on_floats) for x, y in zip(term, given))
    if on_floats and {type(term), type(given)} == {int, float} and term == given:
        term, given = float(term), float(given)
    numbers = int | float | complex
    is_alike = not (isinstance(term, numbers) and isinstance(given, numbers)) or variety(term) == variety(given)
    return term is ... or term is given or (term == given and is_alike)


def read_pattern(text: str) -> tuple[OpTerm | TraitTerm, set[str]]:
    """The outermost call, and the names that it captures."""
    names: set[str] = set()
    try:
        root = _read(ast.parse(f"(\n{text}\n)", mode="eval").body, names)
    except (SyntaxError, ValueError, RecursionError, MemoryError, Error) as error:
        raise Error(f"cannot read the pattern {text!r}: {getattr(error, 'msg', error)}") from None
    if not isinstance(root, OpTerm | TraitTerm) or root.result is not None:
        raise Error(f"the pattern {text!r} must be a call of an op, such as aten.neg(x)")
    return root, names


def _read(node: ast.expr, names: set[str]) -> Any:
    match node:
        case ast.Name("_"):
            return ...
        case ast.Name(name):
            names.add(name)
            return CaptureTerm(name)
        case ast.NamedExpr(ast.Name(name), value):
            names.add(name)
            return CaptureTerm(name, _read(value, names))
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.List(items) | ast.Tuple(items):
            return tuple(_read(item, names) for item in items)
        case ast.Attribute(ast.Name("torch"), name) if isinstance(vars(torch).get(name), _TORCH_CONSTANTS):
            return vars(torch)[name]
        case ast.Call():
            return _read_call(node, None, names)
        case ast.Subscript(ast.Call() as call, ast.Constant(int() as result)):
            return _read_call(call, result, names)
    raise Error(f"{ast.unparse(node)} is not a name, a literal, a list or a call of an op")


def _read_call(call: ast.Call, result: int | None, names: set[str]) -> OpTerm | TraitTerm:
    name = ast.unparse(call.func)
    is_open = bool(call.args) and ast.unparse(call.args[-1]) == "..."
    args = tuple(_read(arg, names) for arg in call.args[: len(call.args) - is_open])
    kwargs = {keyword.arg or "**": _read(keyword.value, names) for keyword in call.keywords}
    if name.startswith("trait."):
        trait_set(name := name.removeprefix("trait."))
        return TraitTerm(args, kwargs, is_open, result, Trait(name))

    def fits(definition: OpDef) -> bool:
        known = definition.parameters
        return known is None or (len(args) <= len(known) and kwargs.keys() <= set(list(known)[len(args) :]))

    overloads = lookup(name)
    if not any(map(fits, overloads)):
        raise Error(f"the arguments of {overloads[0]} are {', '.join(overloads[0].parameters or ())}")
    return OpTerm(args, kwargs, is_open, result, tuple(filter(fits, overloads)))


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
