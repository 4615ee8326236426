"""`apir.load`: all ranks check what they will read before anything changes, and undo a load that fails even so."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from apir.checkpoint.folder import is_checkpoint, lineage
from apir.checkpoint.formats.dcp import DcpReader, is_dcp
from apir.checkpoint.formats.native import METADATA, Damaged, NativeReader, read_serial
from apir.checkpoint.load_plan import LoadPlan, StateChange, belongs_elsewhere, plan_part, tree_for
from apir.checkpoint.parts import OPTIMIZER, RESERVED, VALUE, StatePart, generators_part, parts_of, path_and_state
from apir.checkpoint.ranks import Ranks
from apir.checkpoint.saving import let_saves_end
from apir.checkpoint.serialization import rebuild, tensor_keys
from apir.errors import Error, warn
from apir.materialize.backup import restored_on_failure
from apir.materialize.slots import listed
from apir.signals import signals_held
from apir.storage.paths import AnyPath
from apir.storage.progress import showing_progress

_WHAT = "apir.load"
_ATTEMPTS = 20
"""How often it starts again because another job has saved meanwhile."""


class Loaded(Mapping[str, Any]):
    """All that the checkpoint holds, by name. Tensors are read when they are asked for, in full."""

    def __init__(self, plan: LoadPlan) -> None:
        self._reader, self._ranks, self.path = plan.reader, plan.ranks, plan.reader.path
        self.missing_keys, self.unexpected_keys = list(plan.missing), plan.unexpected
        entries = plan.reader.index.entries
        self._entries = {name: each for name, each in entries.items() if not name.startswith(f"{RESERVED}.")}
        self._read: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name in self._read:
            return self._read[name]
        entry = self._entries[name]
        if problem := belongs_elsewhere(name, self._reader, self._ranks):
            raise Error(f"in the checkpoint {self.path}, {problem}")
        return rebuild(tree_for(entry, self._reader, self._ranks), self._reader)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<{listed(self)} from {self.path}>"

    def _read_values(self) -> None:
        """So that they can be asked for after the files have been replaced."""
        for name, entry in self._entries.items():
            is_small = entry.kind == VALUE and not any(tensor_keys(entry.tree))
            if is_small and not belongs_elsewhere(name, self._reader, self._ranks):
                self._read[name] = self[name]


def load(*path_and_things: Any, strict: bool = True, weights_only: bool = False, **named: Any) -> Loaded:
    """Load a checkpoint from any mesh into the things given by name, in place, and restore the random generators.

    Every rank calls it. The result has the saved values, as in `result["step"]`, and the `missing_keys` and
    `unexpected_keys`, which are an error if `strict`. With `weights_only`, only the models change. A checkpoint that
    is damaged or does not fit changes nothing. Of a folder of numbered checkpoints, it loads the newest intact one.
    """
    path, state = path_and_state(path_and_things, _WHAT)
    if (loaded := load_newest(path, parts_of(state, named, _WHAT, weights_only), strict, weights_only)) is not None:
        return loaded
    if path.is_file():
        raise Error(f"{path} is a file, and a checkpoint is a folder. For a file of weights, use apir.load_weights")
    raise Error(f"there is no checkpoint at {path}: {'the folder holds none' if path.exists() else 'no such folder'}")


def load_newest(path: AnyPath, parts: list[StatePart], strict: bool, weights_only: bool) -> Loaded | None:
    let_saves_end()
    ranks = Ranks(parts, _WHAT)

    def look() -> list[tuple[str, int | None]]:
        return ranks.agree(lambda: [] if ranks.rank else _candidates(path), f"load the checkpoint {path}")[0]

    for _ in range(_ATTEMPTS):
        errors: list[Damaged] = []
        for name, _ in (found := look()):
            with contextlib.ExitStack() as files:
                try:
                    plan, loaded = _plan_together(path / name, parts, ranks, strict, weights_only, files)
                    for note in (*(f"{each}. Loading {path / name} in its place" for each in errors), *plan.warnings):
                        warn(note)
                    _carry_out(plan)
                    return loaded
                except Damaged as error:
                    if look() != found:
                        break
                    errors.append(error)
        else:
            if errors:
                raise errors[0]
            return None
    raise Error(f"cannot load the checkpoint {path}: another job replaces it faster than it can be read")


def _candidates(path: AnyPath) -> list[tuple[str, int | None]]:
    """Newest first, each with its serial number."""
    if is_checkpoint(path) or (path / METADATA).exists() or is_dcp(path):
        return [(".", read_serial(path))]
    return [(each.path.name, each.serial) for each in lineage(path)]


def _plan_together(
    path: AnyPath, parts: list[StatePart], ranks: Ranks, strict: bool, weights_only: bool, files: contextlib.ExitStack
) -> tuple[LoadPlan, Loaded]:
    made: list[tuple[LoadPlan, Loaded]] = []

    def check() -> tuple[list[str], list[str]]:
        reader = DcpReader(path, ranks.device, parts) if is_dcp(path) else NativeReader(path, ranks.device)
        plan = LoadPlan(files.enter_context(reader.opened()), ranks)
        reader.progress = progress
        generators = generators_part(ranks.device)
        has_generators = not weights_only and generators.name in plan.reader.index.entries
        with torch.inference_mode(False), torch.no_grad():
            for part in [*parts, generators] if has_generators else parts:
                plan_part(part, parts, plan)
        plan.refuse_or_warn(strict)
        keys = plan.weight_keys if weights_only else {*reader.index.tensors, *reader.index.values}
        reader.check_share(ranks.rank, ranks.size, keys - plan.checked_as_read)
        made.append((plan, loaded := Loaded(plan)))
        if not weights_only:
            loaded._read_values()
        return list(plan.reader.index.files)[:1], [part.name for part in parts]

    # An optimizer puts its state on the device that its parameters are on now.
    for forward in ranks.forwards if any(part.kind == OPTIMIZER for part in parts) else ():
        forward.placing.park_on(*forward.home())
    with showing_progress(f"reading and checking {path}") as progress:
        reports = ranks.agree(check, f"load the checkpoint {path}")
    made[0][0].reader.progress = None
    for rank, (first_file, names) in enumerate(reports):
        if names != reports[0][1]:
            raise Error(f"rank {rank} loads other things than rank 0")
        if first_file != reports[0][0]:
            raise Damaged(f"rank {rank} finds another checkpoint at {path} than rank 0")
    return made[0]


def _carry_out(plan: LoadPlan) -> None:
    begun: list[StateChange] = []
    folder = plan.reader.path

    def make(changes: list[StateChange]) -> None:
        for change in changes:
            begun.append(change)
            try:
                change.make()
            except Exception as error:
                cause = error if isinstance(error, Error) else f"{type(error).__name__}: {error}"
                raise Error(f"the checkpoint {folder} does not fit {change.name}: {cause}") from error

    def set_weights() -> None:
        undoing.enter_context(restored_on_failure(plan.overwritten))
        for restore in plan.weights:
            undoing.enter_context(restore())
        make(plan.after_weights)

    with signals_held(), torch.inference_mode(False), torch.no_grad():
        try:
            with contextlib.ExitStack() as undoing:
                for step in (partial(make, plan.before_weights), set_weights):
                    plan.ranks.agree(step, f"load the checkpoint {folder}")
        except BaseException as error:
            for change in reversed(begun):
                try:
                    change.undo()
                except Exception as other:
                    error.add_note(f"{change.name} did not take its own earlier state back either: {other!r}")
            raise
