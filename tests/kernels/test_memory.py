import mmap
import sys

import pytest
import torch
from models import Residual, Stack, rows
from traffic import peak_bytes
from training import assert_mesh_changes_nothing, train

from apir.kernels import memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it goes with glibc")
LIKE, PAGE = torch.empty(0, dtype=torch.uint8), mmap.PAGESIZE


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    for name, value in {"LARGEST_KEPT": 1, "ARENA_BYTES": 8 * PAGE, "_arenas": [], "_is_keeping": lambda: 1}.items():
        monkeypatch.setattr(memory, name, value)


def pages(count):
    return memory.empty(LIKE, (count, PAGE))


@pytest.mark.parametrize(
    "alias", [torch.Tensor.detach, lambda x: x[1], torch.Tensor.untyped_storage, torch.Tensor.numpy]
)
def test_memory_is_used_again_only_after_its_last_alias(alias):
    first = pages(2)
    address, kept = first.data_ptr(), alias(first)
    del first
    second = pages(2)
    assert second.data_ptr() != address
    del kept
    assert pages(2).data_ptr() == address


def test_a_result_is_an_ordinary_tensor_that_the_profiler_sees():
    with torch.inference_mode():
        pages(1)
    x = memory.empty(LIKE.int(), (3, 5))
    assert (x.shape, x.dtype, x.is_contiguous(), x.is_inference()) == ((3, 5), torch.int32, True, False)
    assert peak_bytes(lambda: [pages(2).zero_(), pages(3).numel(), pages(1)]) == 5 * PAGE


def test_blocks_of_any_size_share_pages_and_never_overlap():
    start, live = pages(8).data_ptr(), {}
    assert [each.data_ptr() - start for each in (pages(3), pages(5))] == [0, 3 * PAGE]
    for turn, (slot, count) in enumerate(torch.randint(10, (200, 2), generator=torch.manual_seed(0)).tolist()):
        live[slot] = pages(count + 1).fill_(turn), turn
        assert all((block == value).all() for block, value in live.values())


@pytest.mark.parametrize(("mesh", "options"), [("dp=2,tp=2", {}), ("fsdp=2,pp=2", {"microbatches": 2})])
def test_training_in_recycled_memory(mesh, options):
    def scenario(parallel):
        return train(parallel(Stack(Residual(6, 12), Residual(6, 12))), rows(8, 8, 7))

    assert_mesh_changes_nothing(scenario, mesh, **options)
    assert memory._arenas
