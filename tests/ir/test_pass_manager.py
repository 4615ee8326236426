from dataclasses import dataclass
from typing import Literal

import pytest

import apir
from apir.ir.pass_manager import Observer, PassGroup, Pipeline, flatten
from apir.passes.pipeline_text import read_pipeline, write_pipeline


@dataclass
class Idle(apir.Pass):
    name = "idle"
    count: int | None = None
    rate: float = 0.5
    loud: bool = False
    mode: Literal["a", "b"] = "a"
    names: tuple[str, ...] = ()
    title: str = ""

    def run(self, module):
        pass


def names(pipeline):
    return [each.name for each in pipeline]


def test_editing_gives_a_new_pipeline():
    default = apir.default_passes()
    before = names(default)
    assert names(default.insert_before("canonicalize", Idle())) == ["idle", *before]
    assert names(default.insert_after(before[-1], Idle())) == [*before, "idle"]
    assert names(default.without("canonicalize")) == before[1:] and names(default) == before


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda passes: passes.without("canonicalise"), "it has canonicalize, plan-axes"),
        (lambda passes: passes.insert_after("canonicalize", Idle), r"write Idle\(\)"),
        (lambda passes: passes.insert_after("canonicalize", apir.Pass()), "needs a name"),
        (lambda passes: passes.without("canonicalize").run(apir.parse("func @f() {}")), "plan-axes runs too early"),
    ],
)
def test_mistakes(edit, words):
    with pytest.raises(apir.Error, match=words):
        edit(apir.default_passes())


def test_observers_nest_around_each_pass():
    events = []

    @dataclass
    class Log(Observer):
        name: str

        def before(self, a_pass, module):
            events.append(f"({self.name}")

        def after(self, a_pass, module):
            events.append(f"{self.name})")

    module = apir.parse("func @f() {}")
    assert Pipeline([Idle()]).run(module, [Log("a"), Log("b")]) is module
    assert events == ["(a", "(b", "b)", "a)"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("idle", Idle()),
        ("idle{count=3 rate=1e-3 loud mode=b}", Idle(3, 1e-3, True, "b")),
        ("idle{names=x,y.z,count=none}", Idle(names=("x", "y.z"))),
        ("idle{title='a {b}, c=d'}", Idle(title="a {b}, c=d")),
    ],
)
def test_options_are_read_by_their_annotations_and_written_back(text, expected):
    assert read_pipeline(text, {"idle": Idle}) == [expected]
    assert read_pipeline(write_pipeline([expected] * 2), {"idle": Idle}) == [expected] * 2


@pytest.mark.parametrize("options", ["count=1.5", "loud=maybe", "mode=c", "rate=print(1)"])
def test_an_option_of_the_wrong_type(options):
    with pytest.raises(apir.Error, match="of idle takes"):
        read_pipeline(f"idle{{{options}}}", {"idle": Idle})


@dataclass
class Planning(Idle):
    name = "planning"
    guarantees = ("planned",)


@dataclass
class Following(apir.Pass):
    name = "following"
    needs = ("planned",)
    count: int | None = None

    def run(self, module):
        pass


def grouped():
    return Pipeline([Idle(), PassGroup("plan", [Planning(), Following()])])


def test_editing_by_the_name_of_a_group_or_of_a_member():
    assert names(grouped().insert_after("plan", Idle())) == ["idle", "plan", "idle"]
    assert names(grouped().without("plan")) == ["idle"]
    inside = grouped().insert_before("following", Idle())
    assert names(inside) == ["idle", "plan"] and names(flatten(inside)) == ["idle", "planning", "idle", "following"]
    with pytest.raises(apir.Error, match="plan runs too early: it needs 'planned', which plan guarantees"):
        grouped().without("planning").run(apir.parse("func @f() {}"))


def test_a_late_pass_goes_with_the_pass_that_it_needs():
    late = Following()
    late.is_late = True
    assert names(Pipeline([Idle(), Planning(), late]).without("planning")) == ["idle"]


def test_options_of_a_group_reach_the_members_that_have_them():
    pipeline = grouped().with_options("plan", count=4, loud=True)
    assert flatten(pipeline) == [Idle(), Planning(count=4, loud=True), Following(count=4)]
    assert pipeline.find("plan") != grouped().find("plan") == grouped().find("plan")
    with pytest.raises(apir.Error, match="plan has no option 'cuont'"):
        pipeline.with_options("plan", cuont=4)


def test_observers_see_each_member_inside_its_group():
    events = []

    class Log(Observer):
        def before_group(self, group, module):
            events.append("(")

        def after(self, a_pass, module):
            events.append(a_pass.name)

        def after_group(self, group, module):
            events.append(")")

    assert grouped().run(apir.parse("func @f() {}"), [Log()]).guarantees == ["planned"]
    assert events == ["idle", "(", "planning", "following", ")"]


class Touch(apir.Pass):
    name = "touch"

    def run(self, module):
        module.entry = module.entry.copy()


class BuiltInTouch(Touch):
    __module__ = "apir.passes"


@pytest.mark.parametrize(
    ("passes", "verify_each", "count"),
    [
        ([Touch(), Idle(), Idle(), Touch()], None, 2),
        ([PassGroup("all", [BuiltInTouch()] * 3)], None, 1),
        ([PassGroup("all", [BuiltInTouch()] * 3)], True, 3),
        ([PassGroup("all", [BuiltInTouch(), BuiltInTouch(), Touch(), BuiltInTouch()])], None, 3),
        ([Touch()], False, 0),
    ],
)
def test_when_the_verifier_runs(monkeypatch, passes, verify_each, count):
    verified = []
    monkeypatch.setattr("apir.ir.pass_manager.verify", verified.append)
    Pipeline(passes).run(apir.parse("func @f() {}"), verify_each=verify_each)
    assert len(verified) == count


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda module: module.options.update(microbatches="2"), "the option 'microbatches' takes int"),
        (lambda module: module.options.update(zero_stage=True), "takes int, not true"),
        (lambda module: module.options.update(shard={"w": ("tp",)}), "takes globs with their layouts"),
        (lambda module: module.entry.args[0].attrs.update(role="output"), "argument 0 of @f: the role"),
        (lambda module: module.entry.result_attrs[0].update(role="gradient", of=1), "result 0 of @f: .* needs `of`"),
        (lambda module: module.entry.attrs.update(cuts=("a",)), "a list of int"),
    ],
)
def test_the_verifier_checks_options_and_the_interface_after_a_pass(damage, words):
    class Damage(apir.Pass):
        name = "damage"

        def run(self, module):
            damage(module)

    module = apir.parse("options {mine = 1} func @f(%x: f32[2]) { return %x }")
    with pytest.raises(apir.Error, match=f"damage left the IR invalid: .*{words}"):
        Pipeline([Idle(), Damage()]).run(module)
