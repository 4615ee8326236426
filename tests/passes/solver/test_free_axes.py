import itertools

import pytest
import torch
from models import Residual, Stack, Transformer, rows, sentences
from torch import nn
from training import assert_mesh_changes_nothing, train

import apir
from apir.ir.mesh import Axis
from apir.passes.sharding.elimination import minimize
from apir.passes.sharding.free_axes import Solver


def through(last, model, batch, mesh, **options):
    module = apir.capture(model, apir.Mesh.parse(mesh), *batch)
    module.options |= options
    passes = list(apir.default_passes())
    return type(apir.default_passes())(passes[: [each.name for each in passes].index(last) + 1]).run(module)


def stack(count, width, depth=3):
    with torch.device("meta"):
        return Stack(*(Residual(width, 4 * width) for _ in range(depth))), rows(count, width=width)[0]


def split_parameters(module):
    return {arg.name: str(arg.type) for arg in module.entry.args if arg.type.split_axes}


def sent(module):
    ops = [op for op in module.walk() if "axis" in op.attrs and op.name != "dist.slice" and op.result.type.numel > 1]
    return [(op.name, op.attrs["axis"].name, str(op.result.type)) for op in ops]


def test_many_rows_get_data_parallelism():
    module = through("insert-collectives", *stack(4096, 16), "x=2,y=2")
    assert not split_parameters(module) and not sent(module)
    assert all(op.result.type.axes == {Axis("x", 2), Axis("y", 2)} for op in module.walk() if op.name == "aten.mm")


def test_wide_layers_get_megatrons_plan():
    module = through("insert-collectives", *stack(4, 512), "x=4")
    layouts = split_parameters(module)
    assert (layouts["layers.1.up.weight"], layouts["layers.1.down.weight"]) == ("f64[2048@x, 512]", "f64[512, 2048@x]")
    assert sent(module) == [("dist.all_reduce", "x", "f64[4, 512]")] * (3 + 2)


def test_two_axes_take_different_roles_where_that_sends_least():
    module = through("insert-collectives", *stack(4096, 1024), "x=4,y=4")
    (held,) = {each for name, each in split_parameters(module).items() if name.endswith("up.weight")}
    weights, batch = ("x", "y") if "@x" in held else ("y", "x")
    assert held == f"f64[4096@{weights}, 1024]"
    assert set(sent(module)) == {("dist.all_reduce", weights, f"f64[4096@{batch}, 1024]")}


def test_heads_are_found_inside_a_fused_projection():
    with torch.device("meta"):
        model, batch = Transformer(depth=1, groups=2, head_size=64), [torch.zeros(1, 4, dtype=torch.long)] * 2
    layouts = split_parameters(through("plan-axes", model, batch, "x=2"))
    assert layouts["layers.0.attention.qkv.weight"] == "f64[256@x + 2*128@x, 256]"


def test_annotations_are_kept():
    shard = (("layers.0.up.weight", (None, None)), ("layers.1.up.weight", ("x", None)))
    layouts = split_parameters(through("propagate-sharding", *stack(4, 512), "x=2,y=2", shard=shard))
    assert "layers.0.up.weight" not in layouts and layouts["layers.1.up.weight"] == "f64[2048@x, 512]"
    assert "y" in layouts["layers.2.up.weight"]
    whole_rows = through("propagate-sharding", *stack(4096, 16), "x=2", inputs=(("x", (None, None)),))
    assert split_parameters(whole_rows)["layers.1.up.weight"] == "f64[64@x, 16]"


def forward_problem(model, batch):
    axes = [Axis("x", 2)]
    return Solver(through("canonicalize", model, batch, "x=2"), axes, ()).forward_problem(axes)


@pytest.mark.parametrize("count", [2, 64])
def test_the_choice_equals_exhaustive_search(count):
    model = nn.Sequential(nn.Linear(8, 32, bias=False), nn.Linear(32, 8, bias=False))
    problem = forward_problem(model, [torch.zeros(count, 8)])

    def total(chosen):
        return sum(table[tuple(chosen[each] for each in variables)] for variables, table in problem.terms)

    totals = [total(chosen) for chosen in itertools.product(*map(range, problem.sizes))]
    assert len(set(totals)) > 10 and total(minimize(problem.sizes, problem.terms)) == min(totals)


def test_repeated_layers_are_solved_once():
    shallow, deep = (forward_problem(*stack(8, 8, depth)) for depth in (13, 25))
    assert deep.sizes == shallow.sizes


@pytest.mark.parametrize("mesh", ["x=2,y=3", "pp=2,fsdp=2,x=2"])
def test_results_stay_the_same(mesh):
    assert_mesh_changes_nothing(lambda parallel: train(parallel(Transformer(depth=1)), sentences((5, 3), (5, 3))), mesh)


@pytest.mark.parametrize("hidden", [3, 300])
def test_later_calls_of_other_shapes_work_with_the_weights_where_they_are(hidden):
    def scenario(parallel):
        return train(parallel(Stack(Residual(6, hidden))), rows(9, 1, 40, 7, 12))

    assert_mesh_changes_nothing(scenario, "x=2")


def test_a_pipeline_can_still_give_up_its_microbatches():
    def scenario(parallel):
        return train(parallel(Stack(Residual(), nn.BatchNorm1d(6), Residual())), rows(64))

    assert_mesh_changes_nothing(scenario, "pp=2,x=2")
