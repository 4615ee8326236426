import pytest
import torch
import torch.nn.functional as F
from processes import run_in_processes
from torch import nn
from training import assert_same

import apir
from apir.kernels import randomness

X = torch.linspace(0.1, 0.9, 24).view(1, 2, 3, 4)


@pytest.mark.parametrize(
    "op",
    [
        lambda: torch.native_dropout(X, 0.5, True)[0],
        lambda: torch.poisson(X),
        lambda: torch.multinomial(X[0, 0], 2),
        lambda: torch.randperm(9),
        lambda: torch.randint_like(X, 99),
        lambda: torch.normal(X, X),
        lambda: F.rrelu(-X, training=True),
        lambda: F.scaled_dot_product_attention(X, X, X, dropout_p=0.5),
    ],
)
def test_a_random_op_leaves_the_default_generator_to_other_threads(op):
    start = torch.manual_seed(0).get_state()
    expected = [op(), torch.get_rng_state()]
    others = torch.manual_seed(1).get_state()

    def watched():
        assert torch.equal(torch.get_rng_state(), others)
        result = op()
        assert torch.equal(torch.get_rng_state(), others)
        return result

    assert_same(randomness.call(start, X.device, None, watched), expected, 0)


def draw_outside_a_call():
    def scenario(parallel, seed):
        torch.manual_seed(seed)
        model = parallel(nn.Linear(4, 4).double())
        dropped = F.dropout(model(torch.ones(4, 4).double()))
        nn.init.normal_(model.weight)
        nn.init.uniform_(model.weight.data[1], generator=torch.Generator().manual_seed(seed))
        model.weight.data.add_(torch.randn_like(model.weight))
        return apir.full([dropped, model(torch.ones(4, 4).double())])

    mesh = apir.Mesh(fsdp=2)
    assert_same(scenario(lambda model: apir.compile(model, mesh), mesh.rank), scenario(lambda model: model, 0))


def test_ops_on_sharded_tensors_draw_the_numbers_of_rank_0():
    run_in_processes(draw_outside_a_call, 2)
