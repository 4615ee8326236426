"""torchmetrics in a plain loop counts each sample once."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
from processes import run_in_processes
from torch import nn
from training import assert_same

import apir


def metrics():
    import torchmetrics

    counts = torchmetrics.ConfusionMatrix, torchmetrics.StatScores, torchmetrics.Accuracy, torchmetrics.AUROC
    return torchmetrics.MetricCollection([kind("multiclass", num_classes=3) for kind in counts])


def scores(model, metric, batches):
    metric.reset()
    for number, (x, target) in enumerate(batches):
        (metric if number % 2 else metric.update)(model(x), target)
    return metric.compute()


def counts_once(is_made_first):
    torch.manual_seed(0)
    rank, plain = dist.get_rank(), nn.Linear(4, 3).requires_grad_(False)
    batches = [(torch.randn(size, 4), torch.arange(size) % 3) for size in (8, 8, 6)]
    assert is_made_first or "torchmetrics" not in sys.modules
    metric = metrics() if is_made_first else None
    model = apir.compile(copy.deepcopy(plain), apir.Mesh(dp=2))
    metric, alone = metric or metrics(), metrics()
    for each in alone.values():
        each.sync_on_compute = each._to_sync = False
    expected = scores(plain, alone, batches)
    for _ in range(2):
        assert_same(scores(model, metric, batches), expected, 1e-6)

    own = [(x[rank::2], target[rank::2]) for x, target in batches]
    assert_same(scores(plain, metrics(), own), expected, 1e-6)
    assert_same(scores(plain, metric, own), expected, 1e-6)

    from torchmetrics import MeanMetric, SumMetric

    mean, total = MeanMetric(), SumMetric()
    local, added = SumMetric(sync_on_compute=False), SumMetric(process_group=dist.group.WORLD)
    for each in (mean, total, local, added):
        each.update(3.0)
    assert [each.compute() for each in (mean, local, added)] == [3, 3, 6]
    with pytest.raises(apir.Error, match=r"SumMetric\(sync_on_compute=False\)"):
        total.compute()


@pytest.mark.parametrize("is_made_first", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_global_batch_is_not_added_up_and_own_samples_are(is_made_first):
    metrics()  # Forked ranks inherit the import.
    run_in_processes(counts_once, 2, is_made_first, fresh=not is_made_first)
