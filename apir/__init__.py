"""apir: an auto-parallel compiler for PyTorch."""

from apir import dialect as _dialect  # noqa: F401
from apir.errors import CheckError, Error
from apir.ir.mesh import Mesh

__all__ = ["CheckError", "Error", "Mesh"]
