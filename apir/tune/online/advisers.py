"""What rank 0 consults: a tuner of its own, or the service."""

from __future__ import annotations

import contextlib
import http.client
import json
import threading
import time
import uuid
from concurrent.futures import Future
from typing import Any, Protocol

from apir.errors import Error, warn
from apir.formats.address import Address, parse_address, read_token
from apir.tune.online.settings import MAX_BUCKET_SIZE, Advice, Model, Setting, hyperparameters
from apir.tune.online.tuner import Tuner, require

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0
"""Seconds between attempts to reach a service that has failed."""
TIMEOUT = 10.0
MAX_REPLY_BYTES = 16 * 2**20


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


class Client:
    """It speaks for one job and model, as rank 0. The model's gradients are in the order in which they are ready.

    `http.client` uses no proxy and follows no redirect, so the token goes to one address alone.
    """

    def __init__(self, address: Address, token: str | None, name: str, job: str, model: Model) -> None:
        self.address, self._token, self._name, self._job, self._model = address, token, name, job, model

    def register(self) -> None:
        model = self._model
        self._post(
            "register_tensors",
            tensor_list=[each.fields() for each in model.gradients],
            whether_to_bucket=model.tunes_size,
            whether_to_tune_hierarchy=model.tunes_hierarchy,
            default_hyperparameters=model.default._asdict(),
        )
        spans = [
            {"trace_id": i, "action": "tensor_ready", "tensor_name": each.name, "start_time": i, "end_time": i + 1}
            for i, each in enumerate(model.gradients)
        ]
        self._post("report_tensor_execution_order", spans=spans)

    def report(self, step: int, setting: Setting, speed: float) -> None:
        used = hyperparameters(setting, self._model.gradients)
        self._post("report_metrics", rank=0, train_iter=step, speed=speed, hyperparameters=used)

    def ask(self, step: int) -> Advice:
        match json.loads(self._post("ask_hyperparameters", rank=0, train_iter=step)):
            case {
                "recommended_hyperparameters": {"bucket_size": size, "is_hierarchical_reduce": bool(way)},
                "is_autotune_completed": bool(is_final),
            } if type(size) is int and 0 < size <= MAX_BUCKET_SIZE:
                return Advice(Setting(size, way), is_final)
        raise Error("its answer holds no valid recommended_hyperparameters")

    def describe(self, error: Exception) -> str:
        """The text may come from the other end, and may repeat the token."""
        text = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        text = text.replace(self._token, "***") if self._token else text
        return "".join(each if each.isprintable() else " " for each in text[:300])

    def _post(self, route: str, **fields: Any) -> bytes:
        body = json.dumps({"model_name": self._name, "job_id": self._job, **fields}).encode()
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._token}"} if self._token else {}
        kind = http.client.HTTPSConnection if self.address.is_https else http.client.HTTPConnection
        port = self.address.port or kind.default_port
        with contextlib.closing(kind(self.address.host, port, timeout=TIMEOUT)) as connection:
            connection.request("POST", f"{self.address.path}/api/v1/{route}", body, headers)
            with connection.getresponse() as response:
                status, reply = response.status, response.read(MAX_REPLY_BYTES)
        if status != 200:
            raise Error(f"it answered {route} with {status} {reply.decode(errors='replace')}")
        return reply
