"""Kernels that the CPU lacks. Only shapes are checked: each rank's piece must be what the rule promises."""

import pytest
import torch

from apir.dialect.aten import aten_op
from apir.dialect.decompose import canonical_form
from apir.ir.definition import Site
from apir.ir.dims import Dim
from apir.ir.mesh import Axis
from apir.ir.types import TensorType

aten = torch.ops.aten
KERNELS = ["flash", "efficient", "cudnn"]
HEADS = TensorType.of(torch.float16, (3, 5, 16, 8))


def bind(op, **known):
    definition = aten_op(op)
    named = {a.name: known[a.name] for a in definition.schema.arguments if a.name in known}
    return definition, *definition.schema.bind((), named, lambda item: isinstance(item, TensorType))


def assert_stays_split(definition, operands, attrs, dim):
    """Split the first operand along `dim`."""
    first, axis = operands[0], Axis("x", 2)
    dims = tuple(Dim.split(size, axis) if i == dim else Dim.unsharded(size) for i, size in enumerate(first.shape))
    placement = definition.place((first.with_dims(dims), *operands[1:]), attrs, Site(device="cuda"))
    assert placement.results[0].dims == dims
    for at in ({"x": 0}, {"x": 1}):
        shards = tuple(operand.local(at) for operand in placement.operands)
        returned = definition.returned(shards, {**attrs, **placement.local_attrs(at)}, "cuda")
        assert [item.shape for item in returned.items if item] == [r.local_shape(at) for r in placement.results]


def forward(kernel):
    op = getattr(aten, f"_scaled_dot_product_{kernel}_attention").default
    return bind(op, query=HEADS, key=HEADS, value=HEADS, attn_bias=None, compute_log_sumexp=True, is_causal=True)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("kernel", KERNELS)
def test_attention_splits_by_batch_and_heads(kernel, dim):
    definition, operands, attrs = forward(kernel)
    assert_stays_split(definition, tuple(operands), attrs, dim)

    out, logsumexp, *_ = definition.returned(tuple(operands), attrs, "cuda").items
    note = TensorType.of(torch.int64, ())
    backward, operands, attrs = bind(
        getattr(aten, f"_scaled_dot_product_{kernel}_attention_backward").default,
        **dict.fromkeys(["grad_out", "grad_out_", "query", "key", "value"], HEADS),
        **dict.fromkeys(["attn_bias", "cum_seq_q", "cum_seq_k"]),
        out=out, logsumexp=logsumexp, philox_seed=note, philox_offset=note, max_q=16, max_k=16,
        dropout_p=0.0, is_causal=True, grad_input_mask=[True, True, True, False],
    )  # fmt: skip
    (inner,) = canonical_form(backward, tuple(operands), attrs, "cuda").ops
    assert_stays_split(inner.definition, inner.operand_types, inner.attrs, dim)


def test_rms_norm_backward_splits_by_rows():
    rows, rstd, weight = (TensorType.of(torch.float32, shape) for shape in [(5, 8), (5, 1), (8,)])
    known = {"grad_out": rows, "input": rows, "rstd": rstd, "weight": weight}
    op = aten._fused_rms_norm_backward.default
    definition, operands, attrs = bind(op, **known, normalized_shape=[8], output_mask=[True, True])
    assert_stays_split(definition, tuple(operands), attrs, 0)
