import random

import pytest
import torch

from apir.storage.boxes import Box
from apir.storage.lazy import NotLazy, Source, keeping_last_computed, lazy


class Counted(Source):
    def __init__(self, values):
        self.values, self.count = values, 0

    def read(self, boxes):
        for offsets, target in boxes:
            target.copy_(self.values[tuple(slice(at, at + size) for at, size in zip(offsets, target.shape))])
            self.count += target.numel()


def random_move(draw, shape):
    dim, other = (draw.randrange(len(shape)) for _ in range(2))
    start = draw.randrange(shape[dim])
    length = draw.randint(1, shape[dim] - start)
    moves = [
        lambda x, y: x.transpose(dim, other).contiguous(),
        lambda x, y: x.narrow(dim, start, length).clone(),
        lambda x, y: torch.cat([y, x, y], dim - len(shape)),
        lambda x, y: x.chunk(2, dim)[-1],
        lambda x, y: x.double(),
        lambda x, y: torch.stack([x, y], dim) if len(shape) < 4 else x.select(dim, start),
        lambda x, y: x.unsqueeze(dim).squeeze(dim),
        lambda x, y: x.unbind(dim)[start] if len(shape) > 1 else x,
    ]
    return draw.choice(moves)


def test_a_box_of_rearranged_tensors_reads_only_its_own_elements():
    draw = random.Random(0)
    for _ in range(150):
        shape = [draw.randint(1, 4) for _ in range(draw.randint(1, 3))]
        sources = [Counted(torch.randn(shape)) for _ in range(2)]
        real, ours = [each.values for each in sources], [lazy(each, shape, torch.float32) for each in sources]
        for _ in range(4):
            move = random_move(draw, real[0].shape)
            real, ours = ([move(x, y), move(y, x)] for x, y in (real, ours))
        starts = [draw.randrange(size) for size in real[0].shape]
        expected = real[0][tuple(slice(start, start + draw.randint(1, 4)) for start in starts)]
        ours[0].read([Box(tuple(starts), found := torch.empty_like(expected))])
        assert torch.equal(found, expected) and sum(each.count for each in sources) == expected.numel()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.view(2, 2, 6).transpose(0, 1).reshape(4, 6),
        lambda x: x.flatten()[3:9],
        lambda x: x[:, ::2],
        lambda x: x[:1].expand(3, 6),
        lambda x: x.diagonal(),
        lambda x: torch.cat([x, x.new_zeros(1, 6)]),
        lambda x: (x * 3).half().float(),
        lambda x: x.view(torch.int32),
        lambda x: x.topk(2).indices,
        lambda x: x[torch.tensor([True, False, True, True])],
    ],
)
def test_other_ops_are_computed(function):
    values = torch.randn(4, 6)
    torch.testing.assert_close(function(lazy(Counted(values), (4, 6), values.dtype)).cpu(), function(values))


def test_a_computed_tensor_is_kept_from_block_to_block():
    source = Counted(torch.randn(4, 6))
    doubled, row = lazy(source, (4, 6), torch.float32) * 2, torch.empty(1, 6)
    with keeping_last_computed():
        for index in range(4):
            doubled.read([Box((index, 0), row)])
            assert torch.equal(row[0], source.values[index] * 2)
    assert source.count == 24


def test_what_would_lose_values_is_refused():
    x = lazy(Counted(torch.ones(2)), (2,), torch.float32)
    for lose in (x.zero_, lambda: x * torch.ones(2, device=x.device), lambda: torch.empty(2, device=x.device).copy_(x)):
        with pytest.raises(NotLazy):
            lose()
