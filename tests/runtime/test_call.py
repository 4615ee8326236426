"""A compiled call as a node of the autograd graph."""

import pytest
import torch
from models import Residual, Stack, Transformer, rows, sentences
from torch import nn
from training import assert_mesh_changes_nothing, gradients, snapshot

import apir

MESHES = ["dp=2", "tp=2", "pp=2"]
pytestmark = [pytest.mark.any_device, pytest.mark.filterwarnings("ignore:the model runs all forward passes")]


def backward_twice(parallel):
    model = parallel(Stack())
    loss = model(*rows(5)[0])
    (2 * loss).backward(retain_graph=True)
    loss.square().backward()
    return gradients(model)


def autograd_grad(parallel):
    model, (x, target) = parallel(Stack()), rows(5)[0]
    found = torch.autograd.grad(model(x.requires_grad_(), target), [x, model.layers[1].up.weight])
    return found, gradients(model)


def loss_then_logits(parallel):
    model = parallel(Transformer(depth=1, dropout=0.2))
    loss, logits = model(*sentences((4, 3))[0])
    loss.backward(retain_graph=True)
    logits.sin().sum().backward()
    return gradients(model)


def loss_changed_in_place(parallel):
    model = parallel(Stack())
    loss = model(*rows(5)[0])
    loss /= 4
    loss.backward()
    return snapshot(loss), gradients(model)


def zero_and_infinite_gradients(parallel):
    model = parallel(Stack())
    (0 * model(*rows(5)[0])).backward()
    zeros = gradients(model)
    (torch.inf * model(*rows(5)[0])).backward()
    return zeros, [gradient.isfinite().any() for gradient in gradients(model).values()]


def kept_gradients_stay_as_they_were(parallel):
    model, kept = parallel(Stack(Residual(200, 200))), []
    for batch in rows(4, 4, 4, width=200):
        model(*batch).backward()
        kept.append(model.layers[0].up.weight.grad)
        model.zero_grad()
    return kept


def buffers_move_on_before_backward(parallel):
    model = parallel(Stack(Residual(), nn.BatchNorm1d(6), Residual()))
    losses = [model(*batch) for batch in rows(5, 5)]
    sum(losses).backward()
    return gradients(model), dict(model.state_dict())


def parameter_hooks(parallel):
    model = Stack()
    model.layers[0].up.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    parallel(model)(*rows(5)[0]).backward()
    return gradients(model)


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize(
    "scenario",
    [
        backward_twice,
        autograd_grad,
        loss_then_logits,
        loss_changed_in_place,
        zero_and_infinite_gradients,
        kept_gradients_stay_as_they_were,
        buffers_move_on_before_backward,
        parameter_hooks,
    ],
)
def test_as_eager(scenario, mesh):
    assert_mesh_changes_nothing(scenario, mesh, rng="exact")


@pytest.mark.parametrize("mesh", MESHES)
def test_a_second_backward_needs_retain_graph(mesh):
    loss = apir.compile(Stack(), apir.Mesh.parse(mesh))(*rows(4)[0])
    loss.backward()
    with pytest.raises(apir.Error, match="retain_graph=True"):
        loss.backward()


@pytest.mark.parametrize("mesh", MESHES)
def test_a_weight_changed_before_backward_is_refused(mesh):
    model = apir.compile(Stack(), apir.Mesh.parse(mesh))
    output = model(rows(4)[0][0])
    with torch.no_grad():
        model.layers[2].up.weight.mul_(2)
    with pytest.raises(apir.Error, match=r"layers\.2\.up\.weight was changed in place"):
        output.sum().backward()


def test_an_output_that_backward_reads_cannot_be_changed():
    output = apir.compile(Stack(Residual(), nn.Sigmoid()), apir.Mesh(dp=1))(rows(4)[0][0])
    with torch.no_grad():
        output.zero_()
    with pytest.raises(apir.Error, match="output 0 was changed in place"):
        output.sum().backward()


@pytest.mark.parametrize("ask", [torch.autograd.grad, lambda total, inputs: total.backward(inputs=inputs)])
def test_a_gradient_between_two_outputs_is_refused(ask):
    model = apir.compile(Transformer(depth=1), apir.Mesh(dp=2))
    loss, logits = model(*sentences((4, 3))[0])
    with pytest.raises(apir.Error, match="would miss"):
        ask(loss + logits.square().mean(), [logits])
    (direct,) = torch.autograd.grad(logits.square().sum(), [logits])
    torch.testing.assert_close(apir.full(direct), 2 * apir.full(logits))
    ask(loss + logits.square().mean(), list(model.parameters()))


def test_a_hook_that_would_miss_a_gradient_is_refused():
    loss, logits = apir.compile(Transformer(depth=1), apir.Mesh(dp=2))(*sentences((4, 3))[0])
    logits.retain_grad()
    with pytest.raises(apir.Error, match="retain_grad"):
        loss.backward()
