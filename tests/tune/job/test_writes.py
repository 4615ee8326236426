"""The trials of `engine.tune` run in the user's own process, and still change no file."""

import functools
import logging
import os
import queue
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import writing_job

import apir
from apir.tune.job.memory import _silenced
from apir.tune.sandbox.in_process import writes_set_aside

BRIEFLY = {"steps": 1, "cluster": apir.Cluster(devices=1, memory=1e9, flops=1e9, bandwidth=1e9), "quiet": True}


def engine_that(does):
    class Writing(apir.Trial):
        def __init__(self, context):
            self.context, self.model = context, context.wrap_model(torch.nn.Linear(4, 2))
            self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), lr=0.1))

        def train_batch(self, batch, epoch_idx, batch_idx):
            if batch_idx == 0:
                does()
            self.context.backward(self.model(batch).square().mean())
            self.context.step_optimizer(self.optimizer)

    return apir.Engine.from_trial(Writing, mesh=apir.Mesh())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writing_job.lay_out(tmp_path)
    return tmp_path


@pytest.mark.slow
def test_trials_change_no_file(folder):
    before, functions = writing_job.contents(folder), (open, os.replace, torch.save, writing_job.remove)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        engine = engine_that(lambda: writing_job.write_all(pool))
        result = engine.tune(torch.ones(4, 4), 4, {"bucket_mb": [1, 2]}, prune=False, **BRIEFLY)
    assert [each.status for each in result.tried] == ["ok", "ok"] and writing_job.contents(folder) == before
    assert functions == (open, os.replace, torch.save, writing_job.remove)


def test_a_log_that_is_already_open_gets_only_the_lines_of_training(folder):
    with open("log.txt", "a") as log:
        engine = engine_that(lambda: print("+", file=log, flush=True))
        log.write(" mine")
        engine.tune(torch.ones(4, 4), 4, {"bucket_mb": 1}, **BRIEFLY)
        engine.fit(torch.ones(4, 4), batch_size=4)
    assert Path("log.txt").read_text() == "log.txt mine+\n"


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_writers_from_before_the_trial(folder, tmp_path_factory):
    def save_queued():
        while path := paths.get():
            time.sleep(0.05)
            torch.save(1, path)

    paths, save = queue.Queue(), functools.partial(torch.save, 1)
    (saver := threading.Thread(target=save_queued)).start()
    traced, handler = torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), logging.FileHandler("new.log", delay=True)
    before = writing_job.contents(folder)
    with open("log.txt", "r+") as status:
        status.seek(3)
        with writes_set_aside(tmp_path_factory.mktemp("aside")):
            save("data")
            traced.save("data")
            handler.handle(logging.makeLogRecord({}))
            status.seek(0)
            status.writelines(["new"])
            status.truncate()
            paths.put("data")
        assert status.tell() == 3
    assert writing_job.contents(folder) == before
    paths.put("mine.pt")
    paths.put(None)
    saver.join()
    assert torch.load("mine.pt") == 1 and writing_job.contents(folder).items() > before.items()


def test_the_profilers_lines_alone_are_kept_from_the_error_stream(capfd):
    with _silenced(), torch.autograd.profiler.profile():
        os.write(2, b"from another thread\n")
    assert capfd.readouterr().err == "from another thread\n"


def test_another_thread_writes_for_good(folder, tmp_path_factory):
    with ThreadPoolExecutor(1) as pool:
        inside, written = threading.Event(), threading.Event()
        other = pool.submit(lambda: (inside.wait(), torch.save(2, "best.pt"), Path("last").read_text(), written.set()))
        with writes_set_aside(tmp_path_factory.mktemp("aside")):
            Path("last").write_text("new")
            inside.set()
            assert written.wait(30)
    assert other.result()[2] == "last" and torch.load("best.pt") == 2


@pytest.mark.parametrize("does", [lambda: os.system("rm data"), lambda: subprocess.run(["rm", "data"])])
def test_a_program_is_not_started(folder, does):
    with pytest.raises(apir.Error, match=rf"test_writes.py:{does.__code__.co_firstlineno} starts a program"):
        engine_that(does).tune(torch.ones(4, 4), 4, {"micro_batch_size": 4}, **BRIEFLY)
    assert (folder / "data").exists()
