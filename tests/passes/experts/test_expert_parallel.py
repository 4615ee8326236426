"""Mixtures of experts on `ep` and the other axes: results, what each rank holds, and what it sends."""

import copy
import warnings

import pytest
import torch
import transformers
from mixtures import HIDDEN, WIDTH, Experts, Mixture
from processes import run_in_processes
from traffic import traffic
from training import assert_mesh_changes_nothing, assert_same, gradients, train
from watching import Watch

import apir
from apir.dialect.experts import unwrapped

TOLERANCE = 1e-4
ROUTED = ("sorted", "inverted", "scattered", "interleaved", "picked", "split", "marked")


def trains(style, rows=5, **settings):
    def scenario(parallel):
        return train(parallel(Mixture(style, **settings)), [(torch.randn(rows, 3, WIDTH),) for _ in range(2)])

    return scenario


def step_and_traffic(style, mesh, **options):
    """The compiled model after a step that has been compared, its input, and the bytes that rank 0 sent."""
    torch.manual_seed(0)
    eager, x = Mixture(style), torch.randn(6, 5, WIDTH)
    model = apir.compile(copy.deepcopy(eager), apir.Mesh.parse(mesh), **options)
    eager(x).backward()
    sent = traffic(lambda: model(x).backward())
    assert_same(gradients(model), gradients(eager), TOLERANCE)
    return model, x, sent


def experts_held(model):
    layer = model.layers[0]
    return [len(apir.local(each)) for each in (layer.up, layer.up_bias, layer.down, layer.router.weight)]


@pytest.mark.parametrize("style", ROUTED)
def test_a_token_goes_only_to_the_ranks_of_its_experts(style):
    model, x, sent = step_and_traffic(style, "ep=2")
    assert experts_held(model) == [2, 2, 2, 4]
    with torch.no_grad():
        away = model.layers[0].router(model.embed(x)).topk(2).indices >= 2
    away, row = apir.full(away), 4 * WIDTH
    leaving, arriving = away[:3].sum(), (~away[3:]).sum()
    shared = [*model.embed.parameters(), *model.layers[0].router.parameters()]
    # Rows travel once each way in each direction. Only the loss and the gradients of what is no expert are summed.
    assert sent == {
        "route": 2 * 8,
        "all_to_all_dispatch": 2 * leaving * row,
        "all_to_all_combine": 2 * arriving * row,
        "all_reduce": 4 * (1 + sum(each.numel() for each in shared)),
    }


@pytest.mark.parametrize("style", ["sorted", "picked", "split"])
def test_on_dp_no_token_travels(style):
    model, _, sent = step_and_traffic(style, "dp=2")
    assert sent == {"all_reduce": 4 * (1 + sum(each.numel() for each in model.parameters()))}


def test_a_pipeline_keeps_its_microbatches():
    with warnings.catch_warnings(action="error"):
        model, _, _ = step_and_traffic("sorted", "pp=2,ep=2", microbatches=3)
    plan = str(apir.explain(model))
    assert "1f1b, 3 micro-batches" in plan and "all_to_all_dispatch" in plan


@pytest.mark.parametrize(
    ("mesh", "scenario", "options"),
    [
        ("ep=3", trains("sorted"), {"check": True}),
        ("ep=5", trains("interleaved", rows=3), {}),
        ("ep=2", trains("interleaved", favoured=True), {}),
        ("ep=2", trains("picked", rows=1, chosen=1), {"check": True}),
        ("dp=2,ep=2", trains("scattered", count=3, layers=3), {"recompute": "full"}),
        ("fsdp=2,ep=2", trains("sorted"), {}),
        ("ep=2,tp=2", trains("sorted"), {"sequence_parallel": True}),
        ("ep=2,sp=2", trains("inverted"), {}),
        ("pp=2,ep=2", trains("sorted", layers=2), {"schedule": "zbv"}),
        ("fsdp=2,tp=2,pp=2", trains("split", layers=2, favoured=True), {"check": True}),
        ("ep=3,sp=2", trains("marked"), {}),
    ],
    ids=["uneven", "empty shares", "an idle expert", "one row", "dp", "fsdp", "tp", "sp", "pp", "split", "marked"],
)
def test_results_are_those_of_one_device(mesh, scenario, options):
    assert_mesh_changes_nothing(scenario, mesh, TOLERANCE, **options)


def test_under_autocast_the_experts_still_get_their_tokens():
    torch.manual_seed(0)
    eager, x = Mixture("picked"), torch.randn(6, 5, WIDTH)
    model, losses = apir.compile(copy.deepcopy(eager), apir.Mesh(ep=2)), []

    def step(module):
        with torch.autocast("cpu", torch.bfloat16):
            losses.append(module(x))
        losses[-1].backward()

    sent = traffic(lambda: step(model))
    step(eager)
    assert_same((losses[0], gradients(model)), (losses[1], gradients(eager)), 0.02)
    assert set(sent) == {"route", "all_to_all_dispatch", "all_to_all_combine", "all_reduce"}


def test_a_sort_whose_order_counts_stays():
    model, _, sent = step_and_traffic("by_position", "ep=2")
    assert len(apir.local(model.layers[0].up)) == 2 and sent["all_gather"]


def test_stacked_experts_that_all_see_every_token_are_divided():
    assert experts_held(step_and_traffic("dense", "ep=2")[0]) == [2, 2, 2, 4]


def test_a_loop_over_experts_runs_op_by_op():
    with pytest.warns(match="eager fallback"):
        step_and_traffic("looped", "ep=2")


class Heads(torch.nn.Module):
    """A stack of matrices among which nothing chooses."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4, WIDTH, HIDDEN))

    def forward(self, x):
        return torch.einsum("bd,edh->ebh", x, self.weight).softmax(-1).square().mean()


def test_without_experts_ep_is_dp():
    x, sent = torch.randn(6, WIDTH), {}
    for axis in ("dp", "ep"):
        model = apir.compile(Heads(), apir.Mesh(**{axis: 2}))
        sent[axis] = traffic(lambda model=model: model(x).backward())
        assert type(model.weight) is torch.nn.Parameter
    assert sent["ep"] == sent["dp"]


def test_later_calls_find_the_experts_where_the_first_put_them():
    def scenario(parallel):
        model = parallel(Mixture("sorted"))
        with torch.no_grad():
            first = model(torch.randn(1, 1, WIDTH))
        return first, train(model, [(torch.randn(4, 2, WIDTH),)])

    assert_mesh_changes_nothing(scenario, "fsdp=2,ep=2", TOLERANCE)


@pytest.mark.parametrize("style", ["interleaved", "picked"])
def test_changing_shapes_stop_compiling(style):
    torch.manual_seed(0)
    eager = Mixture(style)
    watch = Watch(lambda module: {op.name for op in module.walk()})
    model = apir.compile(copy.deepcopy(eager), apir.Mesh(ep=2), passes=watch.after("route-tokens"))
    batches = [(torch.randn(rows, length, WIDTH),) for rows, length in [(4, 3), (6, 9), (8, 5), (7, 11)]]
    assert_same(train(model, batches), train(eager, batches), TOLERANCE)
    assert len(watch.seen) <= 3 and "dist.all_to_all_dispatch" in watch.seen[-1]
    assert "aten.sort" not in watch.seen[-1]


def test_shard_can_keep_experts_whole():
    model, _, sent = step_and_traffic(
        "sorted", "ep=2", shard={"*.up": (None,) * 3, "*.up_bias": (None,) * 2, "*.down": (None,) * 3}
    )
    assert experts_held(model) == [4, 4, 4, 4] and set(sent) == {"all_reduce"}


class Exposed(Experts):
    """It returns its hidden units too, so that backward may begin in the middle of the experts."""

    def forward(self, x):
        ids = self.router(x).argmax(-1)
        hidden = torch.bmm(x[:, None], self.up[ids])[:, 0].tanh()
        return torch.bmm(self.down[ids], self.activate(hidden)[..., None]), hidden


@pytest.mark.parametrize("used", [[0], [1], [0, 1]], ids=str)
def test_a_gradient_for_only_some_outputs(used):
    def scenario(parallel):
        model = parallel(Exposed(None))
        outputs = model(torch.randn(7, WIDTH))
        sum(outputs[index].square().sum() for index in used).backward()
        return gradients(model)

    assert_mesh_changes_nothing(scenario, "ep=2", TOLERANCE)


@pytest.mark.parametrize("rows", ["8@ep", "8"])
def test_rows_whose_expert_does_not_exist_give_zeros(rows):
    module = apir.parse(f"""
        mesh ep=2
        func @f(%x: f32[{rows}, 3], %ids: i64[{rows}], %w: f32[3@ep, 3, 3]) {{
          %held = aten.arange {{end = 3}}
          %h = experts.call %x, %w, %ids, %held {{op = "apir.grouped_mm", axis = ep}}
          %c = aten.cos %h
          return (%c)
        }}""")
    inputs = torch.randn(8, 3), torch.tensor([2, -1, 0, 3, 1, 7, 2, 0]), torch.randn(3, 3, 3)
    x, ids, w = inputs
    expected = torch.stack([row @ w[i] if i in range(3) else 0 * row for row, i in zip(x, ids.tolist())]).cos()
    torch.testing.assert_close(apir.default_passes().without("plan-axes").run(module).run(*inputs)[0], expected)


def test_the_text_parses_and_runs_after_every_pass():
    x = torch.randn(5, 3, WIDTH)
    module = apir.capture(Mixture("interleaved"), apir.Mesh(ep=2), x)
    for each in apir.default_passes():
        type(apir.default_passes())([each]).run(module)
        if each.name in ("plan-axes", "route-tokens", "lower-to-ranks"):
            assert str(apir.parse(str(module))) == str(module)
    assert any(unwrapped(op)[0].name == "aten.native_layer_norm" != op.name for op in module.walk())


def test_tokens_must_be_routed_before_lowering():
    passes = apir.default_passes().without("route-tokens")
    with pytest.raises(apir.Error, match="route-tokens"):
        apir.compile(Mixture("sorted"), apir.Mesh(ep=2), passes=passes)(torch.randn(4, 2, WIDTH))


def test_transformers_experts_that_are_copied_for_each_token():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.MixtralConfig(
        **sizes, vocab_size=20, num_key_value_heads=2, num_local_experts=4, experts_implementation="batched_mm"
    )
    torch.manual_seed(0)
    eager, ids = transformers.MixtralForCausalLM(config), torch.randint(20, (4, 5))
    model = apir.compile(copy.deepcopy(eager), apir.Mesh(ep=2))
    sent = traffic(lambda: model(ids, labels=ids).loss.backward())
    eager(ids, labels=ids).loss.backward()
    assert_same(gradients(model), gradients(eager), TOLERANCE)
    assert len(apir.local(model.model.layers[0].mlp.experts.down_proj)) == 2
    assert sent["all_to_all_dispatch"] and not sent["all_gather"]


def on_real_ranks():
    mesh = apir.Mesh(ep=3)
    torch.manual_seed(0)
    eager, x = Mixture("sorted", count=2, chosen=1), torch.randn(4, 3, WIDTH)
    model = apir.compile(copy.deepcopy(eager), mesh)
    own = apir.from_local(x.split([1, 0, 3])[mesh.data_rank], mesh)
    assert_same(train(model, [(own,), (x[:1],)]), train(eager, [(x,), (x[:1],)]), TOLERANCE)
    return len(apir.local(model.layers[0].up))


def test_real_ranks_with_their_own_rows():
    assert run_in_processes(on_real_ranks, 3) == [1, 1, 0]
