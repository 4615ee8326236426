import csv
from pathlib import Path

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from models import VOCABULARY
from processes import run_in_processes
from small_jobs import Augmented
from tied_tagger import AXES, TiedTagger, as_from_another_device, loader, loss_of, optimizer_and_scheduler, seed_by_rank
from torch import nn
from torch.utils.data import DataLoader
from training import assert_same, snapshot

import apir
from apir.lightning import Strategy
from apir.tensor.unreduced import unreduced

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


def strategy_for(mesh, **options):
    seed_by_rank(apir.Mesh().rank)
    return "auto" if mesh is None else Strategy(apir.Mesh.parse(mesh), **options)


def trainer_for(mesh, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    options = quiet | {"enable_checkpointing": "callbacks" in options} | options
    return lightning.Trainer(accelerator="cpu", strategy=strategy_for(mesh), **options)


class Tagging(lightning.LightningModule):
    """It has no `forward`."""

    def __init__(self, splits_the_batch=False):
        super().__init__()
        self.tagger, self.losses, self.splits_the_batch = TiedTagger(), [], splits_the_batch
        self.confusions = torchmetrics.ConfusionMatrix("multiclass", num_classes=VOCABULARY)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=VOCABULARY)

    def training_step(self, batch):
        logits = self.tagger(batch[0])
        assert isinstance(logits, apir.ShardedTensor) or not self.splits_the_batch
        loss = loss_of(logits, batch[1])
        self.log("loss", loss, on_epoch=True)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        logits = self.tagger(batch[0])
        self.confusions.update(logits.argmax(-1), batch[1])
        self.accuracy(logits.transpose(1, 2), batch[1])
        self.log_dict({"validation": loss_of(logits, batch[1]), "accuracy": self.accuracy}, sync_dist=True)
        self.log("samples", float(len(logits)), reduce_fx="sum", sync_dist=True)

    def on_validation_epoch_end(self):
        self.log("tokens", self.confusions.compute().sum().float())
        self.confusions.reset()

    def predict_step(self, batch):
        return self.tagger(batch[0])

    def configure_optimizers(self):
        return tuple([each] for each in optimizer_and_scheduler(self))


def with_trainer(mesh, folder, resume=None, precision="64-true"):
    saving = ModelCheckpoint(folder, "{epoch}", monitor="validation", save_top_k=2)
    trainer = trainer_for(
        mesh,
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        precision=precision,
        callbacks=[saving, EarlyStopping("validation")],
        logger=CSVLogger(folder),
    )
    model = Tagging(splits_the_batch=mesh in ("dp=2", "fsdp=2"))
    trainer.fit(model, loader(), loader(7), ckpt_path=resume)
    logged, weights = dict(trainer.callback_metrics), snapshot(dict(model.state_dict()))
    if mesh is not None:
        assert any(isinstance(each, apir.ShardedTensor) for each in model.parameters()) or mesh in ("dp=2", "sp=2")
    saved = torch.load(f"{folder}/epoch=1.ckpt")
    assert saved["state_dict"]["tagger.head.weight"].is_set_to(saved["state_dict"]["tagger.embed.weight"])
    predictions = trainer.predict(model, loader(7), ckpt_path=resume or f"{folder}/epoch=0.ckpt")
    assert type(predictions[0]) is torch.Tensor
    with open(f"{folder}/lightning_logs/version_0/metrics.csv") as file:
        last_row = {name: float(value) for name, value in list(csv.DictReader(file))[-1].items() if value}
    state = saved["optimizer_states"][0]["state"]
    return model.losses[-3:], logged, last_row, weights, dict(saved["state_dict"]), state, predictions


def with_fabric(mesh, folder, resume=None, precision="64-true"):
    fabric = lightning.Fabric(accelerator="cpu", strategy=strategy_for(mesh), precision=precision)
    batches, validation = fabric.setup_dataloaders(loader(shuffle=True), loader(7))
    seed_by_rank(fabric.global_rank)
    with fabric.init_module():
        model = TiedTagger()
    optimizer, scheduler = optimizer_and_scheduler(model)
    if resume:
        optimizer, model = fabric.setup_optimizers(optimizer), fabric.setup_module(model)
    else:
        model, optimizer = fabric.setup(model, optimizer)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "epoch": 0}
    if resume:
        torch.set_rng_state(fabric.load(resume, state)["generator"])
    while state["epoch"] < 2:
        norms = []
        for index, (ids, tags) in enumerate(batches):
            with fabric.no_backward_sync(model, enabled=index == 0):
                fabric.backward(loss_of(model(ids), tags))
            if index:
                norms.append(fabric.clip_gradients(model, optimizer, max_norm=0.5))
                optimizer.step()
                optimizer.zero_grad()
            elif mesh == "dp=2":
                assert unreduced(model.blocks[0][0].weight.grad) is not None
        scheduler.step()
        state["epoch"] += 1
        fabric.save(f"{folder}/{state['epoch']}.ckpt", state | {"generator": torch.get_rng_state()})
    total, outputs = torchmetrics.SumMetric(), []
    for ids, tags in validation:
        with torch.no_grad():
            outputs += [fabric.all_gather(logits := model(ids)), fabric.all_reduce(loss_of(logits, tags), None, "sum")]
        total.update(tags)
    saved = torch.load(f"{folder}/2.ckpt")
    return norms, outputs, total.compute(), dict(saved["model"]), saved["optimizer"]["state"]


def ranks_have_their_roles(folder):
    fabric, rank = lightning.Fabric(accelerator="cpu", strategy=strategy_for("dp=2")), apir.Mesh().rank
    fabric.launch()
    assert (fabric.global_rank, fabric.is_global_zero, fabric.world_size) == (rank, not rank, 1)
    assert_same(fabric.broadcast({"name": torch.tensor(rank)}, src=1), {"name": torch.tensor(1)})
    assert [fabric.strategy.reduce_boolean_decision(rank, all=each) for each in (True, False)] == [False, True]
    with fabric.rank_zero_first():
        assert Path(folder, "prepared").exists() == bool(rank)
        Path(folder, "prepared").touch()
    return augmented(fabric)


def augmented(fabric):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PL_SEED_WORKERS", "1")
        seed_by_rank(fabric.global_rank)
        return list(fabric.setup_dataloaders(DataLoader(Augmented(2), num_workers=1)))


def on_meshes(script, folder, checkpoint):
    results = [script(mesh, f"{folder}/{mesh}") for mesh in AXES]
    with as_from_another_device():
        results.append(script("tp=2", f"{folder}/resumed", resume=f"{folder}/fsdp=2/{checkpoint}"))
    mixed = script("fsdp=2", f"{folder}/bf16", precision="bf16-mixed")[0]
    return results, mixed, ranks_have_their_roles(folder) if script is with_fabric else None


@pytest.mark.slow
@pytest.mark.parametrize(("script", "checkpoint"), [(with_trainer, "epoch=0.ckpt"), (with_fabric, "1.ckpt")])
def test_a_script_gives_the_results_of_one_device_on_every_axis(tmp_path, script, checkpoint):
    expected, mixed = script(None, f"{tmp_path}/alone"), script(None, f"{tmp_path}/half", precision="bf16-mixed")[0]
    # Even in 64 bits, Lightning keeps logged values and Fabric's outputs in 32.
    for results, rounded, batches in run_in_processes(on_meshes, 2, script, tmp_path, checkpoint, init=False):
        assert_same(results, [expected] * (len(AXES) + 1), 1e-5)
        assert_same(rounded, mixed, 2e-2)
        if batches is not None:
            assert_same(batches, augmented(lightning.Fabric(accelerator="cpu")))
    assert_same(script(None, f"{tmp_path}/back", resume=f"{tmp_path}/pp=2/{checkpoint}"), expected, 1e-5)


class Adversaries(lightning.LightningModule):
    """It steps its own optimizers, calls `forward` and submodules, and uses a parameter and a buffer itself."""

    def __init__(self, critic):
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization, self.critic = False, critic
        self.generator = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 4))
        self.scale, self.mean = nn.Parameter(torch.ones(4)), nn.Buffer(torch.full((4,), 9.0))

    def forward(self, noise):
        return self.generator(noise)

    def training_step(self, batch):
        for sign, optimizer in zip((1, -1), self.optimizers()):
            self.toggle_optimizer(optimizer)
            real = (batch[0] - self.mean) * self.scale
            self.manual_backward(sign * (self.critic(real).mean() - self.critic(self(torch.randn_like(real))).mean()))
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        groups = self.generator.parameters(), [self.scale, *self.critic.parameters()]
        return [torch.optim.SGD(each, lr=0.01, momentum=0.9) for each in groups]


def with_manual_optimization(mesh, folder):
    trainer = trainer_for(mesh, max_epochs=1, precision="64-true")
    model = Adversaries(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)))
    trainer.fit(model, loader(8, shuffle=True))
    trainer.save_checkpoint(f"{folder}/last.ckpt")
    loaded = Adversaries.load_from_checkpoint(f"{folder}/last.ckpt", weights_only=False)
    assert not any(isinstance(each, apir.ShardedTensor) for each in loaded.parameters())
    return snapshot(dict(model.state_dict())), loaded.critic(torch.ones(1, 4, dtype=torch.float64)).detach()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Attribute 'critic' is an instance")
def test_manual_optimization_on_a_mixed_mesh(tmp_path):
    results = run_in_processes(with_manual_optimization, 4, "fsdp=2,tp=2", tmp_path, init=False)
    assert_same(results, [with_manual_optimization(None, tmp_path)] * 4)


@pytest.mark.slow
def test_the_first_call_may_be_in_inference_mode_with_options_of_compile():
    def trained(mesh, **options):
        trainer = lightning.Trainer(
            accelerator="cpu", strategy=strategy_for(mesh, **options), max_steps=2, barebones=True, precision="64-true"
        )
        predictions = trainer.predict(model := Tagging(), loader(4))
        trainer.fit(model, loader(8))
        return model, (predictions, snapshot(dict(model.state_dict())))

    model, results = trained("dp=2,tp=2", shard={"tagger.embed.weight": (None, "tp")})
    assert_same(results, trained(None)[1])
    assert apir.local(model.tagger.embed.weight).shape == (VOCABULARY, 2)
    assert "all_reduce" in str(apir.explain(model))


def test_auto_needs_a_call_of_forward():
    trainer = lightning.Trainer(accelerator="cpu", strategy=Strategy("auto"), max_steps=1, barebones=True)
    with pytest.raises(apir.Error, match="training_step makes none"):
        trainer.fit(Tagging(), loader(4))


def test_a_branch_is_captured_though_lightning_wraps_torch_compile():
    class Branching(nn.Linear):
        def forward(self, x):
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (super().forward(x),))

    model, x = Branching(4, 4), torch.randn(6, 4)
    assert hasattr(torch.compile, "__wrapped__")
    expected = model(x)
    torch.testing.assert_close(apir.full(apir.compile(model, apir.Mesh(dp=2))(x)), expected)
