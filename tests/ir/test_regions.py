"""Ops with regions, as text."""

import pytest
import torch

import apir
from apir.verify import interpreter as evaluate

LOOP = """
func @halve(%x: f32[4]) {
  %y, %trips = control.while %x {carried = 1}
    region condition(%x: f32[4]) {
      %top = aten.max %x
      %more = aten.gt %top {other = 1}
    }
    region body(%x: f32[4]) {
      %half = aten.mul.Scalar %x {other = 0.5}
    }
}
"""


def branch(then="%r = aten.neg %a", otherwise="%r = aten.abs %a", head="control.cond %p, %x"):
    regions = f"region then(%a: f32[4]) {{ {then} }} region else(%a: f32[4]) {{ {otherwise} }}"
    return f"mesh pp=2 func @f(%p: bool[], %x: f32[4]) {{ %y = {head} {regions} }}"


def nested(depth):
    body = "return %x"
    for _ in range(depth):
        args = "(%p: bool[], %x: f32[])"
        body = f"%y = control.cond %p, %p, %x region then{args} {{ {body} }} region else{args} {{ return %x }}"
    return f"func @f(%p: bool[], %x: f32[]) {{ {body} }}"


def test_a_loop_runs_before_and_after_the_passes():
    module, x = apir.parse(LOOP), torch.tensor([1.0, 2.0, 3.0, 8.0])
    assert str(apir.parse(str(module))) == str(module)
    for _ in range(2):
        torch.testing.assert_close(module.run(x), (x / 8, torch.tensor(3)))
        module = apir.default_passes().run(apir.parse(LOOP))


def test_patterns_and_walks_enter_regions_and_copies_are_their_own():
    module = apir.parse(branch(then="%n = aten.neg %a %r = aten.neg %n"))
    before = module.entry.copy()

    class Undo(apir.PatternPass):
        name, patterns = "undo", (apir.pattern("aten.neg(aten.neg(x))")(lambda builder, x: x),)

    Undo().run(module)
    assert [op.name for op in module.walk()] == ["control.cond", "aten.abs"]
    assert [op.name for op in before.walk_all()] == ["control.cond", "aten.neg", "aten.neg", "aten.abs"]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (branch(then="%r = aten.neg %x"), "%x is not defined"),
        (branch(then="%r = aten.sum %a"), r"result 0 is both f32\[\] and f32\[4\]"),
        (branch(then="return ()"), "equally many results"),
        (branch(then="%r = aten.neg %a : f32[4] on(1)"), "nothing in it names stages"),
        (branch(head="control.cond %p"), "region 'then' takes"),
        (branch(head="control.cond %x, %x"), "one element"),
        (branch(head="control.cond %p, %x {own_results = [1]}"), "two counts"),
        (branch(head="aten.neg %x"), "takes no region called 'then'"),
        (branch().replace("region else", "region then"), "no second region"),
        (LOOP.replace("carried = 1", "carried = 2"), "2 carried values"),
        (LOOP.replace("aten.mul.Scalar %x {other = 0.5}", "aten.sum %x"), "operand 0 is both"),
        (nested(9), "nest at most 8 deep"),
        ("options {shard = 3} func @f() {}", "'shard' takes globs"),
        ("options {stages = 3} func @f() {}", "'stages' takes a list of str"),
    ],
)
def test_mistakes_are_named(text, problem):
    with pytest.raises(apir.Error, match=problem):
        apir.parse(text)


def test_the_deepest_nesting_runs():
    assert apir.parse(nested(8)).run(torch.tensor(True), torch.tensor(2.0)) == (2,)


def test_a_loop_without_end_is_stopped(monkeypatch):
    monkeypatch.setattr(evaluate, "MAX_REGION_RUNS", 10)
    with pytest.raises(apir.Error, match="goes on too long"):
        apir.parse(LOOP).run(torch.full([4], torch.inf))
