"""A split by counts that depend on weights, a loop over the chunks, and `torch.cat`."""

import json
from decimal import Decimal
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from captured import Apply, Twins, rows
from torch import nn

import apir

pytestmark = pytest.mark.filterwarnings("error::apir.CaptureWarning")


def model_of(expert, counts=lambda ids: torch.bincount(ids, minlength=3), join=torch.cat):
    def forward(self, x):
        ids = self.linear(x)[:, :3].argmax(1)
        chunks = x[ids.argsort(stable=True)].mul(self.w).split(counts(ids).tolist())
        return join([expert(self, number, chunk) for number, chunk in enumerate(chunks)])

    layers = nn.ModuleList(nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 6)) for _ in range(3))
    return Apply(forward, stack=nn.Parameter(torch.randn(3, 6, 6)), layers=layers)


def gated(self, number, x):
    gate, value = F.linear(x, self.stack[number], self.w).chunk(2, -1)
    return F.silu(gate) * value.to(x.dtype) + x[:, 3:] / 2


def hooked_weight(self, number, x):
    (weight := self.stack[number]).register_hook(lambda gradient: gradient * number)
    return x @ weight


@pytest.mark.parametrize(
    "expert",
    [
        gated,
        hooked_weight,
        lambda self, number, x: self.layers[number](x),
        lambda self, number, x: x @ self.stack[number].T * self.stack[number, 0],
        lambda self, number, x: self.linear(x).mm(self.stack[2 - number]),
        lambda self, number, x: x @ self.stack[number].detach(),
        lambda self, number, x: x,
    ],
)
def test_captured(expert):
    twins = Twins(model_of(expert))
    for count in (8, 8, 2, 10, 12):
        twins.call(rows(count, 6))
    assert twins.compilations <= 3


def test_under_autocast():
    twins = Twins(model_of(lambda self, number, x: self.layers[number](x)).float())
    x = torch.randn(8, 6)
    with torch.autocast("cpu", torch.bfloat16):
        expected, actual = (model(x) for model in twins)
    torch.testing.assert_close(apir.full(actual), expected, atol=0.02, rtol=0.02)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def without_gradient(self, number, x):
    with torch.no_grad():
        return x * self.w


def changes_its_weight(change, self, number, x):
    result = x + (weight := self.w.clone())
    change(weight)
    return result


def changes_its_statistics(self, number, x):
    result = x + self.total
    F.batch_norm(self.stack[number], self.total, torch.ones_like(self.total), training=True)
    return result


@pytest.mark.parametrize(
    "expert",
    [
        lambda self, number, x: x * len(x),
        lambda self, number, x: x * x.shape[0],
        lambda self, number, x: x - x.sum(0),
        lambda self, number, x: x[:5],
        lambda self, number, x: x * number,
        lambda self, number, x: x.sin() if number else x.cos(),
        lambda self, number, x: x * self.w[number],
        lambda self, number, x: F.dropout(x),
        lambda self, number, x: x.clone().relu_(),
        lambda self, number, x: Reversed.apply(x),
        without_gradient,
        lambda self, number, x: (x * 2).detach_() + x,
        partial(changes_its_weight, lambda weight: weight.zero_()),
        partial(changes_its_weight, lambda weight: weight.data.zero_()),
        partial(changes_its_weight, lambda weight: weight.detach_()),
        changes_its_statistics,
    ],
)
def test_any_other_use_of_a_chunk_is_a_graph_break(expert):
    with pytest.warns(apir.CaptureWarning):
        Twins(model_of(expert)).call(rows(8, 6))


@pytest.mark.parametrize("join", [lambda x: torch.cat(x[::-1]), lambda x: torch.cat(x[1:]), list])
def test_any_other_join_is_a_graph_break(join):
    with pytest.warns(apir.CaptureWarning):
        Twins(model_of(gated, join=join)).call(rows(8, 6))


@pytest.mark.parametrize(
    "use",
    [
        lambda x, counts: x * counts[0],
        lambda x, counts: x * max(counts),
        lambda x, counts: x[: counts[0]] if counts[0] else x,
        lambda x, counts: x * len(f"{counts}"),
        lambda x, counts: x * torch.tensor(counts).sum(),
        lambda x, counts: F.leaky_relu(x, counts[0]),
        lambda x, counts: torch.cat(x.split(counts[::-1])),
        lambda x, counts: (x, counts),
    ],
)
def test_any_other_use_of_a_count_is_a_graph_break(use):
    model = Apply(lambda self, x: use(self.linear(x), F.one_hot(self.linear(x).argmax(1), 6).sum(0).tolist()))
    with pytest.warns(apir.CaptureWarning, match="reads a tensor's value"):
        Twins(model).call(rows())


def accepts(convert, counts):
    try:
        convert(counts)
    except (TypeError, ValueError):
        return 1
    return 2


def scaled_in_its_own_frame(self, x):
    try:
        scale = len(str(Decimal(self.linear(x).argmax(1).tolist()[0])))
    except TypeError:
        scale = 5
    return self.linear(x) * scale


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.linear(x) * accepts(json.dumps, self.linear(x).argmax(1).tolist()),
        lambda self, x: self.linear(x) * accepts(lambda each: int.__neg__(each[0]), self.linear(x).argmax(1).tolist()),
        scaled_in_its_own_frame,
    ],
)
def test_so_is_an_error_over_a_count_that_the_model_catches(forward):
    with pytest.warns(apir.CaptureWarning):
        Twins(Apply(forward)).call(rows())


def test_a_count_is_an_int():
    def forward(self, x):
        first = self.linear(x).argmax(1).tolist()[0]
        return self.linear(x) * (isinstance(first, int) + 2 * (type(first) is int))

    Twins(Apply(forward)).call(rows())


@pytest.mark.parametrize("error", [[1, 0, 0], [-1, 0, 0], [-9, 9, 0]])
def test_counts_that_do_not_split_the_rows_raise(error):
    model = model_of(gated, lambda ids: F.one_hot(ids, 3).sum(0) + torch.tensor(error))
    with pytest.warns(apir.CaptureWarning, match="do not split"), pytest.raises(RuntimeError, match="split_with_sizes"):
        apir.compile(model, apir.Mesh(dp=2))(rows(8, 6))


def test_a_bincount_that_outgrows_its_minlength():
    twins = Twins(Apply(lambda self, x: torch.bincount((x + 0 * self.w).argmax(1).int(), minlength=3)))
    twins.call(torch.eye(6, dtype=torch.float64)[[0, 2, 2, 0]])
    with pytest.warns(apir.CaptureWarning, match="check"):
        twins.call(torch.eye(6, dtype=torch.float64)[[0, 2, 5, 0]])
