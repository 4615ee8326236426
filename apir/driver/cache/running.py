"""Running a pipeline with the help of the disk cache.

An entry holds the module as it is just before lowering, so it serves every rank. The later passes always run.
"""

from __future__ import annotations

from collections.abc import Sequence

from apir.driver.cache.folder import Folder, open_folder
from apir.driver.cache.key import key_for
from apir.driver.cache.snapshot import CannotCache, dumps, loads
from apir.errors import recorded_warnings, warn
from apir.ir import facts
from apir.ir.collector import collector_paused
from apir.ir.module import Module
from apir.ir.pipeline import Observer, Pass, Pipeline


def run_with_cache(pipeline: Pipeline, module: Module, observers: Sequence[Observer] = ()) -> None:
    """The observers see only the passes that run."""
    passes = list(pipeline)
    count = next((index for index, each in enumerate(passes) if facts.LOWERED in each.guarantees), 0)
    # The ranks to lower are no part of the key, and no earlier pass may depend on them.
    own = {name: module.options.pop(name) for name in module.options.keys() & {"ranks"}}
    with open_folder() as folder:
        if folder is None or not count:
            Pipeline(passes[:count]).run(module, observers)
        else:
            _load_or_run(folder, passes[:count], module, observers)
    module.options |= own
    Pipeline(passes[count:]).run(module, observers)


def _load_or_run(folder: Folder, passes: Sequence[Pass], module: Module, observers: Sequence[Observer]) -> None:
    try:
        with collector_paused():
            key = key_for(module, passes)
    except CannotCache:
        key = None
    if key is None:
        Pipeline(passes).run(module, observers)
        return
    if (messages := _load(folder.read(key), module)) is not None:
        for message in messages:
            warn(message)
        return
    with recorded_warnings() as given:
        Pipeline(passes).run(module, observers)
    try:
        with collector_paused():
            folder.write(key, dumps((vars(module), given)))
    except CannotCache:
        pass


def _load(data: bytes | None, module: Module) -> list[str] | None:
    """Gives the module its stored state, and returns the passes' warnings. None leaves the module as it was."""
    if data is None:
        return None
    try:
        with collector_paused():
            state, messages = loads(data)
    except CannotCache:
        return None
    vars(module).update(state)
    return messages
