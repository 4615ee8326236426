"""The checksum of the ops that made a sharded tensor, by which ranks tell that they have drifted apart."""

from unittest import mock

import pytest
import torch
from sharded_tensors import sharded

VALUES = torch.arange(8.0).view(4, 2)


def history_after(compute, by_fast_path=True):
    x, y = sharded(VALUES, "tp=2", "tp"), sharded(VALUES, "tp=2", "tp")
    # Embedded ranks keep no history, and these ops do not communicate.
    with mock.patch.object(x.world, "is_embedded", False):
        x.mul_(2)
        with mock.patch("apir.tensor.elementwise.NUMBERS", frozenset({int, float} if by_fast_path else ())):
            result = compute(x, y)
    return result._shards.history, result._shards.version


@pytest.mark.parametrize("compute", [lambda x, y: x.addcmul_(y, x, value=0.5), lambda x, y: y / 3])
def test_the_fast_path_gives_the_history_of_the_general_one(compute):
    assert history_after(compute) == history_after(compute, by_fast_path=False)


def test_numbers_count_by_their_values():
    numbers = (-1, -2, 0.5, float("nan"), float("nan"))
    histories = [history_after(lambda x, y, number=number: x.add_(number)) for number in numbers]
    assert len(set(histories)) == 4 and histories[3] == histories[4]
