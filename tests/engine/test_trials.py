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
