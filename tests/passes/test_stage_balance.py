import pytest
import torch
from torch import nn

import apir
from apir.cost.ops import multiplications


@pytest.mark.parametrize("schedule", ["zbv", "interleaved"])
def test_the_rank_with_a_large_head_gets_fewer_layers(schedule):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(12)), nn.Linear(64, 64 * 10))
    module = apir.capture(model, apir.Mesh(pp=2), torch.ones(4096, 64))
    module.options |= {"schedule": schedule}
    for each in list(apir.default_passes())[:3]:
        each.run(module)
    forward = [op for op in module.walk() if op.name == "aten.addmm"]
    loads = [sum(multiplications(op) for op in forward if op.stages == (rank,)) for rank in (0, 1)]
    assert max(loads) / sum(loads) <= 12 / 22
