"""What the dialect assumes of PyTorch's private API."""

import pytest
import torch

from apir.dialect import torch_internals as internals
from apir.dialect.schema import aten_ops

aten = torch.ops.aten


class Listener(internals.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.heard = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.heard.append(op)
        return op(*args, **kwargs or {})


def test_the_classes_of_ops():
    assert isinstance(aten.add, internals.OpOverloadPacket) and isinstance(aten.add.Tensor, internals.OpOverload)


def test_schema_of():
    assert [argument.name for argument in internals.schema_of(aten.mm.default).arguments] == ["self", "mat2"]
    assert internals.schema_of(aten.relu_.default).is_mutable


def test_overload_of():
    op = torch.library.custom_op("internals_tests::same", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor")
    assert internals.overload_of(op) is torch.ops.internals_tests.same.default


def test_kernel_of():
    kernel = internals.kernel_of(aten.neg.default)
    assert not isinstance(kernel, internals.OpOverload) and kernel(torch.ones(())).item() == -1


def test_isolated_leaves_the_callers_modes_and_restores_them():
    x = torch.ones(2, 2, requires_grad=True)
    with torch.inference_mode(), torch.autocast("cpu"), Listener() as listener:
        with internals.isolated():
            product = x @ x
        assert not listener.heard
        assert (x @ x).dtype == torch.bfloat16 and listener.heard
    assert product.dtype == torch.float32 and not product.requires_grad and not product.is_inference()


def test_shapes_only_needs_no_memory_and_no_device():
    with internals.shapes_only():
        x = torch.empty(2**20, 2**20, device="cuda")
        total = aten.sum.dim_IntList(x, [0])
    assert (total.shape, total.device.type) == ((2**20,), "cuda")


def test_shapes_only_logs_nothing_about_a_bad_call(caplog, capfd):
    with pytest.raises(RuntimeError), internals.shapes_only():
        torch.empty(2, 3) @ torch.empty(2, 3)
    assert not caplog.records and not capfd.readouterr().err


def test_library_decomposition():
    x = torch.arange(4.0).view(2, 2)
    assert internals.library_decomposition(aten.trace.default)(x) == 3
    assert internals.library_decomposition(aten.linear.default)(x, x).equal(x @ x.T)
    assert internals.library_decomposition(aten.convolution.default) is None


def test_aten_ops_lists_overloads_that_nobody_has_used():
    names = set(map(str, aten_ops()))
    assert {"aten.add.Tensor", "aten.special_airy_ai.default"} <= names
    assert all(name.startswith("aten.") for name in names)


def test_a_relaxed_fake_kernel_takes_more_calls_and_answers_the_others_as_before():
    with internals.shapes_only():
        ends = torch.empty(3, dtype=torch.int32)
        assert aten._grouped_mm(torch.empty(5, 7), torch.empty(3, 7, 2), ends).shape == (5, 2)
        rows, matrices = torch.empty(5, 8, dtype=torch.bfloat16), torch.empty(3, 2, 8, dtype=torch.bfloat16)
        assert aten._grouped_mm(rows, matrices.mT, ends).dtype == torch.bfloat16
        with pytest.raises(RuntimeError):
            aten._grouped_mm(rows, matrices.mT.float(), ends)


def calls_of_bindings():
    x, square, at, heads = torch.rand(2, 3), torch.rand(3, 3), torch.tensor([1]), torch.rand(1, 2, 3, 8)
    for op in (aten.t, aten.neg, aten.rsqrt, aten.exp, aten.tanh, aten.sigmoid, aten.cos, aten.sin):
        yield op.default, x
    for op in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor):
        yield from [(op, x, x), (op, at, 2.5), (op, 2, x.half())]
    for op in (aten.mean.dim, aten.sum.dim_IntList):
        yield from [(op, x, (1,), True), (op, x, None), (op, x, ())]
    yield from [
        (aten.reshape.default, x, (3, -1)),
        (aten.reshape.default, at, ()),
        (aten.transpose.int, x, 0, -1),
        (aten.permute.default, x, (1, 0)),
        (aten.unsqueeze.default, x, 1),
        (aten.select.int, x, 1, -1),
        (aten.cat.default, (x, x), -1),
        (aten.mm.default, x, square),
        (aten.addmm.default, x, x, square),
        (aten.bmm.default, x[None], square[None]),
        (aten.embedding.default, square, at, 0),
        (aten.index_copy.default, square, 0, at, x[:1]),
        (aten.pow.Tensor_Scalar, x, 2),
        (aten.where.self, x > 0.5, x, -x),
        (aten._scaled_dot_product_flash_attention_for_cpu.default, heads, heads, heads, 0.0, True),
    ]


def test_each_binding_calls_just_its_op():
    calls = list(calls_of_bindings())
    assert {str(op) for op, *_ in calls} == internals.WITH_BINDINGS
    for op, *args in calls:
        with Listener() as generic:
            expected = op(*args)
        with Listener() as own:
            actual = internals.kernel_of(op)(*args)
        assert own.heard == generic.heard
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
