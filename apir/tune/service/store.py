"""The tuners of all models, in SQLite. Each request is one transaction, so a kill loses nothing that was answered."""

from __future__ import annotations

import contextlib
import sqlite3
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fastapi import HTTPException
from pydantic import TypeAdapter, ValidationError

from apir.errors import Error
from apir.tune.online.settings import Model
from apir.tune.online.tuner import Tuner

VERSION = 1
APPLICATION_ID = int.from_bytes(b"apir")
_TUNER = TypeAdapter(Tuner)


class Store:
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
    def tuner(self, name: str, model: Model | None = None) -> Iterator[Tuner]:
        """What is done to it is stored, unless that raises. With a `model`, the name may be new."""
        with self._transaction():
            row = self._database.execute("SELECT tuner FROM models WHERE name = ?", (name,)).fetchone()
            tuner = self._new(name, model) if row is None else _read(name, row[0])
            if model is not None and _unordered(model) != _unordered(tuner.model):
                raise HTTPException(
                    409, f"the model {name!r} is registered with other tensors or defaults; choose another model_name"
                )
            yield tuner
            if (text := _TUNER.dump_json(tuner).decode()) != (row and row[0]):
                self._database.execute("REPLACE INTO models VALUES (?, ?)", (name, text))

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
        if (version := self._number("PRAGMA user_version")) != VERSION:
            raise Error(f"it has version {version}, and this release of apir reads version {VERSION}")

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
