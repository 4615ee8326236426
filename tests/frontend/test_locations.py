"""Each op knows the user's line, in backward too; and `apir.shard`."""

import pytest
import torch
from captured import MESH, Apply, Twins, line_of, rows

import apir
from apir.ir.dims import layout_from_axes


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.pow(3)  # cube

    @staticmethod
    def backward(ctx, gradient):
        return gradient.addcmul(*ctx.saved_tensors * 2)


def forward(self, x):
    h = self.linear(x)  # linear
    h[:, 0].sigmoid_()  # write
    h = h.tanh()  # tanh
    return Cube.apply(h).sin()  # sin


def test_backward_ops_have_the_place_of_their_forward_ops():
    ops = list(apir.capture(Apply(forward), MESH, rows()).walk())
    assert {op.location.file for op in ops} == {__file__}
    for ahead, behind, line, module in [
        ("addmm", "mm", line_of(forward, "# linear"), "linear"),
        ("tanh", "tanh_backward", line_of(forward, "# tanh"), ""),
        ("sigmoid", "sigmoid_backward", line_of(forward, "# write"), ""),
        ("sin", "cos", line_of(forward, "# sin"), ""),
        ("pow", "addcmul", line_of(Cube.forward, "# cube"), ""),
    ]:
        first, second = (next(op for op in ops if op.name == f"aten.{name}") for name in (ahead, behind))
        assert (first.is_backward, second.is_backward) == (False, True)
        assert {(op.location.line, op.location.module) for op in (first, second)} == {(line, module)}
        assert first.location.origin == second.location.origin


def annotated(self, x):
    return apir.shard(self.linear(x), None, "dp").tanh()  # here


def test_shard_annotates_the_value_and_its_gradient():
    ops = [op for op in apir.capture(Apply(annotated), MESH, rows()).walk() if op.name == "dist.reshard"]
    assert [(op.is_backward, str(op.results[0].type)) for op in ops] == [(b, "f64[4, 6@dp]") for b in (False, True)]
    Twins(Apply(annotated)).call(rows())


def test_shard_outside_a_compiled_model_returns_its_argument():
    x = rows()
    assert apir.shard(x, "any", None) is x


def test_a_bad_annotation_names_its_line():
    with pytest.raises(apir.Error, match=f"test_locations.py:{line_of(annotated)}.*no axis 'dp'"):
        apir.capture(Apply(annotated), apir.Mesh(tp=2), rows())


@pytest.mark.parametrize(
    ("axes", "match"),
    [
        ("dp", "one entry for each dimension"),
        (("dp",), "1 entries, but the tensor has 2"),
        ((0, None), "an entry is None"),
        (("dp", ("dp",)), "twice"),
        (("tq", None), "no axis 'tq'"),
        (("pp", None), "splits layers"),
    ],
)
def test_bad_layouts(axes, match):
    with pytest.raises(apir.Error, match=match):
        layout_from_axes(apir.Mesh(dp=2, pp=2), (4, 6), axes, "here")
