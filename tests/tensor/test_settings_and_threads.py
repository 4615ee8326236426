import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from processes import run_in_processes
from sharded_tensors import randn, sharded
from torch import nn
from training import assert_mesh_changes_nothing, assert_same, train

import apir
from apir.comm import world_for


def train_deterministically(mesh):
    def scenario(parallel):
        model = parallel(nn.Sequential(nn.Embedding(7, 5), nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 7)).double())
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        norms = []

        def clip(*_):
            norms.extend(nn.utils.clip_grad_norm_(model.parameters(), 0.1, order) for order in (2, torch.inf))
            nn.utils.clip_grad_value_(model.parameters(), 0.01)

        optimizer.register_step_pre_hook(clip)
        batches = [torch.randint(7, (rows,)) for rows in (5, 1)]
        results = train(model, batches, lambda model, ids: F.cross_entropy(model(ids), ids), optimizer)
        nn.init.normal_(model[1].weight).data[1:3].mul_(2)
        return results, norms, model[1].weight.detach()

    torch.use_deterministic_algorithms(True)
    try:
        assert_mesh_changes_nothing(scenario, mesh, 1e-7)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.slow
def test_deterministic_algorithms():
    train_deterministically("tp=2,pp=2")
    run_in_processes(train_deterministically, 3, "fsdp=3")


def test_constants_that_compare_equal_stay_apart():
    whole = torch.ones(4, 2, dtype=torch.bool)
    for tensor in (whole, whole.long(), whole.double()):
        x = sharded(tensor, "dp=2", "dp", None)
        for constant in (0.0, -0.0, 0, False, 1, 1.0, True):
            for op in (lambda x, c: x[:, :1] * c + x * c, lambda x, c: F.pad(x, (1, 0), value=c)):
                actual, expected = apir.full(op(x, constant)), op(tensor, constant)
                assert_same([actual, actual.signbit()], [expected, expected.signbit()], 0)


def test_threads_compute_on_sharded_tensors_at_once():
    weight = randn(6, 6)
    shared = sharded(weight, "dp=2,tp=3", "tp", None)

    def work(rows):
        whole = torch.arange(6.0 * rows, dtype=torch.float64).view(rows, 6)
        x = sharded(whole, "dp=2,tp=3", "dp", None)
        for _ in range(3):
            assert_same([(x @ shared).sum(0), x[0], shared[1]], [(whole @ weight).sum(0), whole[0], weight[1]])

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(2, 10)))
    finally:
        sys.setswitchinterval(interval)


def communicate_from_two_threads():
    world = world_for(apir.Mesh(dp=2))
    (rank,) = world.ranks
    x = apir.from_local(torch.full([1], rank), world.mesh)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(x.tolist).result() == x.tolist() == [0, 1]
    world.handshake("a sum")
    (other := threading.Thread(target=world.handshake, args=["something else"])).start()
    other.join()
    with pytest.raises(apir.Error, match="two threads"):
        world.run({rank: world.communicator(rank).all_reduce(torch.ones(1), (0, 1), "sum", "a sum")})
    assert x.tolist() == [0, 1]


def test_threads_of_a_process_may_take_turns_but_never_mix_their_messages():
    run_in_processes(communicate_from_two_threads, 2)
