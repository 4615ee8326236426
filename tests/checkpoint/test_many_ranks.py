"""What a checkpoint costs with many ranks."""

import pickletools
import zlib

import numpy
import pytest
import torch
from checkpointed import advance, assert_identical, everything, job
from processes import run_in_processes
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import apir
from apir.checkpoint.formats import dcp_metadata
from apir.checkpoint.formats.chunk_table import ChunkTable
from apir.checkpoint.formats.native import Index, encode_index, read_index
from apir.checkpoint.reader import StoredTensor
from apir.comm.connections import ConnectionPool
from apir.storage.boxes import Box

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def test_the_index_of_900_tensors_on_1024_ranks_is_small(tmp_path):
    """As for Llama-3 8B and its AdamW on fsdp=128, tp=8. Some ranks also write replicated tensors."""
    ranks, index = numpy.arange(1024), Index("many")
    index.files = {f"__{rank}_{'0' * 16}.distcp": 2**30 for rank in ranks}
    starts, sizes, length = numpy.zeros(1024, int), numpy.tile([32, 512], (1024, 1)), 32 * 512 * 4 + 1577
    for number in range(900):
        offsets = numpy.stack([ranks // 8, ranks % 8], 1) * sizes
        rows = numpy.column_stack([offsets, sizes, ranks, starts, ranks * 0 + length])
        key = f"optimizer.state.model.layers.{number}.self_attn.o_proj.weight.exp_avg"
        index.tensors[key] = StoredTensor(torch.float32, (4096, 4096), "cuda", ChunkTable(rows, 2))
        index.paths[key] = (key,)
        starts += length + 4 + 18_000 * (ranks == number // 9)
    data = encode_index(index, dcp_metadata.pickled_metadata(index))
    assert len(data) < 2**20
    (tmp_path / ".metadata").write_bytes(data)
    (chunk,) = read_index(tmp_path).table(key).near([Box((32, 1024), torch.empty(32, 512))])
    assert chunk == ((32, 1024), (32, 512), (f"__10_{'0' * 16}.distcp", rows[10, -2], length, None))


def test_pytorch_reads_the_packed_index_without_apir(tmp_path, monkeypatch):
    state = advance(job("fsdp=2,tp=2")) | {"empty": torch.zeros(0, 3), "step": 4}
    monkeypatch.setattr("secrets.token_hex", lambda size: "00" * size)
    monkeypatch.setattr("apir.checkpoint.folder._can_rename", lambda *_, **__: True)
    apir.save(tmp_path / "listed", state)
    monkeypatch.setattr(dcp_metadata, "MAX_LISTED_CHUNKS", 0)
    apir.save(tmp_path / "packed", state)
    packed, listed = (FileSystemReader(tmp_path / name).read_metadata() for name in ("packed", "listed"))
    assert (packed.state_dict_metadata, packed.storage_data) == (listed.state_dict_metadata, listed.storage_data)
    dcp_to_torch_save(tmp_path / "packed", tmp_path / "full.pt")
    assert_identical(torch.load(tmp_path / "full.pt")["model"], everything(state)["weights"])
    outer = pickletools.genops((tmp_path / "packed" / ".metadata").read_bytes())
    inner = zlib.decompress(next(argument for _, argument, _ in outer if isinstance(argument, bytes)))
    assert not any(str(argument).startswith("apir.checkpoint") for _, argument, _ in pickletools.genops(inner))


def peers_in_a_save(path):
    peers, post = set(), ConnectionPool.post

    def noting(pool, purpose, verb, x, peer, *others):
        peers.update([peer] if purpose == "checkpoint" else [])
        return post(pool, purpose, verb, x, peer, *others)

    ConnectionPool.post, rank = noting, apir.Mesh().rank
    apir.save(path, own=torch.full([2], rank), background=True).wait()
    assert apir.load(path)["own"].tolist() == [rank] * 2
    return sorted(peers)


def test_the_ranks_of_a_save_talk_along_a_tree(tmp_path):
    assert run_in_processes(peers_in_a_save, 6, tmp_path) == [[1, 2, 4], [0], [0, 3], [2], [0, 5], [4]]
