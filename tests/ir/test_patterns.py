import re

import pytest

import apir
from apir.ir.patterns import apply_patterns
from apir.ir.verifier import verify


def module_of(*lines, args="%x: f32[4, 4], %y: f32[4, 4]"):
    return apir.parse(f"mesh dp=2, pp=2\nfunc @f({args}) {{\n" + "\n".join(lines) + "\n}")


def rewritten(module, *patterns):
    apply_patterns(module, patterns)
    verify(module)
    return [op.name.removeprefix("aten.") for op in module.walk()]


@apir.pattern("aten.neg(aten.neg(x))")
def negated_twice(builder, x):
    return x


@apir.pattern("aten.mul(x, aten.sigmoid(x))", "aten.mul(aten.sigmoid(x), x)")
def silu(builder, x):
    return builder.aten.silu(x)


def test_a_long_chain_collapses_in_one_rewrite_for_each_pair():
    module = module_of(*(f"%{i + 1} = aten.neg %{i}" for i in range(2001)), args="%0: f32[2]")
    assert apply_patterns(module, [negated_twice]) == 1000
    assert [op.operands for op in module.walk()] == [(module.entry.args[0],)]


@pytest.mark.parametrize(
    ("product", "ops"), [("%x, %s", ["silu"]), ("%s, %x", ["silu"]), ("%y, %s", ["sigmoid", "mul"])]
)
def test_a_repeated_name_is_one_value(product, ops):
    assert rewritten(module_of("%s = aten.sigmoid %x", f"%p = aten.mul {product}"), silu) == ops


def test_what_is_still_used_stays_and_the_new_op_is_like_the_old():
    lines = ["%s = aten.sigmoid %x", '%p = aten.mul %x, %s : f32[4, 4] on(1) backward loc("m.py":7)']
    module = module_of(*lines, 'return %p {role = "gradient", of = 0}, %s')
    assert rewritten(module, silu) == ["sigmoid", "silu"]
    made = module.entry.results[0].producer
    assert (made.stages, made.is_backward, made.location.line, made.result.name) == ((1,), True, 7, "p")


@pytest.mark.parametrize(
    ("text", "op", "matches"),
    [
        ("aten.add(x, 0)", "aten.add %x {other = 0.0}", True),
        ("aten.add(x, 0)", "aten.add %x {other = 1}", False),
        ("aten.add(x, 0)", "aten.add %x {other = false}", False),
        ("aten.add(x, 0)", "aten.add %x, %y", False),
        ("aten.add(x, _)", "aten.add %x, %y {alpha = 1}", True),
        ("aten.add(x, _)", "aten.add %x, %y {alpha = 2}", False),
        ("aten.add(x, _, ...)", "aten.add %x, %y {alpha = 2}", True),
        ("aten.add(x, _, alpha=1)", "aten.add %x, %y", True),
        ("aten.transpose(x, d, d)", "aten.transpose %x {dim0 = 1, dim1 = 1}", True),
        ("aten.transpose(x, d, d)", "aten.transpose %x {dim0 = 0, dim1 = 1}", False),
        ("aten.permute(x, [0, -1])", "aten.permute %x {dims = [0, -1]}", True),
        ("aten.cat([x])", "aten.cat %x", True),
        ("aten.cat([x])", "aten.cat %x, %y", False),
        ("aten._to_copy(x, dtype=torch.float32)", "aten._to_copy %x {dtype = f32}", True),
        ("aten.gelu(x, approximate='tanh')", "aten.gelu %x", False),
        ("dist.reshard(x, to=_)", "dist.reshard %x {to = f32[4, 4]}", True),
    ],
)
def test_literals_and_defaults(text, op, matches):
    assert apply_patterns(module_of(f"%r = {op}"), [apir.pattern(text)(lambda builder, x: x)]) == matches


def test_attributes_inner_values_and_the_op_are_captured():
    seen = []

    @apir.pattern("aten.neg(top := aten.max(x, dim=d)[0])")
    def look(builder, top, d, op):
        seen.append((top.name, d, op.result.name))

    module = module_of("%v, %i = aten.max %x {dim = 1}", "%a = aten.neg %v", "%b = aten.neg %i")
    assert rewritten(module, look) == ["max", "neg", "neg"] and seen == [("v", 1, "a")]


def test_an_op_with_several_results_is_replaced_by_as_many_values():
    @apir.pattern("aten.max(x, dim)")
    def apart(builder, x, dim):
        return builder.aten.amax(x, [dim]), builder.aten.argmax(x, dim)

    assert rewritten(module_of("%v, %i = aten.max %x {dim = 1}", "return %i"), apart) == ["argmax"]


def test_declining_and_changing_the_layout_leave_nothing_behind():
    @apir.pattern("aten.neg(x)")
    def declines(builder, x):
        builder.aten.abs(builder.aten.abs(x))

    @apir.pattern("aten.neg(x)")
    def gathers(builder, x):
        return builder.dist.reshard(x, to=x.type.replicated)

    assert rewritten(module_of("%r = aten.neg %x", args="%x: f32[4@dp]"), declines, gathers) == ["neg"]


def test_new_ops_and_ops_that_lose_a_user_are_tried_again():
    @apir.pattern("aten.sub(0, x)", "aten.rsub(x, 0)")
    def negation(builder, x):
        return builder.aten.neg(x)

    @apir.pattern("aten.abs(inner := aten.neg(x))")
    def if_unshared(builder, inner, x):
        return builder.aten.abs(x) if len(inner.uses) == 1 else None

    module = module_of("%n = aten.neg %x", "%a = aten.abs %n", "%b = aten.rsub %n {other = 0}")
    assert rewritten(module, negation, negated_twice, if_unshared) == ["abs"]
    assert module.entry.ops[0].operands == module.entry.results[1:] == (module.entry.args[0],)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda builder, x: builder.aten.neg(x), "still matches aten.neg"),
        (lambda builder, x: builder.aten.sum(x), "returned [f32[]] in place of [f32[4, 4]]"),
        (lambda builder, x: 3, "must return a value"),
        (lambda builder, x: builder.aten.nope(x), "failed on aten.neg at <text>:3"),
    ],
)
def test_bad_replacements(build, words):
    with pytest.raises(apir.Error, match=re.escape(words)):
        apply_patterns(module_of("%r = aten.neg %x"), [apir.pattern("aten.neg(x)")(build)])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("aten.neg(x", "cannot read"),
        ("x", "must be a call"),
        ("aten.nope(x)", "no op called"),
        ("aten.neg(x, dim=1)", "arguments of aten.neg are self"),
        ("aten.neg(x + 1)", "x + 1 is not"),
        ("aten.neg(print('evaluated'))", "no op called 'print'"),
        ("aten.neg(y)", "missing a required argument: 'x'"),
        ("aten.add(x, op)", "cannot capture 'op'"),
    ],
)
def test_bad_patterns_are_refused_when_declared(text, words):
    with pytest.raises(apir.Error, match=re.escape(words)):
        apir.pattern(text)(lambda builder, x: x)


def test_a_pattern_pass():
    class Tidy(apir.PatternPass):
        name = "tidy"
        patterns = (negated_twice,)

    module = module_of("%a = aten.neg %x", "%b = aten.neg %a")
    Tidy().run(module)
    assert module.entry.results == (module.entry.args[0],) and not module.entry.ops
