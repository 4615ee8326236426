"""A checkpoint that is damaged or does not fit is refused with the cause, and changes nothing."""

import pickle
import random
import re
import types
from functools import partial
from pathlib import Path

import pytest
import torch
from checkpointed import advance, assert_identical, data_files, everything, flip_a_byte, job, small
from meta_models import on_meta
from models import Residual, Stack
from torch import nn

import apir
from apir.checkpoint.formats.native import encode_index, read_index


@pytest.fixture
def path(tmp_path):
    apir.save(tmp_path / "saved", advance(job()), step=1)
    return tmp_path / "saved"


def assert_refused(path, message, state=None, **more):
    state = state or advance(job(seed=1), 2)
    before = everything(state)
    with pytest.raises(apir.Error, match=message) as raised:
        apir.load(path, state, **more)
    assert "checkpoint" in str(raised.value)
    assert_identical(everything(state), before)


def cut(file, size):
    file.write_bytes(file.read_bytes()[:size])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: cut(data_files(path)[0], 100), r"distcp has 100 bytes in place of \d+"),
        (lambda path: data_files(path)[0].unlink(), "distcp is missing"),
        (lambda path: flip_a_byte(path / ".metadata"), "metadata fails its checksum"),
        (lambda path: flip_a_byte(path / ".metadata", 5), "metadata fails its checksum"),
        (lambda path: cut(path / ".metadata", -1), "metadata was cut short"),
        (lambda path: cut(path / ".metadata", 0), "metadata was cut short"),
        (lambda path: (path / ".metadata").unlink(), "metadata is missing"),
    ],
)
def test_damaged_files(path, damage, message):
    damage(path)
    assert_refused(path, f"damaged: .*{message}")


def test_any_changed_byte_is_noticed(path):
    [file], state = data_files(path), advance(job(seed=1))
    size = file.stat().st_size
    for at in (0, size - 1, *random.Random(0).sample(range(size), 8)):
        flip_a_byte(file, at)
        assert_refused(path, "fails its checksum", state)
        with pytest.raises(apir.Error, match="fails its checksum"):
            apir.load(path, model=state["model"])
        flip_a_byte(file, at)


def test_a_later_version(path):
    metadata = path / ".metadata"
    metadata.write_bytes(metadata.read_bytes().replace(b"\napir checkpoint 2 ", b"\napir checkpoint 3 "))
    assert_refused(path, "has version 3, and this release of apir reads version")


class Touch:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return self.file.touch, ()


def test_the_pickle_for_pytorch_is_never_run(path):
    (path / ".metadata").write_bytes(encode_index(read_index(path), pickle.dumps(Touch(path / "ran"))))
    assert apir.load(path)["step"] == 1 and not (path / "ran").exists()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda index: index.files.update({"../other": 1}), "none of its data files"),
        (lambda index: index.table("model.layers.0.up.bias").sizes.fill(1), "only a part of model.layers.0.up.bias"),
        (lambda index: index.table("model.layers.0.up.bias").column(0).fill(7), "up.bias lies outside"),
        (lambda index: index.values.update(step=index.values["step"]._replace(length=10**12)), "step lies outside"),
    ],
)
def test_an_index_that_makes_no_sense(path, edit, message):
    edit(index := read_index(path))
    (path / ".metadata").write_bytes(encode_index(index, b""))
    assert_refused(path, message)


def two_groups(parameters, **options):
    first, *rest = parameters
    return torch.optim.AdamW([{"params": [first]}, {"params": rest}], **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"build": lambda: Stack(Residual(hidden=171), nn.Tanh(), Residual(hidden=4))},
            r"2.up.weight has the shape \[4, 6\]",
        ),
        ({"build": lambda: Stack(*small().layers, nn.Linear(6, 6))}, "it lacks model.layers.3.weight"),
        ({"build": lambda: Stack(Residual(hidden=171))}, "no place for its model.layers.2.up.weight"),
        ({"optimizer": torch.optim.RMSprop}, "optimizer is of the class RMSprop, and was of AdamW"),
        ({"optimizer": two_groups}, "other parameter groups"),
    ],
)
def test_another_job(path, changes, message):
    assert_refused(path, message, advance(job(seed=1, **changes)))


def test_other_things(path):
    assert_refused(path, "it lacks scaler, and holds model, optimizer", scaler=torch.amp.GradScaler("cpu"))
    assert_refused(path, r"step has the shape \[2\], and was not saved", step=torch.zeros(2))
    state = job(seed=1)
    state["scheduler"] = torch.optim.lr_scheduler.StepLR(state["optimizer"], 2)
    assert_refused(path, "scheduler is of the class StepLR", state)


def test_weights_that_were_not_tied(tmp_path):
    apir.save(tmp_path, model=(model := nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))))
    model[1].weight = model[0].weight
    with pytest.raises(apir.Error, match=r"model.0.weight and model.1.weight are tied in the model, and were not"):
        apir.load(tmp_path, model=model)


class Picky:
    def __init__(self, value):
        self.value = torch.tensor(value)

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value.copy_(state["value"])
        if self.value > 1:
            raise ValueError("too large")


def test_an_object_that_refuses_its_state_undoes_the_rest(tmp_path):
    apir.save(tmp_path, advance(job()), picky=Picky(2))
    assert_refused(tmp_path, "does not fit picky: ValueError: too large", picky=(picky := Picky(1)))
    assert picky.value == 1


def test_the_meta_device(path, tmp_path):
    with pytest.raises(apir.Error, match=r"model.layers.0.up.weight is on the meta device"):
        apir.save(tmp_path / "new", model=on_meta(small))
    with pytest.raises(apir.Error, match="on the meta device; compile their model"):
        apir.load(path, job(None, partial(on_meta, small)))
    longer = job("tp=2", partial(on_meta, lambda: Stack(*small().layers, nn.Linear(6, 6))))["model"]
    with pytest.raises(apir.Error, match=r"no values that fit layers.3.weight.*apir.initialize"):
        apir.load(path, model=longer, strict=False)
    assert all(each.is_meta for each in longer.parameters())
    apir.load(path, model=apir.initialize(longer), strict=False)
    assert_identical(apir.full(longer.layers[0].up.weight), apir.load(path)["model"]["layers.0.up.weight"])


def test_mistaken_calls(path, tmp_path):
    model, loop = nn.Linear(2, 2), []
    loop.append(loop)
    new, file = tmp_path / "new", tmp_path / "weights.pt"
    file.touch()
    for call, message in [
        (lambda: apir.save(model), "path of the checkpoint first, not a Linear"),
        (lambda: apir.save("", model=model), "path of the checkpoint first"),
        (lambda: apir.save(Path("s3://bucket/x"), model=model), "URL that pathlib has shortened"),
        (lambda: apir.save(new, model, model), "second model only by name"),
        (lambda: apir.save(new), "nothing to save"),
        (lambda: apir.save(new, {1: model}), "strings as names"),
        (lambda: apir.save(new, apir=1), "reserved"),
        (lambda: apir.save(new, {"a": 1}, a=2), "used twice"),
        (lambda: apir.save(new, a={"b.c": 1, "b": {"c": 2}}), "have the name a.b.c"),
        (lambda: apir.save(new, step=1, weights_only=True), "needs a model"),
        (lambda: apir.save(new, loop=loop), "holds itself"),
        (lambda: apir.save(new, model=nn.LazyLinear(2)), "lazy module"),
        (lambda: apir.save(file, model=model), "a file is in its place"),
        (lambda: apir.save(file / "inside", model=model), "Not a directory"),
        (lambda: apir.load(new), "no such folder"),
        (lambda: apir.load(file), "is a file"),
        (lambda: apir.load(tmp_path), "the folder holds none"),
    ]:
        with pytest.raises(apir.Error, match=re.escape(message)):
            call()
    assert sorted(tmp_path.iterdir()) == [path, file]


def test_with_no_room_for_the_old_weights_nothing_is_loaded(tmp_path, monkeypatch):
    apir.save(tmp_path / "new", model=(new := torch.nn.Linear(2, 2)))
    before = (model := torch.nn.Linear(2, 2)).weight.clone()
    monkeypatch.setattr("apir.materialize.backup.IN_MEMORY_BYTES", 1)
    monkeypatch.setattr("shutil.disk_usage", lambda folder: types.SimpleNamespace(free=0))
    with pytest.raises(apir.Error, match="Set TMPDIR"):
        apir.load(tmp_path / "new", model=model)
    assert torch.equal(model.weight, before)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("shutil.disk_usage", lambda folder: types.SimpleNamespace(free=999 * (folder == ".")))
    apir.load(tmp_path / "new", model=model)
    assert torch.equal(model.weight, new.weight)
