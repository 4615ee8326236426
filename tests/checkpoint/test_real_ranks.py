"""Saving, loading and failing with a process for each rank."""

import os
import resource
import signal
import time

import pytest
import torch
import torch.distributed as dist
from checkpointed import advance, assert_identical, data_files, everything, flip_a_byte, job
from processes import run_in_processes
from torch.utils.data import DataLoader
from training import assert_same

import apir
from apir.checkpoint.formats.native import read_index
from apir.comm import world_for
from apir.engine import failures
from apir.engine.failures import Termination, failing_together, outlast_termination


def resume_twice(folder):
    state = job("fsdp=3", seed=1)
    apir.load(folder / "embedded", state)
    saving = apir.save(folder / "real", advance(state), background=True)
    after = everything(advance(state))
    saving.wait()
    assert not any(entry.by_rank for entry in read_index(folder / "real").entries.values())
    apir.load(folder / "real", state)
    assert_identical(everything(advance(state)), after)
    return state


def keep_what_differs_between_ranks(folder, model):
    rank = dist.get_rank()
    torch.manual_seed(rank)
    large = {name: torch.ones(2**18 + 1) for name in "abc"}
    apir.save(folder / "own", model=model, position={"rows": torch.arange(rank + 1)}, large=large)
    expected = torch.rand(2)
    assert apir.load(folder / "own", model=model)["position"]["rows"].tolist() == list(range(rank + 1))
    assert_identical(torch.rand(2), expected)
    assert all(2**20 < file.stat().st_size < 2**21 for file in data_files(folder / "own"))


def refuse_together(folder, state):
    rank, path = dist.get_rank(), folder / "refused"
    torch.manual_seed(0)
    apir.save(path, state, step=1)
    files = data_files(path)
    advance(state)

    # To this process, the disk is full after 2,000 bytes.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000 if rank == 1 else limits[0], limits[1]))
    for background in (False, True):
        with pytest.raises(apir.Error, match=r"File too large \(on rank 1\)"):
            apir.save(path, state, step=2, background=background).wait()
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert data_files(path) == files and apir.load(path, model=job()["model"], weights_only=True)["step"] == 1

    with pytest.raises(apir.Error, match="file system that all share"):
        apir.save(folder / f"apart{rank}", state)
    with pytest.raises(apir.Error, match="Every rank must save the same things"):
        apir.save(path, state, **{"extra": 1} if rank == 2 else {})
    assert list(folder.glob("*apart*")) == []

    before = everything(state)
    if rank == 0:
        flip_a_byte(files[2])
    with pytest.raises(apir.Error, match=r"fails its checksum \(on rank 2\)"):
        apir.load(path, state)
    assert_identical(everything(state), before)


def read_a_bad_row():
    raise KeyError("row 17")


def fail_together(state):
    rank, world = dist.get_rank(), world_for(apir.Mesh(fsdp=3))
    for raisers, then in [({1}, lambda: advance(state)), ({0}, lambda: None), ({0, 1, 2}, lambda: None)]:
        with pytest.raises(KeyError if rank in raisers else apir.Error) as raised, failing_together(world):
            if rank in raisers:
                read_a_bad_row()
            then()
        if rank not in raisers:
            assert all(part in str(raised.value) for part in (f"rank {min(raisers)} failed", "in read_a_bad_row", "17"))
        torch.manual_seed(0)
        with failing_together(world):
            advance(state)


def stop_together():
    world = world_for(apir.Mesh(fsdp=3))
    for signalled in (0, 2):
        with Termination(world) as termination:
            answers = [termination.requested()]
            if dist.get_rank() == signalled:
                signal.raise_signal(signal.SIGTERM)
            assert [*answers, termination.requested()] == [False, True]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def on_three_ranks(folder):
    state = resume_twice(folder)
    keep_what_differs_between_ranks(folder, state["model"])
    refuse_together(folder, state)
    fail_together(state)
    stop_together()


def test_three_ranks(tmp_path):
    expected = everything(advance(job(), 3))
    apir.save(tmp_path / "embedded", advance(job()))
    run_in_processes(on_three_ranks, 3, tmp_path)
    apir.load(tmp_path / "real", resumed := job(seed=3))
    assert_same(everything(advance(resumed)), expected)
    with pytest.raises(apir.Error, match="position differed between the ranks of fsdp=3 in 3 processes"):
        apir.load(tmp_path / "own", position={})
    loaded = apir.load(tmp_path / "own", model=resumed["model"])
    with pytest.raises(apir.Error, match="position differed"):
        loaded["position"]


def raise_while_the_other_is_busy(folder):
    failures.PATIENCE_SECONDS = 0.2
    world = world_for(apir.Mesh(dp=2))
    with pytest.raises((KeyError, apir.Error), match="row 17"), failing_together(world):
        if dist.get_rank() == 1:
            read_a_bad_row()
        while not (folder / "gone").exists():
            time.sleep(0.01)
    (folder / "gone").touch()


def test_a_rank_that_raises_does_not_wait_long(tmp_path):
    run_in_processes(raise_while_the_other_is_busy, 2, tmp_path, timeout=60)


def test_a_signal_that_nobody_acted_on_is_not_lost():
    seen = []
    previous = signal.signal(signal.SIGTERM, lambda *_: seen.append(True))
    try:
        with Termination(world_for(apir.Mesh())):
            signal.raise_signal(signal.SIGTERM)
            assert not seen
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert seen


class Signalled:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        os.kill(os.getpid(), signal.SIGTERM)
        return index


def load_rows():
    options = {"worker_init_fn": lambda _: outlast_termination(), "multiprocessing_context": "fork"}
    return list(DataLoader(Signalled(), batch_size=None, num_workers=1, **options))


def test_a_data_worker_outlasts_a_signal_from_another_than_its_rank():
    assert run_in_processes(load_rows, 1, init=False) == [[0, 1, 2]]


def save_one_tensor_as_own_and_as_common_state(folder):
    x, rank = torch.arange(5.0), apir.Mesh().rank
    apir.save(folder, own={"rank": rank, "x": x}, common=x)
    loaded = apir.load(folder)
    assert loaded["own"]["rank"] == rank and loaded["own"]["x"].tolist() == loaded["common"].tolist() == x.tolist()


def test_a_tensor_may_be_in_a_ranks_own_state_and_in_that_of_all(tmp_path):
    run_in_processes(save_one_tensor_as_own_and_as_common_state, 2, tmp_path)
