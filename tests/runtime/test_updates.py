"""Inputs and buffers that a call without gradients writes a part of, as a step of decoding does to its cache."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from processes import run_in_processes
from torch import nn
from training import assert_mesh_changes_nothing, snapshot

import apir
from apir.kernels import updates

pytestmark = pytest.mark.any_device

WRITES = {
    "index_copy": lambda cache, at, k: cache.index_copy_(1, at, k),
    "index_put": lambda cache, at, k: cache.__setitem__((slice(None), at), k),
    "slice_scatter": lambda cache, at, k: cache[:, 1:2].copy_(k),
    "select_scatter": lambda cache, at, k: cache[:, 2].copy_(k[:, 0]),
}


class Decoder(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.embed, self.key, self.out = nn.Embedding(16, 8), nn.Linear(8, 8), nn.Linear(8, 4)
        self.register_buffer("own", torch.randn(3, 5, 8))
        self.write = WRITES[write]
        self.double()

    def forward(self, ids, at, state=None):
        cache = self.own if state is None else state.cache
        self.write(cache, at, self.key(self.embed(ids)))
        return self.out(cache.tanh()), cache.clone(), state


@torch.no_grad()
def decode(write, is_passed, parallel):
    model = parallel(Decoder(write))
    state = SimpleNamespace(cache=torch.randn(3, 5, 8).double()) if is_passed else None
    cache = state.cache if is_passed else model.own
    view, seen = cache[:, 1:], []
    for step in range(3):
        version = cache._version
        logits, copy, returned = model(torch.randint(16, (3, 1)), torch.tensor([step]), state)
        assert returned is state and cache._version > version
        seen.append((logits, copy, snapshot(view)))
    return seen, cache


@pytest.mark.parametrize("mesh", ["dp=1", "dp=2", "tp=2", "pp=2"])
@pytest.mark.parametrize("is_passed", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_results_and_aliases_are_those_of_one_device(write, is_passed, mesh):
    assert_mesh_changes_nothing(partial(decode, write, is_passed), mesh)


@pytest.mark.parametrize("write", WRITES)
def test_the_cache_is_written_where_it_is(write, monkeypatch):
    written, kernel = [], getattr(updates, write)
    monkeypatch.setattr(updates, write, lambda log, x, *rest: written.append(x) or kernel(log, x, *rest))
    _, cache = decode(write, True, partial(apir.compile, mesh=apir.Mesh(dp=1)))
    assert [each.data_ptr() for each in written] == [cache.data_ptr()] * 3


class Checked(Decoder):
    def forward(self, ids, at, scale):
        torch.linalg.cholesky(self.out.weight[:1, :1].abs() * scale)
        return super().forward(ids, at)


@torch.no_grad()
def fail_once(write, parallel):
    model, ids = parallel(Checked(write)), torch.randint(16, (3, 1))
    model(ids, torch.tensor([0]), torch.ones(()))
    with pytest.raises(torch.linalg.LinAlgError):
        model(15 - ids, torch.tensor([1]), -torch.ones(()))
    return model.own


@pytest.mark.filterwarnings("ignore::apir.CaptureWarning")
@pytest.mark.parametrize("mesh", ["dp=1", "tp=2"])
@pytest.mark.parametrize("write", WRITES)
def test_a_run_that_fails_a_check_leaves_no_write(write, mesh):
    assert_mesh_changes_nothing(partial(fail_once, write), mesh)


class Rebinding(Decoder):
    def forward(self, ids, at):
        self.own = self.own.clone() if at is None else self.own.index_copy(1, at, self.embed(ids))
        return self.out(self.own)


@pytest.mark.parametrize("at", [None, [1]])
def test_a_buffer_that_is_replaced_keeps_its_values(at):
    @torch.no_grad()
    def scenario(parallel):
        model = parallel(Rebinding("index_copy"))
        old = model.own
        return model(torch.randint(16, (3, 1)), at and torch.tensor(at)), old, model.own.neg_()

    assert_mesh_changes_nothing(scenario, "dp=1")


def decode_on_two_ranks():
    for mesh in ("dp=2", "tp=2"):
        assert_mesh_changes_nothing(partial(decode, "index_copy", True), mesh)
        assert_mesh_changes_nothing(partial(decode, "slice_scatter", False), mesh)


@pytest.mark.slow
def test_in_real_processes():
    run_in_processes(decode_on_two_ranks, 2)
