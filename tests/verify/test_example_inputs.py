import pytest
import torch

import apir
from apir.verify.example_inputs import complete_inputs, example_inputs


def inputs_for(args, body, seed=0):
    return example_inputs(apir.parse(f"func @f({args}) {{ {body} }}"), seed)


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ("%v = aten.view %i {size = [20, 10]}  %y = aten.embedding %w, %v", 7),
        ("%v = aten.view %i {size = [1, 200]}  %y = aten.gather %w, %v {dim = 1}", 5),
        ("%y = aten.index %w, %i {indices = [false, true]}", 5),
        ("%y = aten.index_select %w, %i {dim = 0}  %z = aten.index_select %w, %i {dim = -1}", 5),
        ("%y = aten.neg %i", 2),
    ],
)
def test_indices_fill_the_range_that_their_users_allow(body, count):
    _, indices = inputs_for("%w: f32[7, 5], %i: i64[200]", body)
    assert indices.unique().tolist() == list(range(count))


def test_offsets_divisors_and_logarithms_get_what_they_need():
    _, indices = inputs_for("%w: f32[8, 2], %i: i64[50]", "%j = aten.add %i {other = 3}  %y = aten.embedding %w, %j")
    assert 0 < indices.max() < 5
    assert inputs_for("%i: i64[50]", "%y = aten.remainder %i, %i")[0].all()
    assert inputs_for("%x: f32[50]", "%y = aten.log %x")[0].min() > 0
    assert inputs_for("%x: f32[50]", "%y = aten.exp %x")[0].min() < 0


def test_the_seed_decides():
    first, again, other = (inputs_for("%x: bf16[9]", "return %x", seed)[0] for seed in (1, 1, 2))
    assert first.dtype == torch.bfloat16 and torch.equal(first, again) and not torch.equal(first, other)


def test_tangents_and_generator_states_are_filled_in():
    state = f'u8[{len(torch.get_rng_state())}] {{role = "random"}}'
    module = apir.parse(f'func @f(%r: {state}, %x: f32[2], %t: f32[] {{role = "tangent", of = 0}}) {{ return %t }}')
    state, x, tangent = complete_inputs(module, [torch.ones(2)])
    assert torch.equal(torch.Generator().set_state(state).get_state(), state)
    assert x.tolist() == [1, 1] and 0 < tangent < 1


def test_a_module_that_never_runs_is_an_error():
    with pytest.raises(apir.Error, match="give your own"):
        inputs_for("%w: f32[2, 2], %i: i64[3]", "%j = aten.add %i {other = 9}  %y = aten.embedding %w, %j")
