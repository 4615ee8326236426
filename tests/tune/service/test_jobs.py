"""Real ranks that tune two models against one real service, which is killed and comes back."""

import contextlib
import copy
import os
import signal
import socket
import time
import warnings
from urllib.parse import urlsplit

import pytest
import torch
import torch.distributed as dist
from processes import run_in_processes
from torch import nn
from tuning import Service, buckets_run_by

import apir
from apir.driver import autotune
from apir.tune.online import advisers
from apir.tune.service.store import TunerStore

TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Mixed(nn.Module):
    def __init__(self, width, *dtypes):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, width, dtype=dtype) for dtype in dtypes)

    def forward(self, x):
        return sum(each(x.to(each.weight.dtype)).float().square().mean() for each in self.layers)


class Job:
    """Each step is compared with the uncompiled model's on the same weights, so that rounding does not add up."""

    def __init__(self, plain, url):
        self.plain, self.model = (
            plain,
            apir.compile(copy.deepcopy(plain), apir.Mesh(dp=2), autotune=url, bucket_mb=1e-6),
        )
        self.optimizer, self.history = torch.optim.SGD(self.model.parameters(), lr=0.01), []

    def step(self):
        x = torch.randn(5, 8)
        loss, expected = self.model(x), self.plain(x)
        (loss + expected).backward()
        assert abs(loss - expected) < 1e-2 * expected
        self.optimizer.step()
        with torch.no_grad():
            for own, other in zip(self.model.parameters(), self.plain.parameters()):
                assert (own.grad - other.grad).abs().max() <= TOLERANCES[own.dtype] * other.grad.abs().max()
                own.grad = other.copy_(own).grad = None
        self.history.append(self.model.forward.last[0].advice)


def make_jobs(url):
    first, second = (
        Mixed(64, torch.float32, torch.bfloat16, torch.float16),
        Mixed(40, *[torch.bfloat16, torch.float32] * 2),
    )
    return [Job(first, f"{url}?model=first"), Job(second, url)]


def step_until(jobs, is_done):
    for _ in range(5000):
        for job in jobs:
            job.step()
        time.sleep(0.005)  # The service needs a core too.
        if all(map(is_done, jobs)):
            return
    raise AssertionError([job.history[-1] for job in jobs])


def stored(folder):
    with contextlib.closing(TunerStore(folder / "state.sqlite", 2)) as store:
        for (name,) in store._database.execute("SELECT name FROM models ORDER BY name DESC").fetchall():
            with store.tuner(name) as tuner:
                yield name, tuner


def run_jobs(url, service_id, folder):
    autotune.MIN_STEPS = autotune.MAX_STEPS = 1
    advisers.FIRST_PAUSE = advisers.LONGEST_PAUSE = 0.05
    torch.manual_seed(0)
    jobs, is_first = make_jobs(url), dist.get_rank() == 0
    step_until(jobs, lambda job: len(set(job.history)) >= 4)
    if is_first:
        os.kill(service_id, signal.SIGKILL)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        for _ in range(16):
            step_until(jobs, bool)
            time.sleep(0.03)
    assert all(len(set(job.history[-8:])) == 1 and not job.history[-1].is_final for job in jobs)
    assert sum("last settings" in str(each.message) for each in caught) == (2 if is_first else 0)
    at_the_kill = dict(stored(folder))
    dist.barrier()
    (folder / "restart").touch()
    while is_first and not is_up(url):
        time.sleep(0.02)
    step_until(jobs, lambda job: job.history[-1].is_final)

    [restarted] = make_jobs(url)[1:]
    step_until([restarted], lambda job: job.history[-1].is_final)
    assert list(dict.fromkeys(restarted.history)) == [jobs[1].history[0], jobs[1].history[-1]]
    return at_the_kill, [(job.history, buckets_run_by(job.model)) for job in jobs]


def is_up(url):
    with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", urlsplit(url).port)):
        return True


@pytest.mark.slow
def test_two_models_through_a_kill_and_a_restart(tmp_path, monkeypatch):
    monkeypatch.setenv("APIR_TUNE_TOKEN", "secret")
    monkeypatch.setenv("APIR_SHARED_MEMORY", "0")  # Its ranks spin while they wait, and starve the service.
    for name, value in (("FINALISTS", 1), ("MIN_FINALS", 3), ("MAX_FINALS", 3)):
        monkeypatch.setattr(f"apir.tune.online.tuner.{name}", value)
    state = tmp_path / "state.sqlite"
    with (
        Service(state, token="secret") as first,
        Service(state, token="secret", port=first.port, gate=tmp_path / "restart") as second,
    ):
        (at_the_kill, jobs), (_, other_ranks) = run_in_processes(
            run_jobs, 2, first.url, first.process.pid, tmp_path, timeout=300
        )
        assert jobs == other_ranks and first.process.exitcode == -signal.SIGKILL
        at_the_end = dict(stored(tmp_path))
        assert [name.partition("-")[0] for name in at_the_end] == ["first", "Mixed"]
        for (name, tuner), (history, buckets) in zip(at_the_end.items(), jobs):
            before = at_the_kill[name].searched
            assert before and tuner.searched[: len(before)] == before
            reply = second.post("ask_hyperparameters", model_name=name, rank=0, train_iter=0)
            advised = reply["recommended_hyperparameters"]
            assert reply["is_autotune_completed"] and advised["bucket_size"] == history[-1].setting.bucket_size
            assert sorted([each["num_elements"] for each in bucket] for bucket in advised["buckets"]) == buckets
