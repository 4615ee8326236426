"""Short text that asks for endless work is refused at once."""

import pytest

import apir


@pytest.mark.parametrize(
    "op",
    [
        "aten.split %x {split_size = 1}",
        "aten.unbind %x",
        "aten.chunk %x {chunks = 1000000000}",
        "aten.tensor_split %x {sections = 1000000000}",
        "aten.combinations %x {r = 1000000000}",
        "aten.diff %x {n = 100000000}",
    ],
)
def test_an_op_with_too_many_results_or_steps(op):
    with pytest.raises(apir.Error, match="the limit"):
        apir.parse(f"func @f(%x: f32[1000000000]) {{ %y = {op} }}")


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("mesh dp=1048576", "at most 4096 ranks"),
        ("mesh pp=1048576", "the limit is 1024"),
        ("mesh pp=64 options {microbatches = 4096}", "the limit is 65536"),
    ],
)
def test_a_mesh_or_a_schedule_that_is_too_large(header, message):
    body = '(%x: f32[1048576, 8], %w: f32[8, 8] {role = "parameter"}) { %y = aten.mm %x, %w }'
    with pytest.raises(apir.Error, match=message):
        apir.default_passes().run(apir.parse(f"{header} func @f{body}"))
