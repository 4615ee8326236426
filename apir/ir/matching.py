"""The text of a pattern, such as `aten.mul(x, aten.sigmoid(x))`, and matching it against ops.

Python's parser reads the text. Nothing in it is evaluated.
"""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import Any

import torch

from apir.errors import Error
from apir.ir.definition import OpDef, lookup, variety
from apir.ir.graph import Op, Value
from apir.ir.traits import Trait, trait_set

Captures = dict[str, Any]
_ANYTHING = "_"


@dataclass(frozen=True)
class Capture:
    """`x`, or `(x := aten.neg(y))`."""

    name: str
    inner: Any = ...


@dataclass(frozen=True)
class OpTerm:
    """A call. Its arguments are terms: `OpTerm`s, `Capture`s, literals, `...` for anything, or tuples of terms."""

    definitions: tuple[OpDef, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_open: bool
    """Written with a last argument `...`: those left out need not have their defaults."""
    result: int | None = None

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
class TraitTerm:
    """`trait.view(x)`: any op with the trait. Positional terms match its operands, and keywords its arguments."""

    trait: Trait
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_open: bool
    """Written with a last argument `...`: the op may have more operands."""
    result: int | None = None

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
        case Capture(name, inner):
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
        case ast.Name(name) if name == _ANYTHING:
            return ...
        case ast.Name(name):
            names.add(name)
            return Capture(name)
        case ast.NamedExpr(ast.Name(name), value):
            names.add(name)
            return Capture(name, _read(value, names))
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.List(items) | ast.Tuple(items):
            return tuple(_read(item, names) for item in items)
        case ast.Attribute(ast.Name("torch"), name) if isinstance(
            vars(torch).get(name), torch.dtype | torch.memory_format
        ):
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
        return TraitTerm(Trait(name), args, kwargs, is_open, result)

    def fits(definition: OpDef) -> bool:
        known = definition.parameters
        return known is None or (len(args) <= len(known) and kwargs.keys() <= set(list(known)[len(args) :]))

    overloads = lookup(name)
    if not any(map(fits, overloads)):
        raise Error(f"the arguments of {overloads[0]} are {', '.join(overloads[0].parameters or ())}")
    return OpTerm(tuple(filter(fits, overloads)), args, kwargs, is_open, result)
