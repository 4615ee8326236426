"""Real ranks that tune two models against one real service, which is killed and comes back."""

import contextlib
import copy
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from processes import run_in_processes
from torch import nn
from tuning import Service, buckets_run_by

import apir
from apir.runtime.autotune import stopwatch
from apir.tune.online import advisers
from apir.tune.service.store import Store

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
        self.plain, self.model = plain, apir.compile(copy.deepcopy(plain), apir.Mesh(dp=2), autotune=url, bucket_mb=1e-6)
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
    first = Mixed(64, torch.float32, torch.bfloat16, torch.float16)
    return [Job(first, f"{url}?model=first"), Job(Mixed(40, torch.bfloat16, torch.float32), url)]


def step_until(jobs, is_done):
    for _ in range(5000):
        for job in jobs:
            job.step()
        if all(map(is_done, jobs)):
            return
    raise AssertionError([job.history[-1] for job in jobs])


def have_it_done(folder, deed):
    (folder / deed).touch()
    while not (folder / f"{deed} done").exists():
        time.sleep(0.02)


def run_jobs(url, folder):
    stopwatch.MIN_STEPS = stopwatch.MAX_STEPS = 1
    advisers.FIRST_PAUSE = advisers.LONGEST_PAUSE = 0.05
    torch.manual_seed(0)
    jobs = make_jobs(url)
    step_until(jobs, lambda job: len(set(job.history)) >= 3)
    dist.barrier()
    have_it_done(folder, "kill")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        for _ in range(12):
            step_until(jobs, bool)
            time.sleep(0.02)
    assert all(len(set(job.history[-8:])) == 1 and not job.history[-1].is_final for job in jobs)
    assert sum("last settings" in str(each.message) for each in caught) == (2 if dist.get_rank() == 0 else 0)
    dist.barrier()
    have_it_done(folder, "start")
    step_until(jobs, lambda job: job.history[-1].is_final)

    restarted = make_jobs(url)
    step_until(restarted, lambda job: job.history[-1].is_final)
    assert [job.history[-1] for job in restarted] == [job.history[-1] for job in jobs]
    assert all(len(set(job.history)) == 2 for job in restarted)
    return [(job.history, buckets_run_by(job.model)) for job in jobs]


def stored(path):
    with contextlib.closing(Store(path, 2)) as store:
        names = sorted((name for (name,) in store._database.execute("SELECT name FROM models")), reverse=True)
        for name in names:
            with store.tuner(name) as tuner:
                yield name, tuner


def test_two_models_through_a_kill_and_a_restart(tmp_path):
    state = tmp_path / "state.sqlite"
    with ThreadPoolExecutor() as pool, Service(state, token="") as service:
        ranks = pool.submit(run_in_processes, run_jobs, 2, service.url, tmp_path, timeout=300)
        for deed in ("kill", "start"):
            while not (tmp_path / deed).exists() and not ranks.done():
                time.sleep(0.02)
            at_the_kill = dict(stored(state)) if deed == "start" else None
            getattr(service, deed)()
            (tmp_path / f"{deed} done").touch()
        first_rank, second_rank = ranks.result()
        assert first_rank == second_rank
        at_the_end = dict(stored(state))
        assert [name.partition("-")[0] for name in at_the_end] == ["first", "Mixed"]
        for (name, tuner), (history, buckets) in zip(at_the_end.items(), first_rank):
            before = at_the_kill[name].searched
            assert at_the_kill[name].last_iter > 0 and tuner.searched[: len(before)] == before
            reply = service.post("ask_hyperparameters", model_name=name, rank=0, train_iter=0)
            advised = reply["recommended_hyperparameters"]
            assert reply["is_autotune_completed"] and advised["bucket_size"] == history[-1].setting.bucket_size
            assert sorted([each["num_elements"] for each in bucket] for bucket in advised["buckets"]) == buckets
