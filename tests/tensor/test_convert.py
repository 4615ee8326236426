import collections
import dataclasses

import numpy as np
import pytest
import torch
import torch.distributed as dist
from processes import run_in_processes
from sharded_tensors import assert_same, exchanges, place, randn, sharded
from torch import nn

import apir
from apir import from_local
from apir.tensor import full, local

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    value: object


def test_full_keeps_containers():
    whole = randn(5, 2)
    x = sharded(whole, "dp=2", "dp")
    state = collections.OrderedDict(x=x)
    state._metadata = "kept"
    result = full({"pair": Pair(x, "text"), "state": state, "list": [(x,), None], "record": Record(x)})
    found = [result["pair"].first, result["state"]["x"], result["list"][0][0], result["record"].value]
    assert all(type(each) is torch.Tensor and torch.equal(each, whole) for each in found)
    assert result["pair"].second == "text" and result["state"]._metadata == "kept" and state["x"] is x
    assert full(x, device="meta").is_meta


def test_full_keeps_a_model_output():
    outputs = pytest.importorskip("transformers.modeling_outputs")
    result = full(outputs.CausalLMOutput(logits=sharded(randn(4), "dp=2", "dp")))
    assert type(result) is outputs.CausalLMOutput and type(result.logits) is torch.Tensor
    assert result["logits"] is result.logits


def test_full_is_differentiable_and_a_copy():
    whole = randn(4, 3)
    x = sharded(whole, "pp=2", stages=(1,)).requires_grad_()
    full(x).mul_(2).square().sum().backward()
    assert_same([x, x.grad], [whole, 8 * whole])


def test_bad_arguments():
    x, loop, mesh = sharded(randn(4), "dp=2", "dp"), [], apir.Mesh(dp=2)
    loop.append(loop)
    for word, mistake in (
        ("no rank 2", lambda: full(x, rank=2)),
        ("not a rank", lambda: full(x, rank="cpu")),
        ("nested", lambda: full(loop)),
        ("no dimension 1", lambda: from_local(randn(4), mesh, dim=1)),
        ("already", lambda: from_local(x, mesh)),
        ("Mesh", lambda: from_local(randn(4), 2)),
    ):
        with pytest.raises(apir.Error, match=word):
            mistake()


def test_embedded_local_is_rank_0s_shard_and_own_rows_are_the_batch():
    whole = randn(5, 2)
    assert torch.equal(local(sharded(whole, "dp=2", "dp")), whole[:3]) and local(whole) is whole
    assert (
        local(sharded(whole, "pp=2", stages=(1,))).numel() == local(sharded(randn(), "pp=2", stages=(1,))).numel() == 0
    )
    assert from_local(whole, apir.Mesh(dp=2)) is whole


def test_looking_at_a_tensor_does_not_communicate():
    x = sharded(randn(4, 6), "dp=2,pp=2", "dp", stages=(1,)).requires_grad_()
    with exchanges("dp=2,pp=2") as seen:
        assert repr(x) == f"{x}" == "ShardedTensor(f64[4@dp, 6] on(1), mesh=(pp=2, dp=2), requires_grad=True)"
        assert x.detach().to(torch.float16).cpu().shape == (4, 6)
    assert not seen


def test_reading_numbers():
    whole = randn(4, 3)
    x = sharded(whole, "dp=2", "dp")
    assert x.tolist() == whole.tolist() and (x.numpy() == whole.numpy()).all() and (np.asarray(x) == x.numpy()).all()
    assert f"{x[3, 1]:.3f}" == f"{whole[3, 1]:.3f}" and float(x[2, 2]) == whole[2, 2].item()
    with pytest.raises(ValueError, match="read-only"):
        x.numpy()[0] = 0
    with pytest.raises(RuntimeError, match="detach"):
        x.requires_grad_().numpy()


def test_handing_out_a_shards_memory_shows_the_fix():
    with pytest.raises(apir.Error, match=r"apir\.full"):
        torch.from_dlpack(sharded(randn(4), "dp=2", "dp"))


def check_rows():
    torch.manual_seed(0)
    mesh, whole = apir.Mesh(dp=2, tp=2), randn(7, 3)
    for cut, end in ((2, 7), (4, 7), (7, 7), (0, 1)):
        own = whole[:cut] if mesh.data_rank == 0 else whole[cut:end]
        batch = from_local({"x": own, "mask": own > 0}, mesh)
        assert_same(batch, {"x": whole[:end], "mask": whole[:end] > 0})
    columns = from_local(whole[: 2 + mesh.data_rank].t(), mesh, dim=-1)
    assert str(columns.dist_type) == "f64[3, 5@dp]" and local(columns).shape == (3, 3 - mesh.data_rank)
    with pytest.raises(apir.Error, match="only the number of rows"):
        from_local(randn(2, 3 + mesh.data_rank), mesh)
    with pytest.raises(apir.Error, match="data_rank"):
        from_local(whole + mesh.rank, mesh)
    with pytest.raises(apir.Error, match="gradient"):
        from_local(whole.clone().requires_grad_(), mesh)

    gathered = full([columns], rank=1)
    assert gathered is None if mesh.rank != 1 else torch.equal(gathered[0], torch.cat([whole[:2], whole[:3]]).t())
    with pytest.raises(apir.Error, match="ShardedTensor"):
        dist.all_reduce(columns)
    with pytest.raises(apir.Error, match=r"test_convert\.py"):
        columns.tolist() if mesh.rank == 0 else columns.sum()
    # Gloo itself would accept the shorter message, and abort on the longer.
    with pytest.raises(apir.Error, match="What they pass differs"):
        full(sharded(randn(4 + 2 * mesh.data_rank), "dp=2,tp=2", "dp"))


def check_data_parallel_wrapper():
    with pytest.raises(apir.Error, match="drop DistributedDataParallel"):
        nn.parallel.DistributedDataParallel(place(nn.Linear(4, 6)))


def check_all():
    check_rows()
    check_data_parallel_wrapper()


def test_in_real_processes():
    run_in_processes(check_all, 4)
