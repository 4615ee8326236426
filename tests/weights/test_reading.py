import io
import random

import pytest
import torch
from safetensors.torch import save_file

import apir
from apir.ir.dims import Dim, Factor
from apir.ir.mesh import Axis
from apir.ir.shards import points, shard_of
from apir.ir.types import TensorType
from apir.weights import header, reading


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


def test_any_piece_is_read_with_no_other_byte(tmp_path, monkeypatch):
    counts = []

    class Counting(io.FileIO):
        def readinto(self, into):
            counts.append(super().readinto(into[:50]))  # The system may return less than was asked for.
            return counts[-1]

    monkeypatch.setattr(header, "FileIO", Counting)
    monkeypatch.setattr(reading, "BUFFER_BYTES", 256)
    draw = random.Random(0)
    types = [type for type in (random_type(draw) for _ in range(200)) if type.numel < 3000]
    wholes = {str(i): torch.arange(type.numel).float().reshape(type.shape) for i, type in enumerate(types)}
    save_file(wholes, tmp_path / "x.safetensors")
    stored, empty = header.read_header(tmp_path / "x.safetensors"), 0
    for (name, whole), type in zip(wholes.items(), types):
        for at in points(type.axes):
            counts.clear()
            piece = torch.full(type.local_shape(at), -1.0, dtype=torch.float64)
            reading.read_piece(stored[name], type, at, piece)
            assert torch.equal(piece, shard_of(whole, type, at).double()), (type, at)
            assert sum(counts) == 4 * piece.numel()
            empty += not piece.numel()
    assert empty


@pytest.mark.parametrize("dtype", header.DTYPES.values(), ids=str)
def test_each_dtype_is_read_as_the_library_writes_it(tmp_path, dtype):
    whole = torch.tensor([[0, 1, 2], [3, 4, 96]]).to(dtype)
    save_file({"odd": torch.ones(3, dtype=torch.uint8), "x": whole, "none": torch.ones(0, 2)}, tmp_path / "x")
    stored, target = header.read_header(tmp_path / "x")["x"], torch.empty(3, 2, dtype=torch.complex128).t()
    reading.read_piece(stored, TensorType.of(dtype, (2, 3)), {}, target)
    assert stored.dtype == dtype and torch.equal(target, whole.to(torch.complex128))


def test_a_file_that_ends_early_is_an_error(tmp_path):
    save_file({"x": torch.ones(4)}, tmp_path / "x")
    stored = header.read_header(tmp_path / "x")["x"]
    with pytest.raises(apir.Error, match="cut short"):
        reading.read_piece(stored, TensorType.of(torch.float32, [5]), {}, torch.empty(5))
