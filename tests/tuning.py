"""A real tuning service in a process of its own, and a look at what a tuned job runs."""

import http.client
import json
import multiprocessing
import os
import socket
import time

import apir
import apir.tune.service.server  # Once, for all the forks.
from apir_tools import tune


def serve(*arguments):
    return tune.run(["serve", *map(str, arguments)])


def _serve(arguments, token, gate):
    while gate is not None and not gate.exists():
        time.sleep(0.02)
    os.environ["APIR_TUNE_TOKEN"] = token
    serve(*arguments)


class Service:
    def __init__(self, state, *arguments, token="", port=None, gate=None):
        """With a `gate`, it starts when that file is there."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = port or free.getsockname()[1]
        self.url, self.token, self._gate = f"http://127.0.0.1:{self.port}", token, gate
        arguments = "--port", self.port, "--state", state, *arguments
        self.process = multiprocessing.get_context("fork").Process(target=_serve, args=(arguments, token, gate))

    def __enter__(self):
        self.process.start()
        while self.process.is_alive():
            if self._gate is not None:
                return self
            try:
                assert self.send("health_check", method="GET") == (200, {"status": "ok"})
                return self
            except ConnectionError:
                time.sleep(0.05)
        raise AssertionError("the service did not start")

    def __exit__(self, *_):
        self.process.kill()
        self.process.join()

    def send(self, route, body=None, headers=None, method="POST"):
        own = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        try:
            body = json.dumps(body) if isinstance(body, dict) else body
            connection.request(method, f"/api/v1/{route}", body, own | (headers or {}))
            response = connection.getresponse()
            return response.status, json.load(response)
        finally:
            connection.close()

    def post(self, route, **fields):
        status, reply = self.send(route, fields)
        assert status == 200, reply
        return reply


def status_of(model):
    """The line of `explain` about tuning."""
    return next((line for line in str(apir.explain(model)).splitlines() if line.startswith("autotune")), None)


def buckets_run_by(model):
    """Of the last call's program: for each bucket, the number of elements of each shard in it."""
    ops = (op for function in model.forward.last[0].stage_functions for op in function.ops)
    starts = (op for op in ops if op.name in ("dist.all_reduce_start", "dist.reduce_scatter_start"))
    first = dict.fromkeys(model.forward.mesh, 0)
    return sorted([held.local(first).numel for held in op.operand_types] for op in starts)
