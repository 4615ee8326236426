"""Shapes that keep changing: sizes become symbols, and compiling stops."""

import pytest
import torch
import torch.nn.functional as F
from models import Residual, Stack, Transformer, rows, sentences, stirred
from processes import run_in_processes
from torch import nn
from training import assert_mesh_changes_nothing, assert_same, loss_of, snapshot, train
from watching import Watch

import apir

pytestmark = pytest.mark.any_device


def compiles(scenario, mesh, reaching="split-pipeline", **options):
    """For each compile, whether it had dynamic shapes. The results must be those of the uncompiled model."""
    watch = Watch()
    passes = watch.after(reaching)
    assert_mesh_changes_nothing(scenario, mesh, passes=passes, **options)
    return [module.sizes is not None for module in watch.seen]


def train_on(*shapes, **options):
    return lambda parallel: train(parallel(Transformer(depth=1, **options)), sentences(*shapes))


def both_sizes_change():
    scenario = train_on((5, 5), (7, 6), (6, 9), (3, 8), (13, 2), (8, 8), (4, 3))
    assert compiles(scenario, "pp=2", microbatches=3) == [False, True]


@pytest.mark.slow
def test_batch_and_length_change_under_a_pipeline_in_real_processes():
    run_in_processes(both_sizes_change, 2)


@pytest.mark.slow
def test_a_length_that_is_split_and_exact_dropout():
    scenario = train_on((3, 5), (3, 6), (3, 7), (3, 2), (3, 12), (3, 9), dropout=0.2)
    # A length of 2 leaves each rank one token, which has a program of its own.
    assert compiles(scenario, "sp=2,tp=2", rng="exact") == [False, True, False]


def test_too_few_rows_for_every_rank_get_programs_of_their_own():
    def scenario(parallel):
        return train(parallel(Stack(Residual(), nn.BatchNorm1d(6))), rows(7, 5, 2, 8, 3, 4, 20))

    # Lowering is what finds that a dynamic size is too small, and ends that attempt.
    assert compiles(scenario, "fsdp=3", reaching="lower-to-ranks") == [False, False, False, True]


def test_a_short_last_batch_brings_no_symbols():
    assert compiles(lambda parallel: train(parallel(Stack(Residual())), rows(6, 5, 6, 5)), "dp=2") == [False, False]


def test_two_lengths_that_change_alike_once_compile_twice():
    def scenario(parallel):
        model = parallel(Body(lambda y, other: y.sum() * other.sum()))
        return train(model, [(rows(a)[0][0], rows(b)[0][0]) for a, b in [(4, 7), (6, 9), (9, 5), (5, 12)]])

    assert compiles(scenario, "tp=2") == [False, True]


class Body(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.layer, self.compute = stirred(Residual()), compute

    def forward(self, x, target):
        return self.compute(self.layer(x), target)


def over(compute, *counts):
    return lambda parallel: train(parallel(Body(compute)), rows(*counts))


def test_a_branch_on_a_size_is_a_condition():
    def compute(y, target):
        return F.mse_loss(y, target) if y.shape[0] > 6 else F.l1_loss(y[1:], target[:-1]) / y.shape[0]

    assert compiles(over(compute, 7, 8, 9, 5, 4, 12, 6), "tp=2") == [False, True, True]


def test_halves_of_an_even_size_stay_split():
    watch = Watch()

    def compute(y, target):
        return (y.view(-1, 2, 6).amax(1) * target[::2]).sum()

    passes = watch.after("split-pipeline")
    assert_mesh_changes_nothing(over(compute, 4, 8, 12, 16, 10), "tp=2", passes=passes)
    assert len(watch.seen) == 2
    assert "f64[(2*$s0), 6]" in str(watch.seen[-1])


def test_code_that_tells_symbols_from_numbers_gets_numbers():
    def compute(y, target):
        return F.mse_loss(y, target) * (2 if hasattr(y.shape[0], "bit_count") else 3)

    assert compiles(over(compute, 4, 5, 6, 7), "dp=2") == [False] * 4


@pytest.mark.filterwarnings("error::apir.CaptureWarning")
@pytest.mark.parametrize("scale", [lambda rows: rows**-0.5, lambda rows: {"7": 2}.get(f"{rows}", 3)])
def test_a_size_that_becomes_a_float_or_text_stays_a_number_and_captured(scale):
    assert compiles(over(lambda y, _: y.sum() * scale(y.shape[0]), 4, 5, 6, 7), "dp=1") == [False] * 4


def test_len_and_chunks_of_a_dynamic_size():
    def compute(y, target):
        return (y * target).chunk(2)[1].sum() / len(y)

    assert compiles(over(compute, 5, 6, 7, 8, 11), "dp=2") == [False, True]
    assert "len" not in globals()


def test_a_run_that_keeps_compiling_names_the_line():
    def compute(y, target):
        return sum(y[index].sum() for index in range(y.shape[0]))

    model = apir.compile(Body(compute), apir.Mesh(dp=1))
    line = compute.__code__.co_firstlineno + 1
    with pytest.warns(UserWarning, match=f"keeps compiling.*test_dynamic_shapes.py:{line}.* needs the size") as seen:
        for batch in rows(*range(2, 12)):
            model(*batch)
    assert len(seen) == 1


def test_sizes_and_views_that_the_model_returns_and_inputs_with_gaps():
    def compute(y, target):
        return y, y[1 : y.shape[0] - 1], y.shape, y.shape[0] + 1, target.reshape(-1) * 2

    def scenario(parallel):
        model = parallel(Body(compute))
        return [snapshot(model(x[:, :6], x[:, 1:])) for x, _ in rows(5, 6, 7, 9, width=7)]

    assert compiles(scenario, "dp=2") == [False, True]


def test_sharded_inputs_and_their_gradients():
    def scenario(parallel):
        first, second = parallel(Stack(Residual())), parallel(Stack(Residual()))
        return train(
            nn.ModuleList([first, second]), rows(4, 5, 7, 9, 6), lambda _, batch: second(first(batch[0]), batch[1])
        )

    assert compiles(scenario, "dp=2") == [False] * 2 + [True] * 2


def test_checks_text_and_explanation():
    watch = Watch()
    passes = watch.after("split-pipeline")
    model = apir.compile(Stack(Residual(), Residual()), apir.Mesh(dp=2, pp=2), passes=passes, check=True)
    for batch in rows(4, 7, 9, 11):
        loss = loss_of(model, batch)
    assert len(watch.seen) == 2
    text = str(watch.seen[-1])
    assert "sizes $s0 = 7, $p0 = (($s0 + 1) floordiv 2)" in text
    module = apir.parse(text)
    assert str(module) == text
    assert_same(module.run(*apir.full(list(model.parameters())), *batch)[0], loss)
    with pytest.raises(apir.Error, match=r"do not fit.*\$s0 >= 6"):
        module.run(*apir.full(list(model.parameters())), *rows(5)[0])
    assert "$" not in str(apir.explain(model))


def test_regions_take_dynamic_shapes():
    def compute(y, target):
        return F.mse_loss(torch.cond(target.sum() > 0, torch.sin, lambda y: y - y.mean(0), (y,)), target)

    assert compiles(over(compute, 4, 5, 6, 7, 9, 12), "dp=2") == [False, True]
