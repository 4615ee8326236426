"""`create_graph=True` through a captured call."""

import pytest
import torch
from captured import Apply
from models import Residual, Stack, rows
from torch import nn
from training import assert_mesh_changes_nothing, gradients

import apir

pytestmark = pytest.mark.filterwarnings("ignore::apir.CaptureWarning")


def penalize(model, output, x):
    (slope,) = torch.autograd.grad(output.sin().sum(), x, create_graph=True)
    (slope.square().sum() + output.sum()).backward()
    return gradients(model), x.grad, dict(model.state_dict()), torch.rand(1)


def penalty_with_dropout_and_buffers(parallel):
    layers = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)), nn.Dropout(0.3), nn.BatchNorm1d(6), Residual()
    model, x = parallel(Stack(*layers)), rows(5)[0][0].requires_grad_()
    output = model(x)
    torch.rand(3)
    return penalize(model, output, x)


def model_fed_by_itself(parallel):
    model, x = Stack(Residual(), Residual()), rows(4)[0][0].requires_grad_()
    model.layers[0].up.weight.register_hook(lambda gradient: 2 * gradient)
    parallel(model)
    return penalize(model, model(model(x)), x)


def hessian_times_vector(parallel):
    model = parallel(Stack(Residual(), Residual()))
    first = torch.autograd.grad(model(*rows(5)[0]), list(model.parameters()), create_graph=True)
    return torch.autograd.grad(sum(each.sin().sum() for each in first), list(model.parameters()))


def state_set_by_the_first_call(parallel):
    def forward(self, x):
        scale, self.is_new = 3 if self.is_new else 1, False
        return self.linear(scale * x)

    model, x = parallel(Apply(forward, is_new=True)), rows(4)[0][0].requires_grad_()
    return penalize(model, model(x), x), model.is_new


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def several_outputs_and_a_custom_function(parallel):
    def forward(self, x):
        h = self.linear(x) * Cube.apply(self.w)
        return {"size": len(x), "part": h[:, :2], "rest": [h, h.detach(), h.tanh()]}

    model, x = parallel(Apply(forward)), rows(4)[0][0].requires_grad_()
    output = model(x)
    return penalize(model, output["part"] * output["rest"][2][:, 2:4], x)


@pytest.mark.parametrize("mesh", ["dp=2", "fsdp=2,tp=2,pp=2"])
@pytest.mark.parametrize(
    "scenario",
    [
        penalty_with_dropout_and_buffers,
        model_fed_by_itself,
        hessian_times_vector,
        state_set_by_the_first_call,
        several_outputs_and_a_custom_function,
    ],
)
def test_as_eager(scenario, mesh):
    assert_mesh_changes_nothing(scenario, mesh, rng="exact")


def test_it_warns_once_and_gradients_stay_plain_under_dp():
    model, x = apir.compile(Stack(), apir.Mesh(dp=2)), rows(4)[0][0].requires_grad_()
    with pytest.warns(apir.CaptureWarning, match="create_graph=True at test_rerun.py") as seen:
        for _ in range(2):
            penalize(model, model(x), x)
    assert len(seen) == 1 and all(type(each.grad) is torch.Tensor for each in model.parameters())


@pytest.mark.parametrize(
    ("layer", "change", "words"),
    [
        (nn.Dropout(), lambda model: None, 'rng="exact"'),
        (nn.Tanh(), lambda model: model.eval(), "changed since"),
        (nn.Tanh(), lambda model: model.load_state_dict(Stack(Residual()).state_dict(), assign=True), "changed since"),
        (nn.Tanh(), lambda model: model.layers[0].up.bias.detach().add_(1), "changed in place"),
    ],
)
def test_what_cannot_be_repeated_is_refused(layer, change, words):
    model, x = apir.compile(Stack(Residual(), layer), apir.Mesh(dp=2)), rows(4)[0][0].requires_grad_()
    output = model(x)
    change(model)
    with pytest.raises(apir.Error, match=words):
        penalize(model, output, x)
