"""The late passes as a part of `apir.compile`: when they run, and what may stand among them."""

from dataclasses import dataclass
from types import ModuleType

import pytest
import torch
from torch import nn
from training import assert_mesh_changes_nothing, gradients

import apir
from apir.dialect.inplace import OUT_VARIANTS
from apir.ir.pass_manager import flatten
from apir.passes.lowering import prune_backward
from apir.passes.lowering.prune_backward import PruneBackward
from apir.passes.pipeline_text import read_pipeline, write_pipeline
from apir.passes.registry import complete, known_passes
from apir.runtime import executable
from apir.verify import checker

RELEASED = (
    "canonicalize,plan-axes,assign-stages,propagate-sharding,recompute,route-tokens,shard-state,insert-collectives,"
    "sync-gradients,split-pipeline,lower-to-ranks"
)


class LossAndRoots(nn.Module):
    """The roots' derivative is infinite, so zeros in place of their absent gradient would give NaN."""

    def __init__(self):
        super().__init__()
        self.layer, self.zeros = nn.Linear(3, 3), nn.Parameter(torch.zeros(3))

    def forward(self, x):
        h = self.layer(x).exp().tanh()
        return h.sum(), (h * self.zeros).sqrt()


def train_on_the_loss(parallel):
    model = parallel(LossAndRoots().double())
    model(torch.randn(4, 3).double())[0].backward()
    assert model.zeros.grad is None
    return gradients(model)


def generated_code(monkeypatch, **options):
    written, generate = [], executable.generate
    with monkeypatch.context() as patch:
        patch.setattr(executable, "generate", lambda functions: written.append(generate(functions)) or written[-1])
        assert_mesh_changes_nothing(train_on_the_loss, "dp=2", **options)
    return "".join(written)


def test_a_pipeline_that_ends_at_lowering_gives_the_same_code(monkeypatch):
    released = read_pipeline(RELEASED, known_passes())
    assert generated_code(monkeypatch, passes=released) == generated_code(monkeypatch)
    assert write_pipeline(complete(released)) == write_pipeline(apir.default_passes())
    with_fuse = read_pipeline(f"{RELEASED},fuse", known_passes())
    assert write_pipeline(complete(with_fuse, "inductor")) == write_pipeline(complete(released, "inductor"))


def test_any_late_pass_but_pruning_can_be_left_out(monkeypatch):
    assert ", out=" in generated_code(monkeypatch)
    passes = apir.default_passes().without("reuse-buffers").without("prune-backward")
    assert ", out=" not in generated_code(monkeypatch, passes=passes)


def test_the_call_decides_the_tangents_whatever_the_pipeline_says():
    passes = apir.default_passes().with_options("prune-backward", tangents=())
    assert_mesh_changes_nothing(train_on_the_loss, "dp=2", passes=passes)


def test_a_users_pass_among_them_sees_valid_ir_once_for_each_case():
    seen = []

    class ReadBack(apir.Pass):
        name = "read-back"

        def run(self, module):
            assert str(apir.parse(str(module))) == str(module)
            seen.append(sum(op.name == "aten.div" for op in module.walk()))

    passes = apir.default_passes().insert_before("reuse-buffers", ReadBack())
    model, x = apir.compile(LossAndRoots(), apir.Mesh(dp=2), passes=passes), torch.randn(4, 3)
    for _ in range(2):
        model(x)[0].backward()
        model(x)[1].sum().backward()
    # Only the derivative of the roots divides.
    assert [count > 0 for count in seen] == [False, False, True]


def test_a_users_pass_cannot_read_an_overwritten_buffer():
    class ReadAgain(apir.Pass):
        name = "read-again"

        def run(self, module):
            op = next(op for op in module.walk() if op.name == "kernel.inplace")
            apir.Builder.after(op).aten.neg(op.operands[op.attrs["overwrites"][0]])

    passes = apir.default_passes().insert_after("reuse-buffers", ReadAgain())
    with pytest.raises(apir.Error, match=r"read-again left the IR invalid.* aten.neg reads that buffer afterwards"):
        apir.compile(LossAndRoots(), apir.Mesh(dp=2), passes=passes)(torch.randn(4, 3))


@pytest.mark.filterwarnings("ignore:a result is all NaN")
def test_check_accepts_pruning_that_avoids_a_nan():
    assert_mesh_changes_nothing(train_on_the_loss, "dp=2", check=True)


def test_check_names_a_fault_that_only_pruning_has(monkeypatch):
    class Heads(LossAndRoots):
        def forward(self, x):
            h = self.layer(x)
            return h.square().sum(), h.sin()

    def drops_a_factor(function, present, pruned=prune_backward.pruned):
        result = pruned(function, present)
        op = next(op for op in result.ops if op.definition.full_name == "aten.mul.Scalar")
        op.result.replace_uses_with(op.operands[0])
        return result

    monkeypatch.setattr(prune_backward, "pruned", drops_a_factor)
    with pytest.raises(apir.CheckError, match=f"the pass {PruneBackward.name} changed"):
        apir.compile(Heads(), apir.Mesh(dp=2), check=True)(torch.randn(4, 3))


@pytest.mark.filterwarnings("ignore:a result is all NaN")
def test_check_names_a_faulty_kernel(monkeypatch):
    monkeypatch.setitem(OUT_VARIANTS, "aten.exp", OUT_VARIANTS["aten.sigmoid"])
    with pytest.raises(apir.CheckError, match="the pass reuse-buffers changed"):
        apir.compile(LossAndRoots(), apir.Mesh(dp=2), check=True)(torch.randn(4, 3))


def test_check_runs_at_most_once_for_each_group(monkeypatch):
    runs, evaluate = [], checker.evaluate
    monkeypatch.setattr(checker, "evaluate", lambda *args: runs.append(None) or evaluate(*args))
    apir.compile(nn.Linear(3, 3), apir.Mesh(dp=2), check=True)(torch.randn(4, 3))
    assert len(runs) <= len(RELEASED.split(",")) + 1 < len(flatten(apir.default_passes()))


def test_a_custom_op_that_declares_fresh_results_has_them_overwritten():
    @torch.library.custom_op("late_passes::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return 3 * x

    def overwrites(**traits):
        apir.rule(torch.ops.late_passes.triple, "... -> ...", **traits)
        module = apir.parse("func @f(%x: f32[2]) { %a = late_passes.triple %x  %y = aten.exp %a }")
        return "kernel.inplace" in str(apir.default_passes().run(module))

    triple.register_fake(torch.empty_like)
    assert (overwrites(), overwrites(traits="fresh")) == (False, True)


def test_an_edited_group_is_written_as_its_members():
    known, passes = known_passes(), apir.default_passes().with_options("plan-axes", microbatches=2)
    assert write_pipeline(passes).startswith("canonicalize,plan-axes{microbatches=2},")
    text = write_pipeline(passes := passes.without("cse"))
    assert text.startswith("dce,decompose,") and "cse" not in text
    assert [type(each) for each in flatten(read_pipeline(text, known))] == list(map(type, flatten(passes)))


@pytest.mark.parametrize(("taken", "is_free"), [("cse", True), ("reuse-buffers", True), ("canonicalize", False)])
def test_a_plugin_may_take_the_name_of_a_member_or_a_late_pass(taken, is_free):
    @dataclass
    class Mine(apir.Pass):
        name = taken

    plugin = ModuleType(__name__)
    plugin.Mine = Mine
    if is_free:
        assert known_passes([plugin])[taken] is Mine
    else:
        with pytest.raises(apir.Error, match="two passes are called"):
            known_passes([plugin])
