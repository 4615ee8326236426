import copy

import pytest
import torch
from torch import nn

import apir
from apir.ir.pass_manager import Observer, Pipeline, flatten
from apir.passes.registry import default_passes, split_late
from apir.verify.checker import Checker
from apir.verify.example_inputs import example_inputs

MLP = """mesh dp=2, tp=2, pp=2
func @f(%x: f32[4, 6], %up: f32[6, 10] {role = "parameter"}, %down: f32[10, 6] {role = "parameter"}) {
  %a = aten.mm %x, %up      loc("model.py":10, "up")
  %b = aten.tanh %a         loc("model.py":11)
  %c = aten.mm %b, %down    loc("model.py":12, "down")
  %d = aten.sin %c          loc("model.py":13)
  %e = aten.sum %d          loc("model.py":14)
}"""


def rewrite(text, build, allowed=0.0):
    """A pass that replaces each match once."""

    class Rewrite(apir.Pass):
        name, tolerance = "rewrite", allowed

        def run(self, module):
            once = apir.pattern(text)(build)
            assert [op for op in module.walk() if once.rewrite(op) is not None], "nothing matched"

    return Rewrite()


def check(text, *passes, inputs=None):
    module = apir.parse(text)
    Pipeline(passes).run(module, [Checker(example_inputs(module) if inputs is None else inputs)])


def through(dtype, allowed=0.0):
    def build(builder, x):
        narrow = builder.aten.tanh(builder.aten._to_copy(x, dtype=dtype))
        return builder.aten._to_copy(narrow, dtype=x.type.dtype)

    return rewrite("aten.tanh(x)", build, allowed)


DROP_TANH = rewrite("aten.tanh(x)", lambda builder, x: x)


@pytest.mark.parametrize("dtype", ["f64", "f32", "bf16"])
def test_the_default_pipeline_changes_nothing(dtype):
    check(MLP.replace("f32", dtype), *default_passes())


@pytest.mark.parametrize("after", [each.name for each in default_passes().without("reuse-buffers")])
def test_a_fault_is_named_wherever_it_happens(after):
    with pytest.raises(apir.CheckError, match="the pass rewrite changed") as caught:
        check(MLP, *default_passes().insert_after(after, DROP_TANH))
    assert "removed aten.tanh at model.py:11" in str(caught.value)
    names = [each.name for each in default_passes()]
    if names.index(after) < names.index("split-pipeline"):
        assert "first differ at" in str(caught.value)
    assert "from aten.sum at model.py:14" in str(caught.value)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_fault_far_below_the_models_rounding_is_found_at_its_line(dtype):
    slightly = rewrite("aten.sin(x)", lambda builder, x: builder.aten.mul(builder.aten.sin(x), 1 + 1e-7))
    with pytest.raises(apir.CheckError, match=r"first differ at aten.mul at model.py:13"):
        check(MLP.replace("f32", dtype), slightly)


def test_a_change_that_is_made_good_is_not_blamed():
    class Both(apir.Pass):
        name = "both"

        def run(self, module):
            first, tanh, _, sine, _ = module.entry.ops
            first.set_operand(0, apir.Builder.before(first).aten.neg(first.operands[0]))
            tanh.set_operand(0, apir.Builder.before(tanh).aten.neg(first.result))
            sine.result.replace_uses_with(apir.Builder.before(sine).aten.cos(sine.operands[0]))

    with pytest.raises(apir.CheckError, match=r"first differ at aten.cos at model.py:13"):
        check(MLP, Both())


def test_a_narrowing_cast_is_seen_and_a_tolerance_allows_it():
    for allowed in (0.0, 1e-6):
        with pytest.raises(apir.CheckError, match="tolerance"):
            check(MLP, through(torch.bfloat16, allowed))
    check(MLP, through(torch.bfloat16, 0.05), *default_passes())


def test_a_tolerance_covers_only_its_own_pass():
    slightly = rewrite("aten.sin(x)", lambda builder, x: builder.aten.mul(builder.aten.sin(x), 1.0001))
    with pytest.raises(apir.CheckError):
        check(MLP, through(torch.bfloat16, 0.05), slightly)


def test_computing_wider_and_casting_back_is_rounding():
    check(MLP.replace("f32", "bf16"), through(torch.float32))


def test_a_result_that_is_zero_but_for_rounding_is_no_fault():
    text = """func @f(%x: f32[5, 7]) {
      %m = aten.mean %x {dim = [0]}  %c = aten.sub %x, %m  %s = aten.sum %c {dim = [0]} }"""
    flipped = rewrite("aten.sum(x, [0])", lambda builder, x: builder.aten.sum(builder.aten.flip(x, [0]), [0]))
    check(text, flipped)


@pytest.mark.parametrize("fill", ["-inf", "nan", "-3e38"])
def test_masked_values_neither_alarm_nor_hide_a_fault(fill):
    text = f"""func @f(%x: f32[4], %mask: bool[4]) {{
      %t = aten.tanh %x  %y = aten.masked_fill %t, %mask {{value = {fill}}} }}"""
    inputs = [torch.tensor([1.0, 2.0, 3.0, 4.0]), torch.tensor([True, False, False, False])]
    check(text, through(torch.float64), inputs=inputs)
    with pytest.raises(apir.CheckError, match=r"3 of 4 elements differ; \[3\] was 0.999"):
        check(text, DROP_TANH, inputs=inputs)


def test_a_mask_that_covers_most_elements_hides_nothing():
    text = "func @f(%x: f32[9], %m: bool[9]) { %t = aten.tanh %x  %y = aten.masked_fill %t, %m {value = -3e38} }"
    with pytest.raises(apir.CheckError, match="2 of 9 elements differ"):
        check(text, DROP_TANH, inputs=[torch.arange(1.0, 10.0), torch.arange(9) > 1])


def test_a_new_nan_and_a_changed_integer_are_faults():
    with pytest.raises(apir.CheckError, match="is nan"):
        check(MLP, rewrite("aten.tanh(x)", lambda builder, x: builder.aten.sqrt(x), allowed=10.0))
    with pytest.raises(apir.CheckError):
        swapped = rewrite("aten.argmax(x)", lambda builder, x: builder.aten.argmin(x))
        check("func @f(%x: f32[4]) { %i = aten.argmax %x }", swapped)


def test_ops_that_pick_their_own_dtype_are_widened_too():
    text = """func @f(%i: i64[4], %x: f32[4]) {
      %one = aten.ones {size = [4]}  %third = aten.div %i {other = 3}
      %a = aten.add %one, %third  %b = aten.add %a, %x  %t = aten.tanh %b }"""
    slightly = rewrite("aten.tanh(x)", lambda builder, x: builder.aten.mul(builder.aten.tanh(x), 1 + 1e-7))
    with pytest.raises(apir.CheckError):
        check(text, slightly)


def test_an_op_on_bits_keeps_its_dtype():
    check("func @f(%x: f32[4]) { %t = aten.tanh %x  %bits = aten.view.dtype %t {dtype = i32} }", through(torch.float64))


def test_a_kernel_without_float64_is_checked_in_its_own_precision():
    @torch.library.custom_op("checking_test::single", mutates_args=())
    def single(x: torch.Tensor) -> torch.Tensor:
        return x @ torch.eye(4, dtype=torch.float32)

    single.register_fake(torch.empty_like)
    text = "func @f(%x: f32[4]) { %t = aten.tanh %x  %y = checking_test.single %t }"
    with pytest.warns(UserWarning, match="own precision"):
        check(text, through(torch.float64))
    with pytest.warns(UserWarning, match="own precision"), pytest.raises(apir.CheckError):
        check(text, DROP_TANH)


@pytest.mark.parametrize("exact", [False, True])
def test_draws_compare_and_inputs_and_generators_are_left_alone(exact):
    source = f"u8[{len(torch.get_rng_state())}]" if exact else "i64[]"
    results, draw = ("%n, %state", "") if exact else ("%n", ", draw = 0")
    text = f"""mesh dp=2 func @f(%x: f32[6, 4], %r: {source} {{role = "random"}}) {{
      {results} = rng.fill %r {{method = "normal_", args = [], size = [6, 4], dtype = f32{draw}}}
      %y = aten.mul %x, %n  %z = aten.tanh %y }}"""
    x, state = torch.ones(6, 4), torch.get_rng_state()
    check(text, *default_passes(), inputs=[x])
    with pytest.raises(apir.CheckError):
        check(text, DROP_TANH, inputs=[x])
    assert torch.equal(state, torch.get_rng_state()) and torch.equal(x, torch.ones(6, 4))


def test_a_pass_that_breaks_the_module_or_its_signature_is_named():
    class MoreResults(apir.Pass):
        name = "more"

        def run(self, module):
            module.entry.add_result(module.entry.args[0])

    with pytest.raises(apir.CheckError, match="more changed the function's signature"):
        check(MLP, MoreResults())
    text = "func @f(%w: f32[5, 2], %i: i64[3]) { %y = aten.embedding %w, %i }"
    shifted = rewrite("aten.embedding(w, i)", lambda builder, w, i: builder.aten.embedding(w, builder.aten.add(i, 5)))
    with pytest.raises(apir.CheckError, match="after the pass rewrite the module no longer runs"):
        check(text, shifted)


def test_wrong_inputs_and_useless_ones():
    with pytest.raises(apir.Error, match="takes 3 tensors, but 1"):
        check(MLP, DROP_TANH, inputs=[torch.ones(4, 6)])
    with pytest.raises(apir.Error, match=r"%up: f32\[6, 10\] is a tensor of torch.float32 with shape \[4, 6\]"):
        check(MLP, DROP_TANH, inputs=[torch.ones(4, 6)] * 3)
    with pytest.warns(UserWarning, match="all NaN"):
        check("func @f(%x: f32[2]) { %y = aten.tanh %x }", DROP_TANH, inputs=[torch.full((2,), torch.nan)])


class Tagger(nn.Module):
    def __init__(self, with_batch_norm):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
        self.norm = nn.BatchNorm1d(8) if with_batch_norm else nn.Identity()
        self.head.weight = self.embed.weight

    def forward(self, ids):
        hidden = self.norm(self.layer(self.embed(ids)).flatten(0, 1))
        return nn.functional.cross_entropy(self.head(hidden), ids.flatten())


@pytest.mark.slow
@pytest.mark.parametrize("rng", ["fast", "exact"])
def test_checking_a_model_changes_neither_its_loss_nor_its_buffers_nor_the_generator(rng):
    model, ids, outcomes = Tagger(with_batch_norm=True), torch.randint(11, (5, 3)), []
    for is_checked in (False, True):
        compiled = apir.compile(copy.deepcopy(model), apir.Mesh(dp=2, tp=2), rng=rng, check=is_checked)
        torch.manual_seed(0)
        outcomes.append(apir.full([compiled(ids), *compiled.buffers(), torch.get_rng_state()]))
    assert all(map(torch.equal, *outcomes))


@pytest.mark.slow
def test_the_text_of_a_model_reads_back_and_runs_after_every_pass():
    model = Tagger(with_batch_norm=False).double().eval()
    module = apir.capture(model, apir.Mesh(pp=2, tp=2), ids := torch.randint(11, (2, 3)))
    tensors, loss, seen = [*module.bound.values(), ids], model(ids), []
    expected = (loss, *torch.autograd.grad(loss, list(model.parameters())))

    class ReadBack(Observer):
        def after(self, a_pass, module):
            parsed = apir.parse(text := str(module))
            assert str(parsed) == text
            torch.testing.assert_close(parsed.run(*tensors), expected)
            seen.append(a_pass)

    default_passes().run(module, [ReadBack()])
    assert len(seen) == len(flatten(default_passes()))


@pytest.mark.parametrize("faulty", flatten(default_passes()), ids=lambda each: each.name)
def test_a_fault_in_any_builtin_pass_is_traced_to_it(faulty, monkeypatch):
    """One run covers all members of a group, and all late passes."""
    sound = type(faulty).run
    # The interpreter itself lowers a split module, so a fault in lowering shows as soon as there is one.
    blamed = "outline-stages" if faulty.name == "lower-to-ranks" else faulty.name

    def run(self, module):
        sound(self, module)
        for function in module.functions[1:] or module.functions:
            for index, (result, attrs) in enumerate(zip(function.results, function.result_attrs)):
                if attrs.get("slot") == "result0" or function is module.entry:
                    function.terminator.set_operand(index, apir.Builder.after(result.producer).aten.mul(result, 2.0))

    module = apir.parse(MLP.replace("dp=2, tp=2, pp=2", "dp=2"))
    checker, (early, late) = Checker(example_inputs(module)), split_late(default_passes())
    monkeypatch.setattr(type(faulty), "run", run)
    with pytest.raises(apir.CheckError, match=f"the pass {blamed} changed 1 of 1 results"):
        checker.check_late(early.run(module, [checker]), late, is_linear=True)
