"""What rank 0 consults: a tuner of its own, or the service."""

from __future__ import annotations

import threading
import time
import uuid
from concurrent.futures import Future
from typing import Protocol

from apir.errors import warn
from apir.tune.online.address import parse_address, read_token
from apir.tune.online.client import Client
from apir.tune.online.proposals import require
from apir.tune.online.settings import Advice, Model, Setting
from apir.tune.online.tuner import Tuner

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0
"""Seconds between attempts to reach a service that has failed."""


class Adviser(Protocol):
    def report(self, step: int, setting: Setting, speed: float) -> None: ...

    def poll(self, step: int) -> Advice | None:
        """The advice that follows the last report, or None while there is none. It never waits."""


def check_needs(option: bool | str) -> None:
    if option is True:
        require("autotune=True", "optuna")
    elif option:
        read_token()


def adviser_for(option: bool | str, title: str, digest: str, model: Model) -> Adviser:
    """The digest is always part of the name, so that a changed model never takes on the state of the old one."""
    job = uuid.uuid4().hex
    if option is True:
        return _Own(job, model)
    address = parse_address(option)
    return _Remote(Client(address, read_token(), f"{address.model or title[:128]}-{digest}", job, model))


class _Own:
    def __init__(self, job: str, model: Model) -> None:
        self._tuner = Tuner(model, job=job)

    def report(self, step: int, setting: Setting, speed: float) -> None:
        self._tuner.report(self._tuner.job, step, setting, speed)

    def poll(self, step: int) -> Advice:
        return self._tuner.advice


class _Remote:
    """Each exchange runs in a thread, which keeps neither a step nor the process's exit waiting."""

    def __init__(self, client: Client) -> None:
        self._client, self._pause, self._retry_at = client, 0.0, 0.0
        self._advice: Advice | None = None
        self._exchange: Future[Advice] | None = None
        self._start(0, None)

    def report(self, step: int, setting: Setting, speed: float) -> None:
        self._start(step, (setting, speed))

    def poll(self, step: int) -> Advice | None:
        if self._exchange is not None and self._exchange.done():
            exchange, self._exchange = self._exchange, None
            if isinstance(error := exchange.exception(), Exception):
                self._note_failure(error)
            else:
                self._advice, self._pause = exchange.result(), 0.0
        if self._advice is None and self._exchange is None and time.monotonic() >= self._retry_at:
            self._start(step, None)
        return self._advice

    def _note_failure(self, error: Exception) -> None:
        is_news, self._pause = not self._pause, min(2 * self._pause or FIRST_PAUSE, LONGEST_PAUSE)
        self._retry_at = time.monotonic() + self._pause
        if is_news:
            warn(
                f"the tuning service at {self._client.address} failed, so training goes on with the last settings "
                f"until it is back: {self._client.describe(error)}"
            )

    def _start(self, step: int, measured: tuple[Setting, float] | None) -> None:
        """With nothing measured it registers, since a service that is back may have lost its state."""
        exchange, client = Future[Advice](), self._client

        def talk() -> None:
            try:
                if measured is None:
                    client.register()
                else:
                    client.report(step, *measured)
                exchange.set_result(client.ask(step))
            except Exception as error:
                exchange.set_exception(error)

        self._advice, self._exchange = None, exchange
        threading.Thread(target=talk, name="apir-autotune", daemon=True).start()
