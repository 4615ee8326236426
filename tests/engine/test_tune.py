"""`engine.tune` changes the mesh and the options, and nothing else."""

import copy
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from models import Residual, Stack
from processes import run_in_processes
from small_jobs import points, seeded, sgd
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from training import assert_same, snapshot

import apir
from apir.engine import tuning

CLUSTER = apir.Cluster(devices=2, memory=1e9, flops=1e9, bandwidth=1e9)
BRIEFLY = {"steps": 1, "cluster": CLUSTER, "quiet": True}


def noisy_engine(mesh):
    model = seeded(lambda: Stack(Residual(3, 8), nn.BatchNorm1d(3), nn.Dropout(0.2)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    return apir.Engine(model, F.mse_loss, optimizer, scheduler, mesh=mesh, rng="exact", seed=0)


def trained(engine, tune):
    """It tunes in the middle of an epoch."""
    data = DataLoader(points(12), 4, shuffle=True, generator=torch.Generator().manual_seed(0))
    random.seed(0)
    engine.fit(data, max_steps=2)
    tune(engine, data)
    history = engine.fit(data, epochs=2)
    state = dict(engine.model.state_dict()), engine.optimizers[0].state_dict()["state"]
    return snapshot((history, state, torch.rand(2), random.random()))


@pytest.mark.slow
def test_training_goes_on_as_without_it_on_the_best_mesh(tmp_path):
    def tune(engine, data):
        result = engine.tune(data, search={"dp": 1, "tp": "auto", "pp": "auto", "micro_batch_size": 4}, **options)
        assert {each.status for each in result.tried} == {"ok"} and len(result.tried) == 2
        assert {name: size for name, size in engine.mesh.items() if size > 1} == dict(result.best.candidate.mesh)

    options = BRIEFLY | {"prune": False, "output": tmp_path}
    assert_same(trained(noisy_engine(apir.Mesh(fsdp=2)), tune), trained(noisy_engine(apir.Mesh()), lambda *_: None))
    assert (tmp_path / "history.csv").exists() and (tmp_path / "best" / "settings.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("ending", [apir.Error, KeyboardInterrupt])
def test_a_search_that_fails_or_is_interrupted_loses_nothing(ending):
    def interrupt(*_):
        raise KeyboardInterrupt

    def tune(engine, data):
        hook = engine.optimizers[0].register_step_post_hook(
            interrupt if ending is KeyboardInterrupt else lambda *_: None
        )
        with hook, pytest.raises(ending):
            engine.tune(data, search={"tp": 2}, memory=100, prune=False, **BRIEFLY)
        assert engine.mesh == apir.Mesh(fsdp=2)

    assert_same(trained(noisy_engine(apir.Mesh(fsdp=2)), tune), trained(noisy_engine(apir.Mesh()), lambda *_: None))


class Averaging(apir.Trial):
    def __init__(self, context):
        super().__init__(context)
        self.model = context.wrap_model(seeded(lambda: Stack(Residual(3, 8))))
        self.average, self.losses, self.total = copy.deepcopy(self.model), [], torch.zeros(())
        self.optimizer = context.wrap_optimizer(sgd(self.model), accumulate=2)

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.context.backward(loss := self.model(*batch))
        self.context.step_optimizer(self.optimizer)
        self.losses.append(loss.item())
        with torch.no_grad():
            self.total += loss
            for mean, new in zip(self.average.parameters(), self.model.parameters()):
                mean.lerp_(new, 0.5)


def test_a_trial_keeps_its_own_state_and_the_gradients_that_wait():
    def run(search):
        engine = apir.Engine.from_trial(Averaging, apir.Mesh(fsdp=2))
        engine.fit(points(16), batch_size=4, max_steps=1)
        if search:
            assert engine.tune(points(16), 4, search, **BRIEFLY).best.prediction.step_time
        engine.fit(points(16), batch_size=4)
        trial = engine.trial
        return snapshot((trial.losses, trial.total, list(trial.model.parameters()), list(trial.average.parameters())))

    assert_same(run({"tp": 2, "micro_batch_size": 2}), run(None))


def test_options_alone_keep_the_mesh_and_the_weights_memory():
    model = nn.LSTM(3, 3, batch_first=True).double()
    data = TensorDataset(*torch.randn(2, 4, 2, 3, dtype=torch.float64))
    engine = apir.Engine(model, lambda out, y: F.mse_loss(out[0], y), sgd(model), mesh=apir.Mesh(dp=2))
    before, addresses = snapshot(list(model.parameters())), [each.data_ptr() for each in model.parameters()]
    engine.tune(data, 4, {"micro_batch_size": 1, "bucket_mb": 3}, **BRIEFLY)
    assert [each.data_ptr() for each in model.parameters()] == addresses
    assert_same(list(model.parameters()), before, 0)
    engine.fit(data, batch_size=4)
    assert (engine.mesh, model.forward.strategy) == (apir.Mesh(dp=2), apir.Strategy(microbatches=2, bucket_mb=3))


@pytest.mark.parametrize("name", ["history.csv", "best.json", "state.json"])
def test_only_its_own_files_are_replaced(tmp_path, name):
    model = nn.Linear(3, 3).double()
    engine = apir.Engine(model, F.mse_loss, sgd(model))
    (tmp_path / name).write_text("mine")
    with pytest.raises(apir.Error, match=f"{name} is not from engine.tune"):
        engine.tune(points(4), 4, {}, output=tmp_path, **BRIEFLY)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    for size in (4, 2) if name == "history.csv" else ():
        engine.tune(points(4), 4, {"micro_batch_size": size}, output=tmp_path / "new", **BRIEFLY)
        assert f'"micro_batch_size": {size}' in (tmp_path / "new/best/settings.json").read_text()


@pytest.mark.slow
def test_a_slow_trial_times_out():
    with pytest.raises(apir.Error, match="timed out: after 1 of 3 steps"):
        noisy_engine(apir.Mesh()).tune(points(4), 4, {}, trial_time=1e-6, **BRIEFLY)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": iter(points(4))}, "use up the first batches of an iterator"),
        ({"search": {"recompue": "auto"}}, "did you mean recompute"),
        ({"search": {"own": {"lr": [1, 2]}}}, "only the options of apir.compile"),
        ({"memory": "lots"}, "memory is 'lots'"),
        ({"data": []}, "has no samples"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(apir.Error, match=message):
        noisy_engine(apir.Mesh()).tune(**{"data": points(4), "batch_size": 2} | options)


def one_rank_runs_out():
    step, results = tuning.steps.train_step, []

    def failing(trial, job, *args):
        if job.running_mesh.get("tp") == 2 and job.mesh.rank == 1:
            raise torch.OutOfMemoryError("no room")
        return step(trial, job, *args)

    def tune(engine, data):
        with mock.patch.object(tuning.steps, "train_step", failing):
            results.append(engine.tune(data, search={"dp": 1, "tp": "auto", "fsdp": "auto"}, prune=False, **BRIEFLY))

    found = trained(noisy_engine(apir.Mesh(dp=2)), tune)
    return found, {str(each.candidate): each.outcome for each in results[0].tried}


def test_one_ranks_failure_fails_the_trial_on_all():
    (first, outcomes), (second, others) = run_in_processes(one_rank_runs_out, 2)
    assert outcomes == others and outcomes["fsdp=2"].status == "ok"
    assert (outcomes["tp=2"].status, outcomes["tp=2"].detail) == ("out_of_memory", "OutOfMemoryError: no room")
    assert_same([first, second], [trained(noisy_engine(apir.Mesh()), lambda *_: None)] * 2)


def test_a_model_on_the_meta_device_with_a_scaler_and_no_mesh_yet():
    def run(mesh, tunes):
        with torch.device("meta"):
            model = nn.Linear(3, 3)
        engine = apir.Engine(apir.initialize(model), F.mse_loss, sgd(model), mesh=mesh, precision="fp16")
        data = TensorDataset(*(each.float() for each in points(4).tensors))
        if tunes:
            engine.tune(data, 2, {"recompute": None}, **BRIEFLY)
        return engine.fit(data, batch_size=2), engine.state()["scaler"].state_dict()

    assert_same(run("auto", True), run(None, False))


def test_a_view_of_a_weight_never_goes_stale():
    engine, search = noisy_engine(apir.Mesh(tp=2)), {"dp": 2, "micro_batch_size": 2}
    engine.fit(points(4), batch_size=4)
    view = engine.trial.view = next(p.detach() for p in engine.model.parameters() if isinstance(p, apir.ShardedTensor))
    with pytest.raises(apir.Error, match="keeps a view of a weight"):
        engine.tune(points(4), 4, search, **BRIEFLY)
    del engine.trial.view
    engine.tune(points(4), 4, search, **BRIEFLY)
    for use in (apir.full, torch.sum, torch.Tensor.zero_):
        with pytest.raises(apir.Error, match="take it again after tune"):
            use(view)
