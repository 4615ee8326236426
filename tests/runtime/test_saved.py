"""`saved_tensors_hooks` round a compiled call, and inside one."""

import contextlib
import gc
import weakref

import pytest
import torch
from models import Residual, Stack, Transformer, rows, sentences
from processes import run_in_processes
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from training import assert_mesh_changes_nothing, gradients, snapshot

import apir

MESHES = ["fsdp=2", "tp=2", "pp=2"]


def moved_away(parallel):
    """Nothing but the hooks' own copies is left between forward and backward, and backward can be repeated."""
    model, given, copies = parallel(Transformer(depth=1, dropout=0.2)), [], []

    def pack(tensor):
        given.append(weakref.ref(tensor.untyped_storage()))
        copies.append(tensor.detach().clone())
        return len(copies) - 1

    batch = sentences((4, 3))[0]
    with saved_tensors_hooks(pack, copies.__getitem__):
        loss = model(*batch)[0]
    gc.collect()
    assert sum(each() is None for each in given) > 15
    loss.backward(retain_graph=True)
    (2 * loss).backward()
    return snapshot(loss), gradients(model)


def checkpointed(parallel):
    model, (x, target) = parallel(Stack(Residual(), nn.Dropout(0.2), Residual())), rows(4)[0]
    loss = checkpoint(lambda x: model(x.sin(), target), x.requires_grad_(), use_reentrant=False)
    loss.backward(retain_graph=True)
    loss.backward()
    return snapshot((loss, x.grad)), gradients(model)


def offloaded(parallel):
    model = parallel(Stack(Residual(), nn.Tanh()))
    with save_on_cpu():
        y = model(rows(4)[0][0])
    y.square().sum().backward()
    return gradients(model)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the model runs all forward passes")
@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("scenario", [moved_away, checkpointed, offloaded])
def test_hooks_change_no_result(scenario, mesh):
    assert_mesh_changes_nothing(scenario, mesh, rng="exact")


@pytest.mark.parametrize("schedule", ["zero-bubble", "interleaved"])
def test_a_checkpoint_round_other_schedules(schedule):
    assert_mesh_changes_nothing(checkpointed, "pp=2", rng="exact", schedule=schedule)


def test_a_checkpoint_whose_second_call_finds_the_weights_gathered():
    assert_mesh_changes_nothing(checkpointed, "fsdp=2", rng="exact", zero_stage=1)


def test_a_checkpoint_whose_second_call_has_another_program():
    def scenario(parallel):
        model = parallel(Stack())
        with apir.no_sync(model) if "forward" in vars(model) else contextlib.nullcontext():
            loss = checkpoint(model, *rows(4)[0], use_reentrant=False)
        loss.backward()
        model(*rows(4)[0]).backward()
        return gradients(model)

    assert_mesh_changes_nothing(scenario, "dp=2")


def in_real_processes():
    for mesh, scenario in [("fsdp=2", checkpointed), ("pp=2", checkpointed), ("pp=2", moved_away)]:
        assert_mesh_changes_nothing(scenario, mesh, rng="exact")


@pytest.mark.slow
def test_in_real_processes():
    run_in_processes(in_real_processes, 2)


def test_a_checkpoint_updates_buffers_twice_as_in_pytorch():
    def scenario(parallel):
        torch.manual_seed(0)
        model = parallel(Stack(nn.BatchNorm1d(6), Residual()))
        checkpoint(model, *rows(4)[0], use_reentrant=False).backward()
        return gradients(model), snapshot(dict(model.named_buffers()))

    with pytest.warns(apir.CaptureWarning, match="checkpoint"):
        actual = scenario(lambda model: apir.compile(model, apir.Mesh(dp=2)))
    torch.testing.assert_close(actual, scenario(lambda model: model))


def rounding():
    return saved_tensors_hooks(lambda tensor: tensor.bfloat16(), lambda tensor: tensor.double())


class Rounding(Stack):
    def forward(self, x):
        with rounding():
            return super().forward(x)


@pytest.mark.parametrize("mesh", ["dp=2", "fsdp=2"])
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_hook_that_rounds_has_its_effect(mesh, is_inside):
    def scenario(parallel):
        model, x = parallel(Rounding() if is_inside else Stack()), rows(4)[0][0]
        with torch.enable_grad() if is_inside else rounding():
            y = model(x)
        y.square().sum().backward()
        return snapshot(y), gradients(model)

    assert_mesh_changes_nothing(scenario, mesh)


def test_an_error_in_a_hook_reaches_the_caller():
    model = apir.compile(Stack(), apir.Mesh(dp=2))
    with saved_tensors_hooks(lambda tensor: 1 / 0, lambda tensor: tensor), pytest.raises(ZeroDivisionError):
        model(*rows(4)[0])
