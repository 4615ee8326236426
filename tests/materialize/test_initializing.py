import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy
import pytest
import torch
from meta_models import assert_equal, compiled, on_meta, tensors_of
from models import Transformer, sentences
from torch import nn
from training import assert_same, train

import apir
from apir.tensor.shards import BaseShards


class Habits(nn.Module):
    """The ways in which people write initializers."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(6, 11), nn.Linear(11, 6), nn.BatchNorm1d(6)
        self.more, self.less = nn.Linear(6, 11), nn.Linear(11, 6)
        self.scale = nn.Parameter(torch.empty(6))
        self.register_buffer("mask", torch.empty(6, dtype=torch.bool), persistent=False)
        self.register_buffer("constant", torch.arange(6, device="cpu"))

    def reset_parameters(self):
        nn.init.trunc_normal_(self.up.weight, std=1, a=-0.5, b=0.5)
        self.up.weight[3].normal_()
        self.up.bias.data = torch.from_numpy(numpy.random.rand(11)).float() + random.random()
        self.down.weight.data.mul_(self.constant[2])
        self.more.weight.copy_(self.up.weight)
        self.less.weight = nn.Parameter(torch.randn(6, 11))
        self.scale.data.fill_(2)
        self.mask = torch.arange(6) < 4

    def forward(self, x):
        x = self.norm(self.down(self.up(x).tanh())) * self.scale * self.mask + self.constant
        return self.less(self.more(x).tanh()).square().mean()


def generator_states():
    return torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()


@pytest.mark.parametrize("mesh", ["dp=1", "fsdp=3,tp=2", "tp=4,pp=2"])
def test_any_mesh_trains_like_the_plain_model(mesh):
    expected, batches = apir.initialize(Transformer(), seed=3), sentences((4, 5), (4, 5))
    model = apir.initialize(compiled(mesh), seed=3)
    assert_same(train(model, batches), train(expected, batches))
    assert model.head.weight is model.embed.weight
    assert isinstance(model.layers[0].up.weight, apir.ShardedTensor) == ("tp" in mesh)
    assert_equal(apir.initialize(model, seed=4), apir.initialize(expected, seed=4))


@pytest.mark.filterwarnings("ignore:.*one micro-batch")
@pytest.mark.parametrize("mesh", ["fsdp=2", "tp=3,pp=2"])
def test_initializers_may_do_what_they_do_on_one_device(mesh):
    x, expected = torch.randn(4, 6), Habits().eval()
    before = generator_states()
    model = apir.initialize(compiled(mesh, Habits).eval())
    parameters = list(model.parameters())
    with torch.inference_mode(), torch.autocast("cpu"):
        model(x)
    assert_equal(model, apir.initialize(expected))
    assert generator_states() == before
    assert all(now is then for now, then in zip(model.parameters(), parameters))
    assert model.mask.tolist() == [True] * 4 + [False] * 2 and model.constant.tolist() == list(range(6))
    assert_same(train(model.train(), [(x,)]), train(expected.train(), [(x,)]), 1e-4)


def test_modules_and_seeds_have_streams_of_their_own():
    first, second = (apir.initialize(Transformer(), seed).layers for seed in (0, 1))
    weights = [layer.up.weight for layer in (*first, *second)]
    assert len({weight.sum().item() for weight in weights}) == 4
    assert all(0.9 < weight.abs().max() * 24**0.5 <= 1 for weight in weights)


def test_drawing_gathers_nothing(monkeypatch):
    monkeypatch.setattr(BaseShards, "gather", lambda *_: pytest.fail("a parameter was gathered"))
    model = apir.initialize(compiled("tp=2", lambda: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))))
    model(torch.ones(2, 4))
    assert apir.local(model[0].weight).shape == (4, 4)


def test_init_replaces_the_default():
    def init(module):
        for parameter in module.parameters(recurse=False):
            nn.init.constant_(parameter, 0.5)

    model = apir.initialize(compiled("tp=2"), init=init)
    model(*sentences((2, 3))[0])
    assert all((tensor == 0.5).all() for tensor in tensors_of(model).values())


class Unfinished(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.layer, self.token = nn.Linear(3, 3), nn.Parameter(torch.ones(3))
        self.register_buffer("table", torch.ones(3, dtype=dtype))

    def forward(self, x):
        return self.layer(x) + self.token * self.table


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64, torch.uint8, torch.bool])
def test_what_nothing_initializes_is_named_and_can_be_set_later(dtype):
    model, x = apir.initialize(compiled("dp=2", lambda: Unfinished(dtype))), torch.zeros(2, 3)
    with pytest.raises(apir.Error, match="nothing initializes token, table,"):
        model(x)
    with pytest.raises(apir.Error, match="no values for token, table,"):
        model(x)
    apir.initialize(model, init=lambda module: [t.fill_(1) for t in (*module.parameters(), *module.buffers())])
    assert apir.full(model(x)).tolist() == [[2] * 3] * 2


def test_a_part_is_not_enough():
    model = compiled("tp=2", lambda: nn.Linear(4, 4, bias=False), shard={"weight": ("tp", None)})
    apir.initialize(model, init=lambda module: module.weight[-1].zero_())
    with pytest.raises(apir.Error, match="nothing initializes weight"):
        model(torch.ones(2, 4))
    assert model.weight.is_meta


def test_a_real_parameter_that_nothing_initializes_is_named_and_kept():
    with pytest.raises(apir.Error, match="nothing initializes token,"):
        apir.initialize(model := Unfinished())
    assert model.token.tolist() == model.table.tolist() == [1, 1, 1]


def test_bad_arguments_and_initializers():
    def tie(module):
        if isinstance(module, nn.Sequential):
            module[0].weight = module[1].weight

    with pytest.raises(apir.Error, match="seed must be an integer"):
        apir.initialize(on_meta(), 0.5)
    with pytest.raises(apir.Error, match="init must be a function"):
        apir.initialize(on_meta(), init="xavier")
    with pytest.raises(apir.Error, match="lazy"):
        apir.initialize(nn.LazyLinear(2))
    with pytest.raises(apir.Error, match=r"ties 0\.weight"):
        apir.initialize(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), init=tie)
    with pytest.raises(AttributeError, match="while apir was initializing 1"):
        apir.initialize(nn.Sequential(nn.Linear(2, 2), nn.Tanh()), init=lambda module: module.weight.zero_())


@pytest.mark.parametrize("mesh", ["dp=2", "tp=2"])
def test_the_draws_of_another_thread_are_left_alone(mesh):
    def init(module):
        if isinstance(module, nn.Linear):
            nn.init.trunc_normal_(module.weight)
            pool.submit(draw).result()
            module.weight.add_(torch.randn_like(module.weight))
            module.bias.copy_(torch.randn(module.bias.shape))

    def build():
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))

    def make_draws():
        return torch.rand(()).item(), numpy.random.rand(), random.random()

    drawn, model = [], compiled(mesh, build)
    with ThreadPoolExecutor(1) as pool:
        # As a plain function, it would count as a part of the initializer.
        draw = partial(lambda: drawn.append(make_draws()))
        pool.submit(draw).result()
        apir.initialize(model, init=init)(torch.ones(2, 4))
        plain = apir.initialize(build(), init=init)
    drawn.append(make_draws())
    assert len({number for numbers in drawn for number in numbers}) == 3 * 6
    assert_equal(model, plain)
    torch.manual_seed(0)
    with mock.patch("threading.active_count", lambda: 1), ThreadPoolExecutor(1) as pool:
        draw = int
        assert_equal(model, apir.initialize(build(), init=init))
