import math
import random
from pathlib import Path

import pytest
import torch

import apir
from apir.ir import syntax
from apir.ir.dims import Dim
from apir.ir.mesh import Axis
from apir.ir.syntax import ParseError
from apir.ir.types import TensorType

VERSION_1 = Path(__file__).with_name("version1.apir").read_text()
BY_HAND = """// Megatron's MLP
mesh dp=2, tp=2
func @step(%x: f32[8@dp, 768], %up: f32[768, 3072@tp], %down: f32[3072@tp, 768]) {
  %h = aten.mm %x, %up : f32[8@dp, 3072@tp]                loc("model.py":12, "mlp.up")
  %p = aten.mm %h, %down : f32[8@dp, 768] partial(tp)      loc("model.py":13, "mlp.down")  // summed away
  %y = dist.all_reduce %p {axis = tp} : f32[8@dp, 768]     loc("model.py":13, "mlp.down")
}
"""


def test_version_1_reads_and_prints_back():
    module = apir.parse(VERSION_1)
    assert str(module) == VERSION_1
    assert (module.mesh, module.microbatches) == (apir.Mesh(dp=2, tp=2, pp=2), 2)
    product, _, reduction, _, send = module.entry.ops
    assert (product.location.module, product.location.origin, product.stages) == ("mlp.up", 3, (0,))
    assert reduction.is_backward and reduction.attrs == {"axis": Axis("tp", 2)} and send.stages == (0,)


def test_lowered_text_of_version_1_still_runs():
    """Two stages with dropout, lowered before there were late passes. The sums are those that it gave then."""
    module = apir.parse(Path(__file__).with_name("version1_lowered.apir").read_text())
    *weights_and_inputs, _, tangent = (
        torch.full(arg.type.shape, 0.25, dtype=torch.float64) for arg in module.entry.args
    )
    loss, _, gradient, *_ = module.run(*weights_and_inputs, torch.Generator().manual_seed(0).get_state(), tangent)
    assert (loss.item(), gradient.sum().item()) == pytest.approx((23.452012524, 7.439580906))


@pytest.mark.parametrize("ending", ["}", "return %y }", "return (%y) }"])
def test_a_function_returns_what_it_names_or_else_what_nothing_uses(ending):
    entry = apir.parse(BY_HAND.replace("\n}", f"\n{ending}")).entry
    assert [value.name for value in entry.results] == ["y"]


def test_overloads_and_types_may_be_left_out_and_dims_are_made_canonical():
    text = "mesh tp=2 func @f(%x: f32[3*12@tp*64]) { %a = aten.add %x, %x  %b, %c = aten.max %a {dim = 0} }"
    module = apir.parse(text)
    assert [op.definition.full_name for op in module.walk()] == ["aten.add.Tensor", "aten.max.dim"]
    assert str(module.entry.ops[0].result.type) == "f32[3*768@tp]"


def test_crlf_and_a_byte_order_mark():
    assert str(apir.parse("\ufeff" + VERSION_1.replace("\n", "\r\n"))) == VERSION_1


def test_every_kind_of_attribute_and_awkward_names_come_back():
    names = ["f32", "none", "inf", "on", "func", "device", "complex", "partial", "contiguous_format"]
    module = apir.parse("func @f() {}", mesh=apir.Mesh(**dict.fromkeys(names, 2)))
    axes = tuple(Axis(name, 2) for name in names)
    module.entry.name = 'a "name"'
    module.entry.attrs = {
        "axes": axes,
        "words": (None, True, torch.float32, torch.contiguous_format, math.inf, -math.inf),
        "numbers": (1, 1.0, -(2**63), 1e-300, 1e22, complex(-0.5, math.inf)),
        "not a name": ('"\\\n\u00e9 // }', (), ((),)),
        "layouts": (Dim.split(5, *axes), TensorType(torch.bool, (Dim.split(2, axes[3]),))),
    }
    parsed = apir.parse(str(module))
    assert repr(parsed.entry.attrs) == repr(module.entry.attrs) and str(parsed) == str(module)
    assert math.isnan(apir.parse("func @f() attributes {x = nan} {}").entry.attrs["x"])


def test_an_op_without_a_location_is_known_by_its_line():
    module = apir.parse("func @f(%x: f32[2]) {\n\n  %y = aten.neg %x\n}", "folder/f.apir")
    assert str(module.entry.ops[0].location) == "f.apir:3" and "loc" not in str(module)


def test_the_error_shows_the_line_and_a_caret():
    with pytest.raises(apir.Error) as caught:
        apir.parse("func @f(%x: f32[2]) {\r\n\t%y = aten.neg %z\r\n}", "f.apir")
    assert str(caught.value).splitlines() == [
        "f.apir:2:16: error: %z is not defined before this use",
        " %y = aten.neg %z",
        "               ^",
    ]


def body(text):
    return f"mesh dp=2, pp=2 func @f(%x: f32[4@dp]) {{ {text} }}"


SPLIT = 'func @f() { pipe.run {schedule = [["F0", "B0"]], types = []} }'
# The error must point at the character after the bar.
MISTAKES = [
    ("|", "the text ends here"),
    ("func @f() {|", "'}'"),
    ("version |2 module <new syntax>", "version 2"),
    ("mesh dp=|0 func @f() {}", "from 1 to"),
    ("mesh dp=|-1 func @f() {}", "not negative"),
    ("mesh dp=2, |dp=2 func @f() {}", "twice"),
    ('device |"cpu; import os" func @f() {}', "device"),
    ("func @f() {} func |@f() {}", "already"),
    ("func @f(%x: |f33[2]) {}", "no dtype"),
    ("func @f(%x: f32[2@|tp]) {}", "no axis 'tp'"),
    ("func @f(%x: f32[|2.5]) {}", "whole number"),
    ("mesh a=2 func @f(%x: |f32[2@a, 2@a]) {}", "twice"),
    ("mesh a=2 func @f(%x: f32[2] partial(a:|mean)) {}", "reduction"),
    ("mesh a=2 func @f() attributes {|at = [1]} {}", "axes and indices"),
    ('mesh a=2 func @f() attributes {|at = [["a", 2]]} {}', "no index 2"),
    (f"func @f(%x: |f32[{', '.join('1' * 65)}]) {{}}", "64 dimensions"),
    (f"func @f(%x: |f32[{2**31}, {2**31}]) {{}}", "2**60"),
    (f"func @f(%x: f32[|{'9' * 5000}]) {{}}", "64 bits"),
    (f"func @f() attributes {{|a = {'[' * 5000}{']' * 5000}}} {{}}", "nest at most 16"),
    ("mesh mb=|5000 func @f() {}", "from 1 to 4096"),
    ('func @f() attributes {|microbatches = ["a"]} {}', "a list of int"),
    ('func @f(|%x: f32[2] {role = "weight"}) {}', "one of input, parameter"),
    ('func @f(|%x: f32[2] {role = "tangent"}) {}', "needs `of`"),
    ("func @f(|%x: f32[2] {prefer = [<3>]}) {}", "the shape of"),
    ("func @f(|%x: f32[2] {slot = f32[2]}) {}", "takes str"),
    ('func @f(|%x: f32[2]) attributes {phase = "forward"} {}', "'slot' or 'saved'"),
    (body('%y = aten.sum %x  return |%y {role = "gradient", of = 0}'), "its argument is f32[4]"),
    (body("%y = aten.neg %x backward  return |%y"), "a backward op computes"),
    ('func @f() { |pipe.run {schedule = [["F0", "B1"]], types = []} }', "a row for each stage"),
    (f"{SPLIT} func |@g() attributes {{stage = 0}} {{}}", "needs the attribute 'phase'"),
    (
        f'{SPLIT} func |@g(%x: f32[] {{slot = "v"}}) attributes {{stage = 0, phase = "forward"}} {{}}',
        "nothing provides",
    ),
    (body("|%x = aten.neg %x"), "defined twice"),
    (body("%y = |aten.nope %x"), "no op called"),
    (body("%y = |aten.mm %x, %x"), "PyTorch cannot infer"),
    (body("%y = aten.neg %x : |f32[4]"), "gives f32[4@dp]"),
    (body("%y = aten.neg %x : f32[4@dp] on(|2)"), "no stage 2"),
    (body("%y, %z = |aten.neg %x"), "1 results"),
    (body("%y = |aten.neg %x {a = 1}"), "no attribute 'a'"),
    (body("%y = aten.gelu %x {approximate = |tanh}"), "quotes"),
    (body("%y = aten.sum %x {dtype = f32, |dtype = f32}"), "twice"),
    (body('%y = aten.neg %x loc(|"a.py:1)'), "does not end"),
    (body('%y = aten.neg %x loc("C:|\\models":1)'), "escapes"),
    (body("%y = aten.neg |#x"), "unexpected character"),
    (body("%y = aten.mul %x {other = |exec(1, 2)}"), "complex"),
    (body("%y = |aten.add_ %x, %x"), "side effects"),
    (body('%y = |aten.from_file {filename = "weights"}'), "no op called"),
    (body('%y = |rng.call %x {op = "aten.from_file", filename = "weights"}'), "no op called"),
    (body('|aten._print {s = "text"}'), "no op called"),
    (body('%y = |profiler._record_function_enter {name = "a"}'), "no op called"),
    (body("%y = |aten.rand {size = [2]}"), "rng.fill"),
    (
        'mesh a=2 guarantees ["layouts-match"] func @f(%x: f32[2] partial(a)) { %y = |aten.tanh %x }',
        "reshard it first",
    ),
]


@pytest.mark.parametrize(("text", "words"), MISTAKES, ids=[words for _, words in MISTAKES])
def test_mistakes(text, words):
    with pytest.raises(ParseError) as caught:
        apir.parse(text.replace("|", ""))
    assert words in caught.value.problem
    assert (caught.value.line, caught.value.column) == (1, text.index("|") + 1)
    assert len(str(caught.value)) < 1500


def test_text_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(syntax, "MAX_CHARACTERS", len(VERSION_1) - 1)
    with pytest.raises(ParseError, match="more than"):
        apir.parse(VERSION_1)


def test_a_given_mesh_must_agree_with_the_text():
    with pytest.raises(ParseError, match="not for Mesh"):
        apir.parse(BY_HAND, mesh=apir.Mesh(dp=4))


def test_damaged_text_parses_or_gets_a_parse_error():
    generator, refused = random.Random(0), 0
    for _ in range(600):
        start, other = generator.randrange(len(VERSION_1)), generator.randrange(len(VERSION_1))
        insert = VERSION_1[other : other + generator.randrange(4)]
        try:
            printed = str(apir.parse(VERSION_1[:start] + insert + VERSION_1[start + generator.randrange(4) :]))
        except ParseError:
            refused += 1
        else:
            assert str(apir.parse(printed)) == printed
    assert 300 < refused < 600
