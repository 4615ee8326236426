import pytest
import torch
import torch.distributed as dist
from meta_models import TwoTowers, assert_equal, compiled, saved
from models import Transformer, sentences
from processes import run_in_processes
from torch import nn
from training import assert_same, train

import apir
from apir.checkpoint.formats import arrays


def seeded(build, seed=0):
    torch.manual_seed(seed)
    return build()


def load_and_initialize(mesh, folder):
    expected, batches, model = seeded(Transformer), sentences((4, 5), (4, 5)), compiled(mesh)
    counts, read = [], arrays._read_exactly
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "_read_exactly", lambda stream, into: counts.append(len(into)) or read(stream, into))
        apir.load_weights(model, folder / "0")
        assert_same(train(model, batches), train(expected, batches))
    assert sum(counts) == sum(apir.local(parameter).nbytes for parameter in model.parameters())
    assert sum(counts) < 0.75 * sum(parameter.nbytes for parameter in model.parameters())
    assert_equal(apir.initialize(model, 5), apir.initialize(expected, 5))

    model, expected = (apir.initialize(each) for each in (compiled(mesh, TwoTowers), TwoTowers()))
    batches = [(torch.randn(4, 33).double(), which) for which in (0, 1, 0)]
    assert_same(train(model, batches), train(expected, batches))


def disagree(folder):
    rank, batch = dist.get_rank(), seeded(lambda: sentences((2, 3)))[0]
    with pytest.raises(apir.Error, match=r"(?s)seed=0.*seed=1"):
        apir.initialize(compiled("dp=2"), seed=rank)(*batch)
    apir.load_weights(model := compiled("dp=2"), folder / str(rank))
    with pytest.raises(apir.Error, match="rank 1 got other values than rank 0"):
        model(*batch)
    assert model.head.weight.is_meta

    # Only rank 1 holds the rows that are left out.
    model = compiled("tp=2", lambda: nn.Linear(4, 4, bias=False), shard={"weight": ("tp", None)})
    with pytest.raises(apir.Error, match="nothing initializes weight"):
        apir.initialize(model, init=lambda module: module.weight[:2].zero_())(torch.ones(2, 4))
    assert apir.full(apir.initialize(model)(torch.ones(2, 4))).isfinite().all()


def check_all(folder):
    for mesh in ("tp=2", "pp=2", "fsdp=2"):
        load_and_initialize(mesh, folder)
    disagree(folder)


@pytest.mark.slow
def test_in_real_processes(tmp_path):
    for seed in (0, 1):
        saved(seeded(Transformer, seed), tmp_path / str(seed))
    run_in_processes(check_all, 2, tmp_path)
