"""Going back to an earlier checkpoint gives the run that never left it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

import apir
from apir.callbacks import Checkpoint

ROWS = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(ROWS, ROWS.flip(1))


def engine():
    torch.manual_seed(0)
    model = nn.Linear(3, 3)
    return apir.Engine(model, F.mse_loss, torch.optim.Adam(model.parameters(), lr=0.1), mesh=apir.Mesh(dp=2))


def test_a_restart_follows_the_run_that_was_rolled_back(tmp_path):
    engine().fit(DATA, batch_size=4, max_steps=6, callbacks=[Checkpoint(tmp_path, every=1, keep=None)])
    second = engine()
    second.load(tmp_path / "step-00000002")
    second.optimizers[0].param_groups[0]["lr"] = 0.001
    second.fit(DATA, batch_size=4, max_steps=4, callbacks=[Checkpoint(tmp_path, every=1, resume=False)])
    restarted = engine().fit(DATA, batch_size=4, max_steps=7, callbacks=[Checkpoint(tmp_path)])
    assert restarted == second.fit(DATA, batch_size=4, max_steps=7)


@pytest.mark.parametrize("back_to", [0, 2, 3])
def test_a_callback_may_roll_back(back_to, tmp_path):
    class Once(apir.Callback):
        is_done = False

        def on_step_begin(self, engine):
            if engine.step == back_to and not self.is_done:
                engine.save(tmp_path)

        def on_step_end(self, engine, logs):
            if engine.step == 5 and not self.is_done:
                self.is_done = True
                engine.load(tmp_path)

    options = {"epochs": 3, "batch_size": 4, "shuffle": True}
    assert engine().fit(DATA, callbacks=[Once()], **options) == engine().fit(DATA, **options)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


class Clipped(apir.Trial):
    def __init__(self, context):
        torch.manual_seed(0)
        self.context, self.model = context, context.wrap_model(nn.Linear(3, 1))
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters(), lr=1), accumulate=2)

    def train_batch(self, batch, epoch_idx, batch_idx):
        self.context.backward(loss := self.model(batch).square().mean())
        self.context.step_optimizer(self.optimizer, clip=lambda weights: nn.utils.clip_grad_value_(weights, 0.01))
        return loss


def test_a_clip_function_applies_after_a_resume_at_the_end_of_a_stream(tmp_path):
    first, second = (apir.Engine.from_trial(Clipped, apir.Mesh(dp=2)) for _ in range(2))
    expected = first.fit(Stream(), 2, 4, callbacks=[lambda engine, _: engine.step == 3 and engine.save(tmp_path)])
    second.load(tmp_path)
    assert second.fit(Stream(), 2, 4) == expected
