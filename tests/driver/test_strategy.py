import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import apir
from apir.ir.pass_manager import flatten

STORED = apir.Strategy(
    shard={"*.up.weight": ("tp", None), "head.weight": (("dp", "tp"), None)},
    inputs={"source": (None, "dp")},
    check=True,
    rng="exact",
    microbatches=3,
    schedule="gpipe",
    stages=["layers.2"],
    bucket_mb=5,
    device="cpu",
    timeout=30.5,
)


def test_version_1_opens():
    assert apir.Strategy.load(Path(__file__).with_name("strategy_version1.json")) == STORED


def test_an_edited_pipeline_of_version_1_still_trains():
    """It names groups that were single passes, with their options, and none of the late passes."""
    strategy = apir.Strategy.load(Path(__file__).with_name("strategy_version1_passes.json"))
    reference, x = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)), torch.randn(8, 8)
    model = apir.compile(copy.deepcopy(reference), apir.Mesh(dp=2, pp=2), strategy)
    for each in (reference, model):
        each(x).square().mean().backward()
    assert "schedule gpipe, 2 micro-batches" in str(apir.explain(model))
    for own, expected in zip(model.parameters(), reference.parameters()):
        torch.testing.assert_close(apir.full(own.grad), expected.grad)


@pytest.mark.parametrize("name", ["plan.json", "plan.yaml", "PLAN.YML"])
def test_round_trip(tmp_path, name):
    STORED.save(tmp_path / name)
    assert apir.Strategy.load(tmp_path / name) == STORED


def test_passes_are_saved_by_name(tmp_path):
    passes = apir.default_passes().without("assign-stages")
    apir.Strategy(passes=passes).save(tmp_path / "plan.json")
    loaded = apir.Strategy.load(tmp_path / "plan.json").passes
    assert [each.name for each in loaded] == [each.name for each in passes]
    assert [(type(each), vars(each)) for each in flatten(loaded)] == [
        (type(each), vars(each)) for each in flatten(passes)
    ]


def test_a_pass_that_could_not_be_loaded_is_not_saved(tmp_path):
    class Local(apir.Pass):
        name = "local"

    with pytest.raises(apir.Error, match="cannot save the pass local"):
        apir.Strategy(passes=[Local()]).save(tmp_path / "plan.json")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "text"), [("a.json", '{\r\n"rng": "exact"}\r\n'), ("a.yaml", "rng: exact  # é\r\n")])
def test_files_as_windows_saves_them(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert apir.Strategy.load(tmp_path / name) == apir.Strategy(rng="exact")


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.json", '{"version": 2}', "version 2"),
        ("a.json", '{"rng": "exact",}', "line 1"),
        ("a.json", '{"rng": "exact", "rng": "fast"}', "'rng' twice"),
        ("a.yaml", "rng: exact\nrng: fast", "'rng' twice"),
        ("a.json", "[" * 100_000, "cannot read"),
        ("a.json", " " * 2**21, "limit"),
        ("a.yaml", "", "nothing"),
        ("a.yaml", "microbatchs: 2", "did you mean microbatches"),
        ("a.yaml", "rng: !!python/name:os.getcwd", "cannot read"),
        ("a.toml", "", "must end in"),
    ],
    ids=range(10),
)
def test_bad_files_name_the_cause(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(apir.Error, match=words) as caught:
        apir.Strategy.load(tmp_path / name)
    assert name in str(caught.value)
