import copy
import weakref

import pytest
import torch
from sharded_tensors import assert_same, place, randn, sharded
from torch import nn

import apir
from apir.tensor import ShardedTensor, full, local

pytestmark = pytest.mark.filterwarnings("ignore:.*has no sharding rule")


def mlp():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 4)).double()
    model[3].weight = model[0].weight
    return model


def test_a_parameter_keeps_all_that_it_had():
    model, x, calls = mlp(), randn(3, 4), []
    weight = model[0].weight
    weight.note = "kept"
    weight.register_hook(lambda gradient: calls.append("before"))
    weight.register_post_accumulate_grad_hook(lambda parameter: calls.append("after"))
    model[0].bias.requires_grad_(False)
    loss = model(x).sum()
    loss.backward()
    expected = [weight.detach().clone(), 2 * weight.grad]
    place(model)(x).sum().backward()
    assert model[0].weight is weight is model[3].weight and isinstance(weight, ShardedTensor)
    assert isinstance(weight, nn.Parameter) and weight.note == "kept" and not model[0].bias.requires_grad
    assert calls == ["before", "after"] * 2 and weight.grad.dist_type == weight.dist_type
    assert_same([weight, weight.grad], expected)
    assert local(weight).untyped_storage().nbytes() == weight.nbytes // 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_placing_inside_a_mode(mode):
    model, reference, x = mlp().float(), mlp().float(), torch.randn(3, 4)
    with mode():
        model(x)
        place(model)
    for each in (model, reference):
        each(x).sum().backward()
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    assert_same(model.state_dict(), reference.state_dict())


def test_an_lstm_can_be_placed():
    model, x = nn.LSTM(4, 3).double(), randn(5, 2, 4)
    expected = copy.deepcopy(model)(x)
    assert_same(place(model)(x), expected)
    assert isinstance(model.weight_ih_l0, ShardedTensor)


@pytest.mark.parametrize("hold", [lambda p: p[0], lambda p: p.detach().sum() * p * p, weakref.ref])
@pytest.mark.parametrize("requires_grad", [True, False])
def test_a_held_parameter_is_refused_before_any_is_placed(hold, requires_grad):
    model = mlp()
    held = hold(model[2].weight.requires_grad_(requires_grad))
    if not requires_grad and isinstance(held, torch.Tensor) and held._base is None:
        held = model[2].weight * randn(4).requires_grad_()
    with pytest.raises(apir.Error, match=r"2\.weight.*view"):
        place(model)
    assert not any(isinstance(parameter, ShardedTensor) for parameter in model.parameters())
    del held
    assert isinstance(place(model)[2].weight, ShardedTensor)


def test_an_older_graph_cannot_drop_a_gradient():
    model = mlp()
    loss = (model[0].bias + 1).sum()
    place(model)
    with pytest.raises(apir.Error, match="before its parameters were placed"):
        loss.backward()


def test_changing_the_dtype():
    model, reference = place(mlp()), mlp()
    weight, x = model[0].weight, randn(3, 4)
    for each in (model, reference):
        each(x).sum().backward()
        each.to("cpu").half().float()
    assert model[0].weight is weight and weight.dist_type.dtype == local(weight).dtype == torch.float32
    assert_same(*([[p, p.grad] for p in each.parameters()] for each in (model, reference)), rtol=1e-3, atol=1e-3)


def test_assigning_data():
    weight, new = place(mlp())[0].weight, randn(4, 4)
    type, kept, old = weight.dist_type, weight.data, full(weight)
    for value in (new, new.t().contiguous().t(), sharded(new, "tp=2,pp=2", None, "tp")):
        weight.data = value
        assert weight.dist_type == type and weight.requires_grad
        assert_same([weight, weight[1]], [new, new[1]])
    weight.data = kept
    kept.add_(1)
    assert_same(weight, old + 1)
    with pytest.raises(apir.Error, match="shape"):
        weight.data = randn(2)
    with pytest.raises(apir.Error, match=r"apir\.full"):
        new.data = weight


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("arrange_target", [place, lambda model: model])
@pytest.mark.parametrize("arrange_source", [place, lambda model: model])
def test_loading_a_state_dict(arrange_source, arrange_target, assign):
    source, target = mlp(), arrange_target(mlp())
    for parameter in source.parameters():
        nn.init.normal_(parameter)
    expected = copy.deepcopy(source.state_dict())
    target.load_state_dict(arrange_source(source).state_dict(), assign=assign)
    assert_same(target.state_dict(), expected)


def test_a_deep_copy_is_independent_and_keeps_ties():
    model = place(mlp())
    model(randn(3, 4)).sum().backward()
    copied = copy.deepcopy(model)
    assert copied[0].weight is copied[3].weight and isinstance(copied[0].weight, nn.Parameter)
    assert copied[0].weight.dist_type == model[0].weight.dist_type and copied[0].weight.requires_grad
    nn.init.zeros_(model[0].weight)
    assert_same(copied.state_dict(), mlp().state_dict())
