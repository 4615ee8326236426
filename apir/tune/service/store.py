"""The tuners of all models, in SQLite. Each request is one transaction, so a kill loses nothing that was answered."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from fastapi import HTTPException
from pydantic import TypeAdapter, ValidationError

from apir.errors import Error
from apir.formats.values import check_version
from apir.tune.online.settings import Model
from apir.tune.online.tuner import Tuner

VERSION = 1
APPLICATION_ID = int.from_bytes(b"apir")
_WITH_ADDRESS = re.compile(r"(.+)_[0-9]{14,15}")
_ALIASES_KEPT = 100_000
_TUNER = TypeAdapter(Tuner)


class TunerStore:
    def __init__(self, path: Path, max_models: int) -> None:
        self._max_models, self._lock = max_models, threading.Lock()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(path.absolute(), isolation_level=None, check_same_thread=False)
        except (OSError, sqlite3.Error) as error:
            raise Error(f"cannot open the state {path}: {error}") from None
        try:
            with self._transaction():
                self._prepare()
        except (Error, sqlite3.Error) as error:
            self.close()
            raise Error(f"cannot use the state {path}: {error}; give --state another file") from None

    def close(self) -> None:
        with self._lock:
            self._database.close()

    @contextlib.contextmanager
    def tuner(self, name: str, model: Model | None = None, replaces: bool = False) -> Iterator[Tuner]:
        """What is done to it is stored, unless that raises.

        With a `model`, the name may be new. If it `replaces`, it may also be that of another model.
        """
        with self._transaction():
            name = self._shared_name(name, model)
            row = self._database.execute("SELECT tuner FROM models WHERE name = ?", (name,)).fetchone()
            tuner = self._new(name, model) if row is None else _read(name, row[0])
            if model is not None and _unordered(model) != _unordered(tuner.model):
                if not replaces or tuner.job:
                    fault = f"the model {name!r} is registered with other tensors or defaults"
                    raise HTTPException(409, f"{fault}; choose another model_name")
                tuner = Tuner(model)
            yield tuner
            if (text := _TUNER.dump_json(tuner).decode()) != (row and row[0]):
                self._database.execute("REPLACE INTO models VALUES (?, ?)", (name, text))

    def anonymous_with(self, tensors: Iterable[str]) -> list[str]:
        """The models with one of these tensors that a job without a `job_id` is tuning."""
        query = """
            SELECT DISTINCT models.name FROM models, json_each(tuner, '$.model.gradients') AS gradient
            WHERE json_valid(tuner) AND json_extract(tuner, '$.job') = '' AND json_extract(tuner, '$.chosen') IS NULL
            AND json_extract(gradient.value, '$[0]') IN (SELECT value FROM json_each(?))"""
        with self._lock:
            return [name for (name,) in self._database.execute(query, (json.dumps(list(set(tensors))),))]

    def _shared_name(self, name: str, model: Model | None) -> str:
        """Bagua ends a name with the module's `id()`. That differs between ranks, which must get the same buckets."""
        if not (found := _WITH_ADDRESS.fullmatch(name)):
            return name
        if model is not None:
            digest = hashlib.sha256(repr(_unordered(model)).encode()).hexdigest()[:16]
            self._database.execute("REPLACE INTO aliases VALUES (?, ?)", (name, f"{found[1]}-{digest}"))
            self._database.execute("DELETE FROM aliases WHERE rowid <= last_insert_rowid() - ?", (_ALIASES_KEPT,))
        row = self._database.execute("SELECT model FROM aliases WHERE name = ?", (name,)).fetchone()
        return row[0] if row else name

    def _new(self, name: str, model: Model | None) -> Tuner:
        if model is None:
            raise HTTPException(404, f"there is no model {name!r}; call register_tensors first")
        if self._number("SELECT count(*) FROM models") >= self._max_models:
            raise HTTPException(409, f"the limit of {self._max_models} models is reached; raise --max-models")
        return Tuner(model)

    def _prepare(self) -> None:
        if not self._number("SELECT count(*) FROM sqlite_master") and not self._number("PRAGMA application_id"):
            self._database.execute("CREATE TABLE models (name TEXT PRIMARY KEY, tuner TEXT NOT NULL)")
            self._database.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            self._database.execute(f"PRAGMA user_version = {VERSION}")
        if self._number("PRAGMA application_id") != APPLICATION_ID:
            raise Error("it is another program's database")
        check_version(self._number("PRAGMA user_version"), VERSION)
        self._database.execute("CREATE TABLE IF NOT EXISTS aliases (name TEXT PRIMARY KEY, model TEXT NOT NULL)")

    def _number(self, query: str) -> int:
        return self._database.execute(query).fetchone()[0]

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._lock, self._database:
            self._database.execute("BEGIN IMMEDIATE")
            yield


def _read(name: str, text: str) -> Tuner:
    try:
        return _TUNER.validate_json(text)
    except ValidationError:
        raise HTTPException(409, f"the stored state of {name!r} is damaged; choose another model_name") from None


def _unordered(model: Model) -> Model:
    return replace(model, gradients=tuple(sorted(model.gradients)))
