"""apir: an auto-parallel compiler for PyTorch."""

from apir import dialect as _dialect  # noqa: F401
from apir.dialect.rule import each, rule
from apir.dialect.rule_check import check_rule
from apir.dialect.signature import Spec
from apir.errors import CheckError, Error
from apir.ir.builder import Builder
from apir.ir.mesh import Mesh
from apir.ir.parser import parse
from apir.ir.pipeline import Pass
from apir.ir.rewriter import PatternPass, pattern

__all__ = [
    "Builder",
    "CheckError",
    "Error",
    "Mesh",
    "Pass",
    "PatternPass",
    "Spec",
    "check_rule",
    "each",
    "parse",
    "pattern",
    "rule",
]
