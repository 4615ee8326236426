"""Train a model with and without apir, and compare everything that the two runs give."""

import torch
from torch.utils._pytree import tree_map_only

import apir


def snapshot(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), apir.full(tree))


def loss_of(model, batch):
    output = model(**batch) if isinstance(batch, dict) else model(*batch)
    return output if torch.is_tensor(output) else output[0]


def gradients(model):
    return snapshot({name: parameter.grad for name, parameter in model.named_parameters()})


def train(model, batches, loss_of=loss_of, optimizer=None):
    """Each step's loss and gradients, then the weights, buffers and optimizer state."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    steps = []
    for batch in batches:
        loss = loss_of(model, batch)
        loss.backward()
        steps.append((snapshot(loss), gradients(model)))
        optimizer.step()
        optimizer.zero_grad()
    return steps, snapshot(dict(model.state_dict())), snapshot(optimizer.state_dict()["state"])


def assert_same(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(apir.full(actual), expected, rtol=tolerance, atol=tolerance)


def assert_mesh_changes_nothing(scenario, mesh, tolerance=1e-9, **options):
    """`scenario(parallel)` calls `parallel(model)` on its models, which compiles them in the second run alone."""
    mesh = apir.Mesh.parse(mesh) if isinstance(mesh, str) else mesh
    torch.manual_seed(0)
    expected = scenario(lambda model: model)
    torch.manual_seed(0)
    actual = scenario(lambda model: apir.compile(model, mesh, **options))
    assert_same(actual, expected, tolerance)
