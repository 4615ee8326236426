"""A job that is a search's trial: its figures, its memory limit, its files, and its predictions."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from models import Residual, Stack, rows
from processes import run_in_processes
from small_jobs import points, sgd
from torch import nn

import apir
from apir.kernels.torch_internals import is_profiling
from apir.launchers import SETTINGS_VARIABLE
from apir.tune.job import predicting, torch_internals, watching
from apir.tune.job.predicting import states_kept
from apir.tune.job.protocol import read_result, read_survey
from apir.tune.job.settings import Settings, TrialOrder

CLUSTER = apir.Cluster(devices=2, memory=1e9, flops=1e9, bandwidth=1e9)


def under_trial(root, script, settings=None, raises=SystemExit, **order):
    """Returns the trial's folder."""
    folder = Path(tempfile.mkdtemp(dir=root))
    TrialOrder(settings or Settings({"dp": 1}), folder, **order).save(folder / "order.json")
    with (
        mock.patch.dict(os.environ, {SETTINGS_VARIABLE: str(folder / "order.json")}),
        mock.patch.object(predicting, "cluster_at_hand", return_value=CLUSTER),
        mock.patch.object(apir.Cluster, "measure", return_value=CLUSTER),
        pytest.raises(raises) as caught,
    ):
        script()
    assert raises is not SystemExit or caught.value.code == 0
    return folder


def read_predictions(folder):
    return read_survey(folder).predictions


def loop(make=Stack, batch=None, accumulate=1, optimizer=torch.optim.SGD, each=lambda model: None):
    torch.manual_seed(0)
    model, batch = apir.compile(make(), apir.Mesh(dp=2)), batch or rows(4)[0]
    optimizer = optimizer and optimizer(model.parameters(), lr=0.01)
    for step in range(1, 100):
        loss = model(*batch)
        (loss[0] if isinstance(loss, tuple) else loss).backward()
        each(model)
        if optimizer and step % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize(("optimizer", "calls", "seconds"), [(torch.optim.SGD, 10, 15), (None, 5, 4)])
def test_a_plain_loop_is_timed_after_its_warm_up_and_then_ends(tmp_path, optimizer, calls, seconds):
    """The n-th call takes n seconds."""
    made = []
    with mock.patch.object(watching, "now", lambda device: sum(range(len(made) + 1))):
        folder = under_trial(tmp_path, lambda: loop(accumulate=2, optimizer=optimizer, each=made.append), steps=3)
    result = read_result(folder)
    assert len(made) == calls
    assert (result.status, result.steps, result.step_time, result.rows) == ("ok", 3, seconds, 8 if optimizer else 4)


def test_a_trial_leaves_checkpoints_alone(tmp_path):
    def script(epochs=50):
        model = nn.Linear(3, 3).double()
        engine = apir.Engine(model, F.mse_loss, sgd(model))
        callbacks = [apir.callbacks.Checkpoint(tmp_path / "run", every=1), apir.callbacks.Profiler(tmp_path / "run")]
        if epochs > 1:
            engine.load(tmp_path / "run")
            engine.save(tmp_path / "run" / "other")
        engine.fit(points(8), epochs, 4, callbacks=[*callbacks[: min(epochs, 2)], lambda e, logs: steps.append(e.step)])

    steps = []
    script(epochs=1)
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "run").rglob("*")}
    result = read_result(under_trial(tmp_path, script, steps=2))
    assert (result.status, result.rows, steps) == ("ok", 4, [1, 2, 1, 2, 3])
    assert before == {path: path.stat().st_mtime_ns for path in (tmp_path / "run").rglob("*")}


def test_the_hugging_face_trainer_neither_resumes_nor_saves(tmp_path):
    from transformers import TrainingArguments

    from apir.huggingface import Trainer

    class Regression(nn.Linear):
        def forward(self, x, labels):
            return {"loss": F.mse_loss(super().forward(x), labels)}

    def script():
        args = TrainingArguments(tmp_path / "run", save_steps=1, max_steps=50, use_cpu=True, disable_tqdm=True)
        data = [{"x": x.float(), "labels": y.float()} for x, y in points(16)]
        Trainer(Regression(3, 3), args, train_dataset=data).train(resume_from_checkpoint=True)

    result = read_result(under_trial(tmp_path, script, Settings({"fsdp": 2}), steps=1))
    assert (result.status, result.rows) == ("ok", 8) and not (tmp_path / "run").exists()


def test_failures_are_told_apart(tmp_path):
    def status(script, raises, *settings):
        return read_result(under_trial(tmp_path, script, Settings({"dp": 1}, *settings), raises)).status

    def normed():
        return Stack(Residual(), nn.BatchNorm1d(6))

    def too_large():
        model = nn.Linear(3, 3).double()
        apir.Engine(model, lambda *_: torch.empty(2**60, dtype=torch.uint8), sgd(model)).fit(points(2))

    assert status(lambda: loop(normed), apir.Error, {}, 2) == "invalid"
    assert status(loop, apir.Error, {"stages": ["layers.1"]}) == "invalid"
    assert status(too_large, RuntimeError) == "out_of_memory"
    assert status(lambda: loop(batch=(torch.ones(4, 5),)), Exception) == "short"
    for watch in watching._watches.values():
        watch._gauge and watch._gauge.close()


def wide():
    return Stack(*(Residual(64, 256) for _ in range(2)))


def measured_and_predicted(root):
    def script():
        torch.manual_seed(0)
        loop(wide, rows(256, width=64)[0], optimizer=lambda *a, **k: torch.optim.AdamW(*a, **k, fused=True))

    candidates = [Settings({"fsdp": 2}, {"recompute": "full"}, 64), Settings({"pp": 2}, {}, 64)]
    predictions = read_predictions(under_trial(root, script, Settings(), predict=candidates))
    results = [read_result(under_trial(root, script, each, steps=1)) for each in candidates]
    peak = results[1].peak_memory
    fits = read_result(under_trial(root, script, candidates[1], steps=1, memory_limit=peak))
    fails = read_result(under_trial(root, script, candidates[1], torch.OutOfMemoryError, memory_limit=peak - 1))
    return predictions, results, fits, fails


def test_the_limit_holds_to_the_byte_and_memory_is_as_predicted(tmp_path):
    for predictions, results, fits, fails in run_in_processes(measured_and_predicted, 2, tmp_path):
        assert [each.peak_memory for each in results] == pytest.approx([x.peak_memory for x in predictions], rel=0.1)
        assert (fits.status, fails.status, fails.peak_memory) == ("ok", "out_of_memory", fits.peak_memory)


def test_predictions_find_what_cannot_run_and_what_repeats_another(tmp_path):
    candidates = [
        Settings({"dp": 2}, {}, 8),
        Settings({"dp": 2}, {}, 4),
        Settings({"dp": 2}, {"recompute": "core_attn", "zero_stage": 1}, 4),
        Settings({"dp": 2}, {"recompute": "full"}, 4),
        Settings({"dp": 2}, {}, 1),
        Settings({"pp": 2}, {"virtual_stages": 32}, 1),
    ]
    with mock.patch.object(predicting, "OPS_COSTED", 0):
        folder = under_trial(tmp_path, lambda: loop(batch=rows(8)[0]), Settings(), predict=candidates)
    found = read_predictions(folder)
    assert [each.same_as for each in found] == [1, None, 1, None, None, None]
    assert {each.capacity for each in found} == {CLUSTER.memory}
    assert [each.microbatches for each in found[:5]] == [1, 1, 1, 1, 4] and "64 stages" in found[5].invalid
    assert not found[1].is_rough and any(each.is_rough for each in found[3:5])
    assert found[1].step_time < min(found[3].step_time, found[4].step_time)
    assert read_survey(folder).rows == 8


def test_an_engine_is_predicted_with_its_loss_and_its_accumulation(tmp_path):
    def script(*layers):
        model = nn.Sequential(*layers).double()
        apir.Engine(model, F.mse_loss, sgd(model), mesh=apir.Mesh(pp=4)).fit(points(16), batch_size=8, accumulate=2)

    candidates = [Settings({"dp": 2}), Settings({"dp": 2}, {}, 2), Settings({"tp": 2})]
    plain, normed = (
        read_predictions(under_trial(tmp_path, lambda: script(layer), Settings(), predict=candidates))  # noqa: B023
        for layer in (Residual(3, 8), nn.BatchNorm1d(3))
    )
    assert [each.microbatches for each in plain] == [2, 4, 2]
    assert "an op needs all at once" in normed[1].invalid and "tp splits nothing" in normed[2].invalid
    assert normed[0].microbatches == 1


@pytest.mark.parametrize(("options", "count"), [({}, 0), ({"momentum": 0.9}, 1), (None, 2)])
def test_an_optimizers_state_is_counted_and_left_alone(options, count):
    parameters = nn.Linear(2, 2).parameters()
    optimizer = torch.optim.AdamW(parameters) if options is None else torch.optim.SGD(parameters, **options)
    assert states_kept([optimizer]) == count and not optimizer.state


def test_the_profiler_gives_addresses_and_sizes():
    assert not is_profiling()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        assert is_profiling()
        address = (block := torch.empty(25)).data_ptr()
        with torch.profiler.record_function("mark"):
            del block
    (made, freed), mark = torch_internals.allocations_in(profile, "mark")
    assert (made[1:], freed[1:]) == ((address, 100), (address, -100)) and made.time < mark < freed.time
