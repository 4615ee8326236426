"""Passes by name: the built-in ones, those of installed packages, and those of a file."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from functools import cache
from importlib.metadata import entry_points
from types import ModuleType

from apir.errors import Error, warn
from apir.ir.pipeline import Pass
from apir.passes.default import default_passes
from apir.passes.lowering.fuse import Fuse

PASSES_GROUP, RULES_GROUP = "apir.passes", "apir.rules"


@cache
def load_plugins() -> None:
    """Declare the rules of installed packages, once. An entry point names a module, or a function to call."""
    for entry in entry_points(group=RULES_GROUP):
        try:
            if callable(loaded := entry.load()):
                loaded()
        except Exception as error:
            warn(f"skipping the rules of the plug-in {entry.name} ({entry.value}): {error!r}")


def known_passes(modules: Iterable[ModuleType] = ()) -> dict[str, type[Pass]]:
    """The built-in passes in their order, then those of installed packages, then those that the modules define."""
    load_plugins()
    known = {each.name: type(each) for each in (*default_passes(), Fuse())}
    for entry in entry_points(group=PASSES_GROUP):
        try:
            known = _with_passes(known, entry.load())
        except Exception as error:
            warn(f"skipping the passes of the plug-in {entry.name} ({entry.value}): {error!r}")
    for module in modules:
        known = _with_passes(known, module)
    return known


def _with_passes(known: dict[str, type[Pass]], source: object) -> dict[str, type[Pass]]:
    if isinstance(source, ModuleType):
        found = [each for each in vars(source).values() if _is_named_pass(each) and each.__module__ == source.__name__]
    elif _is_named_pass(source):
        found = [source]
    else:
        raise Error(f"{source!r} is neither a module nor a subclass of apir.Pass with a name")
    known = dict(known)
    for each in found:
        if (other := known.setdefault(each.name, each)) is not each:
            names = " and ".join(f"{kind.__module__}.{kind.__name__}" for kind in (other, each))
            raise Error(f"two passes are called {each.name!r}: {names}; rename one")
    return known


def _is_named_pass(candidate: object) -> bool:
    return inspect.isclass(candidate) and issubclass(candidate, Pass) and isinstance(vars(candidate).get("name"), str)
