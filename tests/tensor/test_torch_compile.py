"""Optimizers and functions under `torch.compile`."""

import pytest
import torch
from sharded_tensors import assert_same, place, randn, sharded
from torch import nn


@pytest.mark.slow
def test_a_function_with_fullgraph_runs_and_stays_compiled_for_ordinary_tensors():
    graphs, runs = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: runs.append(1) or graph(*args)

    @torch.compile(backend=backend, fullgraph=True)
    def update(weights, rate):
        weights[0].sub_(rate * weights[1] / weights[1].norm())

    weight, gradient = randn(5, 3), randn(5, 3)
    pair = [sharded(weight, "fsdp=2", "fsdp"), sharded(gradient, "fsdp=2", "fsdp")]
    for _ in range(3):
        update([weight, gradient], torch.tensor(0.1))
        update(pair, torch.tensor(0.1))
    assert_same(pair[0], weight)
    assert (len(graphs), len(runs)) == (1, 3)


def test_other_models_that_go_through_the_same_wrapper_are_still_compiled():
    graphs = []
    compiling = torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    model = compiling(place(nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4), nn.Linear(4, 2)).double())[0])
    for _ in range(2):
        model(randn(3, 4))
    compiling(nn.Linear(3, 2))(torch.ones(3))
    assert len(graphs) == 1


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_the_step_of_an_optimizer(kind):
    def trained(prepare, wrap):
        torch.manual_seed(0)
        model = prepare(nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4), nn.Linear(4, 2)).double())
        optimizer = kind(model.parameters(), lr=torch.tensor(0.1, dtype=torch.float64))
        scheduler, step = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), wrap(optimizer.step)
        for _ in range(3):
            for each in model.parameters():
                each.grad = each.detach().sin()
            step()
            scheduler.step()
        return model.state_dict()

    assert_same(trained(place, torch.compile(backend="aot_eager")), trained(lambda model: model, lambda step: step))


def test_a_replicated_parameter_with_a_sharded_gradient():
    weight, gradient = nn.Parameter(randn(4)), randn(4)
    weight.grad = sharded(gradient, "dp=2", "dp")
    assert_same(torch.compile(lambda x: x + x.grad, backend="eager", fullgraph=True)(weight), weight + gradient)
