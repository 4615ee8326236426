"""Loops with more than one model on a mesh, and turning a compiled model back into an ordinary one."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from models import Residual, Stack, Transformer, rows, sentences
from torch import nn
from training import assert_mesh_changes_nothing, assert_same, gradients, snapshot, train

import apir
from apir.comm.embedded import EmbeddedWorld
from apir.tensor import type_of


def preference_loss(parallel):
    policy = Transformer(depth=1)
    reference = parallel(copy.deepcopy(policy).requires_grad_(False).eval())
    parallel(policy)

    def score(model, ids):
        return model(ids, ids)[1][:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None]).sum((1, 2))

    def loss_of(policy, batch):
        chosen, rejected = (score(policy, ids) - score(reference, ids) for ids in batch)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()

    pairs = [tuple(ids for ids, _ in sentences((3, 4), (3, 4))) for _ in range(2)]
    trained = train(policy, pairs, loss_of)
    assert list(map(type_of, policy.parameters())) == list(map(type_of, reference.parameters()))
    return trained, gradients(reference)


def test_a_preference_loss_with_a_frozen_reference():
    assert_mesh_changes_nothing(preference_loss, "fsdp=2,tp=2,pp=2")


class Denoiser(Stack):
    def forward(self, x, time):
        return self.layers(x + time.sin())


@pytest.mark.parametrize("mesh", ["dp=2", "fsdp=2,tp=2,pp=2"])
@pytest.mark.parametrize("order", ["copy after compile", "compile both"])
def test_a_diffusion_loop_averages_weights_without_communication(mesh, order, monkeypatch):
    def scenario(parallel):
        model = Denoiser()
        average = copy.deepcopy(parallel(model)) if order == "copy after compile" else parallel(copy.deepcopy(model))
        parallel(model), average.requires_grad_(False)
        optimizer, noisy = torch.optim.AdamW(model.parameters()), rows(4)[0][0]
        if order == "compile both":
            average(noisy, torch.ones(4, 1))
        for clean, noise in rows(5, 5):
            time = torch.rand(5, 1)
            F.mse_loss(model(time.cos() * clean + time.sin() * noise, time), noise).backward()
            optimizer.step()
            optimizer.zero_grad()
            with monkeypatch.context() as patch, torch.no_grad():
                patch.setattr(EmbeddedWorld, "run", lambda *args: pytest.fail("averaging communicates"))
                for mean, parameter in zip(average.parameters(), model.parameters()):
                    mean.lerp_(parameter, 0.1)
        for time in (1.0, 0.5):
            noisy = noisy - 0.5 * average(noisy, torch.full((4, 1), time)) + 0.1 * torch.randn_like(noisy)
        return noisy, dict(average.state_dict())

    assert_mesh_changes_nothing(scenario, mesh)


def test_a_copy_can_still_go_to_another_mesh():
    model = apir.compile(Stack(), apir.Mesh(tp=2))
    other, batch = apir.compile(copy.deepcopy(model), apir.Mesh(fsdp=2)), rows(4)[0]
    assert_same(model(*batch), other(*batch))


@pytest.mark.parametrize("mesh", ["dp=2", "fsdp=2,tp=2,pp=2"])
def test_training_goes_on_after_uncompile(mesh):
    def scenario(parallel):
        model = Stack(Residual(), nn.BatchNorm1d(6), Residual())
        model.layers[2].up.weight = model.layers[0].up.weight
        before, optimizer = list(model.parameters()), torch.optim.AdamW(model.parameters(), eps=1e-3, foreach=True)
        train(parallel(model), rows(5), optimizer=optimizer)
        with apir.no_sync(model):
            model(*rows(5)[0]).backward()
        assert apir.uncompile(model) is model and "forward" not in vars(model)
        assert all(new is old and type(new) is nn.Parameter for new, old in zip(model.parameters(), before))
        kept = snapshot([each.grad for each in before])
        trained = train(model, rows(5), optimizer=optimizer)
        return kept, trained, pickle.loads(pickle.dumps((model, optimizer.state_dict())))[0](rows(3)[0][0])

    assert_mesh_changes_nothing(scenario, mesh)


def test_an_uncompiled_model_keeps_its_own_forward_and_can_go_to_another_mesh():
    inner, x = Stack(), rows(4)[0][0]
    own = inner.forward = lambda x: 2 * inner.layers(x)
    model, expected = nn.Sequential(inner), inner(x).detach()
    for mesh in (apir.Mesh(tp=2), apir.Mesh(pp=2)):
        with torch.no_grad():
            assert_same(apir.compile(inner, mesh)(x), expected)
        apir.uncompile(model)
        assert inner.forward is own


def test_uncompile_changes_nothing_while_a_graph_holds_the_parameters():
    model = apir.compile(Stack(), apir.Mesh(tp=2))
    loss = model.layers[0].up.forward(apir.full(model(rows(4)[0][0]))).sum()
    with pytest.raises(apir.Error, match="graph of an earlier call"):
        apir.uncompile(model)
    loss.backward()
    assert all(type(each.grad) is torch.Tensor for each in apir.uncompile(model).parameters())
    with pytest.raises(apir.Error, match="takes the model"):
        apir.uncompile(model.state_dict())
