"""Code that could tell fake or sharded tensors, or symbolic sizes, from real ones takes the uncompiled model's way."""

import numbers

import pytest
import torch
from captured import MESH, Apply, Twins, rows
from torch import nn

import apir

MESHES = [apir.Mesh(dp=2), apir.Mesh(fsdp=2), apir.Mesh(tp=2)]
OUTSIDE = torch.ones(6, dtype=torch.float64, requires_grad=True)


def asks_for_types(self, x):
    h = self.linear(x)
    answers = [type(x) is torch.Tensor, type(h) in (torch.Tensor,), type(self.linear.weight) is nn.Parameter]
    answers += [type(h).__name__ == "Tensor", isinstance(int, type), self.w.to(x.dtype) is self.w]
    answers += [h.__class__ is torch.Tensor, {torch.Tensor: True}.get(x.relu().__class__, False), type(int) is type]
    answers += [issubclass(type(int), type)]
    return h * sum(answer << number for number, answer in enumerate(answers))


@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_types_of_tensors(mesh):
    twins = Twins(Apply(asks_for_types), mesh)
    twins.call(rows())
    twins.call(rows(2, 6))
    assert "type" not in globals()


@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_types_of_tensors_op_by_op(mesh):
    twins = Twins(Apply(lambda self, x: asks_for_types(self, x) * x.sum().item()), mesh)
    with pytest.warns(apir.CaptureWarning):
        twins.call(rows())


def test_a_subclass_of_tensor_is_known_by_its_class():
    class Tagged(torch.Tensor):
        pass

    model, x = apir.compile(Apply(lambda self, x: self.linear(x) * (1 + isinstance(x, Tagged))), MESH), rows()
    plain = apir.full(model(x))
    torch.testing.assert_close(apir.full(model(x.as_subclass(Tagged))), 2 * plain)


def test_inference_mode():
    twins, x = Twins(Apply(lambda self, x: self.linear(x) * (1 + torch.is_inference_mode_enabled()))), rows()
    twins.call(x)
    with pytest.warns(apir.CaptureWarning, match="inference mode"):
        twins.agree(lambda model: torch.inference_mode()(model)(x))


@pytest.mark.parametrize(
    "is_number", [lambda n: isinstance(n, int), lambda n: type(n) is int, lambda n: isinstance(n, numbers.Integral)]
)
def test_types_of_sizes(is_number):
    twins = Twins(Apply(lambda self, x: self.linear(x) * (2 if is_number(len(x)) and len(x) > 8 else 1)))
    for count in (4, 5, 6, 7, 9, 10):
        twins.call(rows(count, 6))
    assert twins.compilations == 3


@pytest.mark.filterwarnings("ignore:.*nested tensors", "ignore::apir.CaptureWarning")
@pytest.mark.parametrize("reads_a_value", [False, True])
@pytest.mark.parametrize("mask_check", [False, True])
def test_an_encoder_in_inference_drops_its_padding(mask_check, reads_a_value):
    def forward(self, x, padding):
        return self.encoder(x * (x.sum().item() if reads_a_value else 1), src_key_padding_mask=padding)

    layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(6), mask_check=mask_check)
    nn.init.normal_(encoder.norm.bias)
    twins, x = Twins(Apply(forward, encoder=encoder).eval()), rows(4, 5, 6)
    on_the_right = torch.arange(5) >= torch.tensor([[5], [1], [3], [4]])
    for padding in (on_the_right, on_the_right.flip(1)):
        twins.agree(lambda model, padding=padding: torch.no_grad()(model)(x, padding))
    twins.call(x, on_the_right)


def test_functions_and_transforms_get_fake_tensors():
    class Twice(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    def forward(self, x, twice=Twice.apply):
        slope = torch.func.grad(lambda w: (w * x).sin().sum())(self.w)
        return twice(self.w) * Twice.apply(OUTSIDE) * slope + torch.vmap(torch.sum)(self.linear.weight)

    Twins(Apply(forward)).call(rows())


@pytest.mark.parametrize(
    "options", [{}, {"bias": False, "proj_size": 2}, {"bidirectional": True, "num_layers": 2, "batch_first": True}]
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_lstm(options):
    Twins(Apply(lambda self, x: self.layer(x), layer=nn.LSTM(6, 3, **options))).call(rows(4, 2, 6))
