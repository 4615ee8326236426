"""Settings from outside a script: what they replace, and what stays."""

import itertools
import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from models import Stack, rows
from processes import run_in_processes
from small_jobs import points, seeded, sgd
from torch import nn
from training import assert_mesh_changes_nothing, assert_same, train

import apir
from apir.launchers import SETTINGS_VARIABLE
from apir.tune.job.settings import Settings, adapted

SAMPLE = Path(__file__).with_name("settings_version1.json")
_numbers = itertools.count()


def impose(folder, *args):
    Settings(*args).save(path := folder / f"{os.getpid()}-{next(_numbers)}.json")
    os.environ[SETTINGS_VARIABLE] = str(path)


@pytest.fixture(autouse=True)
def variable_restored(monkeypatch):
    monkeypatch.setenv(SETTINGS_VARIABLE, "")


@pytest.mark.parametrize("own", [apir.Mesh(tp=2, pp=2), "auto"], ids=str)
def test_a_file_replaces_the_mesh_and_the_options_that_it_names(own):
    os.environ[SETTINGS_VARIABLE] = str(SAMPLE)
    model, batches = apir.compile(seeded(small), own, recompute="full", rng="exact"), rows(12, 3)
    assert_same(train(model, batches), train(seeded(small), batches))
    mesh, strategy = model.forward.mesh, model.forward.strategy
    assert (mesh["fsdp"], mesh.size) == (2, 2)
    assert strategy == apir.Strategy(zero_stage=1, rng="exact", microbatches=3)


@pytest.mark.parametrize(
    ("given", "mesh", "options", "expected"),
    [
        ({"schedule": "zbv", "stages": list("abc")}, "dp=2", {}, {}),
        ({"schedule": "zbv", "stages": list("abc")}, "pp=2", {}, {"schedule": "zbv", "stages": list("abc")}),
        ({"schedule": "zbv"}, "pp=2", {"virtual_stages": 1}, {"schedule": "zero-bubble", "virtual_stages": 1}),
        ({"stages": ["a"]}, "pp=2", {"virtual_stages": 2}, {"schedule": "interleaved", "virtual_stages": 2}),
        ({"schedule": "gpipe", "virtual_stages": 2}, "pp=2", {"schedule": "1f1b"}, {}),
        ({"schedule": ["F0 B0", "F0 B0"]}, "pp=2", {}, {"schedule": ["F0 B0", "F0 B0"]}),
        ({"schedule": ["F0 B0", "F0 B0"]}, "pp=2", {"microbatches": 2}, {"microbatches": 2}),
        ({"inputs": {"x": (None, "dp")}}, "fsdp=2", {}, {"inputs": {"x": (None, ("dp", "fsdp"))}}),
    ],
)
def test_options_that_the_settings_outdate_give_way(given, mesh, options, expected):
    settings = Settings(dict(apir.Mesh.parse(mesh)), options)
    assert adapted(apir.Mesh(pp=2, dp=1), apir.Strategy(**given), settings)[1] == apir.Strategy(**expected)


def test_annotations_may_name_an_axis_that_the_settings_lack(tmp_path):
    impose(tmp_path, {"dp": 2})
    shard = {"layers.0.weight": ("tp", None)}
    assert_mesh_changes_nothing(lambda parallel: train(parallel(small()), rows(4)), "tp=2", shard=shard)


def test_an_engine_keeps_the_options_of_a_model_that_is_compiled_already(tmp_path):
    impose(tmp_path, {"fsdp": 2}, {}, 1)
    model = apir.compile(nn.Linear(3, 3).double(), apir.Mesh(dp=2), rng="exact")
    engine = apir.Engine(model, F.mse_loss, sgd(model), mesh=apir.Mesh(dp=2))
    engine.fit(points(8), batch_size=4, accumulate=2)
    assert engine.mesh["fsdp"] == 2 and model.forward.strategy.rng == "exact"
    assert "4 micro-batches" in str(apir.explain(model))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 2}', "version 2"),
        ('{"meshes": {}}', "no setting 'meshes'"),
        ('{"mesh": [2]}', "mesh must hold names"),
        ('{"options": {"recomputed": null}}', "did you mean recompute"),
        ('{"mesh": {"dp": 2}, "micro_batch_size": 0}', "micro_batch_size=0"),
        ('{"settings": {"dp": 2}, "trial": 3}', "give best/settings.json"),
        ('{"trial": 3}', "its trial is not"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (path := tmp_path / "bad.json").write_text(text)
    os.environ[SETTINGS_VARIABLE] = str(path)
    with pytest.raises(apir.Error, match=f"{SETTINGS_VARIABLE}=.*{message}"):
        apir.compile(Stack(), apir.Mesh(dp=2))


def small():
    return Stack(nn.Linear(6, 6), nn.Linear(6, 6))


def own_rows(folder):
    """A script that loads a fixed number of rows on each data rank must get the same whole batch on any mesh."""
    torch.manual_seed(0)
    batches, found = rows(8, 8), []
    cases = [({"dp": 2}, {"tp": 2}), ({"dp": 2}, {"fsdp": 2}), ({"dp": -1, "tp": 4}, {"pp": 2})]
    for own, imposed in cases:
        impose(folder, imposed)
        mesh = apir.Mesh(**own)
        local = [tuple(x[4 * mesh.data_rank : 4 * mesh.data_rank + 4] for x in batch) for batch in batches]
        shard = [row for batch in local for row in zip(*batch)]
        for data in (apir.from_local(local, mesh), apir.dataloader(shard, mesh, 8, sharded=True)):
            found.append(train(apir.compile(seeded(small), mesh), data))
        model = seeded(small)
        apir.Engine(model, optimizer=torch.optim.SGD(model.parameters(), 0.05, 0.9), mesh=mesh).fit(
            shard, batch_size=8, sharded=True
        )
        assert_same(dict(model.state_dict()), found[-1][1])
    return found, train(seeded(small), batches)


def test_data_is_cut_by_the_scripts_own_mesh(tmp_path):
    for found, expected in run_in_processes(own_rows, 2, tmp_path):
        for each in found:
            assert_same(each, expected)
