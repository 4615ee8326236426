"""Tiling changes memory, and never results."""

import math

import pytest
import torch
import torch.nn.functional as F
from processes import run_in_processes
from torch import nn
from traffic import peak_bytes
from training import assert_mesh_changes_nothing, gradients, loss_of, snapshot, train
from watching import Watch

import apir
from apir.ir.sizes import hint
from apir.passes.memory import tile_regions

VOCABULARY = 120
ONE_LOOP, TWO_LOOPS = ["forward"], ["forward", "backward"]


def cross_entropy(logits, ids):
    return F.cross_entropy(logits.flatten(0, 1), ids.flatten(), ignore_index=3)


def capped_with_z_loss(logits, ids):
    smoothed = F.cross_entropy((3 * (logits / 3).tanh()).mT, ids, label_smoothing=0.1)
    return smoothed + 0.01 * logits.logsumexp(-1).square().mean()


def shifted(logits, ids):
    return cross_entropy(logits.tanh()[:, :-1], ids[:, 1:])


def shifted_first(logits, ids):
    return cross_entropy(logits[:, :-1].tanh(), ids[:, 1:])


def shifted_with_z_loss(logits, ids):
    return cross_entropy(logits[:, :-1], ids[:, 1:]) + 0.01 * logits.logsumexp(-1).square().mean()


def linear(logits, ids):
    """Its backward reads no logits."""
    return logits.gather(-1, ids[..., None]).mean()


def preference(logits, ids):
    return -F.logsigmoid(logits.log_softmax(-1).gather(-1, ids[..., None]).mean((1, 2)).view(-1, 2).diff()).mean()


def row_by_row(logits, ids):
    return torch.stack([F.cross_entropy(*row) for row in zip(logits, ids)]).mean()


def chosen_and_rejected(logits, ids):
    chosen, rejected = (shifted_first(*pair) for pair in zip(logits.chunk(2), ids.chunk(2)))
    return F.logsigmoid(chosen - rejected)


def in_chunks(logits, ids):
    return sum(cross_entropy(*pair) for pair in zip(logits[:, 1:].chunk(2, 1), ids[:, 1:].chunk(2, 1)))


def indexed(logits, ids):
    return logits.flatten(0, 1).log_softmax(-1)[torch.arange(ids.numel()), ids.flatten() - 5].mean()


def entropy(logits, ids):
    return -torch.einsum("bsv,bsv->bs", logits.softmax(-1), logits.log_softmax(-1)).mean()


def log_of_a_mean(logits, ids):
    return logits.square().mean().log()


class ClampedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-4, 1e-4)


def clamped_in_backward(logits, ids):
    return cross_entropy(ClampedGradient.apply(logits), ids)


class Head(nn.Module):
    def __init__(self, loss, tied=False, dtype=torch.float64):
        super().__init__()
        self.loss, self.embed, self.head = loss, nn.Embedding(VOCABULARY, 4), nn.Linear(4, VOCABULARY)
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        self.head.weight = self.embed.weight if tied else self.head.weight
        self.to(dtype)

    def forward(self, ids):
        return self.loss(self.head(self.layers(self.embed(ids)).tanh()).to(self.embed.weight.dtype), ids)


class Distilled(Head):
    def __init__(self):
        super().__init__(None)
        self.teacher = nn.Sequential(nn.Embedding(VOCABULARY, 6), nn.Linear(6, VOCABULARY)).double()

    def forward(self, ids):
        with torch.no_grad():
            target = self.teacher(ids).softmax(-1)
        return F.kl_div(self.head(self.embed(ids)).log_softmax(-1), target, reduction="batchmean")


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(tile_regions, "CPU_TILE_MB", 0.005)


def batches(*shapes):
    return [(torch.randint(VOCABULARY, shape),) for shape in shapes]


def loops(scenario, mesh, tolerance=1e-9, **options):
    """For each compile, the directions of its loops. They must leave no logits outside, and change no results."""

    def note(module):
        if any(op.name == "control.tiles" for op in module.entry.ops):
            ops = [op for op in module.entry.ops if op.name != "control.deferred"]
            wide = [value.type for op in ops for value in op.results if VOCABULARY in value.type.shape]
            assert all(hint(each.numel) <= 6 * VOCABULARY for each in wide)
        return ["backward" if op.is_backward else "forward" for op in module.walk() if op.name == "control.tiles"]

    watch = Watch(note)
    passes = (
        watch.after("tile-regions").with_options("hoist-slices", split_mb=0).with_options("defer-outputs", min_mb=0)
    )
    assert_mesh_changes_nothing(scenario, mesh, tolerance, passes=passes, **options)
    return watch.seen


def training(make, *shapes):
    def scaled(model, batch):
        return 0.3 * loss_of(model, batch)

    return lambda parallel: train(parallel(make()), batches(*shapes), scaled)


@pytest.mark.parametrize(
    ("loss", "mesh", "expected"),
    [
        (cross_entropy, "fsdp=2,sp=2", ONE_LOOP),
        (capped_with_z_loss, "dp=2,tp=2", ONE_LOOP),
        (capped_with_z_loss, "pp=2", ONE_LOOP),
        (shifted, "fsdp=4", ONE_LOOP),
        (shifted, "tp=2,sp=2", ONE_LOOP),
        (shifted_first, "dp=4", ONE_LOOP),
        (shifted_with_z_loss, "dp=4,tp=2", ONE_LOOP),
        (linear, "dp=4", ONE_LOOP),
        (in_chunks, "dp=4", ONE_LOOP),
        (indexed, "dp=2,tp=2", ONE_LOOP),
        (chosen_and_rejected, "tp=2", ONE_LOOP),
        (entropy, "dp=3", ONE_LOOP),
        (log_of_a_mean, "dp=1", ONE_LOOP),
        (preference, "dp=2,tp=2", TWO_LOOPS),
        (clamped_in_backward, "dp=2", TWO_LOOPS),
    ],
)
def test_any_loss_of_tokens_is_tiled(loss, mesh, expected):
    assert loops(training(lambda: Head(loss), (4, 47), (4, 47)), mesh) == [expected]


def test_a_python_loop_over_the_samples_is_tiled():
    assert loops(training(lambda: Head(row_by_row), (7, 23)), "dp=1") == [ONE_LOOP]


@pytest.mark.parametrize("mesh", ["fsdp=4", "pp=2,sp=2"])
def test_logits_that_are_returned_and_not_read_are_tiled(mesh):
    scenario = training(lambda: Head(lambda *args: (shifted(*args), args[0])), (4, 47))
    assert loops(scenario, mesh) == [ONE_LOOP]


def test_a_teacher_shares_the_loop():
    assert loops(training(Distilled, (2, 47)), "tp=2", check=True) == [ONE_LOOP]


@pytest.mark.parametrize(("schedule", "expected"), [("1f1b", ONE_LOOP), ("gpipe", TWO_LOOPS)])
def test_a_tied_head_in_a_pipeline_keeps_no_gradient_for_each_microbatch(schedule, expected):
    scenario = training(lambda: Head(cross_entropy, tied=True), (5, 41), (5, 41))
    assert loops(scenario, "pp=2,fsdp=2", schedule=schedule, microbatches=2) == [expected]


def with_a_split_vocabulary():
    for loss, expected in ((cross_entropy, ONE_LOOP), (preference, TWO_LOOPS)):
        assert loops(training(lambda: Head(loss), (2, 47)), "tp=2") == [expected]  # noqa: B023


def test_collectives_in_the_loop_in_real_processes():
    run_in_processes(with_a_split_vocabulary, 2)


def test_backward_twice_and_no_gradients():
    def scenario(parallel):
        model, (batch,) = parallel(Head(cross_entropy)), batches((2, 47))
        loss = model(*batch)
        (2 * loss).backward(retain_graph=True)
        (5 * loss).backward()
        with torch.no_grad():
            return gradients(model), snapshot(model(*batch))

    assert loops(scenario, "dp=2") == [ONE_LOOP, ONE_LOOP]


def test_an_output_that_gets_no_gradient_adds_nothing():
    """The root's derivative is infinite, so zeros in place of its absent gradient would give NaN."""

    class TwoLosses(Head):
        def __init__(self):
            super().__init__(lambda logits, ids: (cross_entropy(logits, ids), (logits * self.zero).sqrt().sum()))
            self.zero = nn.Parameter(torch.zeros((), dtype=torch.float64))

    assert loops(training(TwoLosses, (2, 47)), "dp=2") == [TWO_LOOPS]


def test_a_checkpoint_around_the_loss_repeats_no_loop():
    class Checkpointed(Head):
        def forward(self, ids):
            return torch.utils.checkpoint.checkpoint(super().forward, ids, use_reentrant=False)

    watch = Watch(lambda module: [op.is_backward for op in module.walk() if op.name == "control.tiles"])
    scenario = training(lambda: Checkpointed(cross_entropy), (2, 47))
    assert_mesh_changes_nothing(scenario, "dp=2", passes=watch.after("recompute"))
    assert watch.seen == [[False]]


def test_a_batch_with_no_labels_has_zero_gradients():
    def scenario(parallel):
        model = parallel(Head(cross_entropy))
        model(torch.full((2, 47), 3)).backward()
        return gradients(model)

    assert loops(scenario, "dp=2") == [ONE_LOOP]


@pytest.mark.parametrize(("dtype", "expected"), [(torch.bfloat16, ONE_LOOP), (torch.float16, TWO_LOOPS)])
def test_autocast_with_a_scaled_loss(dtype, expected):
    """With a gradient of 1 for the loss, those of the logits would underflow in float16."""

    def scenario(parallel):
        model = parallel(Head(lambda *args: 1e-6 * cross_entropy(*args), dtype=torch.float32))
        with torch.autocast("cpu", dtype):
            loss = model(*batches((2, 47))[0])
        (1e6 * loss).backward()
        return gradients(model)

    assert loops(scenario, "fsdp=2", tolerance=1e-3) == [expected]


@pytest.mark.slow
def test_dynamic_sizes_are_tiled_once_they_grow():
    scenario = training(lambda: Head(shifted), *((2, length) for length in (3, 4, 5, 6, 47, 48, 49, 50, 31)))
    assert loops(scenario, "dp=2") == [[], [], ONE_LOOP]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_both_backends_with_uneven_tiles(device, backend, monkeypatch):
    monkeypatch.setattr(tile_regions, "GPU_TILE_MB", tile_regions.CPU_TILE_MB)

    def scenario(parallel):
        model = parallel(Head(cross_entropy, tied=True, dtype=torch.float32).to(device))
        with torch.autocast(device, torch.bfloat16):
            loss = model(batches((2, 47))[0][0].to(device))
        (0.3 * loss).backward()
        return snapshot(loss), gradients(model)

    assert loops(scenario, "tp=2", tolerance=5e-3, backend=backend) == [ONE_LOOP]


def test_whole_logits_are_never_held():
    def peak(tile_mb):
        model = apir.compile(Head(capped_with_z_loss), apir.Mesh(dp=1), tile_mb=tile_mb)
        model(ids := torch.randint(VOCABULARY, (1, 256))).backward()
        return peak_bytes(lambda: model(ids).backward())

    assert peak(None) < 256 * VOCABULARY * 8 < peak(math.inf)


class Contrastive(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)) for _ in range(2))
        self.tower = nn.Sequential(nn.Linear(2, width), *blocks).double()

    def forward(self, a, b):
        return F.cross_entropy(self.tower(a).mean(1) @ self.tower(b).mean(1).t(), torch.arange(len(a)))


@pytest.mark.parametrize(("tile_mb", "count"), [(None, 0), (0.02, 4), (0.004, 2)])
def test_a_bound_tiles_each_mlp_and_a_lower_one_each_tower(tile_mb, count):
    def scenario(parallel):
        return train(parallel(Contrastive(3, 32)), [torch.randn(2, 14, 32, 2, dtype=torch.float64)])

    assert loops(scenario, "fsdp=2", tile_mb=tile_mb) == [["forward"] * count + ["backward"] * count]


def test_a_bound_tiles_a_gated_mlp_whose_halves_are_only_twice_as_wide_as_its_input():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate_up, self.down = nn.Linear(4, 16), nn.Linear(8, 4)

        def forward(self, x):
            gate, up = self.gate_up(x).chunk(2, -1)
            return self.down(F.silu(gate) * up).cumsum(0).square().mean()

    def scenario(parallel):
        return train(parallel(Gated().double()), [(torch.randn(256, 4, dtype=torch.float64),)])

    assert loops(scenario, "dp=1", tile_mb=0.01) == [TWO_LOOPS]


def test_too_few_samples_for_a_run_of_layers_leave_the_logits_their_own_tiles():
    class Mixing(Head):
        def forward(self, ids):
            return self.loss(self.head(self.layers(self.embed(ids).cumsum(1))), ids)

    watch = Watch(lambda module: [op.attrs["axis"].size for op in module.walk() if op.name == "control.tiles"])
    scenario = training(lambda: Mixing(cross_entropy), (2, 48))
    assert_mesh_changes_nothing(scenario, "dp=1", passes=watch.after("tile-regions"), tile_mb=0.002)
    assert watch.seen == [[48]]


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="it came with torch 2.13")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_pytorchs_chunked_loss_is_split_and_tiled(reduction):
    class Chunked(Head):
        def forward(self, ids):
            given = {"linear_bias": self.head.bias, "weight": torch.linspace(1, 2, VOCABULARY).double()}
            options = nn.LinearCrossEntropyOptions()
            x, labels = self.embed(ids.flatten()), ids.flatten()
            return F.linear_cross_entropy(
                x, self.head.weight, labels, reduction=reduction, ignore_index=3, options=options, **given
            ).sum()

    assert loops(training(lambda: Chunked(None), (2, 47)), "tp=2") == [ONE_LOOP]
