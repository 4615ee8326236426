"""Checkpoints at URLs and on mounts that cannot rename: the old one or the new one is whole at every moment."""

import contextlib
import errno
import io
import itertools
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from functools import partial

import faulty_job
import fsspec
import object_store
import pytest
import torch
from checkpointed import advance, assert_identical, everything, job, small
from faulty_job import STEPS, Fault
from meta_models import assert_equal, compiled
from processes import run_in_processes
from training import assert_same

import apir
from apir.checkpoint import Series
from apir.checkpoint import folder as folder_module
from apir.storage import progress
from apir.storage.paths import RemotePath, names_in

CHANGES = ("PutObject", "UploadPart", "CompleteMultipartUpload", "DeleteObject", "DeleteObjects")


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    with object_store.serving(tmp_path_factory.mktemp("s3")) as url:
        yield url


@pytest.fixture
def memory():
    yield "memory://tests"
    with contextlib.suppress(FileNotFoundError):
        fsspec.filesystem("memory").rm("tests", recursive=True)


def save_until_killed(url, moment):
    from aiobotocore.client import AioBaseClient

    changes, call = itertools.count(), AioBaseClient._make_api_call

    async def watched(self, operation, parameters):
        if operation in CHANGES and next(changes) == moment:
            os.kill(os.getpid(), signal.SIGKILL)
        return await call(self, operation, parameters)

    AioBaseClient._make_api_call = watched
    Series(url).save(2, {"x": torch.full([9], 2.0)})


@pytest.mark.slow
def test_a_save_is_killed_before_each_request(bucket, monkeypatch):
    monkeypatch.setattr(folder_module, "GRACE_NANOSECONDS", 1)
    found, status = [], None
    while status != 0:
        series = Series(f"{bucket}/killed/{len(found)}", keep=1)
        series.save(2, {"x": torch.ones(9)})
        saver = multiprocessing.get_context("fork").Process(target=save_until_killed, args=(series.folder, len(found)))
        saver.start()
        saver.join()
        status = saver.exitcode
        assert status in (0, -signal.SIGKILL)
        found.append(series.load({})["x"].mean().item())
        series.save(2, {"x": 3})
        assert series.load({})["x"] == 3 and len(names_in(series.folder / "step-00000002")) == 2
    assert [value for value, _ in itertools.groupby(found)] == [1, 2] and len(found) > 5


def break_off(url):
    with pytest.raises(apir.Error, match="lost its connection"):
        faulty_job.run(url, "fsdp=2", Fault(1, 4, "write", 3))


@pytest.mark.slow
def test_an_engine_resumes_on_another_mesh_after_a_rank_is_killed_as_it_uploads(bucket, tmp_path):
    *unbroken, _ = faulty_job.run(tmp_path, "")
    run_in_processes(break_off, 2, f"{bucket}/engine", may_die=[1])
    for *result, taken in run_in_processes(faulty_job.run, 2, f"{bucket}/engine", "tp=2"):
        assert_same(result, unbroken)
        assert taken < STEPS


@pytest.mark.slow
def test_state_and_weights_in_a_bucket(bucket, monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    saved, state = advance(job("fsdp=2")), job("tp=2", seed=1)
    expected, path = everything(saved), apir.save(f"{bucket}/state/", saved, background=True).path
    assert str(apir.load(path, state).path) == f"{bucket}/state"
    assert_identical(everything(state), expected)
    shown = capsys.readouterr().err
    assert all(f"apir: {doing} {path}" in shown for doing in ("saving", "reading and checking", "loading weights from"))

    for each in (small(), saved["model"]):
        apir.save_weights(each, f"{bucket}/weights")
    assert len(fsspec.filesystem("s3").find(f"{bucket}/weights")) == 1
    apir.load_weights(model := compiled("tp=3", small), f"{bucket}/weights")
    apir.save_weights(model, f"{bucket}/weights-again")
    assert_equal(model, saved["model"])

    before, data = everything(advance(state)), next(path / name for name in names_in(path) if ".distcp" in name)
    fsspec.filesystem("s3").pipe_file(str(data), data.read_bytes()[:-1])
    with pytest.raises(apir.Error, match=f"{data.name} has .* bytes"):
        apir.load(path, state)
    data.unlink()
    with pytest.raises(apir.Error, match=f"{data.name} is missing"):
        apir.load(path, state)
    assert_identical(everything(state), before)
    with pytest.raises(apir.Error, match="holds other files"):
        apir.save(f"{bucket}/weights", step=1)
    with pytest.raises(apir.Error, match="no checkpoint"):
        apir.load(f"{bucket}/nothing")


@pytest.mark.slow
def test_python_waits_for_an_upload_before_it_exits(bucket):
    """A host's name is looked up in a pool of threads, which Python shuts down early."""
    script = (
        "import asyncio, sys, time, apir; from apir.checkpoint.writer import Writer; write = Writer.write; "
        "Writer.write = lambda *args: time.sleep(0.5) or asyncio.run(asyncio.to_thread(int)) or write(*args); "
        "apir.save(sys.argv[1], step=1, background=True)"
    )
    subprocess.run([sys.executable, "-c", script, f"{bucket}/at-exit"], check=True, timeout=300)
    assert apir.load(f"{bucket}/at-exit")["step"] == 1


def after_store_calls(patch, action):
    store = RemotePath._store

    @contextlib.contextmanager
    def watched(self):
        with store(self) as found:
            yield found
            action()

    patch.setattr(RemotePath, "_store", watched)


def test_a_store_that_fails_is_not_taken_for_an_empty_one(memory):
    def fail(calls, moment):
        if next(calls) == moment:
            raise TimeoutError("no answer")

    for moment in itertools.count():
        series, calls, errors = Series(f"{memory}/{moment}", keep=1), itertools.count(), []
        series.save(1, {"x": 1})
        with pytest.MonkeyPatch.context() as patch:
            after_store_calls(patch, partial(fail, calls, moment))
            try:
                assert series.load({})["x"] == 1
                series.save(1, {"x": 2})
            except apir.Error as error:
                errors.append(str(error))
        assert series.load({})["x"] in ([1, 2] if errors else [2]) and all("no answer" in each for each in errors)
        if next(calls) <= moment:
            assert moment > 20
            return


def test_another_job_begins_a_save_at_any_moment(memory):
    def clear_up(calls, moment, path):
        if next(calls) == moment:
            folder_module.sweep(RemotePath(path))

    outcomes = set()
    for moment in itertools.count():
        path, calls, expected = f"{memory}/{moment}", itertools.count(), 0
        apir.save(path, x=0)
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(apir.Error):
            after_store_calls(patch, partial(clear_up, calls, moment, path))
            apir.save(path, x=1)
            expected = 1
        assert apir.load(path)["x"] == expected, moment
        outcomes.add(expected)
        if next(calls) <= moment:
            assert outcomes == {0, 1}
            return


def test_another_job_saves_at_any_moment(memory):
    def save_too(calls, moment, path):
        if next(calls) == moment:
            apir.save(path, x=2)

    outcomes = set()
    for moment in itertools.count():
        path, calls = f"{memory}/{moment}", itertools.count()
        apir.save(path, x=0)
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(apir.Error):
            after_store_calls(patch, partial(save_too, calls, moment, path))
            apir.save(path, x=1)
        outcomes.add(apir.load(path)["x"])
        assert len(names_in(RemotePath(path))) == 2, moment
        if next(calls) <= moment:
            assert outcomes == {1, 2}
            return


@pytest.mark.parametrize("on_meta", [False, True])
def test_weights_are_downloaded_once_and_damage_is_passed_over(on_meta, memory, monkeypatch):
    def counted(self, start=None, end=None):
        ranges.extend([(self, start)] if ".distcp" in self.name else [])
        return read_bytes(self, start, end)

    def fresh():
        return compiled("tp=2", small) if on_meta else job("tp=2", seed=2)["model"]

    series, models = Series(memory), [job(seed=seed)["model"] for seed in range(2)]
    ranges, read_bytes = [], RemotePath.read_bytes
    for step, model in enumerate(models):
        newest = series.save(step, {"model": model}).path
    monkeypatch.setattr(RemotePath, "read_bytes", counted)
    series.load({"model": (model := fresh())})
    assert_equal(model, models[1])
    assert len(ranges) == len(set(ranges))

    data = next(newest / name for name in names_in(newest) if ".distcp" in name)
    last = list(models[1].parameters())[-1].detach().numpy().tobytes()
    fsspec.filesystem("memory").pipe_file(str(data), data.read_bytes().replace(last, bytes(len(last))))
    with pytest.warns(match="fails its checksum. Loading .*step-00000000 in its place"):
        series.load({"model": (model := fresh())})
    assert_equal(model, models[0])
    with pytest.raises(apir.Error, match="fails its checksum"):
        apir.load(newest, model=model)
    assert_equal(model, models[0])


def test_a_mount_that_fails_is_not_taken_for_an_empty_one(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    Series(tmp_path).save(1, {"x": 1})
    with monkeypatch.context() as patch, pytest.raises(apir.Error, match="Input/output error"):
        patch.setattr(os, "listdir", fail)
        Series(tmp_path).load({})


@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache"])
def test_a_cache_in_the_url_does_not_hide_the_last_save(cache, tmp_path):
    for step in range(3):
        apir.save(url := f"{cache}::file://{tmp_path}/latest", x=torch.full([3], step))
        assert apir.load(url)["x"].tolist() == [step] * 3


def test_a_url_that_fsspec_does_not_know():
    with pytest.raises(apir.Error, match=r"nothing://here.*Protocol not known"):
        apir.save("nothing://here", x=1)


@pytest.mark.parametrize("is_new", [True, False])
def test_a_mount_that_shows_half_written_files(is_new, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOTSUP, "no renaming")

    def note():
        moments.append(shutil.copytree(live, tmp_path / str(len(moments))))

    @contextlib.contextmanager
    def in_halves(file):
        yield (stream := io.BytesIO())
        for part in (0, 0.5, 1):
            file.write_bytes(stream.getvalue()[: int(part * stream.tell())])
            note()

    live, moments = tmp_path / "live", []
    monkeypatch.setattr(folder_module, "GRACE_NANOSECONDS", 1)
    monkeypatch.setattr(os, "rename", refuse)
    monkeypatch.setattr(os, "replace", refuse)
    if not is_new:
        Series(live).save(1, {"x": 0})
    with monkeypatch.context() as patch:
        patch.setattr(folder_module, "durable", in_halves)
        Series(live).save(1, {"x": 1})
    found = [(Series(each).load({}) or {}).get("x") for each in moments]
    assert found == ([None, None, 1, 1, 1, 1] if is_new else [0, 0, 0, 1, 1, 1])
    for each, before in zip(moments, found):
        folder_module.sweep(each / "step-00000001")
        assert (Series(each).load({}) or {}).get("x") == before
        Series(each).save(1, {"x": 2})
        assert Series(each).load({})["x"] == 2 and len(os.listdir(each / "step-00000001")) == 2
