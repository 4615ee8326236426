"""What the passes make of a whole transformer: who holds what, and what is sent."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from models import VOCABULARY, Residual, Stack, Transformer, rows, sentences
from torch import nn

import apir


def planned(model, batch, mesh, until="split-pipeline", **options):
    module = apir.capture(model, apir.Mesh.parse(mesh), *batch)
    module.options |= options
    passes = list(apir.default_passes())
    type(apir.default_passes())(passes[: [each.name for each in passes].index(until)]).run(module)
    return module


def types_of_arguments(module):
    return {arg.name: arg.type for arg in module.entry.args if arg.attrs["role"] == "parameter"}


def test_tp_finds_megatrons_plan():
    types = types_of_arguments(planned(Transformer(), sentences((4, 5))[0], "tp=2"))
    layouts = {name.removeprefix("layers.1."): str(held) for name, held in types.items() if held.split_axes}
    assert {name: layout for name, layout in layouts.items() if not name.startswith("layers.0")} == {
        "embed.weight": f"f64[{VOCABULARY}@tp, 24]",
        "attention.qkv.weight": "f64[3@tp*8 + 2*3@tp*4, 24]",
        "attention.qkv.bias": "f64[3@tp*8 + 2*3@tp*4]",
        "attention.out.weight": "f64[24, 3@tp*8]",
        "up.weight": "f64[72@tp, 24]",
        "up.bias": "f64[72@tp]",
        "down.weight": "f64[24, 72@tp]",
    }


def test_tp_reduces_twice_per_layer_each_way_and_never_gathers_the_logits():
    module = planned(Transformer(depth=3), sentences((4, 5))[0], "tp=2")
    sent = [op for op in module.walk() if op.name.startswith("dist.") and op.name != "dist.slice"]
    assert {op.name for op in sent} == {"dist.all_reduce"}
    wide = Counter(op.is_backward for op in sent if op.result.type.numel > 4 * 5)
    assert wide == {False: 1 + 2 * 3, True: 1 + 2 * 3}
    assert max(op.result.type.numel for op in sent) == 4 * 5 * 24


def test_dp_sends_only_scalars_and_buckets():
    module = planned(Transformer(), sentences((4, 5))[0], "dp=2", bucket_mb=0.02)
    ops = module.entry.ops
    assert all(op.result.type.numel == 1 for op in ops if op.name in ("dist.all_reduce", "dist.all_gather"))
    starts = [index for index, op in enumerate(ops) if op.name == "dist.all_reduce_start"]
    matmuls = [index for index, op in enumerate(ops) if op.name == "aten.mm"]
    assert len(starts) > 2 and starts[1] < matmuls[-1], "buckets start while backward still runs"


def test_pp_balances_by_cost_and_not_by_count():
    model = Stack(Residual(6, 900), *(Residual(6, 300) for _ in range(3)))
    types = types_of_arguments(planned(model, rows(8)[0], "pp=2"))
    assert [types[f"layers.{index}.up.weight"].stages for index in range(4)] == [(0,), (1,), (1,), (1,)]


def test_a_tied_weight_lives_on_both_ends():
    types = types_of_arguments(planned(Transformer(depth=3), sentences((4, 5))[0], "pp=3"))
    assert types["embed.weight"].stages == (0, 2)


def test_explain_lists_layouts_stages_schedule_and_traffic():
    model = apir.compile(Transformer(), apir.Mesh(dp=2, tp=2, pp=2), microbatches=2)
    with pytest.raises(apir.Error, match="first call"):
        apir.explain(model)
    model(*sentences((4, 5))[0])[0].backward()
    lines = [" ".join(line.split()) for line in str(apir.explain(model)).splitlines()]
    assert "layers.0.up.weight f64[72@tp, 24] on(0)" in lines
    assert "schedule 1f1b, 2 micro-batches" in lines and "stage 1: F0 B0 F1 B1" in lines
    assert any(line.startswith(f"send pp 0->1 forward 2 {2 * 5 * 24 * 8:,} models.py:") for line in lines)
    with torch.no_grad():
        model(*sentences((4, 5))[0])
    assert "forward only" in str(apir.explain(model))


class Sliced(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(32, 64), nn.Linear(32, 32)

    def forward(self, x):
        fused = self.qkv(x)
        parts = fused[..., :32], fused[..., 32:48], fused[..., 48:]
        heads = (part.unflatten(-1, (-1, 8)).transpose(1, 2) for part in parts)
        return self.out(F.scaled_dot_product_attention(*heads, enable_gqa=True).transpose(1, 2).flatten(2)).sum()


def test_a_projection_that_is_sliced_by_hand_is_never_gathered():
    names = {op.name for op in planned(Sliced(), [torch.randn(4, 6, 32)], "tp=2").walk()}
    assert "dist.all_reduce" in names and "dist.all_gather" not in names


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = Stack(), Stack()

    def forward(self, mask, queries, documents):
        return (self.left(queries * mask[:, 0]) @ self.right(documents).t()).logsumexp(1).mean()


def test_every_input_whose_rows_meet_weights_is_a_batch():
    batch = [torch.randn(count, 6, dtype=torch.float64) for count in (6, 4, 10)]
    module = planned(TwoTowers(), batch, "dp=2", until="assign-stages")
    assert [arg.name for arg in module.entry.args if "prefer" in arg.attrs] == ["queries", "documents"]
