"""Scripts for DistributedDataParallel and `fully_shard`, and what they ask of their model."""

import contextlib
import copy
import os
import re
from pathlib import Path

import pytest
import torch
from processes import run_in_processes
from tied_tagger import TiedTagger, loader, loss_of
from torch.utils.data import DataLoader, DistributedSampler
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


def both_sides_of(diff, folder):
    os.chdir(folder)
    results = []
    for other in "+-":
        torch.manual_seed(0)
        names = {
            "torch": torch,
            "apir": apir,
            "DataLoader": DataLoader,
            "DistributedSampler": DistributedSampler,
            "DistributedDataParallel": torch.nn.parallel.DistributedDataParallel,
            "nullcontext": contextlib.nullcontext,
            "loss_of": loss_of,
            "evaluate": lambda model: model(torch.ones(2, 4, dtype=torch.long)).sum().item(),
            "seed": 0,
            "rank": torch.distributed.get_rank(),
            "device": "cpu",
            "rows": loader(128).dataset,
            "model": TiedTagger().double(),
        }
        exec("\n".join(line[1:] for line in diff.splitlines() if line[:1] != other), names)
        torch.distributed.barrier()
        results.append(dict(torch.load("weights.pt")))
    return results


@pytest.mark.slow
def test_the_manuals_port_ends_with_the_weights_of_ddp(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "porting.md").read_text(encoding="utf-8")
    diff = re.search(r"(?ms)^```diff\n(.*?)^```", page)[1]
    for before, after in run_in_processes(both_sides_of, 2, diff, tmp_path):
        assert_same(after, before)
