"""What scripts for DistributedDataParallel and `fully_shard` ask of their model."""

import contextlib
import copy

import pytest
import torch
from tied_tagger import TiedTagger, loader, loss_of
from training import assert_same, gradients

import apir
from apir.tensor.unreduced import unreduced


def by_block(model, syncs):
    return contextlib.nullcontext() if syncs else model.no_sync()


def by_attribute(model, syncs):
    model.require_backward_grad_sync = syncs
    return contextlib.nullcontext()


def by_method(model, syncs):
    model.set_requires_gradient_sync(syncs)
    return contextlib.nullcontext()


@pytest.mark.parametrize("choose", [by_block, by_attribute, by_method])
def test_gradients_wait_until_sync_is_on_again(choose):
    torch.manual_seed(0)
    alone = TiedTagger().double()
    model = apir.compile(copy.deepcopy(alone), apir.Mesh(dp=2))
    wrapped = torch.compile(model, backend=lambda *_: pytest.fail("torch.compile has looked inside"))
    for (ids, tags), syncs in zip(loader(16), (False, False, True, False)):
        loss_of(alone(ids), tags).backward()
        with choose(wrapped, syncs):
            loss_of(wrapped(ids), tags).backward()
        assert all((unreduced(each.grad) is None) == syncs for each in model.parameters())
    assert_same(gradients(model), gradients(alone))
    assert not hasattr(apir.uncompile(model), "no_sync")


def test_a_method_of_the_model_stays():
    class Own(TiedTagger):
        def no_sync(self):
            return "its own"

    assert apir.compile(Own(), apir.Mesh(dp=2)).no_sync() == "its own"
