import io
import json
import signal

import pytest
import torch
import torch.nn.functional as F
from small_jobs import points, seeded, sgd
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from training import assert_same

import apir
from apir import callbacks
from apir.engine.state import Progress


def start(scheduler=None, **options):
    model = seeded(nn.Linear, 3, 3)
    optimizer = sgd(model)
    return apir.Engine(model, F.mse_loss, optimizer, scheduler and scheduler(optimizer), **options)


def halving(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def test_the_reports(tmp_path):
    bar, own = io.StringIO(), callbacks.History()
    reports = [callbacks.TensorBoard(tmp_path), callbacks.Profiler(tmp_path, skip=1, steps=1), own]
    reports += [callbacks.ProgressBar(bar), callbacks.LearningRate()]
    history = start(halving).fit(points(4), max_steps=4, batch_size=2, valid_data=points(2), callbacks=reports)
    assert history["lr"] == [0.1, 0.05, 0.025, 0.0125] and len(history["val_loss"]) == 2 and own.history == history
    assert bar.getvalue().splitlines()[-1].startswith(f"epoch 2  step 4/4 [{'#' * 20}]")
    curve = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [each.step for each in curve] == [1, 2, 3, 4]
    assert [each.value for each in curve] == pytest.approx(history["loss"])
    names = [event.get("name") for event in json.loads((tmp_path / "rank-0.json").read_text())["traceEvents"]]
    assert names.count("Optimizer.step#SGD.step") == 1


def test_early_stopping_remembers_across_a_restart(tmp_path):
    def fit(epochs):
        chosen = [callbacks.Checkpoint(tmp_path), callbacks.EarlyStopping("epoch_loss", patience=2)]
        return start().fit(points(2), epochs, 2, callbacks=[*chosen, callbacks.LearningRate(lambda step: 0.0)])

    assert [len(fit(epochs)["loss"]) for epochs in (2, 9, 9)] == [2, 3, 3]


def test_sigterm_saves_and_the_same_call_finishes_the_run(tmp_path):
    def fit(*extra):
        engine = start(halving, step_mode="epoch")
        return engine.fit(points(4), 3, 2, shuffle=True, callbacks=extra), engine.model.state_dict()

    def terminate(engine, logs):
        if engine.step == 4:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"):
        fit(terminate, callbacks.Checkpoint(tmp_path, every=3))
    steps = []
    assert_same(fit(lambda engine, logs: steps.append(engine.step), callbacks.Checkpoint(tmp_path)), fit(), 0)
    assert steps == [5, 6]


def test_a_plateau_scheduler_follows_the_epochs_loss():
    engine = start(lambda optimizer: torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0))
    history = engine.fit(points(2), 3, 2, callbacks=callbacks.LearningRate())
    assert history["lr"] == pytest.approx([0.1, 0.1, 0.01])


def test_progress_of_version_1_still_loads():
    progress = Progress(0)
    sample = {"seed": 3, "epoch": 1, "step": 5, "history": {"loss": [1.0]}, "this_epoch": [({"loss": 1.0}, 2)]}
    sample |= {"data": None, "callbacks": {}, "version": 1}
    progress.load_state_dict(sample)
    assert progress.state_dict() == sample | {"unrecorded": None}
    with pytest.raises(apir.Error, match="version 2"):
        progress.load_state_dict(sample | {"version": 2})


def test_a_step_is_in_the_history_even_if_a_callback_raises():
    engine, seen = start(), []
    with pytest.raises(ZeroDivisionError):
        engine.fit(points(4), batch_size=2, callbacks=lambda logs: seen.append(logs["loss"]) or 1 / 0)
    assert engine.history == {"loss": seen} and engine.step == 1
