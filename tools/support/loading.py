"""What the commands read and write: IR text, Python files, tensors."""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import apir
from apir.analysis.dependence import role_of
from apir.errors import Error
from apir.formats.documents import write_atomically
from apir.frontend.structure import flatten
from apir.ir.interface import Role
from apir.ir.mesh import Mesh
from apir.ir.module import Module
from apir.ir.printer import value_names
from apir.ir.syntax import MAX_CHARACTERS, Source

STANDARD_INPUT = "<stdin>"
Example = tuple[torch.nn.Module, tuple[Any, ...], dict[str, Any]]
"""A model, with the arguments and keywords of a call."""


def read_text(path: str) -> Source:
    with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
        data = file.read(MAX_CHARACTERS + 1)
    name = STANDARD_INPUT if path == "-" else path
    if len(data) > MAX_CHARACTERS:
        raise Error(f"{name} is larger than the limit of {MAX_CHARACTERS} bytes")
    try:
        return Source(data.decode(), name)
    except UnicodeDecodeError as error:
        offset = len(Source(data[: error.start].decode(), name).text)
        source = Source(data.decode(errors="replace"), name)
        raise source.error(offset, "this is not UTF-8; save the file as UTF-8") from None


def write_text(path: str, text: str) -> None:
    if path == "-":
        print(text, end="", flush=True)
    else:
        write_atomically(path, text)


def import_file(path: str) -> ModuleType:
    """Run a Python file once, as a module that can import its neighbours."""
    file = Path(path).resolve(strict=True)
    name = re.sub(r"\W", "_", file.stem)
    # A file called like another module (`types.py`) must not take its place.
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(file):
        name += "_"
    if name not in sys.modules:
        loader = importlib.machinery.SourceFileLoader(name, str(file))
        spec = importlib.util.spec_from_file_location(name, file, loader=loader)
        assert spec is not None
        sys.path.append(str(file.parent))
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def is_python(target: str) -> bool:
    return re.search(r"\.py(:\w*)?$", target) is not None


def call_function(target: str, seed: int = 0, on_meta: bool = False) -> Example:
    """`file.py:function`, where the function returns a model and its example inputs."""
    path, _, name = target.rpartition(":")
    if not path.endswith(".py") or not name:
        raise Error(f"name the function that returns the model and its inputs, as in {target.rstrip(':')}:build")
    torch.manual_seed(seed)
    if not callable(function := getattr(import_file(path), name, None)):
        raise Error(f"{path} has no function called {name!r}")
    with torch.device("meta") if on_meta else contextlib.nullcontext():
        return _model_and_inputs(function(), target)


def capture_function(target: str, mesh: Mesh, seed: int) -> Module:
    model, args, kwargs = call_function(target, seed)
    module = apir.capture(model, mesh, *args, **kwargs)
    numbers = [index for index, arg in enumerate(module.entry.args) if role_of(arg) == Role.INPUT]
    module.bound |= zip(numbers, (leaf for leaf in flatten((args, kwargs))[1] if isinstance(leaf, torch.Tensor)))
    return module


def _model_and_inputs(returned: object, target: str) -> Example:
    match returned:
        case (torch.nn.Module() as model, Mapping() as kwargs):
            return model, (), dict(kwargs)
        case (torch.nn.Module() as model, tuple() | list() as args):
            return model, tuple(args), {}
        case (torch.nn.Module() as model, tuple() | list() as args, Mapping() as kwargs):
            return model, tuple(args), dict(kwargs)
        case (torch.nn.Module() as model, torch.Tensor() as first, *others):
            return model, (first, *others), {}
    raise Error(f"{target} must return a model and its inputs: (model, (x, y)) or (model, {{'x': x}})")


def read_inputs(path: str, module: Module) -> dict[int, torch.Tensor]:
    """Tensors by the number of their argument."""
    with open(path, "rb") as file:
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            raise Error(f"{path} is not a list or dict of tensors saved by torch.save") from error
    function = module.entry
    if isinstance(saved, Mapping):
        names = value_names(function)
        numbers = {names[arg]: index for index, arg in enumerate(function.args)}
        if unknown := [name for name in saved if name not in numbers]:
            raise Error(f"{path} has a tensor for {unknown[0]!r}, but the arguments are {', '.join(numbers)}")
        return {numbers[name]: tensor for name, tensor in saved.items()}
    tensors: list[Any] = list(saved) if isinstance(saved, list | tuple) else [saved]
    roles = [role_of(arg) for arg in function.args]
    for left_out in ((), (Role.RANDOM, Role.TANGENT), set(roles) - {Role.INPUT}):
        if len(indices := [index for index, role in enumerate(roles) if role not in left_out]) == len(tensors):
            return dict(zip(indices, tensors))
    counts = f"{len(roles)} arguments, {len(indices)} of them inputs"
    raise Error(f"{path} holds {len(tensors)} tensors, but @{function.name} has {counts}")
