"""A change to anything that the trace depends on compiles again, and nothing else does."""

import contextvars
import functools
import os
import threading
import types
import weakref
from dataclasses import dataclass

import numpy
import pytest
import torch
from captured import MESH, Apply, Twins, rows
from torch import nn
from torch.nn import functional as F

import apir
from apir.frontend.guards.invocation import Invocation

SCALE = 2.0
TABLE = {"scales": [2.0]}
OFFSET = torch.ones(6)
VARIABLE = contextvars.ContextVar("scale", default=2.0)
LOCAL = threading.local()
SETTINGS = types.ModuleType("settings")
SETTINGS.scale = 2.0


class Defaults:
    scale = 2.0

    @classmethod
    def get(cls):
        return cls.scale


class Inherited(Defaults):
    @property
    def doubled(self):
        return 2 * self.scale


@dataclass(slots=True)
class Slotted:
    scale: float = 2.0


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * SCALE


def helper(factor=1.0):
    return SCALE * factor


def assert_follows(twins, change):
    x = rows()
    twins.call(x)
    twins.call(x)
    assert twins.compilations == 1
    change()
    twins.call(x)
    twins.call(x)
    assert twins.compilations == 2


def scaled_by(read, **members):
    return Twins(Apply(lambda self, x: self.linear(x) * read(self), **members))


ATTRIBUTES = {
    "number": (2.0, lambda m: m.held, lambda m: setattr(m, "held", 3.0)),
    "type of a number": (1, lambda m: 2 + isinstance(m.held, bool), lambda m: setattr(m, "held", True)),
    "new attribute": (None, lambda m: getattr(m, "extra", 1), lambda m: setattr(m, "extra", 3)),
    "nested config": (
        types.SimpleNamespace(loss={"weights": [2]}),
        lambda m: m.held.loss["weights"][0],
        lambda m: m.held.loss["weights"].insert(0, 3),
    ),
    "slots": (Slotted(), lambda m: m.held.scale, lambda m: setattr(m.held, "scale", 3)),
    "array": (numpy.ones(6), lambda m: torch.from_numpy(m.held), lambda m: m.held.fill(3)),
    "bytes": (bytearray([2]), lambda m: m.held[0], lambda m: m.held.insert(0, 3)),
    "partial": (functools.partial(helper, factor=2), lambda m: m.held(), lambda m: m.held.keywords.update(factor=3)),
    "of a parameter": (None, lambda m: getattr(m.w, "gain", 1), lambda m: setattr(m.w, "gain", 3)),
    "of a submodule": (nn.LeakyReLU(), lambda m: m.held(-m.w.abs()), lambda m: setattr(m.held, "negative_slope", 2)),
    "submodule": (nn.Tanh(), lambda m: m.held(m.w), lambda m: setattr(m, "held", nn.Sigmoid())),
    "training": (nn.Dropout(), lambda m: m.held(m.w), lambda m: m.held.eval()),
    "requires_grad": (None, lambda m: m.w, lambda m: m.w.requires_grad_(False)),
    "tie": (None, lambda m: m.w, lambda m: setattr(m, "w", m.linear.bias)),
    "forward hook": (None, lambda m: 1, lambda m: m.linear.register_forward_hook(lambda _, x, y: y + 1)),
    "pre-hook": (None, lambda m: 1, lambda m: m.linear.register_forward_pre_hook(lambda _, x: x[0] + 1)),
    "backward hook": (
        nn.Tanh(),
        lambda m: m.held(m.w),
        lambda m: m.held.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 3,)),
    ),
    "forward of a submodule": (None, lambda m: 1, lambda m: setattr(m.linear, "forward", lambda x: x * m.w)),
}


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_attributes(name):
    held, read, change = ATTRIBUTES[name]
    twins = scaled_by(read, held=held)
    assert_follows(twins, lambda: [change(model) for model in twins])


def through_a_variable(self):
    module = SETTINGS
    return module.scale


GLOBALS = {
    "number": (lambda m: SCALE, lambda patch: patch.setitem(globals(), "SCALE", 3.0)),
    "in a helper": (lambda m: helper(), lambda patch: patch.setitem(globals(), "SCALE", 3.0)),
    "in backward": (lambda m: Scaled.apply(m.w), lambda patch: patch.setitem(globals(), "SCALE", 3.0)),
    "function": (lambda m: helper(), lambda patch: patch.setitem(globals(), "helper", lambda: 5)),
    "default": (lambda m: helper(), lambda patch: patch.setattr(helper, "__defaults__", (5,))),
    "entry": (lambda m: TABLE["scales"][0], lambda patch: patch.setitem(TABLE, "scales", [3.0])),
    "new entry": (lambda m: TABLE.get("extra", 1), lambda patch: patch.setitem(TABLE, "extra", 3)),
    "of a module": (lambda m: SETTINGS.scale, lambda patch: patch.setattr(SETTINGS, "scale", 3)),
    "through a variable": (through_a_variable, lambda patch: patch.setattr(SETTINGS, "scale", 3)),
    "of a class": (lambda m: Inherited.get(), lambda patch: patch.setattr(Defaults, "scale", 3)),
    "in a property": (lambda m: Inherited().doubled, lambda patch: patch.setattr(Defaults, "scale", 3)),
    "of PyTorch": (lambda m: F.gelu(m.w), lambda patch: patch.setattr(F, "gelu", F.silu)),
    "forward of a class": (lambda m: m.w, lambda patch: patch.setattr(nn.Linear, "forward", lambda self, x: x)),
    "environment": (lambda m: float(os.getenv("TEST_SCALE", "2")), lambda patch: patch.setenv("TEST_SCALE", "3")),
    "thread-local": (lambda m: getattr(LOCAL, "scale", 2), lambda patch: patch.setitem(vars(LOCAL), "scale", 3)),
}


@pytest.mark.parametrize("name", GLOBALS)
def test_globals(name, monkeypatch):
    read, change = GLOBALS[name]
    assert_follows(scaled_by(read), lambda: change(monkeypatch))


def test_context_variable():
    contextvars.copy_context().run(assert_follows, scaled_by(lambda m: VARIABLE.get()), lambda: VARIABLE.set(3.0))


def test_closure_of_a_method():
    scale, sizes = 2.0, [1]

    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x) * scale * len(sizes)

    def change():
        nonlocal scale
        scale = 3.0

    assert_follows(Twins(Model(6, 6).double()), change)
    assert_follows(Twins(Model(6, 6).double()), lambda: sizes.append(1))


def test_weak_reference():
    config = Defaults()
    assert_follows(scaled_by(lambda m: m.held().scale, held=weakref.ref(config)), lambda: setattr(config, "scale", 3))


def test_an_optimizer_counts_only_if_it_is_read():
    optimizer = torch.optim.SGD([nn.Parameter(rows())], lr=0.1)
    ignores = scaled_by(lambda m: 2, optimizer=optimizer)
    ignores.call(rows())
    reads = scaled_by(lambda m: optimizer.param_groups[0]["lr"])
    assert_follows(reads, lambda: optimizer.param_groups[0].update(lr=0.5))
    ignores.call(rows())
    assert ignores.compilations == 1


def test_global_hook(request):
    def add_hook():
        handle = nn.modules.module.register_module_forward_hook(lambda module, x, y: y * 2)
        request.addfinalizer(handle.remove)

    assert_follows(scaled_by(lambda m: 1), add_hook)


def test_hooks_of_the_model_and_of_parameters_run_on_every_call():
    twins, seen = scaled_by(lambda m: m.w), []
    for model in twins:
        model.register_forward_hook(lambda _, x, y: seen.append(y.sum().item()))
        model.w.register_hook(lambda gradient: gradient * 2)
    twins.call(rows())
    twins.call(rows())
    assert seen[1::2] == pytest.approx(seen[::2]) and len(seen) == 4 and twins.compilations == 1


def test_plain_tensors_are_read_on_every_call(monkeypatch):
    twins = scaled_by(lambda m: m.plain + m.nested["in"][0] + OFFSET, plain=rows(6), nested={"in": [rows(6)]})
    twins.call(rows())
    monkeypatch.setitem(globals(), "OFFSET", torch.randn(6))
    new = rows(6)
    for model in twins:
        model.plain.mul_(2)
        model.nested["in"] = [new]
    twins.call(rows())
    OFFSET.add_(1)
    twins.call(rows())
    assert twins.compilations == 1


def test_a_global_tensor_gets_its_gradient(monkeypatch):
    twins, x, gradients = scaled_by(lambda m: OFFSET), rows(), []
    for model in (*twins, twins.compiled):
        monkeypatch.setitem(globals(), "OFFSET", torch.ones(6, requires_grad=True))
        model(x).sum().backward()
        gradients.append(OFFSET.grad)
    torch.testing.assert_close(apir.full(gradients[1:]), gradients[:1] * 2)


def test_going_back_to_an_earlier_state_reuses_its_program(monkeypatch):
    twins = scaled_by(lambda m: SCALE)
    for scale in (2.0, 3.0, 2.0, 3.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        twins.call(rows())
    assert twins.compilations == 2


def test_grad_mode():
    twins, x = scaled_by(lambda m: 1 + torch.is_grad_enabled()), rows()
    for mode in (torch.no_grad, torch.enable_grad, torch.inference_mode):
        twins.agree(lambda model, mode=mode: mode()(model)(x))


def test_arguments_and_modes_each_have_their_own_key():
    model, x = nn.Identity(), rows(4, 4)

    def key(*args, **kwargs):
        return Invocation(model, model.forward, args, kwargs).key

    leaf = x.clone().requires_grad_()
    keys = [key(each) for each in (x, x[:2], x.t(), x.float(), leaf, leaf * 1, [x], (x,), {"a": x}, {"b": x})]
    keys += [key(x, each) for each in (None, 1, 1.0, True, 0.0, -0.0, "1", [1], Slotted(1), Slotted(2), numpy.ones(1))]
    keys.append(key(input=x))
    backend = nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH)
    for mode in (torch.autocast("cpu"), torch.autocast("cpu", torch.float16), torch.device("meta"), backend):
        with mode:
            keys.append(key(x))
    assert len(set(keys)) == len(keys)
    assert key(x, float("nan"), Slotted(), lambda: 1) != key(x, float("nan"), Slotted(), lambda: 2)
    assert len({key(rows(), float("nan"), Slotted(), lambda: 1) for _ in range(2)}) == 1


def test_state_past_the_limits_is_a_graph_break(monkeypatch):
    nested = functools.reduce(lambda inner, _: [inner], range(200), rows())
    with pytest.raises(apir.Error, match="nested more than 100 deep"):
        apir.capture(Apply(lambda self, x: x, nested=nested), MESH, rows())
    with pytest.raises(apir.Error, match="nested more than 100 deep"):
        apir.capture(nn.Identity(), MESH, nested)
    monkeypatch.setattr("apir.frontend.guards.fingerprint.MAX_ITEMS", 1000)
    with pytest.raises(apir.Error, match="more than 1000 items"):
        apir.capture(Apply(lambda self, x: x, words=[str(number) for number in range(1000)]), MESH, rows())
