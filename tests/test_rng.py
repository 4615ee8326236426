"""Code that seeds and rewinds the global generators neither takes nor repeats another thread's numbers."""

import contextlib
import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from random import random as held_function
from unittest import mock

import numpy
import pytest
import torch
import torch.nn.functional as F
from processes import run_in_processes
from torch import nn

import apir
from apir.rng import fork_rng, preserved

MESH = apir.Mesh(dp=2)
X = torch.linspace(-1, 1, 16).view(4, 4)


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed)


def draw():
    return [torch.rand(()).item(), random.gauss(), numpy.random.normal()]


@contextlib.contextmanager
def other_thread(seed=0):
    """It gives a function that lets the thread draw. Its numbers must be those that it gets alone."""
    drawn = []
    with ThreadPoolExecutor(1) as pool:
        pool.submit(seed_all, seed).result()
        yield lambda: drawn.append(pool.submit(draw).result())
        assert drawn
        drawn.append(pool.submit(draw).result())
    seed_all(seed)
    assert drawn == [draw() for _ in drawn]
    assert random.random is held_function


def alone():
    return mock.patch("threading.active_count", lambda: 1)


class Samples(torch.utils.data.Dataset):
    def __init__(self, meanwhile):
        self.meanwhile = meanwhile

    def __len__(self):
        return 4

    def __getitem__(self, index):
        first = draw()
        self.meanwhile()
        torch.manual_seed(random.getrandbits(32))
        with pytest.raises(RuntimeError):
            F.one_hot(torch.tensor(3), 2)
        return torch.tensor([*first, *draw(), held_function(), F.dropout(X).sum()])


def test_loading_samples():
    def load(meanwhile):
        return [apir.full(each).tolist() for each in apir.dataloader(Samples(meanwhile), MESH, 2, shuffle=True, seed=1)]

    with alone():
        expected = load(lambda: None)
    with other_thread() as meanwhile:
        assert load(meanwhile) == expected


def test_initializers_that_use_every_generator():
    def initialized(meanwhile):
        def init(module):
            meanwhile()
            module.weight.copy_(torch.tensor([draw()]))

        return apir.initialize(layer, init=init).weight.tolist()

    layer = nn.Linear(3, 1, bias=False)
    with alone():
        expected = initialized(lambda: None)
    with other_thread() as meanwhile:
        assert initialized(meanwhile) == expected


def test_two_threads_borrow_at_once():
    def seeded(seed, meanwhile):
        with fork_rng():
            seed_all(seed)
            return draw(), meanwhile(), draw()

    with alone():
        expected = seeded(1, lambda: seeded(2, lambda: None))
    with ThreadPoolExecutor(1) as pool, other_thread() as meanwhile:
        assert seeded(1, lambda: pool.submit(seeded, 2, meanwhile).result()) == expected


class Noisy(apir.Trial):
    meanwhile = None

    def __init__(self, context):
        self.context, self.model = context, context.wrap_model(nn.Sequential(nn.Linear(4, 4), nn.Dropout()))
        self.optimizer = context.wrap_optimizer(torch.optim.SGD(self.model.parameters()))

    def train_batch(self, batch, epoch_idx, batch_idx):
        Noisy.meanwhile()
        self.context.backward(self.model(batch + sum(draw())).sum())
        self.context.step_optimizer(self.optimizer)


@pytest.mark.parametrize("method", ["prepare", "cost", "tune"])
def test_dry_runs_and_trials(method):
    engine = apir.Engine.from_trial(Noisy, mesh=MESH)
    options = {"batch_size": 4, "search": {"micro_batch_size": [2]}, "steps": 1, "quiet": True}
    with other_thread() as meanwhile, mock.patch.object(Noisy, "meanwhile", meanwhile):
        getattr(engine, method)(X, **(options if method == "tune" else {}))


class Drawing(nn.Linear):
    def forward(self, x):
        return super().forward(x) * self.factor()


@pytest.mark.filterwarnings("ignore:.*eager fallback")
@pytest.mark.parametrize("factor", [lambda: random.random(), lambda: numpy.random.rand()])
def test_a_draw_is_not_frozen_by_a_dry_run(factor):
    model = Drawing(4, 4)
    model.factor = factor
    apir.compile(model, MESH)
    with other_thread() as meanwhile, fork_rng():
        meanwhile()
        assert len({model(X).sum().item() for _ in range(3)}) == 3


def test_what_is_compiled_meanwhile_serves_afterwards():
    model = apir.compile(nn.Sequential(nn.Linear(4, 4), nn.Dropout()), MESH)
    with other_thread() as meanwhile, fork_rng():
        meanwhile()
        model(X)
    program = model.forward.last.program
    model(X)
    assert model.forward.last.program is program


def call_fallback():
    warnings.simplefilter("ignore")
    mesh, model = apir.Mesh(dp=2), Drawing(4, 4)
    apir.compile(model, mesh)
    model.factor = lambda: sum(draw())
    model(X)
    seed_all(0)
    expected = F.linear(X, model.weight, model.bias) * sum(draw())
    seed_all(0)
    with other_thread(1) if mesh.rank else contextlib.nullcontext(lambda: None) as meanwhile:
        model.factor = lambda: meanwhile() or sum(draw())
        torch.testing.assert_close(apir.full(model(X)), expected)


def test_a_rank_that_was_seeded_otherwise():
    run_in_processes(call_fallback, 2)


def test_every_kind_of_generator_is_rewound():
    def draw_from_each():
        return [torch.rand((), generator=own[0]).item(), *(each.random() for each in own[1:])]

    own = [torch.Generator(), random.Random(0), numpy.random.RandomState(0), numpy.random.default_rng(0)]
    own += [random, numpy.random]
    with preserved(own):
        expected = draw_from_each()
    assert draw_from_each() == expected
