"""Tensors that share memory in the uncompiled model go on sharing their values."""

import warnings
import weakref

import pytest
import torch
from processes import run_in_processes
from torch import nn
from training import assert_same, snapshot, train

import apir

pytestmark = pytest.mark.filterwarnings("ignore:.*stay replicated", "ignore::apir.CaptureWarning")


class Coder(nn.Module):
    def __init__(self, op_by_op=False):
        super().__init__()
        self.encode, self.decode, self.op_by_op = nn.Linear(4, 6), nn.Linear(6, 4), op_by_op
        self.double()

    def forward(self, x):
        loss = (self.decode(self.encode(x).tanh()) - x).square().mean()
        if self.op_by_op:
            self.last = loss.item()
        return loss


def steps(model, count=2, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, **options)
    return train(model, [(torch.randn(4, 4, dtype=torch.float64),) for _ in range(count)], optimizer=optimizer)


def tie(model):
    model.decode.weight.data = model.encode.weight.data.t()


def flatten(model):
    flat = torch.randn(58, dtype=torch.float64)
    nn.utils.vector_to_parameters(flat, model.parameters())
    return flat


def a_flat_vector_given_later(model, finish):
    steps(model, 1)
    flat = flatten(model)
    row = model.encode.weight.data[1]
    flat.data.mul_(0.5)
    results = [snapshot(row), steps(model), flat.clone()]
    flat.numpy()[:] += 1
    del flat
    return results, steps(model), row


def a_flat_vector_given_first(model, finish):
    flat = flatten(model)
    results = steps(model)
    flat.mul_(0.5)
    return results, steps(model), flat


def flat_gradients(model, finish):
    flat = torch.zeros(24, dtype=torch.float64)
    model.encode.weight.grad = flat.view(6, 4)
    model(torch.randn(4, 4, dtype=torch.float64)).backward()
    return flat


def a_tie_made_first(model, finish):
    tie(model)
    return steps(model)


def a_tie_made_later(model, finish):
    steps(model, 1)
    tie(model)
    return steps(model), steps(model, foreach=True), steps(finish(model))


def aliases_from_before_the_first_call(model, finish):
    aliases = model.encode.state_dict(), model.decode.weight.data[1], model.decode.bias.view(2, 2)
    steps(model)
    aliases[1].zero_()
    return steps(model), snapshot([dict(aliases[0]), *aliases[1:]])


def aliases_from_before_uncompile(model, finish):
    steps(model, 1)
    state, column = model.state_dict(), model.encode.weight.data[:, 1]
    finish(model)
    state["decode.weight"].mul_(2)
    column.add_(1)
    return steps(model), dict(state), column


def a_flat_vector_through_uncompile(model, finish):
    steps(model, 1)
    flat = flatten(model)
    return steps(finish(model)), flat


SCENARIOS = [
    a_flat_vector_given_later,
    a_flat_vector_given_first,
    flat_gradients,
    a_tie_made_first,
    a_tie_made_later,
    aliases_from_before_the_first_call,
    aliases_from_before_uncompile,
    a_flat_vector_through_uncompile,
]


def check(scenario, mesh, op_by_op=False, **options):
    torch.manual_seed(0)
    expected = scenario(Coder(op_by_op), lambda model: model)
    torch.manual_seed(0)
    assert_same(scenario(apir.compile(Coder(op_by_op), apir.Mesh.parse(mesh), **options), apir.uncompile), expected)


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize(("mesh", "op_by_op"), [("tp=2,pp=2", False), ("fsdp=2", True)])
def test_aliases_hold(scenario, mesh, op_by_op):
    check(scenario, mesh, op_by_op)


def check_in_a_process():
    warnings.simplefilter("ignore")
    for scenario in SCENARIOS:
        check(scenario, "fsdp=2", zero_stage=1)
    check(a_flat_vector_given_later, "pp=2")
    check(a_tie_made_later, "pp=2")

    def held_by_one_rank(model, finish):
        state = model.state_dict() if apir.Mesh().rank == 0 else None
        results = steps(model)
        assert state is None or torch.equal(state["encode.weight"], model.encode.weight)
        return results

    check(held_by_one_rank, "fsdp=2")


@pytest.mark.slow
def test_aliases_hold_in_real_processes():
    run_in_processes(check_in_a_process, 2)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_an_assigned_tensor_is_let_go_once_nothing_else_holds_it(is_sharded):
    model = apir.compile(Coder(), apir.Mesh(fsdp=2))
    flatten(model)
    steps(model, 1)
    assert all(isinstance(each, apir.ShardedTensor) for each in model.parameters())
    if is_sharded:
        model.decode.weight.data = (model.encode.weight.detach() * 2).t()
    else:
        flatten(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*stay replicated")
        steps(model, 1)


def test_an_old_loss_is_no_alias():
    model, x = apir.compile(Coder(), apir.Mesh(fsdp=2)), torch.ones(4, 4, dtype=torch.float64)
    (loss := model(x)).backward()
    assert_same(apir.compile(apir.uncompile(model), apir.Mesh(dp=2, fsdp=2))(x), loss)
    assert isinstance(model.encode.weight, apir.ShardedTensor)


def test_a_write_to_a_shard_reaches_the_weights_that_are_kept_whole():
    model, x = apir.compile(nn.Linear(4, 4), apir.Mesh(fsdp=2), zero_stage=1), torch.ones(2, 4)
    model(x).sum().backward()
    apir.local(model.weight).zero_()
    assert_same(model(x), nn.functional.linear(x, *apir.full([model.weight, model.bias])), 1e-6)


def test_a_loop_that_assigns_new_tensors_does_not_keep_them():
    model, memories = apir.compile(Coder(), apir.Mesh(fsdp=2)), []
    steps(model, 1)
    for parameter in model.parameters():
        new = torch.ones(parameter.shape, dtype=torch.float64)
        parameter.data = new
        memories.append(weakref.ref(new.untyped_storage()))
    assert [memory() is None for memory in memories] == [True, True, True, False]
    assert all(each.eq(1).all() for each in model.parameters())


@pytest.mark.parametrize("op_by_op", [False, True])
@pytest.mark.parametrize("is_placed", [False, True])
def test_parameters_follow_their_array_until_it_is_gone(is_placed, op_by_op):
    def scenario(parallel):
        torch.manual_seed(0)
        model, x = parallel(Coder(op_by_op)), torch.randn(4, 4).double()
        if is_placed:
            model(x).backward()
        held = {"weights": torch.randn(24).double().numpy().copy()}
        model.encode.weight.data = torch.from_numpy(held["weights"]).view(6, 4)
        model.decode.weight.data = torch.ones(4, 6).double()
        losses = [model(x).item()]
        held["weights"] += 1
        losses.append(model(x).item())
        del held
        return model, [*losses, model(x).item()]

    model, losses = scenario(lambda model: apir.compile(model, apir.Mesh(tp=2), shard={"encode.weight": ("tp", None)}))
    assert losses == pytest.approx(scenario(lambda model: model)[1])
    assert isinstance(model.encode.weight, apir.ShardedTensor)
