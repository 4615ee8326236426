import os
import time
from functools import partial
from pathlib import Path

import accelerate
import pytest
import safetensors.torch
import torch
import torchmetrics
from accelerate.tracking import GeneralTracker, on_main_process
from accelerate.utils import broadcast, broadcast_object_list
from processes import run_in_processes
from small_jobs import Stream
from tied_tagger import AXES, TiedTagger, as_from_another_device, loader, loss_of, optimizer_and_scheduler, seed_by_rank
from torch.utils.data import DataLoader
from training import assert_same, snapshot

import apir
from apir.huggingface import Accelerator
from apir.tensor.unreduced import unreduced


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    forget_accelerate()


def forget_accelerate():
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def made(mesh, **options):
    forget_accelerate()
    seed_by_rank(apir.Mesh().rank)
    kind = accelerate.Accelerator if mesh is None else partial(Accelerator, mesh=apir.Mesh.parse(mesh))
    return kind(cpu=True, gradient_accumulation_steps=2, **options)


class Average:
    """State of the user's own that has the layouts of the weights."""

    def __init__(self):
        self.weights = {}

    def update(self, model):
        self.weights = {name: each.detach() + self.weights.get(name, 0) for name, each in model.named_parameters()}

    def state_dict(self):
        return self.weights

    def load_state_dict(self, state):
        self.weights = state


def script(mesh, folder, resume=None, dtype=torch.float64, **options):
    accelerator, average = made(mesh, **options), Average()
    model = TiedTagger().to(dtype)
    optimizer, scheduler = optimizer_and_scheduler(model)
    scheduler, batches, optimizer = accelerator.prepare(scheduler, loader(shuffle=True), optimizer)
    validation, model = accelerator.prepare(loader(7), model)
    accelerator.register_for_checkpointing(average)
    if resume:
        accelerator.load_state(resume)
    for epoch in range(bool(resume), 2):
        norms, losses = [], []
        for ids, tags in batches:
            with accelerator.accumulate(model):
                loss = loss_of(model(ids), tags)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.5))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            losses.append(accelerator.reduce(loss.detach(), "sum"))
        average.update(model)
        accelerator.save_state(f"{folder}/{epoch}")
    total, predictions = torchmetrics.SumMetric(), []
    for ids, tags in validation:
        with torch.no_grad():
            logits, tags = accelerator.gather_for_metrics((accelerator.pad_across_processes(model(ids), 1), tags))
        assert type(logits) is torch.Tensor
        predictions.append(logits)
        total.update(tags)
    accelerator.save_model(model, folder)
    accelerator.save(accelerator.unwrap_model(model).state_dict(), f"{folder}/weights.pt")
    accelerator.wait_for_everyone()
    files = safetensors.torch.load_file(f"{folder}/model.safetensors"), torch.load(f"{folder}/weights.pt")
    last = snapshot(dict(accelerator.get_state_dict(model)))
    # Back to an earlier state, now that the weights are sharded.
    accelerator.load_state(resume or f"{folder}/0")
    earlier = snapshot(dict(model.state_dict())), snapshot(optimizer.state_dict()["state"])
    return losses, norms, torch.cat(predictions), total.compute(), files, last, earlier, snapshot(average.weights)


class Tracker(GeneralTracker):
    name, requires_logging_directory, tracker = "list", False, None

    def __init__(self):
        super().__init__()
        self.logged = []

    @on_main_process
    def log(self, values, step):
        self.logged.append(values)


def ranks_have_their_roles(folder):
    tracker, rank = Tracker(), apir.Mesh().rank
    accelerator = made("dp=2", log_with=tracker)
    accelerator.init_trackers("project")
    accelerator.log({"loss": 1})
    assert (accelerator.is_main_process, accelerator.num_processes, len(tracker.logged)) == (not rank, 1, not rank)
    assert accelerator.on_process(lambda: "ran", process_index=1)() == ("ran" if rank else None)

    with accelerator.main_process_first():
        if not rank:
            time.sleep(0.2)
            Path(folder, "prepared").touch()
        assert Path(folder, "prepared").exists()
        drawn = [torch.rand(())]
    if not rank:
        torch.rand(3)
    accelerator.wait_for_everyone()
    drawn.append(torch.rand(()))

    broadcast_object_list(decision := [f"of rank {rank}"])
    sent = broadcast({"stop": (stop := torch.tensor(rank))}, from_process=1)
    assert decision == ["of rank 0"] and sent["stop"] is stop and stop == 1

    if rank:
        accelerator.set_trigger()
    assert accelerator.check_trigger() and not accelerator.check_trigger()
    stream = accelerator.prepare(DataLoader(Stream(range(3)), batch_size=2))
    assert [batch["index"].tolist() for batch in stream] == [[0, 1], [2]]

    model, (ids, tags) = accelerator.prepare(TiedTagger()), next(iter(loader()))
    with accelerator.accumulate(model):
        accelerator.backward(loss_of(model(ids), tags))
        assert unreduced(model.blocks[0][0].weight.grad) is not None
    with pytest.raises(apir.Error, match="other inputs"):
        model(ids[rank::2])
    accelerator.end_training()
    accelerator.wait_for_everyone()
    return drawn


def on_meshes(folder):
    results = [script(mesh, f"{folder}/{mesh}") for mesh in AXES]
    with as_from_another_device():
        results.append(script("tp=2", f"{folder}/resumed", resume=f"{folder}/fsdp=2/0"))
    results.append(script("fsdp=2", f"{folder}/from-one", resume=f"{folder}/alone/0"))
    mixed = script("fsdp=2", f"{folder}/bf16", dtype=torch.float32, mixed_precision="bf16")
    return results, mixed[0], ranks_have_their_roles(folder)


@pytest.mark.slow
def test_a_script_gives_the_results_of_one_device_on_every_axis(tmp_path):
    expected = script(None, tmp_path / "alone")
    mixed = script(None, tmp_path / "alone-bf16", dtype=torch.float32, mixed_precision="bf16")[0]
    first, second = run_in_processes(on_meshes, 2, str(tmp_path), init=False)
    for results, losses, _ in (first, second):
        assert_same(results, [expected] * (len(AXES) + 2))
        assert_same(losses, mixed, 2e-2)
    assert_same(first[2], second[2])
    assert_same(script(None, tmp_path / "back", resume=tmp_path / "pp=2" / "0"), expected)


def test_mixed_precision_is_inside_the_compiled_forward_until_it_is_unwrapped():
    seed_by_rank(0)
    model, (ids, _) = TiedTagger(), next(iter(loader()))
    exact = model(ids).detach()
    with torch.autocast("cpu", torch.bfloat16):
        rounded = model(ids).detach().float()
    accelerator = made("dp=2", mixed_precision="bf16")
    assert_same(accelerator.prepare(accelerator.prepare(model))(ids), rounded, 1e-6)
    assert_same(accelerator.unwrap_model(model, keep_fp32_wrapper=False)(ids), exact, 1e-6)


def test_a_model_on_the_meta_device_resumes_with_the_options_that_it_was_compiled_with(tmp_path):
    accelerator = made(None)
    saved = accelerator.prepare(TiedTagger())
    accelerator.save_state(tmp_path)
    forget_accelerate()
    with torch.device("meta"):
        model = apir.initialize(apir.compile(TiedTagger(), apir.Mesh(fsdp=2, pp=2), schedule="gpipe"))
    accelerator, (ids, _) = Accelerator(cpu=True), next(iter(loader()))
    accelerator.prepare(model)
    accelerator.load_state(tmp_path)
    assert_same(model(ids), saved(ids), 1e-5)
    assert "gpipe" in str(apir.explain(model))


def test_other_parallelism_is_refused(monkeypatch):
    with pytest.raises(apir.Error, match="cannot follow parallelism_config"):
        made("dp=2", parallelism_config=accelerate.ParallelismConfig())
    monkeypatch.setitem(os.environ, "ACCELERATE_USE_FSDP", "true")
    with pytest.raises(apir.Error, match="cannot follow ACCELERATE_USE_FSDP"):
        made("dp=2")
