"""The name of an entry: a digest of everything that the passes' result depends on."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import torch

from apir.dialect.aten import OWN_NAMESPACES, AtenOp
from apir.dialect.rule import RULES, Rule
from apir.dialect.torch_internals import schema_of
from apir.driver.cache.snapshot import CannotCache, dumps
from apir.errors import Error
from apir.ir.definition import OpDef
from apir.ir.module import Module
from apir.ir.pipeline import Pass

VERSION = 1
_PACKAGE = Path(__file__).parents[2]
_IMPORTED_AT = time.time()
_OWN_RULES = dict(RULES)


def key_for(module: Module, passes: Sequence[Pass]) -> str:
    """Raises `CannotCache` where the user's own code takes part, since that may do anything."""
    described = [_describe_pass(each) for each in passes]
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
        if not _is_text_alone(RULES.get(op)):
            raise CannotCache(str(op))
        yield f"{schema_of(op)}: {RULES[op]}"


def _is_text_alone(rule: Rule | None) -> bool:
    return rule is not None and not callable(rule.spec) and not rule.when_split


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
