"""Signals, other jobs and faults in the middle of a save or a load."""

import errno
import fcntl
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
from checkpointed import advance, assert_identical, data_files, everything, flip_a_byte, job, small
from meta_models import assert_equal, compiled
from processes import run_in_processes

import apir
from apir.checkpoint import Series
from apir.checkpoint.formats.native import NativeReader
from apir.checkpoint.writer import Writer
from apir.materialize import backup


class Preempted(Exception):
    pass


def preempt(*_):
    raise Preempted


@pytest.fixture
def on_signal():
    yield partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)


def after_call(patch, number, action, owner=os, names=("fsync", "replace", "rename", "unlink", "mkdir", "listdir")):
    """The list that it returns is empty until the action has been taken."""
    calls, taken = itertools.count(), []

    def watched(original):
        def call(*args, **kwargs):
            result = original(*args, **kwargs)
            if next(calls) == number:
                taken.append(True)
                action()
            return result

        return call

    for name in names:
        patch.setattr(owner, name, watched(getattr(owner, name)))
    return taken


def saves_interrupted_by(action, tmp_path, is_new):
    """For each moment, the path and what the save of `x=1` raised."""
    for moment in itertools.count():
        path, error = tmp_path / str(moment) / "latest", None
        if not is_new:
            apir.save(path, x=0)
        with pytest.MonkeyPatch.context() as patch:
            taken = after_call(patch, moment, partial(action, path))
            try:
                apir.save(path, x=1)
            except (Exception, KeyboardInterrupt) as raised:
                error = raised
        if not taken:
            assert moment > 5
            return
        yield path, error


@pytest.mark.parametrize("is_new", [True, False])
def test_a_signal_waits_for_the_save(is_new, on_signal, tmp_path):
    on_signal(preempt)
    for path, error in saves_interrupted_by(lambda _: signal.raise_signal(signal.SIGUSR1), tmp_path, is_new):
        assert isinstance(error, Preempted) and apir.load(path)["x"] == 1
    assert signal.getsignal(signal.SIGUSR1) is preempt


@pytest.mark.parametrize("kind", [Preempted, KeyboardInterrupt])
@pytest.mark.parametrize("is_new", [True, False])
def test_an_exception_at_any_moment_leaves_a_whole_checkpoint(is_new, kind, tmp_path):
    def throw(_):
        raise kind

    for path, error in saves_interrupted_by(throw, tmp_path, is_new):
        found, old = apir.load(path)["x"] if path.exists() else None, None if is_new else 0
        assert found in ([1] if error is None else [old] if "unchanged" in str(error) else [old, 1])


@pytest.mark.parametrize("has_locks", [True, False])
@pytest.mark.parametrize("is_new", [True, False])
def test_another_job_saves_at_any_moment(is_new, has_locks, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no locks")

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", refuse)
    for path, error in saves_interrupted_by(partial(apir.save, x=2), tmp_path, is_new):
        assert error is None or (isinstance(error, apir.Error) and not has_locks)
        assert apir.load(path)["x"] in ([1, 2] if error is None else [2])
        assert os.listdir(path.parent) == ["latest"] and len(os.listdir(path)) == 2


@pytest.mark.parametrize("is_series", [True, False])
@pytest.mark.parametrize(
    "moment", [(NativeReader, ["__init__"]), (NativeReader, ["_read"]), (NativeReader, ["fill"]), (os, ["listdir"])]
)
def test_another_job_saves_during_a_load(moment, is_series, tmp_path, monkeypatch):
    def save(step):
        state = {"model": models[step], "step": step}
        return Series(tmp_path, keep=1).save(step, state) if is_series else apir.save(tmp_path, state)

    models = [small() for _ in range(3)]
    for number in range(3):
        save(0)
        with monkeypatch.context() as patch:
            after_call(patch, number, partial(save, 1), *moment)
            loaded = apir.load(tmp_path, model=models[2])
        assert_equal(models[2], models[loaded["step"]])


@pytest.mark.parametrize("mesh", [None, "fsdp=2,tp=2"])
def test_a_file_that_fails_after_its_check_changes_nothing(mesh, tmp_path, monkeypatch):
    monkeypatch.setattr(backup, "IN_MEMORY_BYTES", 100)
    monkeypatch.setattr(backup, "BUFFER_BYTES", 100)
    apir.save(tmp_path, advance(job(seed=1)))
    state = advance(job(mesh))
    before, first = everything(state), next(state["model"].parameters())
    fill = NativeReader.fill

    def fill_and_spoil(self, key, tensor):
        fill(self, key, tensor)
        if tensor is first:
            data_files(tmp_path)[0].write_bytes(b"")
        return tensor

    monkeypatch.setattr(NativeReader, "fill", fill_and_spoil)
    with pytest.raises(apir.Error, match="fails its checksum"):
        apir.load(tmp_path, state)
    assert_identical(everything(state), before)


def test_a_meta_model_waits_again_if_its_optimizer_refuses(tmp_path):
    apir.save(tmp_path, advance(job()))
    model = apir.initialize(compiled("fsdp=2", small), seed=4)
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.register_load_state_dict_pre_hook(lambda _, state: preempt() if state["state"] else None)
    with pytest.raises(apir.Error, match="does not fit optimizer"):
        apir.load(tmp_path, model=model, optimizer=optimizer)
    assert all(each.is_meta for each in model.parameters()) and not optimizer.state
    apir.save(tmp_path, model=model)
    assert_equal(model, apir.initialize(small(), seed=4))


def test_ctrl_c_waits_for_the_load(tmp_path, monkeypatch):
    apir.save(tmp_path, model=(saved := small()))
    after_call(monkeypatch, 1, partial(signal.raise_signal, signal.SIGINT), NativeReader, ["fill"])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        apir.load(tmp_path, model=(model := small()))
    signal.signal(signal.SIGINT, previous)
    assert_equal(model, saved)


def test_a_rollback_is_resumed_and_pruned_as_the_newest_run(tmp_path):
    def steps():
        return [int(name[5:]) for name in sorted(os.listdir(tmp_path))]

    for step in (2, 4, 8, 12):
        Series(tmp_path).save(step, {"run": "old"})
    series = Series(tmp_path, keep=2)
    series.save(5, {"run": "new"})
    assert apir.load(tmp_path)["run"] == "new" and steps() == [4, 5, 8, 12]
    series.save(9, {"run": "new"})
    assert steps() == [5, 9, 12]
    (tmp_path / "step-00000009" / ".metadata").write_bytes(b"")
    flip_a_byte(data_files(tmp_path / "step-00000005")[0])
    with pytest.raises(apir.Error, match="step-00000009 is damaged"):
        apir.load(tmp_path)


def fail_in_the_background(path):
    Writer.write = lambda *_: 1 / 0
    apir.save(path, x=1, background=True)


@pytest.mark.slow
def test_a_background_save_that_fails_at_exit_sets_the_status(tmp_path):
    script = (
        "import atexit; log = open('log', 'w'); atexit.register(log.write, 'bye'); import apir; "
        "apir.checkpoint.writer.Writer.write = None; apir.save('last', x=1, background=True)"
    )
    environment = os.environ | {"PYTHONPATH": os.path.dirname(apir.__path__[0])}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "a background save failed" in done.stderr
    assert (tmp_path / "log").read_text() == "bye"

    worker = multiprocessing.get_context("fork").Process(target=fail_in_the_background, args=[tmp_path / "last"])
    worker.start()
    worker.join()
    assert worker.exitcode == 1


def interfere_with_one_rank(folder):
    rank, state = dist.get_rank(), advance(job("fsdp=2"))
    weight = next(each for each in state["model"].parameters() if isinstance(each, apir.ShardedTensor)).detach()
    own = {"large": torch.full([2**18 + 1], rank), "sharded": weight.clone()}
    signal.signal(signal.SIGUSR1, preempt)
    with pytest.MonkeyPatch.context() as patch:
        after_call(patch, 0, partial(signal.raise_signal, signal.SIGUSR1), names=["fsync"])
        with pytest.raises(Preempted):
            apir.save(folder, state, own=own)
    saved, found = everything(state), {name: torch.zeros_like(each) - 1 for name, each in own.items()}

    before = everything(advance(state))
    for model in (state["model"], compiled("fsdp=2", small)):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(apir.Error, match=r"Preempted|rank 1"):
            after_call(patch, 3 if rank else -1, preempt, NativeReader, ["fill"])
            apir.load(folder, model=model)
    assert all(each.is_meta for each in model.parameters())
    assert_identical(everything(state), before)

    apir.load(folder, state, own=found)
    assert_identical((everything(state), apir.full(found)), (saved, apir.full(own)))


def test_with_real_ranks(tmp_path):
    run_in_processes(interfere_with_one_rank, 2, tmp_path / "latest")


def test_a_load_needs_no_room_for_the_old_weights(tmp_path, monkeypatch):
    apir.save(tmp_path, model=(saved := small()))
    monkeypatch.setattr(backup, "IN_MEMORY_BYTES", 100)
    monkeypatch.setattr(backup.tempfile, "tempdir", str(tmp_path / "absent"))
    apir.load(tmp_path, model=(model := small()))
    assert_equal(model, saved)
