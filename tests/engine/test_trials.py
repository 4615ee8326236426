from typing import ClassVar

import pytest
import torch
import torch.nn.functional as F
from small_jobs import points, seeded, sgd
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader
from training import assert_same

import apir


class TwoSpeeds(apir.Trial):
    """The second optimizer accumulates, while the first one's steps make the scale grow."""

    reducers: ClassVar = {"rows": "sum", "largest": max}

    def __init__(self, context):
        super().__init__(context)
        self.models = [context.wrap_model(seeded(nn.Linear, 3, 3)) for _ in range(2)]
        self.optimizers = [context.wrap_optimizer(sgd(model), each) for model, each in zip(self.models, (1, 2))]
        self.manual = context.wrap_lr_scheduler(ExponentialLR(self.optimizers[0], 0.1), "manual")
        context.wrap_lr_scheduler(ExponentialLR(self.optimizers[1], 0.5), "optimizer_step")
        context.wrap_scaler(torch.amp.GradScaler("cpu", init_scale=4, growth_interval=1))
        self.seen = []

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.seen.append((epoch_idx, batch_idx))
        for model, optimizer in zip(self.models, self.optimizers):
            self.context.backward(loss := F.mse_loss(model(batch[0]), batch[1]))
            self.context.step_optimizer(optimizer, clip=1.0)
        return {"loss": loss}

    def evaluate_batch(self, batch):
        return {"mean": batch[0].mean(), "rows": len(batch[0]), "largest": batch[0].max()}

    def build_training_data_loader(self):
        return DataLoader(points(7), 2)

    def build_validation_data_loader(self):
        return DataLoader(points(5), 2)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def trained_alone(sizes, decay):
    model = seeded(nn.Linear, 3, 3)
    optimizer = sgd(model)
    for x, y in [*zip(*(each.split(sizes) for each in points(sum(sizes)).tensors))] * 2:
        F.mse_loss(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] *= decay
    return model.state_dict()


def test_each_optimizer_accumulates_by_itself_across_a_checkpoint(tmp_path):
    engine = apir.Engine.from_trial(TwoSpeeds, apir.Mesh(dp=2))
    engine.fit(max_steps=3)
    engine.save(tmp_path / "half")
    engine = apir.Engine.from_trial(TwoSpeeds, apir.Mesh(fsdp=2))
    engine.load(tmp_path / "half")
    history = engine.fit(epochs=2)
    actual = [model.state_dict() for model in engine.trial.models]
    assert_same(actual, [trained_alone([2, 2, 2, 1], 1), trained_alone([4, 3], 0.5)])
    assert engine.trial.seen == [(step // 4, step) for step in range(8)]
    assert engine.trial.manual.last_epoch == 0
    x = points(5).tensors[0]
    assert_same(engine.evaluate(), {"mean": x.mean().item(), "rows": 5.0, "largest": x.max().item()})
    assert history["val_rows"] == [5, 5]
    assert history["epoch_loss"][0] == pytest.approx(sum(a * b for a, b in zip(history["loss"], (2, 2, 2, 1))) / 7)


def test_the_end_of_an_epoch_steps_an_optimizer_that_is_still_accumulating():
    engine = apir.Engine.from_trial(TwoSpeeds)
    engine.fit(points(6), epochs=2, batch_size=2)
    assert_same(engine.trial.models[1].state_dict(), trained_alone([4, 2], 0.5))


def test_mistakes_are_named():
    with pytest.raises(apir.Error, match="wrap_model"):
        apir.Engine.from_trial(apir.Trial)
    trial = apir.Engine.from_trial(TwoSpeeds).trial
    with pytest.raises(apir.Error, match="step_mode='step'"):
        trial.context.wrap_lr_scheduler(trial.manual, "step")
    with pytest.raises(apir.Error, match="wrap_optimizer"):
        trial.context.step_optimizer(sgd(trial.models[0]))


class Averaging(apir.Trial):
    """Its step changes things by itself, and it drives its scaler as a plain loop would."""

    def __init__(self, context):
        super().__init__(context)
        self.model, self.average = (context.wrap_model(seeded(nn.Linear, 3, 3)) for _ in range(2))
        self.optimizer = context.wrap_optimizer(sgd(self.model))
        self.scheduler = context.wrap_lr_scheduler(ExponentialLR(self.optimizer, 0.5), "manual")
        self.scaler = context.wrap_scaler(torch.amp.GradScaler("cpu", init_scale=4, growth_interval=1))
        self.count = 0

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.context.backward(self.scaler.scale(2 * F.mse_loss(self.model(batch[0]), batch[1])) / 2)
        self.context.step_optimizer(self.optimizer, 1.0)
        self.scaler.update()
        self.scheduler.step()
        self.count += 1
        with torch.no_grad():
            self.average.bias.add_(self.average(batch[0]).mean())

    def evaluate_batch(self, batch, index):
        return {"index": index}


def test_a_trial_may_scale_and_update_by_itself():
    engine = apir.Engine.from_trial(Averaging)
    engine.fit(points(4), epochs=2, batch_size=2)
    assert_same(engine.trial.model.state_dict(), trained_alone([2, 2], 0.5))
    assert engine.trial.scaler.get_scale() == 4 * 2**4
    assert engine.evaluate(points(4)) == {"index": 0.5}


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_costing_a_trial_counts_each_call_and_changes_nothing():
    engine, batch = apir.Engine.from_trial(Averaging, apir.Mesh(fsdp=2)), points(4).tensors
    trial, cluster = engine.trial, apir.Cluster.preset("h100", 2)
    cost = engine.cost(batch, cluster)
    calls = [apir.explain(model).estimate(cluster) for model in (trial.model, trial.average)]
    assert cost.step_time == sum(each.step_time for each in calls)
    assert cost.peak_memory == sum(each.peak_memory for each in calls)
    assert_same(trial.average.state_dict(), seeded(nn.Linear, 3, 3).state_dict())
    assert (trial.count, trial.scheduler.last_epoch) == (0, 0)
    engine.prepare(batch).fit(points(4), epochs=2, batch_size=2)
    assert_same(trial.model.state_dict(), trained_alone([2, 2], 0.5))
