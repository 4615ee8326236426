"""The option `autotune` in a job."""

import copy
import gc
import itertools
import random
import sys
import weakref

import numpy
import pytest
import torch
from models import Residual, Stack, rows
from processes import run_in_processes
from training import assert_mesh_changes_nothing, assert_same, gradients, snapshot, train
from tuning import buckets_run_by, status_of

import apir
from apir.comm import World
from apir.driver import autotune, compiled
from apir.driver.rebucketing import Builds
from apir.passes.lowering.lower_to_ranks import LowerToRanks
from apir.tune.online import settings
from apir.tune.online.settings import Advice, Setting

SETTINGS = [Setting(1), Setting(600, True), Setting(2**20)]


class Cycle:
    """An adviser that gives another setting after each report."""

    def __init__(self):
        self.reports, self.is_final = [], False

    def made_for(self, option, title, digest, model):
        self.digest, self.model = digest, model
        return self

    def report(self, step, setting, speed):
        self.reports.append((step, setting, speed))

    def poll(self, step):
        return Advice(SETTINGS[len(self.reports) % len(SETTINGS)], self.is_final)


@pytest.fixture
def short_windows(monkeypatch):
    monkeypatch.setattr(autotune, "MIN_STEPS", 1)
    monkeypatch.setattr(autotune, "MAX_STEPS", 1)


@pytest.fixture
def cycle(monkeypatch, short_windows):
    monkeypatch.setattr(autotune, "adviser_for", (cycle := Cycle()).made_for)
    return cycle


def small():
    return Stack(Residual(), Residual())


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(1) or original(*args))
    return calls


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("dp=4", {"check": True}),
        ("dp=2,fsdp=2", {}),
        ("fsdp=2", {"zero_stage": 1}),
        ("dp=2,pp=2", {"microbatches": 2}),
    ],
)
def test_switching_changes_no_result_and_runs_the_advised_buckets(cycle, monkeypatch, mesh, options):
    captures, seen = counted(monkeypatch, compiled, "capture"), set()
    monkeypatch.setattr(World, "nodes", lambda world: [rank // 2 for rank in world.ranks])

    def loss_of(model, batch):
        loss = model(*batch)
        if "forward" in vars(model):
            setting = model.forward.last[0].advice.setting
            advised = settings.buckets_of(cycle.model.gradients, setting.bucket_size)
            if "pp" not in mesh:
                assert buckets_run_by(model) == sorted([each.num_elements for each in bucket] for bucket in advised)
            assert len(buckets_run_by(model)) == len(advised)
            assert ("hierarchical" in str(model.forward.last[0].module)) == setting.is_hierarchical_reduce
            seen.add(setting)
        return loss

    def scenario(parallel):
        return train(parallel(small()), rows(*[7] * 6), loss_of)

    assert_mesh_changes_nothing(scenario, mesh, autotune=True, **options)
    assert seen == {Setting(), *SETTINGS} and len(captures) == 1
    assert cycle.model.tunes_hierarchy == (mesh != "fsdp=2")


def switch_in_a_rank():
    autotune.MIN_STEPS = autotune.MAX_STEPS = 1
    seen = []

    def loss_of(model, batch):
        loss = model(*batch)
        seen.extend([status_of(model)] if "forward" in vars(model) else [])
        return loss

    for zero_stage in (1, 3):
        autotune.adviser_for = Cycle().made_for
        assert_mesh_changes_nothing(
            lambda parallel: train(parallel(Stack(Residual(hidden=40))), rows(*[5] * 6), loss_of),
            "fsdp=2",
            autotune=True,
            zero_stage=zero_stage,
        )
    return seen


def test_real_ranks_switch_together():
    first, second = run_in_processes(switch_in_a_rank, 2)
    assert first == second and len(set(first)) == 4


def switch_where_one_rank_asks_about_a_size():
    autotune.MIN_STEPS = autotune.MAX_STEPS = 1
    autotune.adviser_for, lower, counts = Cycle().made_for, LowerToRanks.run, []

    def asking(self, module):
        if module.sizes and module.options["ranks"][0] == 1:
            size = next(arg.type.shape[0] for arg in module.entry.args if arg.type.is_dynamic)
            if module.options.get("bucket_mb") == 1 / 2**20:
                assert size < 1000
            elif module.options.get("hierarchical"):
                float(size)
        lower(self, module)

    def loss_of(model, batch):
        loss = model(*batch)
        if "forward" in vars(model) and (own := model.forward.last[0]).module.sizes:
            counts.append((own.advice.setting, len(buckets_run_by(model))))
        return loss

    LowerToRanks.run = asking
    assert_mesh_changes_nothing(
        lambda parallel: train(parallel(Stack(Residual())), rows(4, 6, *[8] * 5), loss_of), "dp=2", autotune=True
    )
    return dict(counts)


def test_a_switch_that_does_not_hold_for_all_sizes_on_one_rank_is_made_on_none():
    first, second = run_in_processes(switch_where_one_rank_asks_about_a_size, 2)
    assert first == second and first[SETTINGS[0]] == first[SETTINGS[1]] == 1


def test_a_switched_program_is_the_one_that_the_option_gives(cycle, monkeypatch, tmp_path):
    """Also where the first came from the disk cache, under the key of an untuned one."""
    monkeypatch.setenv("APIR_CACHE_DIR", str(tmp_path / "cache"))
    texts = []
    for options in ({}, {"autotune": True}, {"bucket_mb": 1 / 2**20}):
        train(model := apir.compile(small(), apir.Mesh(fsdp=2), **options), rows(4, 4))
        texts.append((str(model.forward.last[0].module), len(list((tmp_path / "cache").iterdir()))))
    assert texts[0][0] != texts[1][0]
    assert [each for each in texts[1][0].splitlines() if "%" in each] == [
        each for each in texts[2][0].splitlines() if "%" in each
    ]
    assert texts[0][1] == texts[1][1] < texts[2][1]


def test_a_step_has_one_setting_through_accumulation_evaluation_and_new_shapes(cycle):
    def scenario(parallel):
        model, results = parallel(small()), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for step in range(9):
            first, second, third = rows(4, 4 + step, 4)
            losses, statuses = [], set()
            for batches in ([first, second], [third]):
                for batch in batches:
                    losses.append(model(*batch))
                    statuses.add("forward" in vars(model) and (status_of(model), len(buckets_run_by(model))))
                sum(losses[-len(batches) :]).backward()
                with torch.no_grad():
                    losses.append(model(*first))
            assert len(statuses) == 1
            results.append((snapshot(losses), gradients(model)))
            optimizer.step()
            optimizer.zero_grad()
        return results

    assert_mesh_changes_nothing(scenario, "dp=2", autotune=True)
    assert len({setting for _, setting, _ in cycle.reports}) > 1


def test_backward_keeps_the_code_of_its_forward(cycle):
    """A loop that is not seen to change the weights has a step for each call."""
    plain, batches = small(), rows(*[4] * (autotune.CALLS_TO_SEE_AN_UPDATE + 6))
    model = apir.compile(copy.deepcopy(plain), apir.Mesh(fsdp=2), autotune=True)
    for each in (plain, model):
        sum(each(*batch) for batch in batches).backward()
    assert len(cycle.reports) == 2
    assert_same(gradients(model), gradients(plain))


def test_under_no_sync(cycle):
    def scenario(parallel):
        def loss_of(model, batch):
            with apir.no_sync(model):
                model(*reversed(batch)).backward()
            return model(*batch)

        return train(parallel(small()), rows(*[5] * 6), loss_of)

    assert_mesh_changes_nothing(scenario, "fsdp=2,dp=2", autotune=True, zero_stage=2)
    assert [step for step, _, _ in cycle.reports] == [3, 5]


def test_no_sync_that_leaves_nothing_to_tune_gives_a_warning(cycle):
    model = apir.compile(Stack(Residual()), apir.Mesh(dp=2), autotune=True)
    with apir.no_sync(model), pytest.warns(UserWarning, match="nothing to tune under apir.no_sync"):
        model(*rows(4)[0]).backward()
    assert status_of(model) is None


def test_the_engine(cycle):
    data, results = torch.utils.data.TensorDataset(*rows(32)[0]), []
    for model in (plain := small(), copy.deepcopy(plain)):
        optimizer, mesh = torch.optim.SGD(model.parameters(), lr=0.05), apir.Mesh(dp=1 if model is plain else 2)
        engine = apir.Engine(model, torch.nn.MSELoss(), optimizer, mesh=mesh, autotune=model is not plain, seed=0)
        history = engine.fit(data, epochs=2, batch_size=4, accumulate=2, valid_data=data)
        results.append((history["loss"], snapshot(dict(model.state_dict()))))
    assert_same(results[1], results[0])
    assert len(cycle.reports) >= 2


def test_the_end_frees_the_other_programs(cycle):
    train(model := apir.compile(small(), apir.Mesh(dp=2), autotune=True), rows(*[4] * 6))
    own = model.forward.last[0]
    builds = model.forward.tuning._builds[own]
    executables = [weakref.ref(executable) for executable, _ in builds._built.values()]
    cycle.is_final = True
    train(model, rows(4, 4, 4))
    gc.collect()
    assert len(executables) == 4 and [each() for each in executables if each()] == [own.executable]
    assert builds._rebucketing is None
    status, _ = status_of(model), train(model, rows(3))
    assert status_of(model) == status and status.startswith("autotune has chosen bucket_mb=")


def test_from_a_bad_size_by_a_clock_that_counts_buckets_and_compiles(monkeypatch, short_windows):
    """The best setting is the slowest to compile. No generator of the user's is touched."""
    model, now, build = Stack(Residual(hidden=64), Residual(hidden=64)), [0.0], Builds._build
    apir.compile(model, apir.Mesh(dp=2), autotune=True, bucket_mb=1e-6)
    monkeypatch.setattr(autotune, "perf_counter", lambda: now[0])
    monkeypatch.setattr(Builds, "_build", lambda *args: now.__setitem__(0, now[0] + 1e6) or build(*args))
    [batch], optimizer = rows(4), torch.optim.SGD(model.parameters(), lr=0.01)
    states = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    for step in itertools.count():
        model(*batch).backward()
        optimizer.step()
        now[0] += 1 + len(buckets_run_by(model))
        if model.forward.last[0].advice.is_final:
            break
        assert step < 200
    assert len(buckets_run_by(model)) == 1
    assert states == (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist())


def test_names_tell_models_apart_and_survive_a_restart(cycle):
    def digest(model, count=4, **options):
        train(apir.compile(model, apir.Mesh(dp=2), autotune=True, **options), rows(count))
        return cycle.digest

    first = digest(Stack(Residual()))
    assert digest(Stack(Residual()), 6) == first
    assert first not in (digest(Stack(Residual(hidden=5))), digest(Stack(Residual()), microbatches=2))


def test_with_no_buckets_there_is_nothing_to_tune(cycle):
    train(model := apir.compile(small(), apir.Mesh(dp=1), autotune=True), rows(4, 4, 4))
    assert status_of(model) is None and not hasattr(cycle, "model")


def test_without_optuna(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(apir.Error, match="needs optuna"):
        apir.compile(model := small(), apir.Mesh(dp=2), autotune=True)
    train(apir.compile(model, apir.Mesh(dp=2)), rows(4))
    with pytest.raises(apir.Error, match="needs optuna"):
        train(apir.compile(model, apir.Mesh(dp=2), autotune=True), rows(4))


def test_the_option_is_stored(tmp_path):
    for option in (True, "http://[::1]:8123/tune?model=my%20model"):
        apir.Strategy(autotune=option).save(tmp_path / "plan.json")
        assert apir.Strategy.load(tmp_path / "plan.json").autotune == option


@pytest.mark.parametrize(
    "option",
    [1, None, "yes", "host:1", "ftp://host", "http://", "http://:1", "http://host:secret", "http://host:70000",
     "http://me:secret@host:1", "http://host:1?token=secret", "http://host:1#secret", "http://host:1?model=",
     "http://host:1/a secret"],
)  # fmt: skip
def test_a_bad_option_is_refused_and_not_repeated(option):
    with pytest.raises(apir.Error, match="autotune: ") as caught:
        apir.Strategy(autotune=option)
    assert "secret" not in str(caught.value)
