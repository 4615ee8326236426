"""A Python number that changes at every step compiles twice, and gives the results of the uncompiled model."""

import functools
import gc
import math
import threading
import types
import weakref
from dataclasses import dataclass

import numpy
import pytest
import torch
from captured import Apply, Twins, rows
from processes import run_in_processes
from torch import nn
from torch.nn import functional as F
from training import assert_mesh_changes_nothing, train
from watching import Watch

import apir

pytestmark = pytest.mark.filterwarnings("error::apir.CaptureWarning")

TEMPERATURE = 1.0
FLOATS, INTS = (0.5, 1.0, 2.25, 0.125), (0, 1, 2, 7)


class Defaults:
    temperature = 1.0


class Inherited(Defaults):
    pass


@dataclass(slots=True)
class Slotted:
    temperature: float = 1.0


def compilations(function, values, mesh=None):
    twins = Twins(Apply(function), mesh or apir.Mesh(dp=1))
    for value in values:
        x = rows()
        returned = twins.call(x, value)
        if isinstance(returned, tuple):
            assert repr(returned[1:]) == repr(twins.eager(x, value)[1:])
    return twins.compilations


def test_wherever_it_is_kept(monkeypatch):
    enclosed, bound = 1.0, functools.partial(lambda y, by: y / by, by=1.0)

    def forward(self, x, options, given):
        held = self.own, self.config.temperature, self.slotted.temperature, self.table["scales"][0], options["scale"]
        y = bound(self.linear(x)) / TEMPERATURE + given
        return y * enclosed - sum(each * (n + 1) for n, each in enumerate(held)) * Inherited.temperature

    members = {"own": 1.0, "config": types.SimpleNamespace(), "slotted": Slotted(), "table": {"scales": [1.0]}}
    twins = Twins(Apply(forward, **members))
    for enclosed in FLOATS:
        monkeypatch.setitem(globals(), "TEMPERATURE", enclosed + 1)
        monkeypatch.setattr(Defaults, "temperature", numpy.float64(enclosed + 2))
        bound.keywords["by"] = enclosed + 3
        for model in twins:
            model.own = model.config.temperature = enclosed + 4
            model.slotted.temperature, model.table["scales"][0] = enclosed + 5, enclosed + 6
        twins.call(rows(), {"scale": enclosed + 7}, given=enclosed + 8)
        assert (type(TEMPERATURE), type(twins.compiled.own), type(enclosed)) == (float, float, float)
    assert twins.compilations == 2
    # Two that have been equal so far share an argument.
    for model in twins:
        model.own = 0.3
    twins.call(rows(), {"scale": 1.0}, given=1.0)
    assert twins.compilations == 3


def every_op(y, n):
    in_place = y.clone()
    in_place *= n
    in_place += n
    in_place[0, 1:] = n
    in_place.clamp_(max=n + 1)
    positive, ids = y.detach().abs() + 0.5, torch.arange(6)
    return [
        *(y * n, n * y, y / (n + 1), n / positive, y + n, y - n, n - y, positive**n, (n + 1) ** y, y.sum() * n),
        *(y > n, n >= y, y == n, positive // (n + 1), y % (n + 1), ids * n, ids / (n + 1), ids < n, in_place),
        *(y.clamp(-n, 0.5), y.masked_fill(y > 0, n), torch.where(y > 0, n, y), torch.where(y > 0, n, 0.0)),
        # In half precision PyTorch rounds the product only outside its vector loop, so these terms must not cancel.
        *(torch.add(y.abs(), positive, alpha=n), torch.lerp(y, positive, n), torch.addcmul(y, y, positive, value=n)),
        *(torch.full((2,), n), torch.full_like(y, n), y.new_tensor([n, 2]), torch.tensor(n), y.clone().fill_(n)),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "values"), [(torch.float32, (0.3, 0.7, 1.1)), (torch.bfloat16, (0.3, 0.7, 1.1)), (torch.float64, INTS)]
)
def test_ops_keep_their_dtypes_and_roundings(dtype, values):
    twins = Twins(Apply(lambda self, x, n: every_op(x * self.w, n)).to(dtype), apir.Mesh(dp=1))
    for model in twins:
        # In half precision, the order of the sum over all these ops would show.
        model.requires_grad_(dtype.itemsize > 2)
    for value in values:
        twins.call(rows().to(dtype), value)
    assert twins.compilations == 2


def test_half_precision_does_not_round_a_factor():
    model, x = (
        apir.compile(Apply(lambda _, x, n: (x * n, x / n, x * 99 // n)), apir.Mesh(dp=1)),
        torch.randn(4, 64).bfloat16(),
    )
    for n in (0.3, 0.7313, 1.1):
        assert all(map(torch.equal, model(x, n), (x * n, x / n, x * 99 // n)))


def test_pythons_arithmetic_is_repeated_at_each_call():
    def forward(self, x, step):
        assert isinstance(step, int) and type(step / 2) is not int
        warm = min(1.0, float(step) / 4) * math.cos(step * math.pi / 9) ** 2 + numpy.exp(-step) + round(step / 3)
        return self.linear(x) * warm * 0.99**step / max(step, 1), step + 1, warm

    assert compilations(forward, [0, 1, 2, 3, 9, 40]) == 2


def test_a_branch_is_a_guard():
    def forward(self, x, temperature):
        y = self.linear(x)
        return F.gumbel_softmax(y, tau=temperature) if temperature > 0.2 else y.sin() * temperature

    assert compilations(forward, [2.0, 1.0, 0.5, 0.1, 0.0, 3.0, -1.0], apir.Mesh(dp=2)) == 3


def test_an_error_of_the_arithmetic_is_the_callers():
    model = apir.compile(Apply(lambda self, x, count: self.linear(x) * (1 / count)), apir.Mesh(dp=1))
    for count in (3, 2, 1):
        model(rows(), count)
    with pytest.raises(ZeroDivisionError):
        model(rows(), 0)


def test_an_int_as_a_size_or_an_offset():
    def forward(self, x, past):
        positions = torch.arange(past, past + x.shape[1])
        return self.linear(x) * positions * torch.linspace(0, 1, 64)[past : past + 6] + x.new_ones(past + 2).sum()

    assert compilations(forward, [2, 3, 5, 9, 30], apir.Mesh(dp=2)) == 2
    compilations(forward, [0, 1, 5], apir.Mesh(dp=2))


@pytest.mark.parametrize(
    "use",
    [
        lambda y, n: y * [2, 3, 5, 7][n],
        lambda y, n: sum([y] * (n + 1)),
        lambda y, n: y * len(f"{10**n}"),
        lambda y, n: y * {1: 4}.get(n, 2),
        lambda y, n: F.leaky_relu(y, n / 4),
        lambda y, n: y.sum(n % 2),
        lambda y, n: y * (3 if type(n) is int and int(n) > 1 else 2),
        lambda y, n: y * (n.bit_length() + numpy.array([n]).item()),
    ],
)
def test_code_that_needs_the_number_gets_a_program_for_each(use):
    assert compilations(lambda self, x, n: use(x * self.w, n), [0, 1, 2, 3, 2]) <= 4


def test_a_result_has_the_calls_own_number_in_a_size_or_as_a_key():
    sized, keyed = (apir.compile(Apply(f), apir.Mesh()) for f in (lambda _, n: torch.Size([n]), lambda _, n: {n: 1}))
    for n in (3, 5, 6):
        assert sized(n) == (n,) and [(type(key), key) for key in keyed(n)] == [(int, n)]


def test_a_program_keeps_no_batch():
    model, batches = apir.compile(Apply(lambda self, x, n: self.linear(x) * n), apir.Mesh()), []
    for n in FLOATS:
        batches.append(weakref.ref(x := rows()))
        model(x, n).sum().backward()
    del x
    gc.collect()
    assert all(batch() is None for batch in batches)


def test_a_number_that_keeps_compiling_names_the_line():
    def forward(self, x, slope):
        return F.leaky_relu(x, slope)

    model, line = apir.compile(Apply(forward), apir.Mesh(dp=1)), forward.__code__.co_firstlineno + 1
    with pytest.warns(UserWarning, match=f"keeps compiling.*test_dynamic_numbers.py:{line}"):
        for step in range(9):
            model(rows(), step / 10)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (-ctx.weight * TEMPERATURE), None


def test_backward_has_what_forward_handed_it_and_looks_the_rest_up(monkeypatch):
    twins = Twins(Apply(lambda self, x: Reversed.apply(self.linear(x), self.weight), weight=1.0))

    def step(model, weight, before, after):
        model.weight, globals()["TEMPERATURE"] = weight, before
        y = model(x)
        model.weight, globals()["TEMPERATURE"] = (weight, before) if after is None else (9.0, after)
        return y

    x = rows()
    monkeypatch.setitem(globals(), "TEMPERATURE", 1.0)
    for weight in FLOATS:
        twins.agree(functools.partial(step, weight=weight, before=weight + 1, after=None))
    assert twins.compilations == 2
    for weight in FLOATS:
        twins.agree(functools.partial(step, weight=weight, before=weight + 1, after=5.0))


def test_a_second_derivative_and_regions():
    def forward(self, x, n):
        return torch.cond(x.sum() > 0, lambda y: (y * n).sin(), lambda y: y / n, (self.linear(x),))

    assert compilations(forward, FLOATS) == 2
    twins, x = Twins(Apply(lambda self, x, n: (self.linear(x) / n).sin().sum())), rows()
    for n in FLOATS:
        twins.call(x, n)
    with pytest.warns(apir.CaptureWarning, match="create_graph"):
        twins.agree(lambda model: torch.autograd.grad(model(x, 0.7), model.linear.weight, create_graph=True))


def test_other_threads_compute_with_the_number_during_a_trace(monkeypatch):
    model, seen = apir.compile(Apply(lambda self, x: x * self.step, step=0), apir.Mesh(dp=1)), []

    def look():
        seen.append((model.step + 1, (torch.ones(()) * model.step).item(), len(torch.arange(model.step))))

    def beside_a_thread(*args):
        (thread := threading.Thread(target=look)).start()
        thread.join()
        return original(*args)

    original = apir.frontend.tracing.trace.Trace._forward
    monkeypatch.setattr(apir.frontend.tracing.trace.Trace, "_forward", beside_a_thread)
    for model.step in (2, 3, 4):
        assert model(torch.ones(4)).tolist() == [model.step] * 4
    assert repr(seen) == repr([(3, 2.0, 2), (4, 3.0, 3), (4, 3.0, 3)])


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 5)).double()

    def forward(self, x, labels, temperature, items):
        logits = self.layers(x * temperature) / temperature
        return F.cross_entropy(logits, labels, reduction="sum") / items


def compiles_twice(mesh, **options):
    def scenario(parallel):
        sizes = zip((8, 9, 11, 10), FLOATS, (5, 1, 7, 30))
        return train(parallel(Tempered()), [(rows(n, 6), torch.randint(5, (n,)), *rest) for n, *rest in sizes])

    watch = Watch()
    assert_mesh_changes_nothing(scenario, mesh, passes=watch.before("plan-axes"), **options)
    assert len(watch.seen) == 2


@pytest.mark.slow
@pytest.mark.any_device
def test_with_dynamic_shapes_on_a_mixed_mesh_and_checked():
    compiles_twice("fsdp=2,tp=2,pp=2", microbatches=2, check=True)


def in_processes():
    compiles_twice("pp=2", microbatches=2)
    mesh = apir.Mesh(dp=2)
    model, x = apir.compile(Apply(lambda self, x, scale, unused: self.linear(x) * scale), mesh), rows()
    rank = torch.distributed.get_rank()
    for step in range(3):
        model(x, 1.0, step * rank)
    for step in range(3):
        model(x, step / 2, 0)
    with pytest.raises(apir.Error, match=r"2\.5"):
        model(x, 2.5 + rank, 0)


@pytest.mark.slow
def test_ranks_must_agree_on_the_numbers_that_are_used():
    run_in_processes(in_processes, 2)
