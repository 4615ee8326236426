import weakref

import pytest
import torch

from apir.runtime.comm.recycling import Recycler

LIKE = torch.empty(4096, 2048).t()


@pytest.mark.parametrize(
    "alias", [torch.Tensor.detach, lambda x: x[1], torch.Tensor.untyped_storage, torch.Tensor.numpy]
)
def test_memory_is_used_again_only_after_its_last_alias(alias):
    recycler = Recycler()
    first = recycler.empty_like(LIKE)
    address, kept = first.data_ptr(), alias(first)
    del first
    second = recycler.empty_like(LIKE)
    assert second.data_ptr() != address
    del kept
    assert recycler.empty_like(LIKE).data_ptr() == address


def test_a_result_is_an_ordinary_tensor():
    recycler = Recycler()
    with torch.inference_mode():
        recycler.empty_like(LIKE)
    x = recycler.empty_like(LIKE.int())
    assert (x.shape, x.dtype, x.is_contiguous(), x.is_inference()) == (LIKE.shape, torch.int32, True, False)


def test_blocks_of_old_sizes_are_released():
    recycler = Recycler()
    recycler.empty_like(LIKE)
    old = weakref.ref(recycler._blocks[LIKE.nbytes][0])
    recycler.empty_like(LIKE.double())
    assert old() is None
