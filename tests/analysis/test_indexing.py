"""The sort by expert is undone only where that is provably the same."""

import pytest
import torch

import apir


class Routed(torch.nn.Module):
    def __init__(self, choose=None, count=None, restore=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4, 4, 4))
        self.choose = choose or (lambda x: x.argmax(-1))
        self.count = count or (lambda ids: torch.histc(ids.float(), 4, 0, 3))
        self.restore = restore or (lambda rows, order: rows[order.argsort()])

    def forward(self, x):
        ids, order = self.choose(x).sort(stable=True)
        return self.restore(torch._grouped_mm(x[order], self.weight, self.count(ids).cumsum(0).int()), order)


def by_written_inverse(rows, order):
    return rows[torch.empty_like(order).index_put((order,), torch.arange(len(order)))]


@pytest.mark.parametrize(
    ("changes", "is_undone"),
    [
        ({}, True),
        ({"choose": lambda x: (9 * x[:, 0]).long() % 4}, True),
        ({"restore": by_written_inverse}, True),
        ({"restore": lambda rows, order: rows.sum(0)}, True),
        ({"choose": lambda x: (x[:, 0] > 0).long() * 3}, False),
        ({"count": lambda ids: torch.histc(ids.float(), 4, 0, 7)}, False),
        ({"count": lambda ids: torch.histc(ids.float(), 4, 0, 3).flip(0)}, False),
        ({"restore": lambda rows, order: rows}, False),
        ({"restore": lambda rows, order: rows[order]}, False),
        ({"restore": lambda rows, order: rows.cumsum(0)[order.argsort()]}, False),
    ],
)
def test_the_sort_goes_only_if_nothing_depends_on_it(changes, is_undone):
    torch.manual_seed(0)
    model, x = Routed(**changes), torch.randn(12, 4)
    with torch.no_grad():
        module = apir.capture(model, apir.Mesh(dp=2), x)
        apir.default_passes().find("canonicalize").run(module)
        torch.testing.assert_close(module.run(x)[0], model(x))
    assert is_undone == all(op.name != "aten.sort" for op in module.walk())
