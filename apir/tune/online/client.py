"""Calls to the service. `http.client` uses no proxy and follows no redirect, so the token goes to one address alone."""

from __future__ import annotations

import contextlib
import http.client
import json
from typing import Any

from apir.errors import Error
from apir.tune.online.address import Address
from apir.tune.online.settings import MAX_BUCKET_SIZE, Advice, Model, Setting, hyperparameters

TIMEOUT = 10.0
MAX_REPLY_BYTES = 16 * 2**20


class Client:
    """It speaks for one job and model, as rank 0. The model's gradients are in the order in which they are ready."""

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
