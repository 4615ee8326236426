"""`copy_` between tensors of two meshes."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from processes import run_in_processes
from sharded_tensors import assert_same, randn, sharded
from torch import nn

import apir
from apir.comm.connections import HANDSHAKES, ConnectionPool
from apir.ir.dims import Dim, Factor
from apir.ir.mesh import Axis

FUSED = Dim.of([[Factor(3), Factor(3, (Axis("tp", 2),))]])
LAYOUTS = [
    ("fsdp=4", ("fsdp",), None),
    ("tp=4", (None, "tp"), None),
    ("dp=2,tp=2", (FUSED,), None),
    ("fsdp=2,tp=2", ("tp", "fsdp"), None),
    ("pp=2,tp=2", ("tp",), (1,)),
    ("pp=4", (), (0, 3)),
]


def laid_out(tensor, layout):
    return sharded(tensor, layout[0], *layout[1], stages=layout[2])


def test_any_layout_goes_to_any_other_also_of_another_size():
    whole = randn(9, 3)
    for source, target in itertools.permutations([*LAYOUTS, ("tp=3", ("tp",), None)], 2):
        assert_same(laid_out(randn(9, 3), target).copy_(laid_out(whole, source)), whole)


@pytest.mark.parametrize("mesh", ["pp=2", "fsdp=2", "dp=2,tp=2"])
def test_weights_of_another_mesh_cannot_be_assigned(mesh):
    learner, sampler = (
        apir.compile(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)), apir.Mesh.parse(each))
        for each in (mesh, "tp=2")
    )
    for model in (learner, sampler):
        model(torch.randn(4, 8))
    sampler.load_state_dict(learner.state_dict(), assign=True)
    with pytest.raises(apir.Error, match="cannot be used on another mesh"):
        sampler(torch.randn(4, 8))


def test_views_casts_broadcasts_and_lists():
    whole, target = randn(4, 4), sharded(torch.zeros(4, 4), "tp=2", "tp")
    source = sharded(whole, "fsdp=2", "fsdp")
    assert_same(target.t().copy_(source).t(), whole.t().float())
    assert_same(target.copy_(source[1]), whole[1].expand(4, 4).float())
    torch._foreach_copy_([target], [source.t()])
    assert_same(target, whole.t().float())
    with pytest.raises(RuntimeError, match="size"):
        target.copy_(source[:3])


def bytes_received(action):
    counts, post = [], ConnectionPool.post

    def counting(pool, purpose, verb, x, *rest):
        counts.append(x.nbytes if verb == "recv" and purpose != HANDSHAKES else 0)
        return post(pool, purpose, verb, x, *rest)

    with mock.patch.object(ConnectionPool, "post", counting):
        action()
    return sum(counts)


def lacking(source, target):
    """How many elements of this rank's shard of the target it does not hold of the source. They are distinct."""
    return len(set(apir.local(target).flatten().tolist()) - set(apir.local(source).flatten().tolist()))


def moves():
    torch.manual_seed(0)
    whole = torch.arange(27.0, dtype=torch.float64).view(9, 3)
    for layouts in itertools.permutations(LAYOUTS, 2):
        source, target = laid_out(whole, layouts[0]), laid_out(whole.bfloat16(), layouts[1])
        assert_same(target.zero_(), torch.zeros(9, 3, dtype=torch.bfloat16))
        apir.full(source)  # Connecting sends a little too.
        assert bytes_received(lambda: target.copy_(source)) == 2 * lacking(source, target)  # noqa: B023
        assert_same(target, whole.bfloat16())

    def build(mesh):
        model = apir.compile(nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)), mesh)
        model(x)
        return model

    torch.set_default_dtype(torch.float64)  # So that no two weights are equal.
    x = randn(4, 32)
    learner, sampler = build(apir.Mesh(fsdp=4)), build(apir.Mesh(tp=4))
    received = bytes_received(lambda: sampler.load_state_dict(learner.state_dict()))
    assert_same(sampler(x), apir.full(learner(x)))
    pairs = [pair for pair in zip(learner.parameters(), sampler.parameters()) if type(pair[1]) is apir.ShardedTensor]
    assert len(pairs) >= 2 and received == 8 * sum(lacking(*pair) for pair in pairs)

    source.mul_(2 if dist.get_rank() else 3)
    with pytest.raises(apir.Error, match="other values"):
        target.copy_(source)


def test_a_real_rank_receives_just_the_bytes_that_it_lacks():
    run_in_processes(moves, 4)
