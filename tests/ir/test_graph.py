"""Editing a function, and the verifier that catches bad edits."""

import random

import pytest
import torch

import apir
from apir import Builder
from apir.ir.builder import Rebuild
from apir.ir.verifier import verify

TEXT = """mesh dp=2, pp=2
func @f(%x: f32[4@dp], %whole: f32[4]) {
  %a = aten.neg %x : f32[4@dp] on(1) backward loc("model.py":3)
  %b = aten.mul %a, %a : f32[4@dp] on(1)
}"""


@pytest.fixture
def module():
    return apir.parse(TEXT)


def names(ops):
    return [op.name for op in ops]


def test_uses_and_producers(module):
    neg, mul = module.walk()
    assert neg.result.uses == [mul, mul] and names(mul.result.uses) == ["return"]
    assert neg.result.producer is neg and neg.operands[0].producer is None


def test_types_and_attributes_cannot_be_overwritten(module):
    neg, _ = module.walk()
    with pytest.raises(AttributeError):
        neg.result.type = neg.operands[0].type
    with pytest.raises(TypeError):
        neg.attrs["dim"] = 0


def test_a_value_can_be_replaced_by_one_computed_from_it(module):
    neg, mul = module.walk()
    builder = Builder.after(neg)
    new = builder.aten.tanh(builder.aten.abs(neg.result))
    neg.result.replace_uses_with(new)
    assert mul.operands == (new, new) and names(neg.result.uses) == ["aten.abs"]
    verify(module)
    with pytest.raises(apir.Error, match="cannot replace"):
        new.replace_uses_with(builder.aten.sum(new))


def test_erasing(module):
    neg, mul = module.walk()
    with pytest.raises(apir.Error, match=r"model.py:3: aten.mul still uses"):
        neg.erase()
    mul.result.replace_uses_with(neg.result)
    mul.erase()
    assert module.entry.ops == [neg] and names(neg.result.uses) == ["return"]
    for misuse in (mul.erase, lambda: Builder.before(mul)):
        with pytest.raises(apir.Error, match="erased"):
            misuse()


def test_a_walk_skips_new_and_erased_ops():
    module = apir.parse("func @f(%x: f32[2]) { %a = aten.neg %x  %b = aten.abs %x  return %a }")
    seen = []
    for op in module.walk():
        seen.append(op.name)
        module.entry.ops[-1].erase()
        Builder.after(op).aten.tanh(op.result)
    assert seen == ["aten.neg"]


def test_dead_ops_go_but_sends_stay():
    text = "func @f(%x: f32[2]) { %a = aten.neg %x  %b = aten.abs %a  %c = aten.sin %x  pipe.send %c {to = 0} return }"
    (entry := apir.parse(text).entry).erase_dead_ops()
    assert names(entry.ops) == ["aten.sin", "pipe.send"]


def test_order_follows_position_wherever_ops_are_inserted(module):
    generator = random.Random(0)
    for _ in range(300):
        generator.choice([Builder.before, Builder.after])(generator.choice(module.entry.ops)).aten.neg(
            module.entry.args[0]
        )
    orders = [op.order for op in module.walk()]
    assert orders == sorted(set(orders))


def test_the_builder_picks_overloads_infers_types_and_keeps_the_place(module):
    neg, _ = module.walk()
    builder = Builder.after(neg)
    total = builder.aten.sum(neg.result, [0], dtype=torch.float64)
    assert (
        str(total.type) == "f64[] partial(dp) on(1)" and total.producer.definition.full_name == "aten.sum.dim_IntList"
    )
    assert (total.producer.location, total.producer.is_backward) == (neg.location, True)
    assert str(builder.dist.all_reduce(total, axis=module.axis("dp")).type) == "f64[] on(1)"
    assert [value.type.dtype for value in builder.aten.max(module.entry.args[1], 0)] == [torch.float32, torch.int64]


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda builder, x: builder.aten.nope(x), "no op called"),
        (lambda builder, x: builder.aten.mm(x, x), "at model.py:3"),
        (lambda builder, x: builder.aten.neg_(x), "side effects"),
        (lambda builder, x: builder.aten.neg(x, size=1), "its arguments are self"),
        (lambda builder, x: builder.dist.all_gather(x), "needs the attribute 'axis'"),
    ],
)
def test_a_failed_build_leaves_nothing_behind(module, build, words):
    before = str(module)
    with pytest.raises(apir.Error, match=words):
        build(Builder.before(module.entry.ops[0]), module.entry.args[0])
    assert str(module) == before and len(module.entry.args[0].uses) == 1


def test_a_rebuild_infers_everything_from_new_argument_types(module):
    x, whole = module.entry.args
    rebuild = Rebuild(module.entry, {x: whole.type})
    for op in module.walk():
        rebuild.copy(op)
    assert str(rebuild.finish().results[0].type) == "f32[4] on(1)"
    assert str(module.entry.results[0].type) == "f32[4@dp] on(1)"


def test_the_verifier_finds_a_stale_type(module):
    module.entry.ops[0].set_operand(0, module.entry.args[1])
    with pytest.raises(apir.Error, match=r"aten.neg at model.py:3: .* but its operands give \[f32\[4\] on\(1\)\]"):
        verify(module)


def test_the_verifier_finds_a_use_before_its_definition_or_from_another_function(module):
    neg, mul = module.walk()
    for wrong in (mul.result, apir.parse(TEXT).entry.args[0]):
        neg.set_operand(0, wrong)
        with pytest.raises(apir.Error, match="operand 0 is not defined before it"):
            verify(module)


def test_a_value_on_another_stage_is_wrong_only_once_layouts_match():
    module = apir.parse("mesh pp=2 func @f(%x: f32[2] on(0)) { %y = aten.neg %x : f32[2] on(1) }")
    module.guarantees.append("layouts-match")
    with pytest.raises(apir.Error, match="reshard it first"):
        verify(module)
