"""Tracing leaves the rest of the process alone."""

import collections
import contextlib
import copy
import logging
import random
import signal
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from captured import MESH, Apply, Twins, rows
from torch import nn
from torch.utils.checkpoint import checkpoint

import apir
from apir.frontend.tracing.recorder import Recorder

STATE = {"scale": 2.0, "count": 0}


@contextlib.contextmanager
def at_each_tanh(action, in_another_thread=True):
    """In the middle of each trace."""
    record = Recorder._record

    def interrupted(self, op, args, kwargs):
        if op is torch.ops.aten.tanh.default:
            done.append(pool.submit(action).result() if in_another_thread else action())
        return record(self, op, args, kwargs)

    done = []
    with ThreadPoolExecutor(1) as pool, pytest.MonkeyPatch.context() as patch:
        pool.submit(int).result()
        patch.setattr(Recorder, "_record", interrupted)
        yield done
    assert done


def test_other_threads_find_real_weights_and_an_unpatched_pytorch(capsys, caplog):
    def forward(self, x):
        self.total = self.total + x.mean(0)
        return self.normed(self.linear(x)).tanh() * (x.sum().item() if self.reads else 1)

    def look():
        runs, layer = [], nn.Linear(2, 2)
        checkpoint(lambda x: runs.append(1) or x.sin(), layer.bias, use_reentrant=False).sum().backward()
        print("printed")
        logging.getLogger("other").warning("logged")
        kinds = {type(each) for each in (*model.parameters(), *model.buffers(), model.normed.weight)}
        weight, is_random = layer.weight, random.random() != random.random()
        return kinds, len(runs), torch.backends.mkldnn.enabled, layer.double().weight is weight, is_random

    for reads in (False, True):
        with pytest.warns(FutureWarning):
            model = Apply(forward, normed=nn.utils.weight_norm(nn.Linear(6, 6)), reads=reads)
        with at_each_tanh(look) as seen, pytest.warns(apir.CaptureWarning) if reads else contextlib.nullcontext():
            apir.compile(model, apir.Mesh(tp=2))(rows())
        assert seen == [({nn.Parameter, torch.Tensor}, 2, True, True, True)] * len(seen)
        assert capsys.readouterr().out.count("printed") == caplog.messages.count("logged") == len(seen)
        caplog.clear()


def test_other_threads_keep_their_writes_and_their_draws(monkeypatch):
    def forward(self, x):
        self.width, out = x.shape[1], {}
        out["h"] = self.linear(x).tanh() * STATE["scale"] * self.run.scale
        out["h"] += 1
        return out

    def monitor():
        model.steps += 1
        model.run.log.append(1)
        model.run.should_stop = True
        STATE["count"] += 1
        return random.random(), numpy.random.rand(), model.source.random(), torch.rand(()).item()

    monkeypatch.setitem(STATE, "count", 0)
    model = Apply(forward, run=types.SimpleNamespace(log=[], scale=3), steps=0, source=random.Random(0))
    with at_each_tanh(monitor) as draws:
        apir.compile(model, MESH)(rows())
    assert model.steps == len(model.run.log) == STATE["count"] == len(draws) and model.run.should_stop
    draws.append(monitor())
    assert all(len(set(column)) == len(draws) for column in zip(*draws))
    assert model.width == 6


def test_another_thread_runs_the_same_layer_uncompiled():
    class Masked(nn.Module):
        mask = None

        def forward(self, x):
            if self.mask is None:
                self.mask, self.width = torch.arange(6) % 2, 6
            return (x * self.mask * self.width).tanh()

    model, x = apir.compile(nn.Sequential(Masked()), MESH), rows()
    with at_each_tanh(lambda: model[0](x)) as results:
        results.append(apir.full(model(x)))
    torch.testing.assert_close(results, [Masked()(x)] * len(results))
    assert Masked.mask is None and not hasattr(Masked, "width")


def test_a_list_that_both_threads_append_to():
    def forward(self, x):
        self.log.append("model")
        return self.linear(x).tanh()

    model = apir.compile(Apply(forward, log=[]), MESH)
    with at_each_tanh(lambda: model.log.append("monitor")) as done, pytest.warns(apir.CaptureWarning, match="a list"):
        model(rows())
    assert model.log == ["monitor"] * len(done) + ["model"]


def test_a_trace_of_state_that_was_changed_meanwhile_is_not_used_again():
    model, x = apir.compile(Apply(lambda self, x: x.tanh() * self.scale, scale=1), MESH), rows()
    with at_each_tanh(lambda: setattr(model, "scale", 5)):
        model(x)
    model.scale = 1
    torch.testing.assert_close(apir.full(model(x)), x.tanh())


def test_a_mark_that_pytorch_puts_on_an_argument_is_no_other_threads_change(monkeypatch):
    monkeypatch.setattr("sys._current_frames", lambda: [None] * 2)
    twins = Twins(Apply(lambda self, x: torch._dynamo.mark_static_address(x) or self.linear(x)))
    for _ in range(3):
        twins.call(rows())
    assert twins.compilations == 1


def counts_in_every_way(self, x):
    for each in self.tables:
        each["calls"] += 1
    self.table()[len(x)] = self.table().get(len(x), 0) + 1
    self.run.calls += 1
    setattr(self.run, "rows" + str(len(x)), getattr(self.run, f"rows{len(x)}", 0) + 1)
    self.run.seen += [1]
    self.array[0] += 1
    self.counter.update("a")
    return self.linear(x).tanh()


def test_the_traces_own_writes_are_found_and_undone_beside_other_threads():
    table, run = {}, types.SimpleNamespace(calls=0, seen=[])
    members = {"tables": [{"calls": 0}, {"calls": 0}], "table": lambda: table, "run": run, "array": numpy.zeros(1)}
    members["counter"] = counter = collections.Counter("a")
    model = apir.compile(Apply(counts_in_every_way, **members), MESH)
    with at_each_tanh(int), pytest.warns(apir.CaptureWarning):
        model(rows())
    assert (model.tables, table, model.array[0]) == ([{"calls": 1}] * 2, {4: 1}, 1)
    assert vars(run) == {"calls": 1, "seen": [1], "rows4": 1} and counter == {"a": 2}


@pytest.mark.filterwarnings("ignore::apir.CaptureWarning")
@pytest.mark.parametrize("is_shared", [True, False])
def test_several_threads_train_or_serve(is_shared):
    def forward(self, x):
        return self.linear(x).tanh() * (x.sum().item() if len(x) == 5 and not is_shared else 1)

    def work(number):
        model, x = shared if is_shared else apir.compile(copy.deepcopy(plain), mesh), rows(2 + number % 4, 6)
        gradients = [torch.autograd.grad(each(x).sum(), each.linear.weight) for each in (model, plain)]
        torch.testing.assert_close(*apir.full(gradients))

    plain, mesh = Apply(forward), apir.Mesh(fsdp=2)
    shared = apir.compile(copy.deepcopy(plain), mesh)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


def test_a_model_may_wait_for_a_thread_that_calls_another():
    teacher, x = apir.compile(nn.Linear(6, 6).double(), MESH), rows()

    def forward(self, rows):
        thread = threading.Thread(target=lambda: self.targets.append(apir.full(teacher(x))))
        thread.start()
        thread.join(60)
        return self.linear(rows) - self.targets.pop()

    with pytest.warns(apir.CaptureWarning, match="thread"):
        assert apir.compile(Apply(forward, targets=[]), MESH)(x).shape == (4, 6)


def test_ctrl_c_in_a_trace_is_a_keyboard_interrupt(request):
    # Tests that run in the background inherit an ignored SIGINT.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))

    def forward(self, x):
        with contextlib.suppress(Exception):
            x = self.linear(x).tanh()
        while self.forever:
            x = x + 1
        return x

    model = apir.compile(Apply(forward, forever=True), MESH)
    with at_each_tanh(lambda: signal.raise_signal(signal.SIGINT), False), pytest.raises(KeyboardInterrupt):
        model(rows())
    model.forever = False
    assert type(torch.ones(1)) is torch.Tensor and model(rows()).requires_grad


def test_a_handler_runs_after_the_trace(request):
    seen = []
    earlier = signal.signal(signal.SIGUSR1, lambda *_: seen.append(model.w.sum().item()))
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, earlier))
    model = apir.compile(Apply(lambda self, x: self.linear(x).tanh()), MESH)
    with at_each_tanh(lambda: signal.raise_signal(signal.SIGUSR1), False):
        model(rows())
    assert seen == [model.w.sum().item()]
