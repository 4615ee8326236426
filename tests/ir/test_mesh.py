import pickle

import pytest

import apir
from apir import Mesh


@pytest.fixture(autouse=True)
def embedded(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)


def launch(monkeypatch, rank, size):
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", str(size))


def test_a_mesh_is_a_value_whatever_the_order_of_its_axes():
    mesh = Mesh(tp=2, rows=3, dp=2, pp=2)
    assert list(mesh) == ["pp", "dp", "rows", "tp"] and mesh.size == 24
    assert (
        len({mesh, Mesh.parse(str(mesh)), Mesh.parse(" rows = 3,pp=2,dp=2,tp=2,"), pickle.loads(pickle.dumps(mesh))})
        == 1
    )
    assert Mesh(a=2, b=2) != Mesh(b=2, a=2) and Mesh().size == 1


def test_tp_is_innermost_and_pp_outermost():
    mesh = Mesh(dp=3, tp=2, pp=2)
    assert mesh.coordinates(9) == {"pp": 1, "dp": 1, "tp": 1}
    assert [mesh.group(9, axis) for axis in mesh] == [(3, 9), (7, 9, 11), (8, 9)]


def test_this_process(monkeypatch):
    mesh = Mesh(dp=3, tp=2)
    assert (mesh.rank, mesh.data_rank, mesh.data_size) == (0, 0, 1)
    launch(monkeypatch, 5, 6)
    assert (mesh.rank, mesh.data_rank, mesh.data_size) == (5, 2, 3)


def test_minus_one_takes_the_rest_of_the_world(monkeypatch):
    assert Mesh(dp=-1, tp=2) == Mesh(dp=1, tp=2)
    launch(monkeypatch, 0, 6)
    assert Mesh(dp=-1, tp=2) == Mesh(dp=3, tp=2)
    with pytest.raises(apir.Error, match="does not divide 6"):
        Mesh(dp=-1, tp=4)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("dp=0", "positive integer"),
        ("dp=-1,tp=-1", "only one"),
        ("dp=2,dp=2", "twice"),
        ("dp", "write it like"),
        ("d p=2", "ASCII letters"),
        ("mb=2", "microbatches="),
        ("a=2000,b=2000", "the limit"),
    ],
)
def test_mistakes(text, words):
    with pytest.raises(apir.Error, match=words):
        Mesh.parse(text)


@pytest.mark.parametrize("size", [2.0, True, "2", None])
def test_a_size_is_an_int(size):
    with pytest.raises(apir.Error, match="positive integer"):
        Mesh(dp=size)
