import types

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from processes import run_in_processes
from small_jobs import Tagger, padded, points, ragged, seeded, sgd
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from training import assert_same, snapshot

import apir

ROWS = ragged(2, 5, 3, 4, 5, 2, 3)


def plain_loop(model, batches, loss_of=lambda model, batch: model(**batch)["loss"], clip=None):
    optimizer, losses = sgd(model), []
    for batch in batches:
        losses.append((loss := loss_of(model, batch)).item())
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
    return losses, model.state_dict()


def fitted(model, mesh, data, loss=None, options=None, **arguments):
    engine = apir.Engine(model, loss, sgd(model), mesh=apir.Mesh.parse(mesh), **options or {})
    return engine.fit(data, **arguments)["loss"], model.state_dict()


def mse(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def test_accumulated_batches_are_one_batch_in_micro_batches():
    expected = plain_loop(seeded(Tagger, 0.5, 0.2), [padded(ROWS[:6])], clip=0.1)
    model, options = seeded(Tagger, 0.5, 0.2), {"rng": "exact", "clip": 0.1}
    assert_same(fitted(model, "dp=2", ROWS[:6], None, options, batch_size=2, accumulate=3, collate_fn=padded), expected)
    program, ran_backward_inside, _ = model.forward.last
    assert (program.module.microbatches, ran_backward_inside, len(program.outputs)) == (3, True, 1)


@pytest.mark.parametrize("penalty", [0, 0.5])
def test_ready_batches_of_different_shapes_accumulate_exactly(penalty):
    unlabelled = {"ids": ROWS[0]["ids"], "tags": torch.full((2,), -100)}
    batches = [padded([unlabelled]), padded(ROWS[1:4])]
    expected = plain_loop(seeded(Tagger, penalty), [padded([unlabelled, *ROWS[1:4], ROWS[0]])])
    assert_same(fitted(seeded(Tagger, penalty), "dp=2", [*batches, padded(ROWS[:1])], accumulate=3), expected)


def test_accumulating_through_batch_norm_is_exact_and_warns():
    def build():
        return seeded(lambda: nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))

    with pytest.warns(UserWarning, match="saves no memory"):
        actual = fitted(build(), "dp=2", points(8), F.mse_loss, batch_size=4, accumulate=2)
    assert_same(actual, plain_loop(build(), [points(8).tensors], mse))


@pytest.mark.parametrize("can_be_captured", [True, False])
def test_the_loss_moves_into_the_call_where_it_can(can_be_captured):
    def loss(output, label):
        return (output - label).square().mean() if can_be_captured or label.double().sum().item() < 1e9 else None

    model = seeded(nn.Linear, 3, 3)
    expected = plain_loop(seeded(nn.Linear, 3, 3), [points(4).tensors], mse)
    assert_same(fitted(model, "tp=2", points(4), loss, batch_size=2, accumulate=2), expected)
    assert model.forward.last[1] == can_be_captured


def evaluate_and_predict(mesh):
    model, whole = seeded(Tagger, 0.5), padded(ROWS)
    expected = snapshot(model(**whole))
    kept = whole["tags"] != -100

    class Labelled(torchmetrics.SumMetric):
        def update(self, logits, batch):
            super().update((batch["tags"] != -100).sum())

    def first_logit(output, batch):
        return output["logits"][:, 0, 0].mean()

    engine = apir.Engine(model, metrics=[first_logit, Labelled()], mesh=mesh)
    found = engine.evaluate(ROWS, 6, collate_fn=padded)
    wanted = {"loss": expected["loss"], "first_logit": first_logit(expected, None), "Labelled": kept.sum()}
    assert_same(found, {name: float(value) for name, value in wanted.items()})
    assert model.training
    predicted = engine.predict([{"ids": ids, "tags": None} for ids in whole["ids"][:4]], 2)
    assert type(predicted["logits"]) is torch.Tensor
    assert_same(predicted["logits"], expected["logits"][:4])


def on_two_ranks():
    evaluate_and_predict(apir.Mesh(dp=2))
    expected = plain_loop(seeded(nn.Linear, 3, 3), DataLoader(points(5), 4), mse)
    assert_same(fitted(seeded(nn.Linear, 3, 3), "fsdp=2", points(5), F.mse_loss, batch_size=2, accumulate=2), expected)

    model, cluster = seeded(nn.Linear, 3, 3), apir.Cluster.preset("h100", 2)
    apir.Cluster.measure = lambda device: cluster
    history = apir.Engine(model, F.mse_loss, sgd(model), mesh="auto").fit(points(5), batch_size=2, accumulate=2)
    assert_same((history["loss"], model.state_dict()), expected)


def test_every_row_counts_once_on_real_ranks():
    run_in_processes(on_two_ranks, 2)


class Fetching(nn.Linear):
    def forward(self, x):
        for _ in range(2):
            apir.fetch(x.mean(), "mean")
            x = apir.fetch(super().forward(x), "hidden")
        return x


def test_fetched_values_reach_the_history_and_the_callbacks():
    model, reference, seen = seeded(Fetching, 3, 3), seeded(nn.Linear, 3, 3), []
    engine = apir.Engine(model, F.mse_loss, sgd(model), mesh=apir.Mesh(dp=2))
    history = engine.fit(points(4), batch_size=4, callbacks=[lambda engine, logs: seen.append(logs)])
    x = points(4).tensors[0]
    assert_same([history["mean"], history["mean.1"]], [[x.mean().item()], [reference(x).mean().item()]])
    assert type(seen[0]["hidden"]) is torch.Tensor and "hidden" not in history
    assert_same(seen[0]["hidden.1"], reference(reference(x)))
    assert model(x).shape == (4, 3)


def test_a_hand_written_loop_resumes(tmp_path):
    def start():
        model = seeded(nn.Linear, 3, 3)
        engine = apir.Engine(model, F.mse_loss, sgd(model), mesh=apir.Mesh(dp=2)).prepare()
        return engine, engine.dataloader(points(6), 2)

    engine, loader = start()
    engine.run(next(iter(loader)))
    engine.save(tmp_path / "step")
    engine, loader = start()
    engine.load(tmp_path / "step")
    for batch in loader:
        engine.run(batch)
    expected = plain_loop(seeded(nn.Linear, 3, 3), DataLoader(points(6), 2), mse)
    assert_same((engine.history["loss"], engine.model.state_dict()), expected)


def test_preparing_compiles_and_changes_nothing():
    model = seeded(lambda: nn.Sequential(nn.BatchNorm1d(3, affine=False), nn.Dropout(), nn.Linear(3, 3)))
    engine, batch = apir.Engine(model, F.mse_loss, sgd(model), mesh=apir.Mesh(dp=2)), points(4).tensors
    before = snapshot([model.state_dict(), torch.get_rng_state()])
    engine.prepare(batch)
    assert "dp" in str(apir.explain(model))
    assert_same([model.state_dict(), torch.get_rng_state()], before, 0)


def test_the_cost_is_known_without_running():
    with torch.device("meta"):
        model = nn.Linear(4096, 4096)
    engine = apir.Engine(model, F.mse_loss, sgd(model), mesh=apir.Mesh(fsdp=2))
    cluster = apir.Cluster.preset("h100", 2)
    small, large = (engine.cost(tuple(torch.zeros(1).expand(2, rows, 4096)), cluster) for rows in (2, 4096))
    assert 0 < small.step_time < large.step_time and 4096**2 * 4 < small.peak_memory < large.peak_memory
    assert model.weight.is_meta


def test_float16_equals_a_loop_with_a_scaler():
    reference, model = (seeded(nn.Linear, 3, 3).float() for _ in range(2))
    data = TensorDataset(*(each.float() for each in points(12).tensors))
    optimizer, scaler = sgd(reference), torch.amp.GradScaler("cpu")
    for batch in DataLoader(data, 2):
        with torch.autocast("cpu", torch.float16):
            loss = mse(reference, batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    _, weights = fitted(model, "dp=1", data, F.mse_loss, {"precision": "fp16", "clip": 0.5}, batch_size=2)
    assert_same(weights, reference.state_dict(), 1e-6)
    assert not torch.equal(weights["bias"], seeded(nn.Linear, 3, 3).float().bias)


def test_a_second_fit_goes_on_in_an_iterator():
    model, batches = seeded(nn.Linear, 3, 3), iter(DataLoader(points(6), 2))
    engine = apir.Engine(model, F.mse_loss, sgd(model))
    engine.fit(batches, max_steps=1)
    losses = engine.fit(batches, epochs=1)["loss"]
    assert_same((losses, model.state_dict()), plain_loop(seeded(nn.Linear, 3, 3), DataLoader(points(6), 2), mse))
    with pytest.raises(apir.Error, match="used up"):
        engine.fit(batches, epochs=2)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"precision": "fp8"}, {}, "precision='fp8'"),
        ({"clip": -1}, {}, "clip=-1"),
        ({"metrics": [len, len]}, {}, "same name"),
        ({"optimizer": None}, {}, "needs an optimizer"),
        ({"zero_stages": 1}, {}, "did you mean zero_stage"),
        ({}, {"accumulate": 0}, "accumulate=0"),
        ({}, {"workers": 2}, "num_workers"),
        ({}, {"callbacks": [apir.callbacks.History]}, "an instance"),
        ({}, {"data": TensorDataset(torch.ones(2, 3))}, "last item is the label"),
        ({"loss": None}, {"data": TensorDataset(points(2).tensors[0])}, "returned no loss"),
    ],
)
def test_mistakes_are_named(options, arguments, message):
    model = seeded(nn.Linear, 3, 3)
    with pytest.raises(apir.Error, match=message):
        engine = apir.Engine(model, **{"loss": F.mse_loss, "optimizer": sgd(model)} | options)
        engine.fit(**{"data": points(2), "batch_size": 2} | arguments)


def test_lengths_that_change_at_every_step_stop_compiling():
    rows, programs = ragged(*(length for length in range(5, 10) for _ in range(4))), []
    model = seeded(Tagger, 0.1)
    engine = apir.Engine(model, optimizer=sgd(model), mesh=apir.Mesh(dp=2))
    loading = {"batch_size": 2, "accumulate": 2, "collate_fn": padded}
    history = engine.fit(rows, callbacks=lambda logs: programs.append(model.forward.last[0]), **loading)
    assert len(set(programs)) == 2
    expected = plain_loop(seeded(Tagger, 0.1), DataLoader(rows, 4, collate_fn=padded))
    assert_same((history["loss"], model.state_dict()), expected)


def test_predict_keeps_other_objects_for_each_batch():
    class Boxing(torch.nn.Linear):
        def forward(self, x):
            return {"box": types.SimpleNamespace(y=super().forward(x))}

    model, x = Boxing(2, 2), torch.arange(8.0).view(4, 2)
    expected = model(x)["box"].y.detach()
    boxes = apir.Engine(model, mesh=apir.Mesh(dp=2)).predict(x, 2)["box"]
    assert [type(each.y) for each in boxes] == [torch.Tensor] * 2
    torch.testing.assert_close(torch.cat([each.y for each in boxes]), expected)
