"""Running a pipeline with the help of the disk cache.

An entry holds the module as it is just before lowering, so it serves every rank; the later passes always run. Its key
is a digest of all that the passes depend on. The IR is pickled, which loads many times faster than its text, and the
pickle can name only the classes and functions listed here.
"""

from __future__ import annotations

import hashlib
import io
import pickle
import time
import types
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from apir.dialect.aten import AtenOp
from apir.dialect.rule import RULES
from apir.dialect.schema import OWN_NAMESPACES
from apir.dialect.torch_internals import schema_of
from apir.errors import Error, recorded_warnings, warn
from apir.formats.cache_folder import open_folder
from apir.ir import facts
from apir.ir.definition import OpDef, lookup
from apir.ir.dims import Dim, Factor
from apir.ir.graph import Function, Location, Op, Value
from apir.ir.interface import Role
from apir.ir.mesh import Axis, Mesh
from apir.ir.module import Module
from apir.ir.pass_manager import Observer, Pass, Pipeline, flatten, gc_paused
from apir.ir.printer import WORDS, print_attr
from apir.ir.types import Partial, TensorType

VERSION = 1
_PACKAGE = Path(__file__).parents[1]
_IMPORTED_AT = time.time()
_OWN_RULES = dict(RULES)


def run_with_cache(pipeline: Pipeline, module: Module, observers: Sequence[Observer] = ()) -> None:
    """The observers see only the passes that run."""
    passes = list(pipeline)
    count = next((index for index, each in enumerate(passes) if facts.LOWERED in each.guarantees), 0)
    # The ranks to lower are no part of the key, and no earlier pass may depend on them.
    ranks = module.options.pop("ranks", None)
    _load_or_run(passes[:count], module, observers)
    if ranks is not None:
        module.options["ranks"] = ranks
    Pipeline(passes[count:]).run(module, observers)


def _load_or_run(passes: Sequence[Pass], module: Module, observers: Sequence[Observer]) -> None:
    with open_folder() as folder:
        key = None
        with suppress(CannotCache), gc_paused():
            key = key_for(module, passes) if folder and passes else None
        if folder is None or key is None:
            Pipeline(passes).run(module, observers)
        elif (data := folder.read(key)) is None or not _load(data, module):
            with recorded_warnings() as given:
                Pipeline(passes).run(module, observers)
            with suppress(CannotCache), gc_paused():
                folder.write(key, dumps((vars(module), given)))


def _load(data: bytes, module: Module) -> bool:
    """Give the module its stored state and repeat the passes' warnings, or else leave it as it was."""
    try:
        with gc_paused():
            state, messages = loads(data)
    except CannotCache:
        return False
    vars(module).update(state)
    for message in messages:
        warn(message)
    return True


def key_for(module: Module, passes: Sequence[Pass]) -> str:
    """Raises `CannotCache` where the user's own code takes part, since that may do anything."""
    described = [_describe_pass(each) for each in flatten(passes)]
    definitions: set[OpDef] = set()
    dumps(vars(module), definitions)
    state = {name: value for name, value in vars(module).items() if name != "functions"}
    try:
        text = str(module)
    except Error as error:
        raise CannotCache from error
    if (code := _own_code()) is None:
        raise CannotCache("apir's files are not those that were imported")
    surroundings = VERSION, code, torch.__version__, torch.version.git_version, torch.get_default_dtype()
    parts = surroundings, described, sorted(_users_rules(definitions)), state, text
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _describe_pass(a_pass: Pass) -> str:
    kind = type(a_pass)
    if not kind.__module__.startswith("apir."):
        raise CannotCache(a_pass.name)
    # A pass may set its tolerance as it runs, and only a check reads it.
    dumps(options := {name: value for name, value in vars(a_pass).items() if name != "tolerance"})
    return f"{kind.__module__}.{kind.__qualname__}{options}"


def _users_rules(definitions: set[OpDef]) -> Iterator[str]:
    """Any op of PyTorch's own may come out of a decomposition. Other ops matter only if the module has them."""
    custom = {each.op for each in definitions if isinstance(each, AtenOp) and each.op.namespace not in OWN_NAMESPACES}
    own = (op for op in RULES.keys() | _OWN_RULES.keys() if RULES.get(op) is not _OWN_RULES.get(op))
    for op in custom.union(op for op in own if op.namespace in OWN_NAMESPACES):
        if (rule := RULES.get(op)) is None or callable(rule.spec) or rule.when_split:
            raise CannotCache(str(op))
        yield f"{schema_of(op)}: {rule}"


@cache
def _own_code() -> str | None:
    """It stands for apir's version, its passes and its rules, in a checkout too."""
    digest = hashlib.sha256()
    try:
        files = sorted(_PACKAGE.rglob("*.py"))
        for file in files:
            digest.update(repr((str(file.relative_to(_PACKAGE)), hashlib.sha256(file.read_bytes()).digest())).encode())
            if file.stat().st_mtime > _IMPORTED_AT:
                return None
    except OSError:
        return None
    return digest.hexdigest() if files else None


class CannotCache(Exception):
    """Something has no form that is sure to mean the same in another process."""


def dumps(item: Any, definitions: set[OpDef] | None = None) -> bytes:
    """`definitions` gets those of all the ops in the item."""
    file = io.BytesIO()
    _Pickler(file, set() if definitions is None else definitions).dump(item)
    return file.getvalue()


def loads(data: bytes) -> Any:
    try:
        return _Unpickler(io.BytesIO(data)).load()
    except Exception as error:
        raise CannotCache from error


def _flat(function: Function) -> tuple[Any, ...]:
    ops = function.ops
    values = [*function.args, *(result for op in ops for result in op.results)]
    number = {value: index for index, value in enumerate(values)}.__getitem__
    return (
        (function.name, function.attrs, function.device),
        [arg.type for arg in function.args],
        [
            (
                op.definition,
                [*map(number, op.operands)],
                (dict(op.attrs), op.result_types, op.location, op.is_backward, op.stages),
            )
            for op in ops
        ],
        [(value.name, value.attrs) for value in values],
        [*zip(map(number, function.results), function.result_attrs)],
    )


def _function(header: Any, arg_types: Any, ops: Any, details: Any, results: Any) -> Function:
    function = Function(*header)
    values: list[Value] = [function.add_arg(held) for held in arg_types]
    for definition, operands, rest in ops:
        op = Op(definition, [values[number] for number in operands], *rest)
        function.insert(op, function.terminator)
        values += op.results
    for value, (name, attrs) in zip(values, details):
        value.name, value.attrs = name, attrs
    for number, attrs in results:
        function.add_result(values[number], attrs)
    return function


def _definition(full_name: str) -> OpDef:
    return lookup(full_name)[0]


def _word(word: str) -> Any:
    return WORDS[word]


_CLASSES = frozenset([Axis, Dim, Factor, Location, Mesh, Partial, Role, TensorType, complex])
_NAMED: dict[tuple[str, str], Any] = {
    (each.__module__, each.__name__): each for each in list[Any]([*_CLASSES, _function, _definition, _word])
}


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, definitions: set[OpDef]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._definitions = definitions

    def reducer_override(self, item: Any) -> Any:
        """Pickle asks this about all but numbers, text and the built-in containers."""
        if type(item) in _CLASSES:
            return NotImplemented
        if isinstance(item, type | types.FunctionType) and _NAMED.get((item.__module__, item.__name__)) is item:
            return NotImplemented
        if type(item) is Function:
            return _function, _flat(item)
        if isinstance(item, OpDef):
            self._definitions.add(item)
            return _definition, (item.full_name,)
        if isinstance(item, torch.dtype | torch.memory_format) and item in WORDS.values():
            return _word, (print_attr(item),)
        raise CannotCache(type(item).__name__)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _NAMED[module, name]
