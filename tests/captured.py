"""Small models for tests of capture, and comparing a compiled model with its uncompiled twin."""

import copy
import inspect
import operator
import os

import pytest
import torch
from watching import Watch

import apir
from apir.frontend.guards.invocation import Invocation
from apir.frontend.guards.side_effects import reachable_tensors

MESH = apir.Mesh(dp=2)


class Apply(torch.nn.Module):
    """`function(self, *inputs)`, with a weight `w`, a layer `linear` and a buffer `total`, all in float64."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        self.w, self.linear = torch.nn.Parameter(torch.randn(6)), torch.nn.Linear(6, 6)
        self.register_buffer("total", torch.randn(6))
        for name, member in members.items():
            setattr(self, name, member)
        self.double()

    def forward(self, *inputs, **named):
        return self.function(self, *inputs, **named)


def rows(*shape):
    return torch.randn(shape or (4, 6), dtype=torch.float64)


class Twins:
    """A model compiled with exact random numbers, and an uncompiled copy."""

    def __init__(self, model, mesh=MESH):
        self.eager = copy.deepcopy(model)
        self.watch = Watch(id)
        self.compiled = apir.compile(model, mesh, rng="exact", passes=self.watch.before("canonicalize"))

    def __iter__(self):
        return iter((self.eager, self.compiled))

    @property
    def compilations(self):
        return len(self.watch.seen)

    def agree(self, use):
        """What `use(model)` returns, and the gradients, buffers and generator after a backward through that."""
        start, outcomes = torch.get_rng_state(), []
        for model in self:
            torch.set_rng_state(start)
            model.zero_grad()
            returned = use(model)
            tensors = reachable_tensors(returned)
            if roots := [tensor for tensor in tensors if tensor.requires_grad]:
                sum((number + 1) * root.sin().sum() for number, root in enumerate(roots)).backward()
            gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
            needs = [tensor.requires_grad for tensor in tensors]
            outcomes.append(apir.full([tensors, needs, gradients, model.state_dict(), torch.get_rng_state()]))
        torch.testing.assert_close(outcomes[1], outcomes[0])
        return returned

    def call(self, *args, **kwargs):
        """Each twin gets its own copy of the arguments, which must end up equal too."""

        def use(model):
            own_args, own_kwargs = copy.deepcopy((args, kwargs))
            return model(*own_args, **own_kwargs), own_args, own_kwargs

        return self.agree(use)[0]


def line_of(function, marker="# here"):
    lines, first = inspect.getsourcelines(function)
    return first + next((number for number, line in enumerate(lines) if marker in line), 0)


def assert_refused(model, match, *args, at=None):
    """The error names the line of `at` that ends in `# here` (or its first), and the model is left as it was."""
    at, args = at or model.function, args or (rows(),)
    before = Invocation(model, model, args, {})
    with pytest.raises(apir.Error, match=match) as caught:
        apir.capture(model, MESH, *args)
    assert f"{os.path.basename(at.__code__.co_filename)}:{line_of(at)}" in str(caught.value), caught.value
    after = Invocation(model, model, args, {})
    assert after.key == before.key
    assert all(map(operator.is_, after.state.objects[: after.first_argument_object], before.state.objects))
