"""`torch.save` and `pickle` write full tensors."""

import copy
import io
import multiprocessing
import os
import pickle
import socket
import tempfile
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from processes import run_in_processes
from sharded_tensors import assert_same, place, randn, sharded
from torch import nn
from traffic import peak_bytes

import apir
from apir.comm import distributed
from apir.tensor import torch_internals


def reloaded(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def tied():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 7), nn.Linear(7, 5), nn.Linear(5, 5))
    model[3].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    "reload",
    [reloaded, lambda x: reloaded(x, _use_new_zipfile_serialization=False), lambda x: pickle.loads(pickle.dumps(x))],
)
def test_what_is_loaded_is_what_one_device_would_have_saved(reload):
    whole, image = randn(5, 3), randn(2, 4, 3, 3)
    x = sharded(whole, "dp=2", "dp")
    weight = nn.Parameter(x.clone())
    weight.note = "decays"
    last = sharded(image, "tp=2", None, "tp").contiguous(memory_format=torch.channels_last)
    loaded = reload([weight, x.t(), x[1], x[:0], x.bfloat16(), last, whole])
    assert [type(each) for each in loaded] == [nn.Parameter] + [torch.Tensor] * 6
    torch.testing.assert_close(loaded, [whole, whole.t(), whole[1], whole[:0], whole.bfloat16(), image, whole])
    assert loaded[0].requires_grad and vars(loaded[0]) == {"note": "decays"} and loaded[5].stride() == last.stride()


def test_a_dtype_without_a_storage_class():
    whole = randn(5).to(torch.float8_e5m2)
    assert_same(reloaded(sharded(whole, "dp=2", "dp")), whole)


def test_a_shallow_copy_is_an_alias():
    copy.copy(x := sharded(randn(4), "dp=2", "dp")).zero_()
    assert not x.any()


class PicklesItself:
    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce__(self):
        return pickle.loads, (pickle.dumps(self.tensor),)


def test_a_pickle_inside_the_saved_object_gets_values():
    torch.save(PicklesItself(sharded(whole := randn(4), "dp=2", "dp")), file := io.BytesIO())
    assert_same(torch.load(io.BytesIO(file.getvalue()), weights_only=False), whole)


def test_a_placeholder_is_saved_with_its_device():
    storage = torch_internals.placeholder(torch.empty(3, device="meta"), torch.device("cuda:1"), "x").untyped_storage()
    assert torch.serialization.location_tag(storage) == "cuda:1" and torch_internals.behind_placeholder(storage) == "x"


def test_one_tensor_at_a_time_is_gathered(tmp_path):
    state = [sharded(randn(64, 64), "fsdp=4", "fsdp") for _ in range(20)]
    assert peak_bytes(lambda: torch.save(state, tmp_path / "state.pt")) < 3 * state[0].nbytes


def saves(folder):
    rank, expected, path = dist.get_rank(), tied().state_dict(), folder / "state.pt"
    state = place(tied()).state_dict()
    torch.save({"state": state, "rank": "own" * rank}, path)
    loaded = torch.load(path)
    assert loaded["rank"] == ""
    assert_same(loaded["state"], expected)
    assert loaded["state"]["0.weight"].is_set_to(loaded["state"]["3.weight"])
    assert_same(reloaded(state), expected)

    with open(folder / "opened.pt", "wb") as file:
        torch.save([rank, state], file)
    assert torch.load(folder / "opened.pt")[0] == 0
    with mock.patch.object(socket, "gethostname", lambda: f"host{rank}"):
        torch.save([rank, state], folder / f"pair{rank // 2}.pt")
    first, loaded = torch.load(folder / f"pair{rank // 2}.pt")
    assert first // 2 == rank // 2 and first != 1
    assert_same(loaded, expected)

    with pytest.raises(RuntimeError if rank == 1 else apir.Error, match="does not exist"):
        torch.save(state, folder / "missing" / "state.pt" if rank == 1 else folder / "opened.pt")
    with pytest.raises(apir.Error, match="What they pass differs"):
        torch.save(list(state.values())[rank:], path)
    with pytest.raises(apir.Error, match=r"apir\.full"):
        pickle.dumps(state)
    for alone in (0, 3):
        if rank == alone:
            briefly = mock.patch.object(distributed, "ROLL_CALL_SECONDS", (0.05, 0.05))
            with briefly, pytest.raises(apir.Error, match=r"(?s)needs every rank.*apir\.full"):
                torch.save(state, path)
        dist.barrier()
    assert_same(torch.load(path)["state"], expected)

    model, x = apir.compile(tied(), apir.Mesh(fsdp=4)), torch.randn(4, 5)
    output = model(x)
    torch.save(model, folder / "model.pt")
    assert_same(torch.load(folder / "model.pt", weights_only=False)(x), apir.full(output))


def test_real_ranks(tmp_path):
    run_in_processes(saves, 4, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["model.pt", "opened.pt", "pair0.pt", "pair1.pt", "state.pt"]


class Interrupts:
    def __init__(self, action):
        self.action = action

    def __reduce__(self):
        self.action()
        return int, ()


def saves_replicated(folder):
    rank, path = dist.get_rank(), folder / "state.pt"
    state = apir.compile(tied(), apir.Mesh(dp=2)).state_dict() | {"large": torch.arange(2**20)}
    for is_zip in (True, False):
        for step in range(10):
            torch.save([step, state], path, _use_new_zipfile_serialization=is_zip)
            assert_same(torch.load(path)[1], state)
        dist.barrier()
        # The old file is whole while the new one is written, and after that has failed.
        reads, fails = Interrupts(lambda: torch.load(path)), Interrupts(lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            torch.save([reads, fails], path, _use_new_zipfile_serialization=is_zip)
        assert torch.load(path)[0] == 9
        dist.barrier()

    torch.save(state, own := folder / f"own{rank}.pt")
    dist.barrier()
    assert own.read_bytes() == (folder / "own0.pt").read_bytes()
    dist.barrier()
    if rank == 1:
        own.chmod(0o600)
        (link := folder / "link.pt").symlink_to(own)
        torch.save("alone", link)
        assert torch.load(own) == "alone" and link.is_symlink() and own.stat().st_mode & 0o777 == 0o600
        (hard := folder / "hard.pt").hardlink_to(own)
        torch.save("linked", hard)
        assert torch.load(own) == "linked"
        with tempfile.NamedTemporaryFile(dir=folder) as file:
            torch.save("held", file.name)
            assert torch.load(file.file) == "held"
        with pytest.raises(RuntimeError, match="does not exist"):
            torch.save(state, folder / "missing" / "state.pt")


def test_ranks_that_share_nothing_may_write_one_file_at_once(tmp_path):
    run_in_processes(saves_replicated, 2, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["hard.pt", "link.pt", "own0.pt", "own1.pt", "state.pt"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kind", [threading.Thread, multiprocessing.get_context("fork").Process])
def test_the_workers_of_a_rank_may_write_one_file_at_once(kind, tmp_path, monkeypatch):
    def in_between():
        (worker := kind(target=torch.save, args=("worker", path))).start()
        worker.join()
        assert torch.load(path) == "worker"

    monkeypatch.setattr("apir.tensor.pickling.launched", lambda: (0, 2))
    torch.save(Interrupts(in_between), path := tmp_path / "cache.pt", _use_new_zipfile_serialization=False)
    assert os.listdir(tmp_path) == ["cache.pt"] and torch.load(path, weights_only=False) == 0
