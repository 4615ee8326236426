"""Reading types and attributes from a syntax tree."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, TypeVar

from lark import Token

from apir.errors import Error
from apir.ir.dims import Dim, Factor
from apir.ir.mesh import Axis
from apir.ir.module import Module
from apir.ir.printer import WORDS
from apir.ir.size_text import SizeReader
from apir.ir.sizes import hint
from apir.ir.syntax import Node, Source
from apir.ir.types import DTYPE_NAMES, REDUCTIONS, Partial, Stages, TensorType, stage_set

MAX_NESTING = 16
MAX_DIMS = 64
MAX_ELEMENTS = 2**60
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_T = TypeVar("_T")


class LiteralReader:
    """Axes are those of `module`. The trees are typed `Any`: the grammar says what each holds."""

    def __init__(self, source: Source, module: Module) -> None:
        self.source, self.module = source, module
        self.sizes = SizeReader(source, self.count, self.number)

    def at(self, node: Node, make: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
        """Call `make`, and blame the node if it refuses."""
        try:
            return make(*args, **kwargs)
        except Error as error:
            raise self.source.error(node, str(error)) from None

    def number(self, token: Token) -> int | float:
        if not token.lstrip("-").isdigit():
            return float(token)
        if len(token) > 21 or not -(2**63) <= int(token) < 2**64:
            raise self.source.error(token, "this integer does not fit in 64 bits")
        return int(token)

    def count(self, token: Token) -> int:
        if not token.isdigit():
            raise self.source.error(token, "expected a whole number that is not negative")
        return int(self.number(token))

    def string(self, token: Token) -> str:
        try:
            return json.loads(token, strict=False)
        except json.JSONDecodeError as error:
            raise self.source.error((token.start_pos or 0) + error.pos, "strings take only JSON's escapes") from None

    def axis(self, token: Token) -> Axis:
        return self.at(token, self.module.axis, token.lstrip("@"))

    def stages(self, tree: Any) -> Stages:
        if tree is None:
            return None
        for token in tree.children:
            if self.count(token) >= self.module.stage_count:
                raise self.source.error(token, f"there is no stage {token} in {self.module.mesh!r}")
        return stage_set(map(int, tree.children), self.module.stage_count)

    def dim(self, tree: Any) -> Dim:
        segments = [[self._factor(*factor.children) for factor in segment.children] for segment in tree.children]
        if max(map(len, segments)) > MAX_DIMS:
            raise self.source.error(tree, f"a segment has at most {MAX_DIMS} factors")
        is_whole = len(segments) == len(segments[0]) == 1 and not segments[0][0].axes
        dim = Dim.unsharded(segments[0][0].size) if is_whole else self.at(tree, Dim.of, segments)
        if hint(dim.size) > MAX_ELEMENTS:
            raise self.source.error(tree, "a dimension has at most 2**60 elements")
        return dim

    def _factor(self, size: Node, *axes: Token) -> Factor:
        return Factor(self.sizes.length(size), tuple(map(self.axis, axes)))

    def type(self, tree: Any) -> TensorType:
        name, dims, partials, stages = tree.children
        if name not in _DTYPES:
            raise self.source.error(name, f"there is no dtype {str(name)!r}; choose from {', '.join(_DTYPES)}")
        if len(dims.children) > MAX_DIMS:
            raise self.source.error(tree, f"a tensor has at most {MAX_DIMS} dimensions")
        partial = frozenset(self._partial(*each.children) for each in partials.children) if partials else frozenset()
        made = self.at(
            tree, TensorType, _DTYPES[name], tuple(map(self.dim, dims.children)), partial, self.stages(stages)
        )
        if hint(made.numel) > MAX_ELEMENTS:
            raise self.source.error(tree, "a tensor has at most 2**60 elements")
        return made

    def _partial(self, axis: Token, reduction: Token | None = None) -> Partial:
        if reduction is not None and reduction not in REDUCTIONS:
            raise self.source.error(reduction, f"a reduction is one of {', '.join(REDUCTIONS)}")
        return Partial(self.axis(axis), str(reduction or "sum"))

    def attrs(self, tree: Any) -> dict[str, Any]:
        attrs: dict[str, Any] = {}
        for key, value in (each.children for each in tree.children) if tree else ():
            name = self.string(key) if key.type == "STRING" else str(key)
            if name in attrs:
                raise self.source.error(key, f"the attribute {name!r} is given twice")
            attrs[name] = self.value(value, key)
        return attrs

    def value(self, node: Any, owner: Node, depth: int = 0) -> Any:
        match node.type if isinstance(node, Token) else node.data:
            case "NUMBER":
                return self.number(node)
            case "SIZE" | "sum":
                return self.sizes.size(node)
            case "STRING":
                return self.string(node)
            case "NAME" if node in WORDS:
                return WORDS[node]
            case "NAME" if node not in (*self.module.mesh, self.module.microbatch_axis.name):
                problem = (
                    f"{str(node)!r} is no dtype, memory format or axis of {self.module.mesh!r}; a string needs quotes"
                )
                raise self.source.error(node, problem)
            case "NAME" | "SYMBOL":
                return self.axis(node)
            case "dim":
                return self.dim(node)
            case "type":
                return self.type(node)
            case "complex":
                parts = [self.value(part, owner) for part in node.children[1:] if node.children[0] == "complex"]
                if not parts or not all(type(part) in (int, float) for part in parts):
                    raise self.source.error(node, "the only call in an attribute is complex(real, imaginary)")
                return complex(*parts)
        if depth == MAX_NESTING:
            raise self.source.error(owner, f"lists nest at most {MAX_NESTING} deep")
        return tuple(self.value(item, owner, depth + 1) for item in node.children)
