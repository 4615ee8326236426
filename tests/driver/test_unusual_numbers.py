"""Complex numbers, constants that only compare equal, fused weights with odd heads, and observers."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from models import Residual, rows, stirred
from torch import nn
from torch.ao import quantization
from training import assert_mesh_changes_nothing, assert_same, gradients, snapshot, train

import apir


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.first, self.second = function, Residual(), Residual()
        stirred(self)

    def forward(self, x, z):
        y = self.function(self.first(x), z)
        return y, self.second(y.abs()).sum()


def signs(h, z):
    copied = [h.copysign(each) for each in (0.0, -0.0, math.nan, -math.nan)]
    filled = [h.masked_fill(h > 0, each).signbit() for each in (0.0, -0.0)]
    # A decomposition of an op is made once for equal attributes.
    padded = [F.threshold(h, 0.5, each).signbit() for each in (0.0, -0.0)]
    return sum(2**index * each for index, each in enumerate([*copied, *filled, *padded]))


FUNCTIONS = {
    "scalars": lambda h, z: (1j * h).exp() / (2 - 1j) + (1 + 2j) / (h + 1j) + torch.add(h, z, alpha=1j),
    "powers": lambda h, z: (h + 1j) ** (1 + 1j) + 2j**h,
    "conjugates": lambda h, z: (h * z).conj().imag + torch.view_as_real(z.resolve_conj()).sum(-1),
    "branch_cut": lambda h, z: sum(
        torch.full_like(z, complex(-4, zero)).sqrt() * h**n for n, zero in ((1, 0.0), (2, -0.0))
    ),
    "signs": signs,
}


@pytest.mark.parametrize("mesh", ["fsdp=2", "pp=2"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_and_gradients_are_those_of_the_uncompiled_model(name, mesh):
    def scenario(parallel):
        model, x, z = parallel(Applying(FUNCTIONS[name])), rows(4)[0][0], torch.randn(4, 6, dtype=torch.complex128)
        results = [model(x, z), model(x, z.conj())]
        sum(loss for _, loss in results).backward()
        return snapshot(results), gradients(model)

    assert_mesh_changes_nothing(scenario, mesh)


@pytest.mark.parametrize("name", ["scalars", "branch_cut", "signs"])
def test_the_text_keeps_every_constant(name):
    model, x, z = Applying(FUNCTIONS[name]), rows(4)[0][0], torch.randn(4, 6, dtype=torch.complex128)
    module = apir.capture(model.requires_grad_(False), apir.Mesh(dp=2), x, z)
    parsed = apir.default_passes().run(apir.parse(str(module)))
    assert_same(parsed.run(*module.bound.values(), x, z), model(x, z))


def test_inferred_types_and_expansions_tell_equal_constants_apart():
    module = apir.parse("""
    func @f(%x: bool[2], %y: f32[2]) {
      %a = aten.mul.Scalar %x {other = true}  %b = aten.mul.Scalar %x {other = 1}  %c = aten.mul.Scalar %x {other = 1.0}
      %d = aten.fill.Scalar %y {value = 0.0}  %e = aten.fill.Scalar %y {value = -0.0}
    }""")
    *products, zeros, negative = apir.default_passes().run(module).run(torch.ones(2, dtype=torch.bool), torch.ones(2))
    assert [each.dtype for each in products] == [torch.bool, torch.int64, torch.float32]
    assert not zeros.signbit().any() and negative.signbit().all()


@pytest.mark.parametrize(
    ("dtype", "written", "given", "matches"),
    [("f32", "1", "1.0", True), ("i64", "1", "1.0", False), ("f32", "0", "-0.0", False), ("f32", "-0.0", "0.0", False)],
)
def test_a_pattern_matches_only_a_number_that_means_the_same(dtype, written, given, matches):
    found = []

    class Finding(apir.PatternPass):
        name = "finding"
        patterns = (apir.pattern(f"aten.mul.Scalar(x, {written})")(lambda builder, x: found.append(x)),)

    Finding().run(apir.parse(f"func @f(%x: {dtype}[2]) {{ %y = aten.mul.Scalar %x {{other = {given}}} }}"))
    assert bool(found) == matches


class SlicedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(6, 3 * 56), nn.Linear(56, 6)
        stirred(self)

    def forward(self, x, target):
        fused = self.qkv(x[None])
        q, k, v = (fused[..., at : at + 56].unflatten(-1, (7, 8)).transpose(1, 2) for at in (0, 56, 112))
        q, k = (torch.cat([-each[..., 4:], each[..., :4]], -1) + each for each in (q, k))
        return F.mse_loss(self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))[0], target)


@pytest.mark.parametrize("mesh", ["tp=2", "tp=3"])
def test_a_placed_fused_weight_whose_heads_do_not_divide_compiles_again(mesh):
    assert_mesh_changes_nothing(lambda parallel: train(parallel(SlicedAttention()), rows(4, 5)), mesh)


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_quantization_aware_training(is_calibrated):
    """Only observers that have yet to get their sizes run in eager fallback."""

    def trained(parallel):
        torch.manual_seed(0)
        model = nn.Sequential(quantization.QuantStub(), nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 6))
        model.qconfig = quantization.get_default_qat_qconfig("x86", 1)
        model, batches = quantization.prepare_qat(model), [torch.randn(2, 4, 6) for _ in range(3)]
        if is_calibrated:
            model(batches[0][0])
        return train(parallel(model), batches, lambda model, batch: F.mse_loss(model(batch[0]), batch[1]))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error" if is_calibrated else "ignore", apir.CaptureWarning)
        expected = trained(lambda model: model)
        for mesh in (apir.Mesh(fsdp=2), apir.Mesh(pp=2)):
            assert_same(trained(lambda model, mesh=mesh: apir.compile(model, mesh)), expected, 1e-5)
