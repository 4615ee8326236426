"""Sharded state, the sequence, recomputation, precision and schedules: same results, and what each is for."""

import os
import re

import pytest
import torch
import torch.nn.functional as F
from models import Layer, Residual, Stack, Transformer, rows, sentences
from processes import run_in_processes
from torch import nn
from traffic import peak_bytes, traffic
from training import assert_mesh_changes_nothing, assert_same, gradients, snapshot, train

import apir

OWN_SCHEDULE = ["F0@0 F1@0 F0@2 F1@2 B0@2 W0@2 B1@2 B0@0 B1@0 W0@0 W1@0 W1@2", "F0@1 F1@1 B0@1 B1@1 W0@1 W1@1"]
CHOICES = [
    *(("fsdp=2", {"zero_stage": stage, "microbatches": 2}) for stage in (1, 2, 3)),
    ("fsdp=2", {"recompute": "full"}),
    ("sp=2", {"recompute": "core_attn"}),
    ("tp=2", {"sequence_parallel": True, "recompute": "full_attn"}),
    ("pp=2", {"schedule": "interleaved", "microbatches": 3}),
    ("pp=2", {"schedule": "zero-bubble"}),
    ("pp=2", {"schedule": "zbv", "recompute": "full"}),
    ("pp=2", {"schedule": OWN_SCHEDULE}),
    ("pp=2", {"schedule": ["F2 F0 F1 B1 B0 B2", "F0 F1 B1 F2 B2 B0 W0 W2 W1"]}),
    ("fsdp=2,pp=2", {"schedule": "zbv"}),
    ("dp=2,fsdp=2", {"zero_stage": 2}),
    ("fsdp=3,sp=2", {}),
    ("fsdp=2,tp=2,pp=2", {"schedule": "interleaved", "sequence_parallel": True, "recompute": "full"}),
]


def compare_language_model(mesh, options):
    cuts_between_layers = "pp" in mesh or options.get("recompute") == "full"

    def scenario(parallel):
        model = parallel(Transformer(2 if cuts_between_layers else 1, dropout=0.1))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-5, fused=True)
        return train(model, sentences((7, 5), (7, 5), (1, 3)), optimizer=optimizer)

    assert_mesh_changes_nothing(scenario, mesh, rng="exact", **options)


@pytest.mark.parametrize(("mesh", "options"), CHOICES, ids=str)
def test_embedded(mesh, options):
    compare_language_model(mesh, options)


def run_choices(size):
    for mesh, options in CHOICES:
        if apir.Mesh.parse(mesh).size == size:
            compare_language_model(mesh, options)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
def test_in_real_processes(size):
    run_in_processes(run_choices, size, size, timeout=300)


@pytest.mark.slow
def test_every_pass_keeps_the_results():
    options = {"schedule": "zbv", "sequence_parallel": True, "recompute": "full", "microbatches": 2}
    model = apir.compile(Transformer(dropout=0.1), apir.Mesh(fsdp=2, tp=2, pp=2), check=True, **options)
    assert model(*sentences((4, 4))[0])[0].isfinite()


def stepper(model, mesh, batch, **options):
    model = apir.compile(model, apir.Mesh.parse(mesh), **options)

    def step():
        output = model(*batch)
        (output if torch.is_tensor(output) else output[0]).backward()

    step()
    return model, step


@pytest.mark.slow
def test_state_rests_in_pieces():
    model, _ = stepper(Transformer(), "fsdp=3,tp=2", sentences((6, 4))[0])
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.step()
    weight = model.layers[0].up.weight
    for tensor in (weight, weight.grad, optimizer.state[weight]["exp_avg"]):
        assert apir.local(tensor).numel() * 6 == weight.numel()


@pytest.mark.parametrize(("stage", "gathers", "scatters"), [(1, 0, 1), (2, 0, 4), (3, 8, 4)])
def test_what_each_zero_stage_sends_while_the_weights_stay_the_same(stage, gathers, scatters):
    model, step = stepper(Stack(Residual(8, 8)), "fsdp=2", rows(8, width=8)[0], zero_stage=stage, microbatches=4)
    half = sum(parameter.nbytes for parameter in model.parameters()) // 2
    sent = traffic(step)
    assert sent["reduce_scatter"] == scatters * half
    # Backward reads only some of the weights.
    assert gathers / 2 * half <= sent["all_gather"] <= gathers * half
    model.layers[0].up.weight.data.mul_(2)
    assert traffic(step)["all_gather"] == (sent["all_gather"] if stage == 3 else model.layers[0].up.weight.nbytes // 2)


def test_stage_3_holds_few_weights_at_a_time():
    def peak(stage):
        model = Stack(*(Residual(128, 128) for _ in range(16)))
        model, step = stepper(model, "fsdp=4", rows(4, width=128)[0], zero_stage=stage)
        model.zero_grad()
        torch._foreach_mul_([parameter.data for parameter in model.parameters()], 0.5)
        return peak_bytes(step)

    assert peak(3) < 0.55 * peak(2)


def test_weights_travel_in_low_precision_and_gradients_in_float32():
    def sent(dtype, **options):
        model = apir.compile(Stack(Residual(8, 8)).float(), apir.Mesh(fsdp=2), **options)
        x = torch.randn(4, 8)
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            return traffic(lambda: model(x, x).backward())

    whole, mixed = sent(torch.float32), sent(torch.bfloat16)
    assert (2 * mixed["all_gather"], mixed["reduce_scatter"]) == (whole["all_gather"], whole["reduce_scatter"])
    assert 2 * sent(torch.bfloat16, reduce_dtype="bfloat16")["reduce_scatter"] == whole["reduce_scatter"]


@pytest.mark.parametrize(("mesh", "schedule"), [("fsdp=2", "1f1b"), ("pp=2", "1f1b"), ("pp=2", "zbv")])
def test_float16_with_a_scaler_that_overflows_and_recovers(mesh, schedule):
    def scenario(parallel):
        model, scaler = parallel(Stack().float()), torch.amp.GradScaler("cpu", 2.0**40, backoff_factor=2.0**-30)
        optimizer, scales = torch.optim.SGD(model.parameters(), lr=0.1), []
        for x, target in rows(4, 4, 4):
            with torch.autocast("cpu", torch.float16):
                loss = model(x.float(), target.float())
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scales.append(scaler.get_scale())
        assert scales == [1024] * 3
        return dict(model.state_dict())

    assert_mesh_changes_nothing(scenario, mesh, 2e-3, schedule=schedule)


def test_a_float16_reduction_sees_the_scaled_gradient():
    def scenario(parallel):
        model = Stack()
        model.layers[0].register_forward_hook(lambda module, args, output: output * 2.0**-30)
        (parallel(model)(*rows(4)[0]) * 2.0**30).backward()
        return snapshot(model.layers[0].up.weight.grad)

    assert_mesh_changes_nothing(scenario, "dp=2,pp=2", 2e-3, reduce_dtype=torch.float16)


def test_check_allows_the_rounding_that_reduce_dtype_asks_for():
    model = apir.compile(Stack(), apir.Mesh(dp=2, fsdp=2), reduce_dtype="bfloat16", check=True)
    assert model(*rows(4)[0]).isfinite()


def reduce_by_node(node_size):
    os.environ["GROUP_RANK"] = str(int(os.environ["RANK"]) // node_size)
    for mesh in ("dp=4", "fsdp=4"):
        assert_mesh_changes_nothing(lambda parallel: train(parallel(Stack()), rows(7, 7)), mesh, hierarchical=True)


def test_hierarchical_in_real_processes():
    run_in_processes(reduce_by_node, 4, 2)


@pytest.mark.parametrize("axis", ["dp", "fsdp"])
def test_hierarchical_sends_less_between_nodes(axis, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    mesh = apir.Mesh(**{axis: 6})
    assert_mesh_changes_nothing(lambda parallel: train(parallel(Stack()), rows(7, 7)), mesh, hierarchical=True)

    def across(hierarchical):
        _, step = stepper(Stack(Residual(6, 12)), str(mesh), rows(6)[0], hierarchical=hierarchical, zero_stage=2)
        sent = traffic(step, peers=range(3, 6))
        return sent["reduce_scatter"] + sent["all_reduce"]

    assert across(True) < 0.5 * across(False)


def test_sp_exchanges_heads_for_the_sequence_at_attention():
    _, step = stepper(Transformer(groups=2), "sp=2", sentences((1, 8))[0])
    sent, values = traffic(step), 8 * (16 + 8 + 8 + 16)
    assert sent["all_to_all"] == 2 * 2 * values * 8 // 4 and not sent["all_gather"]


@pytest.mark.slow
def test_sequence_parallel_keeps_less_between_the_regions():
    def peak(**options):
        _, step = stepper(Transformer(4, groups=4), "tp=4", sentences((2, 64))[0], **options)
        return peak_bytes(step)

    assert peak(sequence_parallel=True) < 0.7 * peak()


class Checkpointed(nn.Module):
    def __init__(self, layer, reentrant):
        super().__init__()
        self.layer, self.reentrant = layer, reentrant

    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(self.layer, x, use_reentrant=self.reentrant)


class UnfusedAttention(nn.Module):
    def forward(self, q, k, v, **options):
        return F.dropout((q @ k.mT).softmax(-1), 0.1) @ v


@pytest.mark.slow
def test_each_level_of_recomputation_keeps_less(monkeypatch):
    monkeypatch.setattr(F, "scaled_dot_product_attention", UnfusedAttention().forward)

    def peak(level=None, reentrant=None):
        model = Transformer(6, groups=2, per_group=1, head_size=16, dropout=0.1)
        if reentrant is not None:
            model.layers = nn.Sequential(*(Checkpointed(layer, reentrant) for layer in model.layers))
        return peak_bytes(stepper(model, "dp=1", sentences((4, 48))[0], recompute=level)[1])

    none, core, attention, full = map(peak, (None, "core_attn", "full_attn", "full"))
    assert core < 0.8 * none and attention < 0.95 * core and full < 0.6 * attention
    assert max(peak(reentrant=False), peak(reentrant=True)) < 0.35 * none


@pytest.mark.parametrize("mesh", ["dp=2", "tp=2", "pp=2"])
def test_recomputation_replays_fast_dropout(mesh):
    def results(level):
        torch.manual_seed(0)
        model, _ = stepper(Transformer(dropout=0.3), mesh, sentences((4, 5))[0], recompute=level)
        return gradients(model)

    assert_same(results("full"), results(None))


def test_zero_bubble_leaves_only_weight_gradients_to_its_w_steps():
    model, _ = stepper(Stack(*(Residual() for _ in range(4))), "pp=2", rows(4)[0], schedule="zero-bubble")
    functions = {function.name: function for function in model.forward.last[0].stage_functions}
    products = {name: sum(op.name == "aten.mm" for op in each.ops) for name, each in functions.items()}
    assert products["stage1.backward"] == products["stage1.backward_weights"] == 4


@pytest.mark.parametrize("schedule", ["interleaved", "zbv", OWN_SCHEDULE], ids=str)
def test_virtual_stages_with_the_loss_outside_and_without_gradients(schedule):
    def scenario(parallel):
        model = parallel(Stack(*(Residual() for _ in range(4))))
        trained = train(model, rows(4, 4), lambda model, batch: F.l1_loss(model(batch[0]), batch[1]))
        with torch.no_grad():
            return trained, snapshot(model(*rows(4)[0]))

    assert_mesh_changes_nothing(scenario, "pp=2", schedule=schedule)


@pytest.mark.parametrize(("schedule", "ranks"), [("interleaved", [0, 1, 0, 1]), ("zbv", [0, 1, 1, 0])])
def test_virtual_stages_lie_where_the_schedule_puts_them(schedule, ranks):
    model, _ = stepper(
        Stack(*(Layer(2, 1, 3, 0.0) for _ in range(4))), "pp=2", [torch.randn(4, 3, 6).double()] * 2, schedule=schedule
    )
    assert [layer.up.weight.dist_type.stages for layer in model.layers] == [(rank,) for rank in ranks]
    shares = [int(share) for share in re.findall(r"(\d+)%", str(apir.explain(model)))]
    assert len(shares) == 4 and max(shares) - min(shares) <= 3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"schedule": ["F0 B0 F1 B1", "F0 F1 B0 B1"]}, "rank 0 waits in B0 for B0 of rank 1"),
        ({"schedule": ["F0 F1 B0 B1", "F0 B0 F1"]}, "B1"),
        ({"schedule": ["F0 B0"]}, "1 rows"),
        ({"schedule": ["F0 B0", "F0 B0"], "microbatches": 2}, "the schedule has 1"),
        ({"virtual_stages": 2}, "interleaved"),
        ({"schedule": "zbv", "stages": ["layers.1"]}, "4 stages need 3"),
        ({"zero_stage": 0}, "1, 2 or 3"),
        ({"recompute": True}, "core_attn"),
        ({"reduce_dtype": torch.int8}, "bfloat16"),
    ],
)
def test_mistakes_are_refused_before_any_call(options, words):
    with pytest.raises(apir.Error, match=words):
        apir.compile(Stack(), apir.Mesh(pp=2), **options)
