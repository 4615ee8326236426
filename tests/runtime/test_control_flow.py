"""`torch.cond` and `torch.while_loop`, captured. The reference is the same model with Python's `if` and `while`."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from captured import Apply, assert_refused
from models import Residual, rows, stirred
from processes import run_in_processes
from torch import nn
from training import assert_mesh_changes_nothing, assert_same, train
from watching import Watch

import apir
from apir.ir.graph import MAX_REGION_DEPTH
from apir.ir.pass_manager import Pipeline
from apir.tensor import type_of

pytestmark = pytest.mark.any_device


class Python:
    """PyTorch's own eager mode compiles each use, which is slow, and draws other numbers in backward."""

    @staticmethod
    def cond(predicate, if_true, if_false, operands=()):
        return (if_true if predicate else if_false)(*operands)

    @staticmethod
    def while_loop(condition, body, carried):
        while condition(*carried):
            carried = body(*carried)
        return carried


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x, scale)
        return x * scale

    @staticmethod
    def backward(ctx, gradient):
        x, scale = ctx.saved_tensors
        return gradient * scale * torch.tensor(0.5), (gradient * x).sum(0)


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.left, self.right, self.last = Residual(), Residual(), Residual(), nn.Linear(6, 6)
        self.scale, self.middle, self.is_python = nn.Parameter(torch.ones(6)), middle, False
        stirred(self)

    def forward(self, x, target):
        h = self.middle(self, Python if self.is_python else torch, x, self.first(x))
        h, extra = h if isinstance(h, tuple) else (h, 0)
        return F.mse_loss(self.last(h), target) + extra


def trips(x):
    """3, 0 and 1 for the batches below."""
    return (x.mean() + 1).round().clamp(min=0)


def branch(self, use, x, h):
    return use.cond(x.mean() > 1, self.left, self.right, (h,))


def loop(self, use, x, h):
    limit = trips(x)
    return use.while_loop(lambda n, h: n < limit, lambda n, h: (n + 1, self.left(h).tanh()), (torch.tensor(0), h))[1]


def closures(self, use, x, h):
    scaled = self.scale * 2
    parts = use.cond(
        x.mean() > 1,
        lambda: {"h": Scaled.apply(self.first(h), self.scale) * scaled, "loss": self.left(x).square().mean(), "n": 2},
        lambda: {"h": h, "loss": self.scale.square().sum(), "n": 2},
    )
    return parts["h"] * parts["n"], parts["loss"]


def running_total(self, use, x, h):
    def step(time, h, gain, total):
        h = self.left(h * gain + time).tanh()
        return time + 1, h, gain.sin(), total + h.square().mean()

    start = x.new_zeros(())
    time, h, _, total = use.while_loop(lambda time, *_: time < trips(x), step, (start, x, self.scale, start))
    return h, total / (time + 1)


def nested(self, use, x, h):
    def step(n, h):
        return n + 1, use.cond(n % 2 == 0, self.left, lambda h: self.right(h).sin(), (h,))

    def repeat(h):
        return use.while_loop(lambda n, h: n < trips(x), step, (torch.tensor(0), h))[1]

    return use.cond(x.mean() > -1, repeat, self.first, (h,))


def on_activations(self, use, x, h):
    h = use.cond(h.mean() > 0, self.left, self.right, (h,))
    return use.while_loop(lambda h: h.abs().max() > 2, lambda h: (h * self.scale.sigmoid(),), (h,))[0]


def random_numbers(self, use, x, h):
    h = use.cond(x.mean() > 1, lambda h: F.dropout(self.left(h), 0.3), self.right, (F.dropout(h, 0.2),))
    carried = torch.tensor(0), h
    h = use.while_loop(lambda n, h: n < trips(x), lambda n, h: (n + 1, F.dropout(self.left(h), 0.2)), carried)[1]
    return F.dropout(h, 0.1)


def counts_in_python(self, use, x, h):
    count, h = use.while_loop(lambda n, h: n < 2, lambda n, h: (n + 1, self.left(h) * 0.3**n), (0, h))
    return h * count


def batches():
    return [(x / 10 + shift, target) for (x, target), shift in zip(rows(5, 5, 5), (2, -2, 0))]


def trained(middle):
    def scenario(parallel):
        model, data = Net(middle), batches()
        model.is_python = "forward" not in vars(parallel(model))
        # The weights of a branch that is not taken get zeros, where Python's `if` gives None.
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        optimizer.zero_grad = lambda: model.zero_grad(set_to_none=False)
        return train(model, data, optimizer=optimizer), torch.rand(1)

    return scenario


CASES = [
    (branch, "tp=2", {"check": True}),
    (branch, "fsdp=2,pp=2", {"microbatches": 2, "recompute": "full"}),
    (loop, "fsdp=3", {"zero_stage": 2}),
    (loop, "tp=2,pp=2", {"microbatches": 2, "schedule": "zbv"}),
    (closures, "dp=2,pp=2", {"microbatches": 2}),
    (running_total, "pp=2", {"microbatches": 2, "check": True}),
    (nested, "fsdp=2", {"microbatches": 3}),
    (on_activations, "dp=6", {}),
    (random_numbers, "dp=2,pp=2", {"rng": "exact", "microbatches": 2}),
    (counts_in_python, "tp=2", {}),
]


@pytest.mark.parametrize(("middle", "mesh", "options"), CASES)
def test_results_are_those_of_python(middle, mesh, options):
    assert_mesh_changes_nothing(trained(middle), mesh, **options)


def test_gradients_are_those_of_pytorchs_own_cond():
    def scenario(parallel):
        model = parallel(Net(branch))
        return train(model, batches()[:2])

    assert_mesh_changes_nothing(scenario, "fsdp=2")


def test_a_batch_that_keeps_changing_gets_symbols():
    def scenario(parallel):
        model = parallel(Net(loop))
        model.is_python = "forward" not in vars(model)
        return train(model, [(x / 10 + 2, target) for x, target in rows(4, 5, 6, 9)])

    watch = Watch()
    assert_mesh_changes_nothing(scenario, "dp=2", passes=watch.after("split-pipeline"))
    assert [module.sizes is not None for module in watch.seen] == [False, True]


def test_the_text_parses_and_runs_with_collectives_and_on_ranks():
    (x, target), model = batches()[0], Net(nested)
    module = apir.capture(model, apir.Mesh(dp=2), x, target)
    assert {"control.cond", "control.while", "control.while_backward", "aten.sin"} <= {op.name for op in module.walk()}
    inputs = [*module.bound.values(), x, target]
    expected, module.options["microbatches"] = module.run(*inputs), 2
    for each in apir.default_passes():
        Pipeline([each]).run(module)
        if each.name in ("insert-collectives", "lower-to-ranks"):
            parsed = apir.parse(str(module))
            assert str(parsed) == str(module)
            assert_same(parsed.run(*inputs), expected)


def test_a_branch_is_split_and_gathers_its_own_weights():
    model = apir.compile(Net(branch), apir.Mesh(fsdp=2, tp=2))
    model(*batches()[0]).backward()
    layouts = [str(type_of(each.up.weight)) for each in (model.first, model.left, model.right)]
    assert len(set(layouts)) == 1 and "11@" in layouts[0]
    explanation = apir.explain(model)
    for collective in (r"all_reduce +tp +forward", r"all_gather \(weights\) +fsdp +forward"):
        assert re.search(rf"{collective}.*\(right", str(explanation))


def test_a_stage_that_begins_in_a_branch_takes_all_of_it():
    model = apir.compile(Net(branch), apir.Mesh(pp=2), stages=["right"])
    model(*batches()[0])
    assert [type_of(each.up.weight).stages for each in (model.first, model.left, model.right)] == [(0,), (1,), (1,)]


def test_a_predicate_from_activations_needs_one_microbatch():
    with pytest.raises(apir.Error, match=r"microbatches=2 would change results.*test_control_flow.py"):
        apir.compile(Net(on_activations), apir.Mesh(dp=2), microbatches=2)(*batches()[0])


def test_each_trip_draws_its_own_numbers_and_backward_sees_them():
    def forward(self, x):
        def step(n, first, last):
            return n + 1, last, F.dropout(x * self.w)

        return torch.while_loop(lambda n, *_: n < 2, step, (torch.tensor(0), x, x))[1:]

    model = apir.compile(Apply(forward), apir.Mesh(dp=2))
    first, last = apir.full(model(torch.ones(16, 6, dtype=torch.float64)))
    (first + 3 * last).sum().backward()
    assert not torch.equal(first, last)
    assert_same(model.w.grad, ((first + 3 * last) / model.w).sum(0).detach())


def test_a_result_may_be_overwritten_though_backward_needs_what_the_region_computed():
    model = Apply(lambda self, x: torch.cond(x.sum() > -99, lambda: (x * self.w).tanh(), x.clone))
    y = apir.compile(model, apir.Mesh())(x := rows(4)[0][0])
    y.detach().mul_(2)
    y.sum().backward()
    assert_same(model.w.grad, torch.autograd.grad((x * model.w).tanh().sum(), model.w)[0])


def keeps(self, x):
    return torch.cond(x.sum() > 0, lambda: self.seen.append(1) or x * 2, lambda: x * 3)  # here


def counts(self, x):
    seen = []
    return torch.cond(x.sum() > 0, lambda: seen.append(1) or x * 2, lambda: x * 3) * len(seen)  # here


def writes(self, x):
    return torch.cond(x.sum() > 0, lambda: x + self.total.add_(1), lambda: x * 3)  # here


def narrows(self, x):
    return torch.cond(x.sum() > 0, lambda: self.linear(x)[:2], lambda: x * 3)  # here


def stops_early(self, x):
    def goes_on(n, h):
        return (h.sum() > 0) & (n < 3)

    return torch.while_loop(goes_on, lambda n, h: (n + 1, h * self.w - 0.5**n), (0, x))[1]  # here


def deep(self, x, depth=MAX_REGION_DEPTH + 1):
    return torch.cond(x.sum() > 0, lambda: deep(self, x, depth - 1), x.sin) if depth else x * self.w  # here


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (keeps, "changes a list"),
        (counts, "changes a list"),
        (writes, "writes to a tensor from outside"),
        (narrows, "differ in the shapes"),
        (stops_early, "carries a Python number"),
        (deep, "nested more than 8"),
    ],
)
def test_what_a_region_cannot_hold_runs_op_by_op(function, cause, monkeypatch):
    model, x = Apply(function, seen=[]), rows(4)[0][0].abs()
    assert_refused(model, cause)
    twin = copy.deepcopy(model)
    with torch.no_grad(), pytest.warns(apir.CaptureWarning, match=cause):
        actual = apir.compile(model, apir.Mesh(dp=2))(x)
    monkeypatch.setattr(torch, "cond", Python.cond)
    monkeypatch.setattr(torch, "while_loop", Python.while_loop)
    assert_same((actual, model.total, model.seen), (twin(x), twin.total, twin.seen))


@pytest.mark.filterwarnings("ignore::apir.CaptureWarning")
@pytest.mark.parametrize("is_captured", [True, False])
def test_a_loop_returns_its_containers_after_any_number_of_trips(is_captured):
    def forward(self, x, limit):
        def step(n, state):
            return n + 1, {"h": state["h"] * self.w}

        return torch.while_loop(
            lambda n, _: n < limit, step, (torch.tensor(0), {"h": x if is_captured else x[x * self.w > -99]})
        )

    model, x = apir.compile(Apply(forward), apir.Mesh(dp=2)), rows(4)[0][0][0]
    for count in (0, 2):
        assert_same(model(x, torch.tensor(count)), (torch.tensor(count), {"h": x * model.w**count}))


@torch.library.custom_op("test_control_flow::own_rank", mutates_args=())
def own_rank(like: torch.Tensor) -> torch.Tensor:
    return torch.full_like(like, torch.distributed.get_rank())


own_rank.register_fake(torch.empty_like)


def on_real_ranks():
    assert_mesh_changes_nothing(trained(nested), "fsdp=2")
    # A predicate that differs between replicas, as rounding can make it.
    torch.manual_seed(0)
    model = Apply(lambda self, x: torch.cond(own_rank(self.total)[0] > 0, lambda: x.mean(), lambda: x.sum(0).max()))
    apir.compile(model, apir.Mesh(dp=2))
    assert_same(model(x := rows(4)[0][0]), x.mean())


def test_real_ranks_take_the_same_way():
    run_in_processes(on_real_ranks, 2)
