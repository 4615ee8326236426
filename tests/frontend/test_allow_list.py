"""What the model's Python reads is guarded, or else that Python runs on every call."""

import array
import collections
import ctypes
import datetime
import functools
import heapq
import importlib
import itertools
import logging
import mmap
import multiprocessing
import operator
import os
import queue
import random
import sys
import threading
import time
import types
import uuid
from multiprocessing import shared_memory

import numpy
import pytest
import torch
from captured import MESH, Apply, Twins, assert_refused, rows
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.data import DataLoader, TensorDataset

import apir

WEIGHT_L2 = 2.0
SETTINGS = sys.modules["allow_list_settings"] = types.ModuleType("allow_list_settings")
SETTINGS.weight_l2 = 2.0
TERM = "l2"
LOG = logging.getLogger("allow_list")


class Config:
    weight_l2 = 2.0


class Sized:
    count = 2

    def __len__(self):
        return self.count


def scaled_by(read, **members):
    return Apply(lambda self, x: self.linear(x) * read(self), **members)


def imports_inside(self):
    from allow_list_settings import weight_l2

    return weight_l2


def if_there_is_one(self):
    try:
        return self.config.new
    except AttributeError:
        return 1


@functools.lru_cache(maxsize=2)
def settings():
    return types.SimpleNamespace(scale=2)


@functools.cache
def cached_weight():
    return Config.weight_l2


def set_config(patch):
    patch.setattr(Config, "weight_l2", 3.0)


def set_module(patch):
    patch.setattr(SETTINGS, "weight_l2", 3.0)


def turn_off_mkldnn(patch):
    # Importing PyTorch's own test helpers freezes these flags.
    patch.setitem(torch.backends.flags_frozen.__globals__, "__allow_nonbracketed_mutation_flag", True)
    patch.setattr(torch.backends.mkldnn, "enabled", False)


GUARDED = {
    "class, computed name": (lambda m: getattr(Config, f"weight_{TERM}"), set_config),
    "instance, computed name": (lambda m: getattr(m.config, "weight_" + TERM), set_config),
    "module, computed name": (lambda m: getattr(SETTINGS, f"weight_{TERM}"), set_module),
    "vars of a class": (lambda m: vars(Config)[f"weight_{TERM}"], set_config),
    "__dict__ of a class": (lambda m: type(m.config).__dict__[f"weight_{TERM}"], set_config),
    "attrgetter": (lambda m: operator.attrgetter(f"weight_{TERM}")(m.config), set_config),
    "eval": (lambda m: eval(f"WEIGHT_{TERM.upper()}"), lambda patch: patch.setitem(globals(), "WEIGHT_L2", 3.0)),
    "import_module": (lambda m: importlib.import_module("allow_list_settings").weight_l2, set_module),
    "import inside": (imports_inside, set_module),
    "new in a class": (lambda m: 1 + hasattr(m.config, "new"), lambda patch: patch.setattr(Config, "new", 1, False)),
    "new builtin": (lambda m: abs(-2), lambda patch: patch.setitem(globals(), "abs", lambda _: 5)),
    "format": (lambda m: float("{0.weight_l2}".format(Config)), set_config),  # noqa: UP030, UP032
    "missing in a class": (if_there_is_one, lambda patch: patch.setattr(Config, "new", 3, False)),
    "cached object": (lambda m: settings().scale, lambda patch: patch.setattr(settings(), "scale", 3)),
    "cleared cache": (lambda m: cached_weight(), lambda patch: (set_config(patch), cached_weight.cache_clear())),
    "log level": (lambda m: 1 + LOG.level, lambda patch: patch.setattr(LOG, "level", 5)),
    "len": (lambda m: len(m.sized), lambda patch: patch.setattr(Sized, "count", 3)),
    "special method": (lambda m: len(m.sized), lambda patch: patch.setattr(Sized, "__len__", lambda self: 7)),
    "what a layer calls": (lambda m: m.act(m.w), lambda patch: patch.setattr(nn.functional, "gelu", lambda x, **_: x)),
    "a setting of PyTorch": (
        lambda m: 1 + torch.backends.mkldnn.enabled,
        turn_off_mkldnn,
    ),
}


@pytest.mark.parametrize("name", GUARDED)
def test_a_change_compiles_again(name, monkeypatch):
    read, change = GUARDED[name]
    twins, x = Twins(scaled_by(read, config=Config(), sized=Sized(), act=nn.GELU())), rows()
    before = apir.full(twins.call(x))
    twins.call(x)
    assert twins.compilations == 1
    change(monkeypatch)
    assert not torch.equal(apir.full(twins.call(x)), before)


def test_a_closure_that_only_super_reaches():
    scale = 2

    class Base(nn.Linear):
        def forward(self, x):
            return super().forward(x) * scale

    class Derived(Base):
        def forward(self, x):
            return super().forward(x)

    twins = Twins(Derived(6, 6).double())
    twins.call(rows())
    scale = 3
    twins.call(rows())


def test_the_length_of_a_loader():
    data = TensorDataset(torch.zeros(8))
    loader = DataLoader(data, batch_size=2)
    twins = Twins(scaled_by(lambda m: len(loader) + len(data)))
    twins.call(rows())
    data.tensors = (torch.zeros(20),)
    twins.call(rows())


def first(items):
    for item in items:
        return item


def shared_block():
    block = shared_memory.SharedMemory(create=True, size=8)
    block.unlink()
    return block


def filled_queue():
    waiting = queue.Queue()
    waiting.put(1)
    return waiting


UNGUARDED = {
    "for": (lambda m: first(m.held), itertools.count, "advances an iterator"),
    "islice": (lambda m: sum(itertools.islice(m.held, 1)), lambda: (n for n in range(9)), "advances an iterator"),
    "zip": (lambda m: sum(n for _, n in zip([1], m.held["it"])), lambda: {"it": iter([1])}, "advances an iterator"),
    "partial": (lambda m: m.held(), lambda: functools.partial(next, itertools.count()), "advances an iterator"),
    "__next__": (lambda m: m.held(), lambda: itertools.count().__next__, "advances an iterator"),
    "computed": (lambda m: first(getattr(m, "he" + TERM[0] + "d")), itertools.count, "advances an iterator"),
    "vars": (lambda m: first(vars(m)["he" + TERM[0] + "d"]), itertools.count, "advances an iterator"),
    "cached": (lambda m: first(m.held()), lambda: functools.cache(lambda: itertools.count()), "advances an iterator"),
    "cached draw": (lambda m: m.held(), lambda: functools.cache(lambda: torch.rand(6)), "functools cache"),
    "lock": (lambda m: m.held.acquire(), threading.Lock, "takes a lock"),
    "setter": (lambda m: torch.set_float32_matmul_precision("high") or 1, int, "matmul_precision"),
    "clock, called from C": (lambda m: next(iter(time.time, 0)), int, r"time\.time"),
    "loader": (lambda m: first(m.held), lambda: iter(DataLoader([1, 2])), "advances an iterator"),
    "Value": (lambda m: m.held.value, lambda: multiprocessing.Value("d", 2), "cannot check"),
    "RawArray": (lambda m: m.held[0], lambda: multiprocessing.RawArray("d", 2), "cannot check"),
    "ctypes": (lambda m: m.held.value, lambda: ctypes.c_double(2), "cannot check"),
    "Event": (lambda m: m.held.is_set(), multiprocessing.Event, "cannot check"),
    "mmap": (lambda m: len(m.held), lambda: mmap.mmap(-1, 8), "cannot check"),
    "SharedMemory": (lambda m: m.held.buf[0], shared_block, "cannot check"),
    "queue": (lambda m: m.held.get(), filled_queue, "takes from a queue"),
    "clock": (lambda m: time.monotonic(), int, r"time\.monotonic"),
    "clock in a partial": (lambda m: m.held(), lambda: functools.partial(time.time), r"time\.time"),
    "date": (lambda m: datetime.datetime.now().second, int, "now"),
    "file": (lambda m: len(open(__file__).read()), int, "open"),  # noqa: SIM115
    "file's existence": (lambda m: os.path.exists("stop"), int, "stat"),
    "process": (lambda m: os.getpid(), int, "getpid"),
    "uuid": (lambda m: uuid.uuid4().int % 2, int, "operating system"),
    "seed": (lambda m: torch.initial_seed() % 2, int, "random generator"),
    "globals": (lambda m: globals()[f"WEIGHT_{TERM.upper()}"], int, "globals"),
    "sys.modules": (lambda m: sys.modules[__name__].WEIGHT_L2, int, "sys.modules"),
    "vars of a module": (lambda m: vars(SETTINGS)[f"weight_{TERM}"], int, "lists the variables"),
    "generator by its module": (lambda m: m.held.rand(), lambda: numpy.random, "NumPy's random"),
    "address": (lambda m: m.w.data_ptr() % 2, int, "address"),
    "write through from_numpy": (lambda m: torch.from_numpy(m.held)[:6].add_(1), lambda: numpy.zeros(8), "shares mem"),
    "write through as_tensor": (lambda m: torch.as_tensor(m.held).mul_(2), lambda: numpy.ones(6), "shares memory"),
    "bytearray": (lambda m: m.held.insert(0, 1) or 1, bytearray, "changes an array"),
    "deque": (lambda m: m.held.popleft(), lambda: collections.deque([1, 2, 3]), "changes a deque"),
    "heap": (lambda m: heapq.heappop(m.held), lambda: [1, 2, 3], "changes a list"),
}


@pytest.mark.parametrize("name", UNGUARDED)
def test_what_no_guard_covers_is_a_graph_break(name):
    read, make, match = UNGUARDED[name]
    with pytest.raises(apir.Error, match=rf"test_allow_list\.py:\d+.*{match}"):
        apir.capture(scaled_by(read, held=make()), MESH, rows())


@pytest.mark.parametrize(
    ("write", "held"),
    [
        (lambda held: held.insert(0, 1), bytearray()),
        (lambda held: held.fromlist([1]), array.array("i")),
        (lambda held: held[1:].byteswap(True), numpy.array([3, 2, 1])),
    ],
)
def test_a_method_that_writes_to_an_array_is_noticed_beside_other_threads(write, held):
    before, done = list(held), threading.Event()
    threading.Thread(target=done.wait).start()
    try:
        with pytest.raises(apir.Error, match=r"changes an? (NumPy )?array"):
            apir.capture(scaled_by(lambda m: (write(m.held), 1)[1], held=held), MESH, rows())
    finally:
        done.set()
    assert list(held) == before


@pytest.mark.usefixtures("other_threads")
def test_the_globals_of_exec_are_state_only_if_they_outlive_the_call():
    def forward(self, x):
        names = {"x": x, "config": Config}
        exec("y = x * config.weight_l2", names)
        return names["y"]

    twins = Twins(Apply(forward))
    twins.call(rows())
    twins.call(rows())
    assert twins.compilations == 1
    with pytest.MonkeyPatch.context() as patch:
        set_config(patch)
        twins.call(rows())
    with pytest.raises(apir.Error, match="changes"):
        apir.capture(scaled_by(lambda m: exec("calls += 1", m.names) or 1, names={"calls": 0}), MESH, rows())


def test_a_lazy_module_is_an_error_only_if_it_is_used():
    others = [nn.LazyLinear(2, dtype=torch.float64)]
    Twins(scaled_by(lambda m: len(others))).call(rows())
    with pytest.raises(apir.Error, match="lazy module"):
        apir.capture(Apply(lambda self, x: others[0](x)), MESH, rows())


@pytest.mark.parametrize("mesh", [MESH, apir.Mesh(fsdp=2)], ids=str)
def test_an_iterator_gives_each_item_once(mesh):
    model, x = apir.compile(Apply(lambda self, x, it: self.linear(x) * 0 + first(it) + first(self.it)), mesh), rows()
    model.it, passed = itertools.count(), itertools.count(0, 10)
    with pytest.warns(apir.CaptureWarning, match="iterator"):
        assert [model(x, passed).mean().item() for _ in range(3)] == [0, 11, 22]


def test_what_is_held_but_not_used_does_not_count():
    def forward(self, x):
        if self.source is not None and self.noisy and random.random() < 0.5:
            x = x * next(self.source) * time.time()
        local = random.Random(0).random() + numpy.random.default_rng(0).random() + sum(iter([1, 2]))
        return self.linear(x) * self.options["scale"] * local

    options = {"scale": 2, "steps": itertools.count()}
    twins = Twins(Apply(forward, source=itertools.count(), noisy=False, options=options))
    twins.call(rows())
    twins.call(rows())
    assert twins.compilations == 1


def test_what_precedes_an_exception_happens():
    def stop_early(module, inputs, output):
        seen.append(output)
        raise StopIteration

    model, seen, x = apir.compile(Apply(lambda self, x: self.linear(x)), MESH), [], rows()
    with (
        model.linear.register_forward_hook(stop_early),
        pytest.warns(apir.CaptureWarning),
        pytest.raises(StopIteration),
    ):
        model(x)
    torch.testing.assert_close(apir.full(seen), [apir.full(model(x))])


def test_clean_up_after_a_graph_break_happens_once(tmp_path):
    def forward(self, x):
        try:
            return self.linear(x) * (time.time() > 0)
        finally:
            with open(tmp_path / "log", "a") as log:
                log.write("call")

    with pytest.warns(apir.CaptureWarning):
        apir.compile(Apply(forward), MESH)(rows())
    assert (tmp_path / "log").read_text() == "call"


def test_an_array_that_changes_after_it_became_a_tensor():
    def forward(self, x):
        ones = numpy.ones(6)
        x = x * torch.from_numpy(ones)  # here
        ones += 1
        return x

    assert_refused(Apply(forward), "shares memory")


def test_a_log_level_is_guarded(caplog):
    model = apir.compile(Apply(lambda self, x: LOG.debug("step") or self.linear(x)), MESH)
    model(rows())
    with caplog.at_level(logging.DEBUG, LOG.name), pytest.warns(apir.CaptureWarning, match="it logs"):
        model(rows()), model(rows())
    assert caplog.messages == ["step", "step"]


def test_a_setting_that_is_left_changed_is_a_graph_break():
    with pytest.raises(apir.Error, match="leaves the grad mode"):
        apir.capture(Apply(lambda self, x: torch.set_grad_enabled(False) and x), MESH, rows())
    assert torch.is_grad_enabled()


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected")
def test_anomaly_detection_sees_each_op():
    model = apir.compile(Apply(lambda self, x: (self.linear(x) * 0).sqrt().sum()), MESH)
    with torch.autograd.detect_anomaly(), pytest.warns(apir.CaptureWarning), pytest.raises(RuntimeError, match="Mul"):
        model(rows()).backward()
    model(rows())


@pytest.mark.parametrize("mesh", [MESH, apir.Mesh(tp=2), apir.Mesh(fsdp=2)], ids=str)
def test_a_pruned_weight_follows_its_mask_and_is_kept(mesh):
    def pruned(layer):
        with torch.no_grad():
            return prune.l1_unstructured(layer.double(), "weight", 0.2)

    for twins in (Twins(pruned(nn.Linear(6, 6)), mesh), Twins(nn.Sequential(pruned(nn.Linear(6, 6))), mesh)):
        for _ in range(2):
            x = rows()
            twins.agree(lambda model, x=x: (model(x), [*model.modules()][-1].weight * 1))
            for model in twins:
                with torch.no_grad():
                    [*model.modules()][-1].weight_mask[0].zero_()
                    [*model.modules()][-1].weight_orig.mul_(2)


@pytest.mark.filterwarnings("ignore::apir.CaptureWarning")
def test_cached_parametrizations_are_computed_once():
    def twice(model):
        with parametrize.cached():
            return model(x), model(x)

    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))
    twins, x = Twins(Apply(lambda self, x: self.layer(x), layer=layer)), rows()
    for model in twins:
        model.layer.parametrizations.weight.original.data.add_(torch.eye(6))
    twins.call(x)
    twins.agree(twice)
    twins.call(x)
