"""apir: an auto-parallel compiler for PyTorch."""

from apir import dialect as _dialect  # noqa: F401
from apir.errors import CheckError, Error
from apir.ir.builder import Builder
from apir.ir.mesh import Mesh
from apir.ir.parser import parse
from apir.ir.pipeline import Pass
from apir.ir.rewriter import PatternPass, pattern

__all__ = ["Builder", "CheckError", "Error", "Mesh", "Pass", "PatternPass", "parse", "pattern"]
