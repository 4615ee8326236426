"""Under fsdp, the ranks of one machine read each other's pieces of the weights where they lie."""

import copy
import gc
import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from processes import run_in_processes
from torch import nn
from training import assert_mesh_changes_nothing, assert_same, snapshot, train

import apir
from apir.runtime.comm import lending, world_for
from apir.runtime.comm.homes import home_of

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="shared memory needs Linux")


class Net(nn.Module):
    """On three ranks the pieces are uneven, some are empty, and those of `wide` are columns."""

    def __init__(self):
        super().__init__()
        self.first, self.wide = nn.Linear(5, 7, dtype=torch.float64), nn.Linear(7, 2, dtype=torch.float64)

    def forward(self, x):
        return self.wide(self.first(x).tanh()).square().mean(), self.first.weight.t()


def batches(count=3):
    return [(torch.randn(7, 5, dtype=torch.float64),) for _ in range(count)]


def mappings():
    return Path("/proc/self/maps").read_text().count("memfd:apir")


def is_at_home(parameter):
    return home_of(apir.local(parameter)) is not None


def trains_as_one_device():
    def scenario(parallel):
        model = parallel(Net())
        models.append(model)
        results = [train(model, batches())]
        returned = model(*batches(1)[0])[1]
        twin = copy.deepcopy(model)
        results.append(train(model, batches()))
        # What a call returned, and a copy, do not follow the weights.
        results += [snapshot(returned), snapshot(dict(twin.state_dict()))]
        model.first.weight.data = model.first.weight.data * 0.5
        return results, train(model, batches())

    models = []
    assert_mesh_changes_nothing(scenario, apir.Mesh(fsdp=dist.get_world_size()))
    assert all(map(is_at_home, models[1].parameters()))
    before = mappings()
    models.clear()
    gc.collect()
    assert mappings() <= before - 4


def falls_back_on_copies():
    def refuse(*_):
        raise OSError("no room")

    def scenario(parallel):
        model = parallel(Net())
        with torch.no_grad():
            model(*batches(1)[0])
        array = apir.local(model.first.weight).detach().numpy() if dist.get_rank() == 0 and exports else None
        results = train(model, batches())
        assert not is_at_home(model.first.weight)
        assert array is None or (array == apir.local(model.first.weight).detach().numpy()).all()
        return results

    exports = True
    assert_mesh_changes_nothing(scenario, "fsdp=2")
    exports = False
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 1:
            patch.setattr(lending, "Home", refuse)
        assert_mesh_changes_nothing(scenario, "fsdp=2")


def nobody_writes_while_another_reads():
    world, rank = world_for(apir.Mesh(fsdp=2), timeout=20), dist.get_rank()
    piece = torch.zeros(40_000)

    def read(link, fails=False):
        (whole,) = yield from link.start_concatenating([piece], [(40_000, 40_000)], (0, 1), "a gather", True).wait()
        time.sleep(0.05 * rank)
        if fails and rank == 0:
            raise ValueError("stopped")
        return whole.unique().tolist(), whole

    kept = []
    for step in range(4):
        world.meet("call")
        values, whole = world.run({rank: read(world.link(rank))})[rank]
        piece += 1
        assert values == [step]
        kept.append(whole)
    assert home_of(piece) is not None
    assert_same([whole.unique().item() for whole in kept], [0.0, 1.0, 2.0, 3.0])

    with pytest.raises((ValueError, apir.Error), match="stopped"):
        world.run({rank: read(world.link(rank), fails=True)})
    world.meet("call")
    assert world.run({rank: read(world.link(rank))})[rank][0] == [4]


def test_on_three_ranks():
    run_in_processes(trains_as_one_device, 3)


def test_pieces_that_cannot_move():
    run_in_processes(falls_back_on_copies, 2)


def test_a_slow_reader_and_a_failure():
    run_in_processes(nobody_writes_while_another_reads, 2)
