"""Folders that `torch.distributed.checkpoint` wrote."""

import os
import pickle
import tracemalloc

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checkpointed import advance, assert_identical, data_files, everything, flip_a_byte, job, small
from meta_models import assert_equal, compiled
from processes import run_in_processes
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from training import assert_same

import apir

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def by_name(state, **options):
    model, optimizer = get_state_dict(state["model"], state["optimizer"], options=StateDictOptions(**options))
    return {"model": model, "optimizer": optimizer, "scheduler": state["scheduler"].state_dict()}


def as_they_are(state):
    return {name: each.state_dict() for name, each in state.items()}


def flat(state):
    saved = by_name(state, flatten_optimizer_state_dict=True)
    return saved.pop("model") | saved


@pytest.mark.parametrize("layout", [by_name, as_they_are, flat])
def test_training_resumes(layout, tmp_path):
    saved, state = advance(job()), job("fsdp=2,tp=2", seed=1)
    dcp.save(layout(saved) | {"step": 7, "seen": [torch.ones(2), 3]}, checkpoint_id=tmp_path)
    loaded = apir.load(tmp_path, state)
    assert loaded["step"] == 7 and loaded["seen"][1] == 3
    for each in (saved, state):
        torch.manual_seed(0)
        advance(each)
    assert_same(everything(state), everything(saved))


def save_with_fsdp(folder):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = fully_shard(small())
    dcp.save({"app": {"model": model.state_dict()}}, checkpoint_id=folder)
    dist.barrier()


@pytest.mark.slow
def test_the_uneven_shards_of_fsdp(tmp_path):
    run_in_processes(save_with_fsdp, 3, tmp_path)
    apir.load(tmp_path, app={"model": (model := compiled("tp=2", small))})
    assert_equal(model, job()["model"])


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_bad_folders_change_nothing_and_run_nothing(tmp_path):
    def refused(message, **others):
        before = everything(state)
        with pytest.raises(apir.Error, match=message):
            apir.load(folder, state | others)
        assert_identical(everything(state), before)

    folder, state = tmp_path / "dcp", advance(job("fsdp=2"))
    saved = advance(job(seed=1))
    dcp.save(by_name(saved) | {"code": RunsCode(tmp_path / "ran")}, checkpoint_id=folder)
    (data,), index = data_files(folder), folder / ".metadata"
    refused("other than data in code", code=None)
    refused("dcp does not fit", model=nn.Linear(2, 2))
    refused("another optimizer", optimizer=torch.optim.SGD(state["model"].parameters(), lr=0.1))
    with pytest.raises(apir.Error, match="holds other files"):
        apir.save(folder, step=1)
    whole = data.read_bytes()
    flip_a_byte(data, whole.index(next(saved["model"].parameters()).detach().numpy().tobytes()) + 9)
    refused(f"{data.name}, fails its checksum")
    data.write_bytes(whole[:-1])
    refused(f"{data.name} has {len(whole) - 1} bytes")
    for text in (index.read_bytes()[:-9], pickle.dumps(RunsCode(tmp_path / "ran"))):
        index.write_bytes(text)
        refused(r"\.metadata is cut short, or holds no valid index")
    index.unlink()
    refused(r"\.metadata is missing")
    assert not (tmp_path / "ran").exists()


def test_numbers_in_the_index_do_not_decide_what_is_allocated(tmp_path):
    def refused(message, data):
        index.write_bytes(data)
        with pytest.raises(apir.Error, match=message):
            apir.load(tmp_path)

    dcp.save({"seen": [torch.ones(2)]}, checkpoint_id=tmp_path)
    whole = (index := tmp_path / ".metadata").read_bytes()
    long, large = pickle.loads(whole), pickle.loads(whole)
    long.planner_data["seen.0"] = ("seen", 10**6)
    refused("a list with only 1 of", pickle.dumps(long))
    tensor = large.state_dict_metadata["seen.0"]
    tensor.size = tensor.chunks[0].sizes = torch.Size([2**40])
    refused("larger than its data files", pickle.dumps(large))
    tracemalloc.start()
    for opening in (pickle.NONE + pickle.LONG_BINPUT, pickle.BYTEARRAY8):
        refused("holds no valid index", opening + (2**24).to_bytes(8, "little"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23
