"""The option `memory`, against what real steps hold, and the default on a device with little of it."""

import copy
import itertools
import math
import re
from functools import partial

import pytest
import torch
from models import Residual, Stack, Transformer, rows, sentences
from torch import nn
from traffic import peak_bytes

import apir
from apir.driver import memory_limit

ONE, CLUSTER = apir.Mesh(dp=1), apir.Cluster.preset("h100")


def stack(*first):
    torch.manual_seed(0)
    return Stack(*copy.deepcopy(first), *(Residual(6, 64) for _ in range(4)))


def step(model, batch):
    output = model(*batch)
    (output[0] if isinstance(output, tuple) else output).backward()
    gradients = [apir.full(each.grad) for each in model.parameters()]
    model.zero_grad()
    return gradients


def options_of(model):
    options = model.forward.last.program.module.options
    return {name: options[name] for name in ("microbatches", "recompute", "tile_mb") if name in options}


def least(model, batch, **options):
    with pytest.raises(apir.Error, match="memory='1 KiB' is too little") as caught:
        step(apir.compile(model, ONE, memory="1KiB", **options), batch)
    return int(re.search(r"\((\d+) bytes\)", str(caught.value))[1])


@pytest.mark.parametrize(
    ("first", "pinned", "chosen"),
    [
        ((), {"recompute": 0}, "microbatches"),
        ((), {"microbatches": 1}, "recompute"),
        ((nn.BatchNorm1d(6),), {}, "recompute"),
    ],
)
def test_a_limit_is_kept_by_what_is_not_pinned(first, pinned, chosen):
    batch, free = rows(512)[0], apir.compile(stack(*first), ONE)
    expected, limit = step(free, batch), int(0.8 * peak_bytes(partial(step, free, batch)))
    model = apir.compile(stack(*first), ONE, memory=limit, check="recompute" in pinned, **pinned)
    torch.testing.assert_close(step(model, batch), expected)
    assert peak_bytes(partial(step, model, batch)) <= limit
    assert options_of(model).keys() - {"tile_mb"} == {chosen, *pinned} and pinned.items() <= options_of(model).items()


def test_explain_and_the_report_say_what_saves_memory(tmp_path):
    class Head(nn.Linear):
        def forward(self, x, labels):
            logits = super().forward(x)
            return nn.functional.cross_entropy(logits, labels), logits

    model = apir.compile(Head(8, 4096), apir.Mesh(tp=2), memory="3MiB", microbatches=1)
    step(model, (torch.randn(512, 8), torch.randint(4096, (512,))))
    text = str(explanation := apir.explain(model))
    assert re.search(r"to fit in memory: .*tile_mb=", text) and re.search(r"output on demand .* 4 MiB", text)
    tiles = int(re.search(r"tiles .* (\d+) in forward", text)[1])
    calls = sum(int(count) for count in re.findall(r"all_reduce +tp +\w+ +(\d+)", text))
    assert calls == sum(each.calls for each in explanation.estimate(CLUSTER).collectives) >= tiles
    explanation.save(tmp_path / "plan.html", CLUSTER)
    assert f"{tiles} in forward" in (tmp_path / "plan.html").read_text()


def test_a_limit_that_is_met_changes_nothing():
    step(model := apir.compile(stack(), ONE, memory="2MiB"), rows(256)[0])
    assert not options_of(model)


def test_the_error_gives_the_least_that_would_do_and_counts_the_optimizer():
    batch, model = rows(64)[0], stack()
    bare, weights = least(model, batch), sum(each.nbytes for each in model.parameters())
    step(apir.compile(model, ONE, memory=bare), batch)
    optimizer = torch.optim.Adam(model.parameters(), amsgrad=True)
    assert least(model, batch) == bare + 3 * weights
    assert not optimizer.state


def test_gradients_that_are_held_get_room():
    batch, model = rows(128)[0], stack()
    optimizer = torch.optim.SGD(model.parameters())
    step(apir.compile(model, ONE), batch)
    found = apir.explain(model).estimate(CLUSTER).stages[0]
    apir.compile(model, ONE, memory=int(1.05 * (found.peak_memory - found.resting.optimizer)))
    for is_short in (False, True):
        model(*batch).backward()
        assert bool(options_of(model)) == is_short
    optimizer.step()


def test_gradients_that_are_held_and_cannot_fit_are_refused_and_kept():
    batch, model = rows(4)[0], stack()
    apir.compile(model, ONE, memory=least(stack(), batch))(*batch).backward()
    held = [each.grad.clone() for each in model.parameters()]
    with pytest.raises(apir.Error, match=r"too little.*zero_grad\(\) comes before"):
        model(*batch)
    torch.testing.assert_close([each.grad for each in model.parameters()], held)
    model.zero_grad()
    torch.testing.assert_close(step(model, batch), held)


def test_the_output_of_microbatches_is_held_once():
    model, (x, _) = apir.compile(nn.Linear(6, 512).double(), ONE, microbatches=8), rows(256)[0]
    with torch.no_grad():
        size = model(x).nbytes
        assert size < peak_bytes(partial(model, x)) < 1.3 * size
    assert size < apir.explain(model).estimate(CLUSTER).peak_memory < 1.4 * size


@pytest.mark.slow
def test_a_program_with_dynamic_shapes_declines_sizes_that_would_not_fit():
    model, free, limit = apir.compile(stack(), ONE, memory="1MiB"), stack(), 2**20
    for batch in rows(16, 24, 32, 48, 1024):
        torch.testing.assert_close(step(model, batch), step(free, batch))
        assert bool(options_of(model)) == (len(batch[0]) > 100)
    program = model.forward.last.program
    assert peak_bytes(partial(step, model, rows(1120)[0])) <= limit
    assert model.forward.last.program is program and program.module.sizes


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["fsdp=2,tp=2", "pp=2,sp=2"])
def test_savings_keep_results_on_mixed_meshes(mesh):
    def make():
        torch.manual_seed(0)
        return Transformer(depth=3, groups=2)

    mesh, batch = apir.Mesh.parse(mesh), sentences((4, 64))[0]
    step(free := apir.compile(make(), mesh), batch)
    limit = int(0.75 * apir.explain(free).estimate(CLUSTER).peak_memory)
    model = apir.compile(make(), mesh, memory=limit)
    torch.testing.assert_close(step(model, batch), step(make(), batch))
    assert options_of(model)


def test_the_default_is_the_devices_and_refuses_nothing(monkeypatch):
    batch = rows(512)[0]
    monkeypatch.setitem(memory_limit._capacities, "cpu", 2**19)
    step(model := apir.compile(stack(), ONE), batch)
    assert peak_bytes(partial(step, model, batch)) <= 2**19
    monkeypatch.setitem(memory_limit._capacities, "cpu", 2**10)
    with pytest.warns(UserWarning, match="the device's memory"):
        torch.testing.assert_close(step(apir.compile(stack(), ONE), batch), step(stack(), batch))


def test_the_default_lets_a_program_run_that_the_cost_model_cannot_follow(monkeypatch):
    monkeypatch.setitem(memory_limit._capacities, "cpu", 2**10)
    monkeypatch.setattr(memory_limit, "estimate", None)
    step(model := apir.compile(stack(), ONE), rows(8)[0])
    assert not options_of(model)


def test_a_program_with_room_to_spare_is_not_even_estimated(monkeypatch):
    monkeypatch.setattr(memory_limit, "estimate", None)
    step(apir.compile(stack(), ONE, memory="1GiB"), rows(8)[0])


@pytest.mark.gpu
def test_a_job_too_large_for_its_part_of_a_gpu_runs_by_default():
    layers = (nn.Sequential(nn.Linear(256, 4096), nn.GELU(), nn.Linear(4096, 256)) for _ in range(16))
    model, batch = Stack(*layers).float().cuda(), torch.randn(2, 16384, 256, device="cuda").unbind()
    torch.cuda.empty_cache()
    # The activations take 8 GiB.
    torch.cuda.set_per_process_memory_fraction(5 * 2**30 / torch.cuda.get_device_properties().total_memory)
    try:
        step(apir.compile(model, ONE), batch)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert options_of(model)


@pytest.mark.parametrize("memory", [0, -1, True, "much", "1 parsec", [1]])
def test_a_bad_limit_is_named(memory):
    with pytest.raises(apir.Error, match=r"memory.*bytes"):
        apir.Strategy(memory=memory)


def test_a_limit_is_stored_in_bytes(tmp_path):
    strategy = apir.Strategy(memory="20GiB", recompute=0.25, tile_mb=4)
    for each, name in itertools.product((strategy, apir.Strategy(recompute=0, tile_mb=math.inf)), ("a.yaml", "a.json")):
        each.save(tmp_path / name)
        assert apir.Strategy.load(tmp_path / name) == each
    assert strategy.memory == 20 * 2**30
    (tmp_path / "typed.yaml").write_text("memory: 20 GiB\nrecompute: 0.25\ntile_mb: 4MiB\n")
    assert apir.Strategy.load(tmp_path / "typed.yaml") == strategy
