"""Which code is the user's, and which of its lines is running."""

from __future__ import annotations

import enum
import os
import sys
import sysconfig
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from types import FrameType

from apir.frontend.torch_internals import CALLS_A_MODULE
from apir.ir.graph import Location


def _folders_of(*packages: str) -> tuple[str, ...]:
    return tuple(os.path.dirname(spec.origin) + os.sep for spec in map(find_spec, packages) if spec and spec.origin)


# PyTorch computes with symbolic sizes in SymPy.
_PACKAGES = ("torch", "numpy", "apir", "apir_tools", "sympy", "mpmath")
_LIBRARIES = _folders_of(*_PACKAGES)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep

(_TORCH,) = _folders_of("torch")
_APIR = _folders_of("apir", "apir_tools")
_FOLLOWED = ("torch.nn.", "torch.distributions.", "torch.ao.", "torch.optim.", "torch.utils.data.")
_CALLS_MODULES = "torch.nn.modules.module"
"""The key of a call covers what this reads."""


class CodeOrigin(enum.Enum):
    USER = enum.auto()
    FOLLOWED = enum.auto()
    """The parts of PyTorch that models are made of. What they read is guarded, as for the user's code."""
    LIBRARY = enum.auto()
    INTERNAL = enum.auto()
    """What tracing itself runs."""


@cache
def origin_of(file: str) -> CodeOrigin:
    if is_user_file(file):
        return CodeOrigin.USER
    if file.startswith(_TORCH):
        name = "torch." + file.removeprefix(_TORCH).removesuffix(".py").replace(os.sep, ".")
        is_internal = name.startswith(("torch._", "torch.fx.", "torch.utils._", "torch.overrides"))
        is_internal &= not name.endswith("__init__") or name.count(".") > 1
        if is_internal:
            return CodeOrigin.INTERNAL
        return CodeOrigin.FOLLOWED if is_followed_module(name) else CodeOrigin.LIBRARY
    return CodeOrigin.INTERNAL if file.startswith(_APIR) or "sympy" in file or "mpmath" in file else CodeOrigin.LIBRARY


def origin_of_frame(frame: FrameType | None) -> CodeOrigin:
    """Generated code, such as a dataclass's `__init__`, goes with the module whose globals it has."""
    if frame is None:
        return CodeOrigin.INTERNAL
    file = frame.f_code.co_filename
    return origin_of(frame.f_globals.get("__file__") or file if file == "<string>" else file)


def is_followed_module(name: object) -> bool:
    return (str(name).startswith(_FOLLOWED) and name != _CALLS_MODULES) or is_user_module(name)


def is_own_module(name: object) -> bool:
    """Whether it is the user's, and no installed package."""
    return is_user_module(name) and not is_installed(getattr(sys.modules.get(str(name)), "__file__", None) or "")


def is_installed(file: str) -> bool:
    return "-packages" + os.sep in file


@cache
def is_user_file(file: str) -> bool:
    """Other packages, such as transformers, count as the user's."""
    if file.startswith(_STANDARD_LIBRARY):
        return is_installed(file) and not file.startswith(_LIBRARIES)
    return not file.startswith((*_LIBRARIES, "<frozen "))


def is_user_module(name: object) -> bool:
    package = str(name).partition(".")[0]
    if package in _PACKAGES:
        return False
    file = getattr(sys.modules.get(package), "__file__", None)
    return is_user_file(file) if file else package not in sys.stdlib_module_names


class Unwatched:
    """What apir itself does inside is not to be taken for the user's code. As a generator, it would be followed too."""

    def __enter__(self) -> None:
        # cProfile's hook is no callable, and could not be put back.
        self._profiler = profiler if callable(profiler := sys.getprofile()) else None
        if self._profiler:
            sys.setprofile(None)

    def __exit__(self, *_: object) -> None:
        if self._profiler:
            sys.setprofile(self._profiler)


def running_line(module_paths: Mapping[int, str] | None = None) -> Location:
    """The innermost line of the user's, and the innermost of the modules whose paths are given by `id`."""
    file, line, path = "", 0, None if module_paths else ""
    frame = sys._getframe().f_back
    while frame is not None and not (file and path is not None):
        code = frame.f_code
        if not file and is_user_file(code.co_filename):
            file, line = code.co_filename, frame.f_lineno or 0
        if path is None and module_paths and code.co_name in CALLS_A_MODULE:
            path = module_paths.get(id(frame.f_locals.get("self")))
        frame = frame.f_back
    return Location(file, line, path or "")
