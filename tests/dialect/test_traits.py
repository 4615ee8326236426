import pytest
import torch

import apir
from apir.ir.patterns import apply_patterns
from apir.ir.traits import Trait


@torch.library.custom_op("traits_test::project", mutates_args=())
def project(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x @ w.t()


project.register_fake(lambda x, w: x @ w.t())
apir.rule(project, "m k, n k -> m n", linear=apir.each, traits="matmul")

TEXT = """
func @f(%x: f32[4, 8], %w: f32[8, 8]) {
  %t = aten.t %w
  %a = aten.mm %x, %t
  %b = traits_test.project %a, %w
  %c = aten.tanh %b
  %d = aten.sum.dim_IntList %c {dim = [1]}
  return %d
}
"""


def test_traits_come_from_rules_schemas_and_other_traits():
    t, _, custom, tanh, total = apir.parse(TEXT).entry.ops
    assert t.definition.traits == {Trait.VIEW, Trait.TRANSPOSE}
    assert custom.definition.traits == {Trait.MATMUL, Trait.CONTRACTION}
    assert tanh.has_trait("view", "pointwise") and not total.has_trait("view", "pointwise")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("trait.matmul(x, _)", ["aten.mm", "traits_test.project"]),
        ("trait.matmul(x)", []),
        ("trait.matmul(x, trait.view(_))", ["aten.mm"]),
        ("aten.tanh(trait.contraction(x, ...))", ["aten.tanh"]),
        ("trait.reduction(x, dim=[1])", ["aten.sum"]),
        ("trait.reduction(x, dim=[0])", []),
    ],
)
def test_patterns_match_by_trait(text, expected):
    seen = []
    apply_patterns(apir.parse(TEXT), [apir.pattern(text)(lambda builder, op: seen.append(op.name))])
    assert seen == expected


def test_an_unknown_trait():
    with pytest.raises(apir.Error, match="no trait 'matmull'; choose from pointwise"):
        apir.rule(project, "m k, n k -> m n", traits="matmull")
    with pytest.raises(apir.Error, match="no trait 'veiw'"):
        apir.pattern("trait.veiw(x)")(lambda builder: None)


def test_a_custom_op_cannot_pass_for_one_whose_attributes_passes_read():
    with pytest.raises(apir.Error, match="only built-in ops have the trait 'collective'"):
        apir.rule(project, "m k, n k -> m n", traits="collective")


def test_check_rule_tests_the_claim_of_new_memory():
    workspace = torch.zeros(3)

    @torch.library.custom_op("traits_test::negate", mutates_args=())
    def negate(x: torch.Tensor, reuses: bool) -> torch.Tensor:
        return torch.neg(x, out=workspace) if reuses else -x

    negate.register_fake(lambda x, reuses: torch.empty_like(x))
    apir.rule(negate, "_ -> _", traits="fresh")
    assert "the trait 'fresh'" in apir.check_rule(negate, (torch.randn(3), False))
    with pytest.raises(apir.CheckError, match=r"the trait 'fresh' fails .* shares memory"):
        apir.check_rule(negate, (torch.randn(3), True))


def test_a_view_cannot_claim_new_memory():
    torch.library.define("traits_test::same", "(Tensor(a) x) -> Tensor(a)")
    for op, traits in ((project, ["view", "fresh"]), (torch.ops.traits_test.same, "fresh")):
        with pytest.raises(apir.Error, match="cannot have the trait 'fresh'"):
            apir.rule(op, lambda call: None, traits=traits)
