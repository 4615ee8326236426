"""Several nodes in step, through torch's store.

Node 0 searches. It announces each task, every node runs its share and reports, and all read the same verdict. A task
holds only numbers: each node builds the command from its own config.
"""

from __future__ import annotations

import contextlib
import dataclasses
import ipaddress
import json
import socket
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from apir.errors import Error, warn
from apir.tune.launch.torchrun import store_at
from apir.tune.search.records import CRASHED, INTERRUPTED, OK, OUT_OF_MEMORY, TIMED_OUT, Outcome

LOOPBACK = "127.0.0.1"
PAUSE = 0.05


class Nodes:
    def __init__(self, count: int, rank: int, master: tuple[str, int] | None, timeout_seconds: float) -> None:
        """`timeout_seconds` is how long a node may be missing or silent."""
        self.count, self.rank, self._timeout = count, rank, timeout_seconds
        self.host, self._port = master if master and count > 1 else (LOOPBACK, 0)
        self._task, self._next_check = 0, 0.0
        self._heartbeats = {node: (0, time.monotonic()) for node in range(count) if node != rank and 0 in (node, rank)}
        self._store: dist.Store = dist.HashStore() if count == 1 else self._connect()

    def join(self, identity: dict[str, Any]) -> None:
        """Wait for all, and make sure that they run the same search."""
        with self._reachable():
            if self._store.add(f"joined/{self.rank}", 1) > 1:
                raise Error(f"two nodes have --node-rank {self.rank}")
        configs = self._gather("config", identity)
        for node, other in enumerate(configs):
            if differing := [key for key in configs[0] if other.get(key) != configs[0][key]]:
                raise Error(f"the configs of node 0 and node {node} differ in {', '.join(differing)}")

    def next_task(self, task: Any = None) -> Any:
        """Node 0 gives it, and all get it."""
        self._task += 1
        if self.rank == 0:
            self._set(f"task/{self._task}", task)
        return self._get(f"task/{self._task}")

    def stop_all(self, status: str) -> None:
        """The first node to call it has the cause of the others' ends."""
        with self._reachable():
            self._store.compare_set(f"stop/{self._task}", "", json.dumps([self.rank, status]))

    def stopped_by(self) -> tuple[int, str] | None:
        self._check_on_others()
        with self._reachable():
            is_stopped = self._store.check([f"stop/{self._task}"])
        return tuple(self._get(f"stop/{self._task}")) if is_stopped else None

    def agree(self, own: Outcome) -> Outcome:
        """The same outcome on every node."""
        outcomes = [Outcome(**each) for each in self._gather(f"outcome/{self._task}", dataclasses.asdict(own))]
        return _combined(outcomes, (self.stopped_by() or (0,))[0])

    def heartbeat(self) -> None:
        """Show the others that this node is alive, while it is busy with something that must not be interrupted."""
        with contextlib.suppress(dist.DistError):
            self._store.add(f"heartbeat/{self.rank}", 1)

    def leave(self, reason: str = "") -> None:
        """With a reason, the others stop too. Node 0 holds the store, so it lets them read what they still need."""
        with contextlib.suppress(Error), self._reachable():
            if reason:
                self._store.compare_set("left", "", json.dumps(f"node {self.rank} stopped: {reason}"))
            self._store.add("gone", 1)
            deadline = time.monotonic() + (min(10, self._timeout) if reason else self._timeout)
            joined = sum(self._store.check([f"joined/{node}"]) for node in range(self.count)) if self.rank == 0 else 0
            while self._store.add("gone", 0) < joined and time.monotonic() < deadline:
                time.sleep(PAUSE)
        del self._store

    def _gather(self, key: str, own: Any) -> list[Any]:
        self._set(f"{key}/{self.rank}", own)
        return [self._get(f"{key}/{node}") for node in range(self.count)]

    def _set(self, key: str, value: Any) -> None:
        with self._reachable():
            self._store.set(key, json.dumps(value))

    def _get(self, key: str) -> Any:
        with self._reachable():
            while not self._store.check([key]):
                self._check_on_others()
                time.sleep(PAUSE)
            return json.loads(self._store.get(key))

    def _check_on_others(self) -> None:
        if (now := time.monotonic()) < self._next_check:
            return
        self._next_check = now + min(0.5, self._timeout / 10)
        with self._reachable():
            if self._store.check(["left"]):
                raise Error(json.loads(self._store.get("left")))
            self.heartbeat()
            for node, (before, since) in self._heartbeats.items():
                if (heartbeats := self._store.add(f"heartbeat/{node}", 0)) != before:
                    self._heartbeats[node] = heartbeats, now
                elif now - since > self._timeout:
                    what = "has been silent for" if heartbeats else "has not joined in"
                    raise Error(f"node {node} {what} {self._timeout:g} s (node_timeout); start all nodes again")

    @contextlib.contextmanager
    def _reachable(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError:
            raise Error(f"lost node 0 at {self.host}:{self._port}; start all nodes again") from None

    def _connect(self) -> dist.Store:
        address, timeout = (self.host, self._port), timedelta(seconds=self._timeout)
        deadline = time.monotonic() + self._timeout
        if self.rank == 0 and (hint := _loopback_warning(self.host)):
            warn(hint)
        while True:
            try:
                if self.rank == 0:
                    return store_at(*address, timeout)
                # The store's own retries cannot be interrupted.
                socket.create_connection(address, 5).close()
                with self._reachable():
                    return dist.TCPStore(*address, timeout=timeout)
            except OSError as error:
                if self.rank == 0 or time.monotonic() > deadline:
                    what = "listen on" if self.rank == 0 else "reach node 0 at"
                    raise Error(f"cannot {what} {self.host}:{self._port}: {error.strerror or error}") from None
                time.sleep(4 * PAUSE)


def _combined(outcomes: Sequence[Outcome], first: int = 0) -> Outcome:
    """`first` is the node that ended the trial. Running out of memory on one node shows as a crash on the others."""
    seconds = max(each.seconds for each in outcomes)
    memory = max(filter(None, (each.peak_memory for each in outcomes)), default=None)
    order = sorted(range(len(outcomes)), key=lambda node: (outcomes[node].status != OUT_OF_MEMORY, node != first))
    for node in order:
        if (outcome := outcomes[node]).status in (OUT_OF_MEMORY, CRASHED, TIMED_OUT, INTERRUPTED):
            detail = f"node {node}: {outcome.detail}" if len(outcomes) > 1 else outcome.detail
            return Outcome(outcome.status, None, memory, seconds, detail)
    # With a pipeline, only the last node may log. Where several do, they have measured the same steps.
    measured = next((each for each in outcomes if each.metric is not None), outcomes[first])
    return Outcome(OK, measured.metric, memory, seconds, measured.detail)


def _loopback_warning(host: str) -> str:
    """Debian and Ubuntu resolve a machine's own name to a loopback address."""
    with contextlib.suppress(OSError):
        address = str(socket.getaddrinfo(host, None)[0][4][0])
        if host.lower() not in ("localhost", address) and ipaddress.ip_address(address).is_loopback:
            return f"{host} is {address} here, which no other machine can reach; for those, give master an IP address"
    return ""


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])
