import os
import pickle
import threading
import warnings

import pytest
import torch
from models import Residual, Stack, Transformer, rows, sentences
from torch import nn
from training import assert_same, train
from watching import Watch

import apir
from apir.dialect.base import forget_signatures
from apir.dialect.rule import RULES
from apir.driver import disk_cache
from apir.formats import cache_folder
from apir.passes.sharding.propagate_sharding import PropagateSharding


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("APIR_CACHE_DIR", str(tmp_path / "cache"))
    rules = dict(RULES)
    yield tmp_path / "cache"
    RULES.clear()
    RULES.update(rules)
    forget_signatures()


@pytest.fixture
def hits(monkeypatch):
    """Calls a fresh small model, and says whether it did without the passes."""
    runs, run = [], PropagateSharding.run
    monkeypatch.setattr(PropagateSharding, "run", lambda self, module: runs.append(self) or run(self, module))

    def call(mesh="dp=2", count=4, build=Residual, **options):
        model, (x, _), before = Stack(build()), rows(count)[0], len(runs)
        expected = model(x).detach()
        assert_same(apir.compile(model, apir.Mesh.parse(mesh), **options)(x), expected)
        return len(runs) == before

    return call


@pytest.mark.slow
def test_a_hit_gives_the_same_program_plan_and_results(cache, monkeypatch):
    def run():
        torch.manual_seed(0)
        model = apir.compile(Transformer(dropout=0.1), apir.Mesh(fsdp=2, pp=2))
        results = train(model, sentences((5, 4)))
        return results, str(model.forward.last[0].module), str(apir.explain(model))

    results, *texts = run()
    monkeypatch.delattr(PropagateSharding, "run")
    again, *texts_again = run()
    assert_same(again, results, 0)
    assert texts_again == texts and len(os.listdir(cache)) == 1


def test_the_key_covers_what_the_program_depends_on(hits, monkeypatch):
    assert not hits() and hits() and not hits(check=True)
    assert not hits("tp=2") and not hits(count=6) and not hits(bucket_mb=1) and not hits(build=nn.Tanh)
    passes = apir.default_passes().with_options("plan-axes", microbatches=2)
    assert not hits(passes=passes) and hits(passes=passes)
    apir.rule(torch.ops.aten.tanh.default, "_ b -> _ b")
    assert not hits() and hits()
    monkeypatch.setattr(torch, "__version__", "1.0")
    assert not hits()
    monkeypatch.setattr(disk_cache, "_own_code", lambda: "another release")
    assert not hits()


def test_files_that_changed_since_the_import_have_no_digest(monkeypatch):
    assert disk_cache._own_code.__wrapped__() is not None
    monkeypatch.setattr(disk_cache, "_IMPORTED_AT", 0)
    assert disk_cache._own_code.__wrapped__() is None


def test_a_rule_with_a_function_turns_it_off(hits):
    apir.rule(torch.ops.aten.tanh.default, lambda call: "a b -> a b")
    assert not hits() and not hits()


@pytest.mark.parametrize(("after", "is_cached"), [("canonicalize", False), ("lower-to-ranks", True)])
def test_a_users_pass_runs_every_time(hits, after, is_cached):
    watch = Watch()
    passes = watch.after(after)
    assert (hits(passes=passes), hits(passes=passes), len(watch.seen)) == (False, is_cached, 2)


def test_warnings_are_given_again(hits):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert not hits("pp=2")
    with pytest.warns(UserWarning, match="runs all forward passes before"):
        assert hits("pp=2")


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-1] + b"?!"])
def test_a_damaged_entry_is_replaced(hits, cache, damage):
    hits()
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert not hits() and hits()


def test_an_entry_can_name_no_other_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(disk_cache.CannotCache):
        disk_cache.loads(pickle.dumps(Payload()))
    with pytest.raises(disk_cache.CannotCache):
        disk_cache.dumps(Payload())
    assert not (tmp_path / "made").exists()


def test_what_others_can_write_is_not_read(hits, cache):
    hits()
    next(cache.iterdir()).chmod(0o666)
    assert not hits() and hits()
    cache.chmod(0o777)
    with pytest.warns(UserWarning, match="other users can write"):
        assert not hits()


def test_the_variable_moves_it_or_turns_it_off(hits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("APIR_CACHE_DIR", "off")
    assert not hits() and not hits() and not os.listdir()
    monkeypatch.delenv("APIR_CACHE_DIR")
    assert not hits() and hits() and os.listdir() == ["apir"]
    monkeypatch.setenv("APIR_CACHE_DIR", os.devnull)
    with pytest.warns(UserWarning, match="names no folder"):
        assert not hits()


@pytest.mark.parametrize(("limit", "value"), [("MAX_ENTRIES", 2), ("MAX_BYTES", 2500)])
def test_the_entries_unused_for_longest_go(cache, monkeypatch, limit, value):
    monkeypatch.setattr(cache_folder, limit, value)
    first, second, third = (letter * 64 for letter in "abc")
    with cache_folder.open_folder() as entries:
        (cache / "notes.txt").write_text("not an entry")
        for age, name in enumerate((first, second)):
            entries.write(name, os.urandom(1000))
            os.utime(cache / f"{name}.program", (age, age))
        entries.read(first)
        entries.write(third, os.urandom(1000))
    assert sorted(os.listdir(cache)) == [f"{first}.program", f"{third}.program", "notes.txt"]


def test_readers_see_whole_entries_while_several_write(cache):
    name, versions, seen = "a" * 64, [bytes([number]) + os.urandom(50_000) for number in range(4)], []

    def work(data):
        for _ in range(10):
            with cache_folder.open_folder() as entries:
                entries.write(name, data)
                seen.append(entries.read(name))

    threads = [threading.Thread(target=work, args=(data,)) for data in versions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(seen) == 40 and set(seen) <= set(versions) and os.listdir(cache) == [f"{name}.program"]
