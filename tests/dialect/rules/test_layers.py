"""PyTorch's layers and losses, compiled: one device's results, and no op without a rule."""

import copy
import functools
import itertools
import os
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import apir

# Five rows give uneven shards on two ranks; two rows leave the third of three ranks empty.
# The last two axes split those dimensions of the layer's input.
MESHES = {"dp=2": 5, "dp=3": 2, "tp=2": 3, "pp=2": 5, "channels=4": 3, "last=3": 3}
ROWS, SIGNAL, IMAGE, VOLUME = (6,), (6, 8), (6, 4, 4), (6, 4, 4, 4)


class Around(nn.Module):
    """Weights before and after a layer, so that there is something to split, to cut into stages and to train."""

    def __init__(self, layer, shape, mesh):
        super().__init__()
        self.first, self.layer, self.last = nn.Linear(3, shape[-1]), layer, nn.LazyLinear(2)
        self.axes = {
            "channels=4": (None, "channels", *[None] * len(shape[1:])),
            "last=3": (*[None] * len(shape), "last"),
        }.get(mesh)

    def forward(self, x, *targets):
        x = self.first(x)
        result = self.layer(2 * (apir.shard(x, *self.axes) if self.axes else x).tanh(), *targets)
        return self.last(result if result.ndim > 1 else result[..., None]).sin().mean(), result


def assert_trains_alike(layer, shape, mesh, targets=lambda rows: ()):
    torch.manual_seed(0)
    plain = Around(copy.deepcopy(layer), shape, mesh).double()
    inputs = torch.randn(MESHES[mesh], *shape[:-1], 3).double(), *targets(MESHES[mesh])

    def step(model):
        torch.manual_seed(1)
        results = model(*inputs)
        results[0].backward()
        return apir.full([results, {name: p.grad for name, p in model.named_parameters()}, model.state_dict()])

    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", ".*no sharding rule")
        plain(*inputs)
        compiled = apir.compile(copy.deepcopy(plain), apir.Mesh.parse(mesh), rng="exact")
        torch.testing.assert_close(step(compiled), step(plain), rtol=1e-8, atol=1e-9)


def resize(mode, **options):
    return functools.partial(F.interpolate, scale_factor=1.5, mode=mode, **options)


def unpool(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)


def spatial(count, shape):
    def make(name, *args, **kwargs):
        return getattr(nn, name.format(count))(*args, **kwargs), shape

    layers = {
        "conv": make("Conv{}d", 6, 4, 3, padding=1),
        "conv-grouped": make("Conv{}d", 6, 9, 2, stride=2, groups=3),
        "conv-depthwise": make("Conv{}d", 6, 6, 2, dilation=2, groups=6, bias=False),
        "conv-circular": make("Conv{}d", 6, 4, 2, padding="same", padding_mode="circular"),
        "conv-transposed": make("ConvTranspose{}d", 6, 4, 2, stride=2, output_padding=1, groups=2),
        "batch-norm": make("BatchNorm{}d", 6),
        "batch-norm-eval": (make("BatchNorm{}d", 6)[0].eval(), shape),
        "batch-norm-bare": make("BatchNorm{}d", 6, affine=False, track_running_stats=False),
        "instance-norm": make("InstanceNorm{}d", 6, affine=True),
        "instance-norm-tracking": make("InstanceNorm{}d", 6, track_running_stats=True),
        "instance-norm-eval": (make("InstanceNorm{}d", 6, track_running_stats=True)[0].eval(), shape),
        "max-pool": make("MaxPool{}d", 3, 2, ceil_mode=True),
        "average-pool": make("AvgPool{}d", 2, padding=1),
        "adaptive-max-pool": make("AdaptiveMaxPool{}d", 3),
        "adaptive-average-pool": make("AdaptiveAvgPool{}d", 3),
        "global-pool": make("AdaptiveAvgPool{}d", 1),
        "power-pool": make("LPPool{}d", 2, 2),
        "reflection-pad": make("ReflectionPad{}d", 1),
        "replication-pad": make("ReplicationPad{}d", 1),
        "circular-pad": make("CircularPad{}d", 1),
        "constant-pad": make("ConstantPad{}d", 1, 0.5),
        "dropout": make("Dropout{}d"),
        "nearest": (resize("nearest"), shape),
        "nearest-exact": (resize("nearest-exact"), shape),
        "area": (resize("area"), shape),
        "linear": (resize(["linear", "bilinear", "trilinear"][count - 1]), shape),
    }
    return {f"{name}-{count}d": case for name, case in layers.items()}


ACTIVATIONS = [
    nn.ReLU(), nn.ReLU(inplace=True), nn.ReLU6(), nn.LeakyReLU(), nn.PReLU(6), nn.RReLU().eval(), nn.ELU(), nn.SELU(),
    nn.CELU(), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.Sigmoid(), nn.LogSigmoid(), nn.Hardsigmoid(),
    nn.Hardswish(), nn.Hardtanh(), nn.Hardshrink(0.1), nn.Softshrink(0.1), nn.Softplus(), nn.Softsign(),
    nn.Tanhshrink(), nn.Threshold(0.1, 2), nn.GLU(), nn.Softmax(0), nn.Softmin(1), nn.LogSoftmax(-1), nn.Dropout(),
    nn.AlphaDropout(),
]  # fmt: skip
LAYERS = {
    **spatial(1, SIGNAL),
    **spatial(2, IMAGE),
    **spatial(3, VOLUME),
    **{repr(layer): (layer, ROWS) for layer in ACTIVATIONS},
    "batch-norm-rows": (nn.BatchNorm1d(6), ROWS),
    "layer-norm": (nn.LayerNorm(8), SIGNAL),
    "layer-norm-bare": (nn.LayerNorm((4, 4), elementwise_affine=False), IMAGE),
    "rms-norm": (nn.RMSNorm(8), SIGNAL),
    "group-norm": (nn.GroupNorm(3, 6), IMAGE),
    "group-norm-rows": (nn.GroupNorm(2, 6, affine=False), ROWS),
    "weight-norm": (nn.utils.parametrizations.weight_norm(nn.Conv1d(6, 4, 2)), SIGNAL),
    "local-response-norm": (nn.LocalResponseNorm(2), IMAGE),
    "normalize": (F.normalize, SIGNAL),
    "bicubic": (resize("bicubic", align_corners=True), IMAGE),
    "bilinear-antialias": (resize("bilinear", antialias=True), IMAGE),
    "bicubic-antialias": (resize("bicubic", antialias=True), IMAGE),
    "pixel-shuffle": (nn.PixelShuffle(2), (8, 3, 4)),
    "pixel-unshuffle": (nn.PixelUnshuffle(2), IMAGE),
    "channel-shuffle": (nn.ChannelShuffle(2), IMAGE),
    "unfold": (nn.Unfold(2), IMAGE),
    "fold": (nn.Fold((3, 4), 2), (8, 6)),
    "unpool": (unpool, IMAGE),
    "grid-sample": (lambda x: F.grid_sample(x, x[:, :2].movedim(1, -1), align_corners=False), IMAGE),
    "affine-grid": (lambda x: F.affine_grid(x, [len(x), 1, 3, 4], align_corners=False), (2, 3)),
    "distances": (lambda x: torch.cdist(x, x[:, :3].cos()), SIGNAL),
    "one-hot": (lambda x: x * F.one_hot(x.argmax(1), 6), ROWS),
    "bilinear": (lambda x: F.bilinear(x, x[:, :4].cos(), x.sum(0).outer(x.new_ones(12)).view(3, 6, 4)), ROWS),
    "fourier": (lambda x: torch.fft.irfft(torch.fft.rfft(x).square()), SIGNAL),
    "solve": (lambda x: torch.linalg.solve(x @ x.mT + torch.eye(4), x) * x.det()[..., None, None], IMAGE),
    "sort-the-batch": (lambda x: x.sort(0, descending=True).values * x[x[:, 0].argsort()], ROWS),
    "repeat": (lambda x: x.repeat(3, 2), ROWS),
}


def like(*shape):
    return lambda rows: (torch.rand(rows, *shape).double(),)


def classes(*shape, ignored=None):
    def make(rows):
        labels = torch.randint(5, (rows, *shape))
        labels[0] = labels[0] if ignored is None else ignored
        return (labels,)

    return make


def signs(*shape):
    return lambda rows: (torch.randint(2, (rows, *shape)).double() * 2 - 1,)


def after(prepare, loss):
    return lambda x, *targets, **options: loss(*prepare(x), *targets, **options)


def weighted(loss, **fixed):
    return lambda x, target, **options: loss(x, target, x.new_ones(6).cumsum(0), **fixed, **options)


LOSSES = {
    "cross-entropy": (F.cross_entropy, ROWS, classes(ignored=-100)),
    "cross-entropy-weighted": (weighted(F.cross_entropy, ignore_index=5), ROWS, classes(ignored=5)),
    "cross-entropy-smoothed": (functools.partial(F.cross_entropy, label_smoothing=0.1), ROWS, classes(ignored=-100)),
    "cross-entropy-weighted-smoothed": (weighted(F.cross_entropy, label_smoothing=0.1), ROWS, classes(ignored=-100)),
    "cross-entropy-soft": (weighted(F.cross_entropy, label_smoothing=0.1), ROWS, like(6)),
    "cross-entropy-1d": (weighted(F.cross_entropy), SIGNAL, classes(8, ignored=-100)),
    "cross-entropy-2d": (weighted(F.cross_entropy, label_smoothing=0.1), IMAGE, classes(4, 4, ignored=-100)),
    "cross-entropy-3d": (F.cross_entropy, VOLUME, classes(4, 4, 4)),
    "nll": (weighted(F.nll_loss), ROWS, classes()),
    "mse": (F.mse_loss, ROWS, like(6)),
    "mse-broadcast": (F.mse_loss, ROWS, like(1)),
    "mse-between-outputs": (after(lambda x: x.chunk(2, 1), F.mse_loss), ROWS, lambda rows: ()),
    "l1": (F.l1_loss, ROWS, like(6)),
    "smooth-l1": (F.smooth_l1_loss, ROWS, like(6)),
    "huber": (F.huber_loss, ROWS, like(6)),
    "bce": (after(lambda x: [x.sigmoid()], weighted(F.binary_cross_entropy)), ROWS, like(6)),
    "bce-with-logits": (weighted(F.binary_cross_entropy_with_logits), ROWS, like(6)),
    "kl-div": (after(lambda x: [x.log_softmax(1)], F.kl_div), ROWS, like(6)),
    "poisson": (functools.partial(F.poisson_nll_loss, full=True), ROWS, like(6)),
    "cosine": (after(lambda x: x.chunk(2, 1), F.cosine_embedding_loss), ROWS, signs()),
    "hinge": (F.hinge_embedding_loss, ROWS, signs(6)),
    "margin-ranking": (after(lambda x: x.chunk(2, 1), F.margin_ranking_loss), ROWS, signs(3)),
    "soft-margin": (F.soft_margin_loss, ROWS, signs(6)),
    "triplet-margin": (after(lambda x: x.chunk(3, 1), F.triplet_margin_loss), ROWS, lambda rows: ()),
    "multi-margin": (
        lambda x, y, **o: F.multi_margin_loss(x, y, 2, 1.0, x.new_ones(6).cumsum(0), **o),
        ROWS,
        classes(),
    ),
    "multilabel-margin": (F.multilabel_margin_loss, ROWS, lambda rows: (torch.randint(-1, 6, (rows, 6)),)),
    "l1-weighted": (lambda x, y, **o: F.l1_loss(x, y, weight=y, **o), ROWS, like(6)),
    "multilabel-soft-margin": (F.multilabel_soft_margin_loss, ROWS, like(6)),
}


def selection(names, step, *choices):
    """Every `step`th case, with the choices and meshes in turn. APIR_ALL_LAYERS=1 runs every combination."""
    if os.environ.get("APIR_ALL_LAYERS"):
        return list(itertools.product(names, *choices, MESHES))
    return list(zip(list(names)[::step], *map(itertools.cycle, [*choices, ["dp=2", *MESHES]])))


@pytest.mark.parametrize("name, mesh", [*selection(LAYERS, 3), ("circular-pad-1d", "last=3")])
def test_layer(name, mesh):
    assert_trains_alike(*LAYERS[name], mesh)


@pytest.mark.parametrize("name", ["bilinear", "fourier", "solve", "sort-the-batch", "repeat"])
def test_layer_with_a_rank_that_has_no_rows(name):
    assert_trains_alike(*LAYERS[name], "dp=3")


def test_pooling_channels_last_keeps_its_micro_batches():
    """PyTorch restrides the result, and the backward of that is written with `as_strided`."""
    torch.manual_seed(0)
    plain, x = Around(lambda x: F.adaptive_avg_pool1d(x.mT, 1), SIGNAL, "").double(), torch.randn(4, 6, 3).double()
    plain(x)
    compiled = apir.compile(copy.deepcopy(plain), apir.Mesh(pp=2), microbatches=2)
    for model in (plain, compiled):
        model(x)[0].backward()
    torch.testing.assert_close(apir.full(compiled.first.weight.grad), plain.first.weight.grad)


@pytest.mark.parametrize("name, reduction, mesh", selection(LOSSES, 1, ["mean", "none", "sum"]))
def test_loss(name, reduction, mesh):
    loss, shape, targets = LOSSES[name]
    assert_trains_alike(functools.partial(loss, reduction=reduction), shape, mesh, targets)


@pytest.mark.parametrize("mesh", ["dp=2", "channels=4"])
@pytest.mark.parametrize("norm", [nn.BatchNorm1d(6), nn.GroupNorm(2, 6), nn.LayerNorm(8)], ids=repr)
def test_norm_with_a_narrower_input_than_its_parameters(norm, mesh):
    torch.manual_seed(0)
    plain, x = Around(copy.deepcopy(norm), SIGNAL, mesh), torch.randn(5, 6, 3)
    plain(x)
    compiled, results = apir.compile(copy.deepcopy(plain), apir.Mesh.parse(mesh)), []
    for model in (compiled, plain):
        with torch.autocast("cpu"):
            loss, normalized = model(x)
        loss.backward()
        results.append(apir.full([normalized, model.first.weight.grad, model.layer.weight.grad, *model.buffers()]))
    torch.testing.assert_close(*results, rtol=0.02, atol=0.005)
