"""Saving a plan, and compiling with one or with "auto"."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from models import Residual, Stack, rows
from processes import run_in_processes
from training import assert_mesh_changes_nothing, assert_same, train

import apir

SAMPLE = Path(__file__).with_name("plan_version1.json")


def slow_machines(devices, memory=1e9):
    return apir.Cluster(devices=devices, memory=memory, flops=1e6, bandwidth=1e9)


@pytest.fixture(scope="module")
def plan():
    return apir.plan(Stack(), slow_machines(4), rows(8)[0], apir.Mesh(pp=2, fsdp=2))


def test_a_plan_keeps_results(plan):
    assert_mesh_changes_nothing(lambda parallel: train(parallel(Stack()), rows(8, 3)), plan)


def test_the_compiled_model_has_the_figures_of_its_plan(plan):
    model = apir.compile(Stack(), plan)
    train(model, rows(8))
    cost = apir.explain(model).estimate()
    assert (cost.step_time, cost.peak_memory, cost.traffic) == (plan.step_time, plan.peak_memory, plan.traffic)


@pytest.mark.parametrize("name", ["plan.json", "plan.yaml"])
def test_a_plan_comes_back_from_its_file(plan, tmp_path, name):
    plan.save(tmp_path / name)
    assert plan.runners_up and apir.Plan.load(tmp_path / name) == plan


def test_a_plan_saves_its_report(plan, tmp_path):
    apir.explain(plan).save(tmp_path / "plan.html")
    assert "models.py" in (tmp_path / "plan.html").read_text()
    with pytest.raises(apir.Error, match="needs the model"):
        plan.runners_up[0].save(tmp_path / "other.html")


def test_version_1_opens():
    plan = apir.Plan.load(SAMPLE)
    assert plan.strategy == apir.Strategy(microbatches=2, stages=["layers.2"], zero_stage=1)
    assert [" ".join(line.split()) for line in str(plan).splitlines()] == [
        "step memory traffic plan",
        "250 ms 4 KiB 1 KiB pp=2, fsdp=2 (microbatches=2, zero_stage=1)",
        "stages begin at layers.2",
        "runners-up",
        "~500 ms ~8 KiB ~2 KiB dp=4",
    ]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"version": 2}, "version 2"),
        ({"mesh": [2]}, "mesh must hold names"),
        ({"mesh": {"dp": 0}}, "dp=0"),
        ({"strategy": {"zero_stage": 7}}, "zero_stage=7"),
        ({"traffic": "much"}, "traffic='much'"),
        ({"runners_up": [{}]}, "needs mesh"),
        ({"colour": 1}, "no entry 'colour'"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, changes, words):
    (tmp_path / "plan.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | changes))
    with pytest.raises(apir.Error, match=f"plan.json: .*{words}"):
        apir.Plan.load(tmp_path / "plan.json")


def test_compile_names_its_mistakes(plan):
    with pytest.raises(apir.Error, match='a plan or "auto"'):
        apir.compile(Stack(), "automatic")
    with pytest.raises(apir.Error, match="strategy of its own"):
        apir.compile(Stack(), plan, apir.Strategy())
    model = apir.compile(Stack(), apir.Mesh(dp=2))
    train(model, rows(4))
    with pytest.raises(apir.Error, match="placed"):
        apir.compile(model, "auto")


class Branching(Residual):
    def forward(self, x):
        return super().forward(x) if x.sum().item() > -1e9 else x


def train_with_auto():
    def scenario(parallel, layer):
        torch.manual_seed(0)
        model = parallel(Stack(layer(), layer()))
        with torch.no_grad():
            first = model.eval()(*rows(8)[0])
        return model, (first, train(model.train(), rows(8, 5)))

    too_small = mock.patch.object(apir.Cluster, "measure", return_value=slow_machines(2, memory=1))
    with too_small, pytest.raises(apir.Error, match="no plan fits"):
        scenario(lambda model: apir.compile(model, "auto"), Residual)
    sizes = []
    for layer in (Residual, Branching):
        with mock.patch.object(apir.Cluster, "measure", return_value=slow_machines(2)):
            model, actual = scenario(lambda model: apir.compile(model, "auto", recompute="full"), layer)
        assert_same(actual, scenario(lambda model: model, layer)[1])
        sizes.append((model.forward.mesh.size, model.forward.strategy.recompute))
    return sizes


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::apir.CaptureWarning")  # `Branching` is there to run in eager fallback.
def test_auto_plans_for_the_running_job():
    assert run_in_processes(train_with_auto, 2) == [[(2, "full")] * 2] * 2
