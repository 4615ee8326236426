"""Tensors that every call assigns to attributes of modules are outputs of the program."""

import gc
import random
import warnings
import weakref

import pytest
import torch
from captured import Apply, Twins, assert_refused, rows
from processes import run_in_processes
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import assert_mesh_changes_nothing, snapshot, train

import apir
from apir.frontend.tracing import kept_tensors

pytestmark = pytest.mark.filterwarnings("error::apir.CaptureWarning")
MESHES = ["dp=2", "fsdp=2", "tp=2", "pp=2", "sp=2", "fsdp=2,tp=2,pp=2"]


@pytest.fixture(autouse=True)
def as_a_library(monkeypatch):
    monkeypatch.setattr(kept_tensors, "is_installed", lambda file: file == __file__)


class Layer(nn.Module):
    def __init__(self, keep):
        super().__init__()
        self.up, self.down, self.keep, self.kept = nn.Linear(6, 12), nn.Linear(12, 6), keep, None

    def forward(self, x):
        return x + self.down(self.keep(self, self.up(x).tanh()))


class Net(nn.Module):
    def __init__(self, keep):
        super().__init__()
        self.layers = nn.Sequential(Layer(keep), Layer(keep))
        self.double()

    def forward(self, x):
        return self.layers(x).sin().mean()

    def kept(self):
        return [layer.kept for layer in self.layers]


def activation(self, h):
    self.kept = h
    return h


def penalty(self, h):
    self.kept = {"size": h.square().mean(), "weight": self.up.weight.abs().sum(), "name": "up"}
    return h * self.kept["size"]


def detached_state(self, h):
    mean, count = self.kept or (torch.zeros_like(h[:, :1]), h.new_ones(()))
    self.kept = (mean + h.mean(1, keepdim=True)).detach(), count + 1
    return h + mean / count


def recurrence(self, h):
    self.kept = h if self.kept is None else h + self.kept.cos()
    return self.kept


def running_total(self, h):
    self.kept = h.mean() + (0 if self.kept is None else self.kept)
    return h


def numbers_in(kept):
    return [x for each in kept for x in (each.values() if type(each) is dict else each) if torch.is_tensor(x)]


def trains(keep, extra):
    def scenario(parallel):
        model, seen = parallel(Net(keep)), []

        def loss_of(model, batch):
            loss = model(batch) + extra(model.kept())
            seen.append(snapshot(model.kept() if keep is not penalty else numbers_in(model.kept())))
            return loss

        return train(model, [rows(4, 4, 6) for _ in range(3)], loss_of), seen

    return scenario


SCENARIOS = {
    "activation": trains(activation, lambda kept: kept[0].cos().sum()),
    "penalty": trains(penalty, lambda kept: sum(numbers_in(kept)) / 50),
    "state": trains(detached_state, lambda kept: 0),
}


@pytest.mark.filterwarnings("ignore:.*(micro-batch|forward passes)")
@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("name", SCENARIOS)
def test_results_are_those_of_one_device(name, mesh):
    assert_mesh_changes_nothing(SCENARIOS[name], mesh)


def on_two_ranks():
    kept_tensors.is_installed = lambda file: file == __file__
    with warnings.catch_warnings(action="error", category=apir.CaptureWarning):
        for scenario in SCENARIOS.values():
            assert_mesh_changes_nothing(scenario, "fsdp=2")


@pytest.mark.slow
def test_with_a_process_for_each_rank():
    run_in_processes(on_two_ranks, 2)


@pytest.mark.parametrize("mesh", ["dp=2", "fsdp=2,tp=2"])
def test_a_gradient_goes_back_through_the_state_of_earlier_calls(mesh):
    def scenario(parallel):
        def loss_of(model, batch):
            for layer in model.layers:
                layer.kept = None
            return sum(map(model, batch))

        return train(parallel(Net(recurrence)), [rows(3, 4, 2, 6) for _ in range(2)], loss_of)

    assert_mesh_changes_nothing(scenario, mesh)


def test_a_state_that_needs_a_gradient_and_never_gets_one():
    assert_mesh_changes_nothing(trains(running_total, lambda kept: 0), "dp=2")


def test_an_old_value_that_is_not_read_has_no_guard():
    twins = Twins(Net(activation))
    for length in (3, 3, 4, 5, 7, 6):
        x = rows(4, length, 6)
        twins.agree(lambda model, x=x: (model(x), model.kept()))
    assert twins.compilations == 2


def test_an_old_value_that_is_read_has_one():
    def forward(self, x):
        before, self.last = self.last, self.linear(x).detach()
        return self.linear(x) * (1 if before is None else before.sum() / len(before))

    twins = Twins(Apply(forward, last=None))
    for count in (4, 4, 4, 2, 4):
        twins.call(rows(count, 6))
    for model in twins:
        model.last = None
    twins.call(rows())
    with pytest.warns(apir.CaptureWarning, match="reads what it has kept"):
        for count in range(5, 17):
            twins.call(rows(count, 6))


def test_a_like_module_that_is_given_what_it_had_already():
    def keep(self, h):
        self.kept = h.detach() if self.is_first else None
        return h

    model = Net(keep)
    model.layers[0].is_first, model.layers[1].is_first = True, False
    model = apir.compile(model, apir.Mesh(dp=2))
    for _ in range(2):
        model(rows(4, 2, 6))
        assert model.layers[1].kept is None
        model.layers[1].kept = "stale"


def test_create_graph_passes_through_what_is_kept():
    def use(model):
        loss = model(x) + sum(numbers_in(model.kept()))
        return torch.autograd.grad(loss, x, create_graph=True)[0], model.kept()[0]["size"].detach()

    x, twins = rows(4, 2, 6).requires_grad_(), Twins(Net(penalty))
    with pytest.warns(apir.CaptureWarning, match="create_graph"):
        twins.agree(use)


def test_a_gradient_with_respect_to_what_is_kept_is_not_silently_short():
    model = apir.compile(Net(activation), apir.Mesh(dp=2))
    loss = model(rows(4, 2, 6))
    with pytest.raises(apir.Error, match="would miss"):
        torch.autograd.grad(loss, model.layers[0].kept)
    model.layers[0].kept.retain_grad()
    with pytest.raises(apir.Error, match="would miss"):
        loss.backward()


def test_earlier_calls_and_a_dropped_model_are_freed():
    model, references = apir.compile(Net(activation), apir.Mesh(dp=2)), []
    for _ in range(4):
        loss = model(rows(4, 2, 6))
        references.append(weakref.ref(loss.grad_fn.call))
    loss.backward()
    references.append(weakref.ref(model))
    gc.collect()
    assert [each() for each in references[:-1]] == [None] * 4
    del model, loss
    gc.collect()
    assert references[-1]() is None


def grows(self, x):
    self.last = torch.cat([self.last, self.linear(x).detach()])  # here
    return x


def keeps_once(self, x):
    if len(self.last) == 1:
        self.last = self.linear(x)  # here
    return x


def keeps_under_a_checkpoint(self, x):
    def inner(x):
        self.last = self.last + self.linear(x).sum().detach()  # here
        return x * self.w

    return checkpoint(inner, x, use_reentrant=False)


def returns_the_same_list(self, x):
    self.last = [self.linear(x).detach()]  # here
    return self.last


def reads_in_backward(self, x):
    self.last = self.linear(x).detach()[:1]  # here
    (h := self.linear(x)).register_hook(lambda gradient: gradient * self.last)
    return h


@pytest.mark.parametrize(
    ("forward", "match"),
    [
        (grows, "on every call"),
        (keeps_once, "needs a gradient"),
        (keeps_under_a_checkpoint, "on every call"),
        (returns_the_same_list, "on every call"),
        (reads_in_backward, "backward code"),
    ],
)
def test_refused(forward, match):
    assert_refused(Apply(forward, last=rows(1, 6)), match)


def counts_its_calls(self, x):
    self.last = self.last + 1
    return self.linear(x)


@pytest.mark.parametrize("forward", [counts_its_calls, lambda self, x: x if random.random() < 0 else self.linear(x)])
def test_a_checkpoint_around_the_call_repeats_what_it_does_to_python(forward):
    def use(model):
        random.seed(0)
        checkpoint(model, x, use_reentrant=False).sum().backward()
        return model.last, model.linear.weight.grad, torch.tensor(random.random())

    x = rows()
    with pytest.warns(apir.CaptureWarning, match="under torch.utils.checkpoint"):
        Twins(Apply(forward, last=rows(1, 6))).agree(use)


def test_a_state_that_only_the_next_call_detaches_runs_as_python():
    def keep(self, h):
        self.kept = h if self.kept is None else h + self.kept.detach()
        return self.kept

    with pytest.warns(apir.CaptureWarning, match="detach it"):
        assert_mesh_changes_nothing(trains(keep, lambda kept: 0), "dp=2")


def gradient_of_what_is_kept(model, loss):
    return torch.autograd.grad(loss, model.kept())


def retained_gradient(model, loss):
    model.layers[0].kept.retain_grad()
    loss.backward()
    return model.layers[0].kept.grad


@pytest.mark.parametrize("use", [gradient_of_what_is_kept, retained_gradient])
def test_what_a_script_keeps_with_a_gradient_is_that_of_its_python(use, monkeypatch):
    def scenario(parallel):
        model = parallel(Net(activation))
        return [use(model, model(rows(4, 2, 6))) for _ in range(2)]

    monkeypatch.undo()
    with pytest.warns(apir.CaptureWarning, match="needs a gradient"):
        assert_mesh_changes_nothing(scenario, "dp=2")


def test_so_is_what_a_librarys_hook_keeps_on_a_module_of_another():
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh()).double()
    model[0].register_forward_hook(lambda module, _, output: setattr(module, "kept", output))
    with pytest.warns(apir.CaptureWarning, match="needs a gradient"):
        output = apir.compile(model, apir.Mesh(dp=2))(rows(4, 6))
    (gradient,) = torch.autograd.grad(output.sum(), model[0].kept)
    torch.testing.assert_close(apir.full(gradient), apir.full(1 - output.square()))
