"""A user's op that declares a trait is treated as the built-in op with that trait is."""

import pytest
import torch
from torch import Tensor

import apir
from apir.analysis.layers import attention_regions


def define(name, function, spec, **rule):
    op = torch.library.custom_op(f"sharding_traits::{name}", function, mutates_args=())
    op.register_fake(function)
    return getattr(torch.ops.sharding_traits, name).default, spec, rule


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def activation(x: Tensor) -> Tensor:
    return x.tanh()


def flatten(x: Tensor) -> Tensor:
    return x.flatten(0, 1).clone()


def gate(x: Tensor) -> Tensor:
    return x.softmax(-1)


OPS = [
    define("matmul", matmul, "m k, k n -> m n", linear=apir.each, traits="matmul"),
    define("activation", activation, "... -> ...", traits="pointwise"),
    define("flatten", flatten, "a b ... -> (a b) ...", linear="x", traits="view"),
    define("gate", gate, "... _n -> ... _n", traits="softmax"),
]


@pytest.fixture(params=[True, False], ids=["with_traits", "without_traits"])
def has_traits(request):
    for op, spec, rule in OPS:
        apir.rule(op, spec, **(rule if request.param else rule | {"traits": ()}))
    return request.param


def planned(text, passes=("canonicalize", "plan-axes")):
    module = apir.parse(text.replace("user.", "sharding_traits."))
    for name in passes:
        apir.default_passes().find(name).run(module)
    return module


def test_tensor_parallelism_shards_the_columns_of_a_lone_matmul(has_traits):
    def weight(op):
        text = f'mesh tp=2\nfunc @f(%x: f32[8, 16], %w: f32[16, 64] {{role = "parameter"}}) {{ %y = {op} %x, %w }}'
        return str(planned(text).entry.args[1].type)

    assert weight("aten.mm") == "f32[16, 64@tp]"
    assert (weight("user.matmul") == weight("aten.mm")) == has_traits


@pytest.mark.parametrize("has_traits", [True], indirect=True)
def test_tensor_parallelism_finds_megatrons_plan(has_traits):
    module = planned("""
        mesh tp=2
        func @f(%x: f32[2, 4, 16], %up: f32[16, 64] {role = "parameter"}, %down: f32[64, 16] {role = "parameter"}) {
          %tokens = user.flatten %x
          %h = user.matmul %tokens, %up
          %a = user.activation %h
          %y = user.matmul %a, %down
        }""")
    assert [str(arg.type) for arg in module.entry.args[1:]] == ["f32[16, 64@tp]", "f32[64@tp, 16]"]


def test_sequence_parallelism_gathers_the_base_of_a_view(has_traits):
    def is_gathered_first(view):
        text = f"""
            mesh tp=2
            func @f(%x: f32[2, 4, 16] {{otherwise = [<2>, <4@tp>, <16>]}}, %scale: f32[16] {{role = "parameter"}},
                    %w: f32[16, 64@tp] {{role = "parameter"}}) {{
              %h = aten.mul %x, %scale
              %tokens = {view}
              %y = aten.mm %tokens, %w
            }}"""
        module = planned(text, ("canonicalize", "propagate-sharding"))
        return next(op.result.type.is_replicated for op in module.walk() if op.result.name == "tokens")

    assert is_gathered_first("aten.view %h {size = [8, 16]}")
    assert is_gathered_first("user.flatten %h") == has_traits


def test_a_matmul_of_two_activations_is_attention(has_traits):
    module = planned("""
        func @f(%x: f32[4, 4], %w: f32[4, 4] {role = "parameter"}) {
          %q = user.matmul %x, %w
          %scores = user.matmul %q, %q
        }""")
    found = [[op.result.name for op in region] for region in attention_regions(module.entry, with_projections=False)]
    assert found == ([["scores"]] if has_traits else [])


@pytest.mark.filterwarnings("ignore:the mesh axis")
def test_a_softmax_chooses_among_stacked_experts(has_traits):
    module = planned("""
        mesh ep=2
        func @f(%x: f32[8, 6], %logits: f32[8, 4], %experts: f32[4, 6, 6] {role = "parameter"}) {
          %gates = user.gate %logits
          %by_expert = aten.t %gates
          %column = aten.view %by_expert {size = [4, 8, 1]}
          %weighted = aten.mul %column, %x
          %y = aten.bmm %weighted, %experts
        }""")
    assert (str(module.entry.args[2].type) == "f32[4@ep, 6, 6]") == has_traits
