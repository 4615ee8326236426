import io
import json
import random

import pytest
import torch
from safetensors.torch import save_file

import apir
from apir.checkpoint import reader
from apir.checkpoint.formats import arrays
from apir.checkpoint.formats.safetensors import SafetensorsReader
from apir.ir.dims import Dim, Factor
from apir.ir.mesh import Axis
from apir.ir.shards import points, shard_of
from apir.ir.types import TensorType
from apir.storage.safetensors import DTYPES


def random_type(draw):
    axes = [Axis("a", 2), Axis("b", 3)]
    owners, dims = [draw.randrange(3) for _ in axes], []
    for index in range(draw.randint(0, 3)):
        segments = []
        for _ in range(draw.randint(1, 2)):
            sizes = [draw.randint(1, 4) for _ in range(draw.randint(1, 3))]
            places = sorted(draw.randrange(len(sizes)) for _ in axes)
            homes = {axis: place for axis, owner, place in zip(axes, owners, places) if owner == index}
            segments.append([Factor(n, tuple(a for a in homes if homes[a] == i)) for i, n in enumerate(sizes)])
        dims.append(Dim.of(segments))
    return TensorType(torch.float64, tuple(dims))


def test_any_shard_is_read_with_no_other_byte(tmp_path, monkeypatch):
    counts = []

    class Counting(io.FileIO):
        def readinto(self, into):
            counts.append(super().readinto(into[:50]))  # The system may return less than was asked for.
            return counts[-1]

    monkeypatch.setattr(arrays, "FileIO", Counting)
    monkeypatch.setattr(arrays, "BUFFER_BYTES", 256)
    # As a rank at `at` would see its tensor.
    monkeypatch.setattr(reader, "local_shards", lambda shard: [(at, shard)])
    monkeypatch.setattr(reader, "type_of", lambda shard: type)
    draw = random.Random(0)
    types = [type for type in (random_type(draw) for _ in range(200)) if type.numel < 3000]
    wholes = {str(i): torch.arange(type.numel).float().reshape(type.shape) for i, type in enumerate(types)}
    save_file(wholes, tmp_path / "x.safetensors")
    stored, empty = SafetensorsReader(tmp_path / "x.safetensors"), 0
    for (name, whole), type in zip(wholes.items(), types):
        for at in points(type.axes):
            counts.clear()
            shard = torch.full(type.local_shape(at), -1.0, dtype=torch.float64)
            stored.fill(name, shard)
            assert torch.equal(shard, shard_of(whole, type, at).double()), (type, at)
            assert sum(counts) == 4 * shard.numel()
            empty += not shard.numel()
    assert empty


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_each_dtype_is_read_as_the_library_writes_it(tmp_path, dtype):
    whole = torch.tensor([[0, 1, 2], [3, 4, 96]]).to(dtype)
    save_file({"odd": torch.ones(3, dtype=torch.uint8), "x": whole, "none": torch.ones(0, 2)}, tmp_path / "x")
    stored, target = SafetensorsReader(tmp_path / "x"), torch.empty(3, 2, dtype=torch.complex128).t()
    stored.fill("x", target)
    assert stored.tensors["x"].dtype == dtype and torch.equal(target, whole.to(torch.complex128))


def test_a_file_that_ends_early_is_an_error(tmp_path):
    save_file({"x": torch.ones(4)}, tmp_path / "x")
    stored = SafetensorsReader(tmp_path / "x")
    chunks = stored.tensors["x"].chunks
    chunks[0] = chunks[0]._replace(sizes=(5,))
    with pytest.raises(apir.Error, match="cut short"):
        stored.fill("x", torch.empty(5))


def test_tensors_are_found_whatever_the_order_of_the_header(tmp_path):
    ranges = {"a": [3, 4], "b": [0, 2], "empty": [2, 2], "c": [2, 3]}
    entries = {
        name: {"dtype": "U8", "shape": [end - at], "data_offsets": [at, end]} for name, (at, end) in ranges.items()
    }
    header = json.dumps(entries).encode()
    (tmp_path / "x").write_bytes(len(header).to_bytes(8, "little") + header + bytes(range(4)))
    stored = SafetensorsReader(tmp_path / "x")
    for name, (at, end) in ranges.items():
        assert stored.fill(name, torch.empty(end - at)).tolist() == list(range(at, end))
