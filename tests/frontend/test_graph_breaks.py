"""`apir.capture` refuses what cannot be captured: it names the user's line, and leaves no mark."""

import contextlib
import copy
import csv
import functools
import io
import itertools
import json
import logging
import queue
import random

import numpy
import pytest
import torch
from captured import MESH, Apply, Twins, assert_refused, line_of, rows
from torch import nn
from torch.nn.attention.bias import causal_lower_right

import apir

CALLS = 0
SEEN = []
REMEMBER = SEEN.append


def branches(self, x):
    h = self.linear(x)
    if h.sum().item() > 0:  # here
        h = -h
    return h


def hides_a_branch(self, x):
    with contextlib.suppress(Exception):
        x = x * x.max().item()  # here
    return x


def keeps_an_activation(self, x):
    h = self.linear(x)
    self.last = h  # here
    return h * 2


def counts(self, x):
    self.calls = getattr(self, "calls", 0) + 1  # here
    return x


def counts_in_a_global(self, x):
    global CALLS
    CALLS += 1  # here
    return x


def counts_in_the_class(self, x):
    Apply.calls = getattr(Apply, "calls", 0) + 1  # here
    return x


def grows_a_buffer(self, x):
    self.total = torch.cat([self.total, x[0]])  # here
    return x


def keeps_a_graph_in_a_buffer(self, x):
    self.total = self.total + self.w  # here
    return x


def keeps_a_graph_in_a_view_of_a_buffer(self, x):
    self.total[:2].add_(self.w[:2])  # here
    return x


def assigns_data(self, x):
    self.w.data = self.w * 2  # here
    return x


def keeps_a_gradient(self, x):
    h = self.linear(x)
    h.register_hook(lambda gradient: SEEN.append(gradient))  # here
    return h


CASES = [
    (branches, "reads a tensor's value"),
    (hides_a_branch, "reads a tensor's value"),
    (lambda self, x: x.tolist(), "reads a tensor's value"),
    (lambda self, x: x.numpy(), "reads a tensor's value"),
    (lambda self, x: f"{x.sum():.2f}", "reads a tensor's value"),
    (lambda self, x: f"{x.sum()}", "reads a tensor's value"),
    (lambda self, x: torch.tensor([x[0, :1], x[1, :1]]), "reads a tensor's value"),
    (lambda self, x: x * torch.tensor(0.0).uniform_().item(), "reads a tensor's value"),
    (lambda self, x: x[: self.w.argmax()], "reads a tensor's value"),
    (lambda self, x: x * self.total.add_(1)[0].item(), "changes that tensor on every call"),
    (lambda self, x: x[x * self.w > 0], "depends on the data"),
    (lambda self, x: x.to_sparse(), "sparse|depends on the data"),
    (keeps_an_activation, "'last' of a Apply"),
    (counts, "'calls' of a Apply on every call"),
    (counts_in_a_global, "global variable 'CALLS'"),
    (counts_in_the_class, "'calls' of the class Apply"),
    (lambda self, x: SEEN.append(x), "changes a list"),
    (lambda self, x: REMEMBER(1), "changes a list"),
    (grows_a_buffer, "'total'"),
    (keeps_a_graph_in_a_buffer, "detach it"),
    (keeps_a_graph_in_a_view_of_a_buffer, "detach"),
    (lambda self, x: setattr(self.w, "calls", 1), "'calls' of a tensor"),
    (lambda self, x: self.linear.float(), "to another parameter"),
    (lambda self, x: str(x), "reads a tensor's value"),
    (lambda self, x: copy.deepcopy([x, x[0]]), "deepcopy"),
    (lambda self, x: copy.deepcopy(self.linear(x)), "deepcopy"),
    (assigns_data, r"\.data"),
    (keeps_a_gradient, "in backward"),
    (lambda self, x: self.w.grad, r"\.grad"),
    (lambda self, x: self.linear(x).retain_grad(), "retain_grad"),
    (lambda self, x: self.linear(x).sum().backward(), "backward"),
    (lambda self, x: self.w.requires_grad_(False), "requires a gradient"),
    (lambda self, x: self.w.register_hook(abs), "hook"),
    (lambda self, x: x.unsqueeze_(0), "changes the shape"),
    (lambda self, x: x * random.random(), "Python's random"),
    (lambda self, x: x if random.uniform(0, 1) < 0.1 else -x, "Python's random"),
    (lambda self, x: (x, random.random()), "Python's random"),
    (lambda self, x: torch.full((2,), random.random()), "Python's random"),
    (lambda self, x: x * numpy.random.rand(), "NumPy's random"),
    (lambda self, x: x * numpy.random.default_rng().random(), "operating system"),
    (lambda self, x: x * random.Random().random(), "operating system"),
    (lambda self, x: torch.manual_seed(1), "seeds"),
    (lambda self, x: torch.rand(2, generator=torch.Generator()), "generator of its own"),
]


@pytest.mark.parametrize(("forward", "match"), CASES)
def test_refused(forward, match):
    states = random.getstate(), numpy.random.get_state()[1].tolist(), numpy.random.get_state()[2]
    assert_refused(Apply(forward), match)
    assert states == (random.getstate(), numpy.random.get_state()[1].tolist(), numpy.random.get_state()[2])
    assert CALLS == 0 and SEEN == [] and not hasattr(Apply, "calls")


@pytest.mark.parametrize("make", [random.Random, numpy.random.RandomState, numpy.random.default_rng])
def test_a_generator_that_the_model_holds(make):
    model = Apply(lambda self, x: x * self.source.random(), source=make(1))
    assert_refused(model, "random numbers")
    assert model.source.random() == make(1).random()


@pytest.mark.parametrize("make", [itertools.count, lambda: itertools.cycle([0, 1]), lambda: (n for n in range(9))])
def test_an_iterator_that_the_model_holds(make):
    model = Apply(lambda self, x: x * next(self.source), source=make())
    assert_refused(model, "advances an iterator")
    assert next(model.source) == 0
    apir.capture(Apply(lambda self, x: x * next(self.parameters()), source=make()), MESH, rows())


@pytest.mark.filterwarnings("error::apir.CaptureWarning")
def test_a_python_draw_that_decides_nothing_only_advances_the_generator():
    def forward(self, x):
        x = x if random.uniform(0, 1) < self.chance else self.linear(x)
        self.last = x.detach()
        return x * self.w if random.random() < 1 else x

    def use(model):
        random.seed(0)
        return model(x), torch.tensor(random.random())

    twins, x = Twins(Apply(forward, chance=0.0)), rows()
    for _ in range(2):
        twins.agree(use)
    assert twins.compilations == 1
    twins.eager.chance = twins.compiled.chance = 0.9
    with pytest.warns(apir.CaptureWarning, match="Python's random"):
        twins.agree(use)


@pytest.mark.filterwarnings("error::apir.CaptureWarning")
def test_a_deep_copy_is_a_clone():
    def forward(self, x):
        first, again, total, empty = copy.deepcopy([x, x, self.total, torch.tensor([])])
        first.add_(total.mul_(2))
        return self.linear(x) * again, empty

    twins = Twins(Apply(forward))
    for _ in range(2):
        twins.call(rows())


def test_a_hook_that_collects_activations():
    seen = []

    def hook(module, inputs, output):
        seen.append(output.detach())  # here

    model = Apply(lambda self, x: self.linear(x))
    model.linear.register_forward_hook(hook)
    assert_refused(model, "changes a list", at=hook)
    assert seen == []


def test_a_collective_of_the_models_own():
    collectives = torch.ops._c10d_functional
    assert_refused(Apply(lambda self, x: collectives.all_reduce(x, "sum", "0")), "torch.distributed")


def test_custom_ops_that_write_or_return_nothing():
    @torch.library.custom_op("frontend_test::double", mutates_args=["x"])
    def double(x: torch.Tensor) -> None:
        x.mul_(2)

    @torch.library.custom_op("frontend_test::log", mutates_args=())
    def log(x: torch.Tensor) -> None:
        SEEN.append(x)

    log.register_fake(lambda x: None)
    assert_refused(Apply(lambda self, x: double(x)), "writes to its operands")
    assert_refused(Apply(lambda self, x: log(x)), "only for its side effect")


def test_a_hook_on_an_input():
    assert_refused(Apply(lambda self, x: x.register_hook(abs)), "hook", rows().requires_grad_())


def test_changing_an_argument():
    seen = {"x"}
    assert_refused(Apply(lambda self, x, seen: seen.add("y") or x * 2), "that was passed to it", rows(), seen)
    assert seen == {"x"}
    twins = Twins(Apply(lambda self, batch: self.linear(batch.pop("x"))))
    twins.call({"x": rows(), "y": rows()})
    assert twins.compilations == 1


def test_a_compiled_model_works_after_a_graph_break_and_after_its_own_error():
    twins = Twins(Apply(lambda self, x, bad=False: branches(self, x) if bad else self.linear(x)))
    with pytest.warns(apir.CaptureWarning, match=f"test_graph_breaks.py:{line_of(branches)}"):
        twins.call(rows(), bad=True)
    with pytest.raises(RuntimeError):
        twins.compiled(rows(4, 5))
    twins.call(rows())


def test_what_the_first_call_sets_is_kept():
    def forward(self, x):
        if self.center is None:
            self.center = x.mean(0)
        self.width = x.shape[1]
        return self.linear(x - self.center)

    twins = Twins(Apply(forward, center=None))
    for _ in range(3):
        twins.call(rows())
    torch.testing.assert_close(apir.full(twins.compiled.center), twins.eager.center)
    assert twins.compiled.width == 6 and twins.compilations == 2


def test_a_cached_function_keeps_no_stand_in():
    table = functools.cache(lambda size: torch.arange(size))
    twins = Twins(Apply(lambda self, x: self.linear(x) * table(6)))
    twins.compiled(rows())
    assert table(6).tolist() == list(range(6))
    twins.call(rows())


def test_output_is_a_graph_break_before_it_happens(capsys):
    file, waiting = io.StringIO(), queue.Queue()
    assert_refused(Apply(lambda self, x: print(x.shape)), "prints")
    assert_refused(Apply(lambda self, x: json.dump(1, file)), "writes to a file")
    assert_refused(Apply(lambda self, x: csv.writer(file).writerow([1])), "writes to a file")
    assert_refused(Apply(lambda self, x: torch.save(x, file)), "writes to a file")
    assert_refused(Apply(lambda self, x: waiting.put(1)), "queue")
    assert capsys.readouterr().out == file.getvalue() == "" and waiting.empty()


def test_logging_is_a_graph_break_before_it_happens(caplog):
    assert_refused(Apply(lambda self, x: logging.getLogger("model").warning("each time")), "it logs")
    assert not caplog.text


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result * 2 if function is torch.tanh else result


@pytest.mark.parametrize(
    ("model", "x", "match"),
    [
        (nn.Tanh(), torch.eye(2).to_sparse(), "'input' is sparse"),
        (nn.Tanh(), torch.eye(2).as_subclass(Doubling), "'input' is a Doubling"),
        (nn.LazyLinear(2), torch.eye(2), "lazy module"),
        (Apply(lambda self, x: (row for row in x)), torch.eye(2), "returns or keeps a generator"),
        (Apply(lambda self, x: lambda: x), torch.eye(2), "returns or keeps a function"),
    ],
)
def test_unsupported_values(model, x, match):
    with pytest.raises(apir.Error, match=match):
        apir.capture(model, MESH, x)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("script", [torch.jit.script, lambda layer: torch.jit.trace(layer, torch.eye(2))])
def test_a_torchscript_submodule_is_refused(script):
    with pytest.raises(apir.Error, match="TorchScript"):
        apir.capture(nn.Sequential(script(nn.Linear(2, 2))), MESH, torch.eye(2))


@pytest.mark.filterwarnings("ignore:where received a uint8")
def test_what_only_fake_tensors_refuse_is_a_graph_break():
    assert_refused(Apply(lambda self, x: torch.where((x > 0).byte(), x, 0)), "without data")
    with pytest.raises(apir.Error, match="without data"):
        apir.capture(Apply(lambda self, x: causal_lower_right(4, 6)), MESH, rows())
    with pytest.raises(RuntimeError, match="same reduction dim"):
        apir.capture(Apply(lambda self, x: x @ x), MESH, rows())
