"""The work that is read from a product's rule, against PyTorch's own count."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import apir
from apir.cost import ops as cost


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def multiplications(function, *tensors):
    module = apir.capture(Applied(function), apir.Mesh(dp=2), *tensors)
    next(each for each in apir.default_passes() if each.name == "canonicalize").run(module)
    return sum(map(cost.multiplications, module.walk()))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (torch.bmm, [(2, 3, 4), (2, 4, 5)]),
        (lambda x, weight: F.conv2d(x, weight, stride=2, groups=2), [(3, 4, 9, 11), (6, 2, 3, 2)]),
        (lambda x, weight: F.conv_transpose1d(x, weight, stride=2), [(3, 4, 9), (4, 5, 3)]),
    ],
)
def test_work_of_a_product(function, shapes):
    tensors = list(map(torch.randn, shapes))
    with FlopCounterMode(display=False) as counter:
        function(*tensors)
    assert 2 * multiplications(function, *tensors) == counter.get_total_flops()


def test_the_work_of_attention_grows_with_both_lengths():
    query, key = torch.randn(2, 3, 5, 4), torch.randn(2, 3, 7, 4)
    assert multiplications(F.scaled_dot_product_attention, query, key, key) == 2 * 3 * 5 * 7 * 4


def test_more_experts_are_no_more_work():
    ends = torch.tensor([2, 2, 6], dtype=torch.int32)
    assert multiplications(torch._grouped_mm, torch.randn(6, 4), torch.randn(3, 4, 8), ends) == 6 * 4 * 8
