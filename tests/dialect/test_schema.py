import pytest
import torch

import apir
from apir.dialect.aten import aten_op
from apir.ir.definition import lookup

aten = torch.ops.aten
X, INDEX = torch.arange(6.0).view(2, 3), torch.tensor([2, 0])


@pytest.mark.parametrize(
    "op, args, kwargs, count, attrs",
    [
        (aten.add.Tensor, (X, X), {"alpha": 2}, 2, {"alpha": 2}),
        (aten.add.Tensor, (X, 1.5), {}, 1, {"other": 1.5}),
        (aten.cat.default, ([X, X, X], 1), {}, 3, {"dim": 1}),
        (aten.index.Tensor, (X, [None, INDEX]), {}, 2, {"indices": (False, True)}),
        (aten.index_put.default, (X.T, [INDEX], X[0, :2]), {}, 3, {}),
        (aten.clamp.Tensor, (X, None, X / 2), {}, 2, {"min": None}),
        (aten.full.default, ([2], 3.0), {"device": "cpu", "dtype": None}, 0, {"size": (2,), "fill_value": 3.0}),
    ],
)
def test_a_call_becomes_operands_and_attributes_and_back(op, args, kwargs, count, attrs):
    operands, found = aten_op(op).bind(args, kwargs)
    assert (len(operands), found) == (count, attrs)
    again, keywords = aten_op(op).schema.call_arguments(operands, found)
    assert op(*again, **keywords).equal(op(*args, **kwargs))


@pytest.mark.parametrize(
    "args, kwargs, message",
    [
        ((X,), {}, "needs the argument 'dim'"),
        ((X, 0), {"axis": 1}, "self, dim, dtype"),
        ((X, {}), {}, "cannot be a dict"),
    ],
)
def test_bad_arguments_are_named(args, kwargs, message):
    with pytest.raises(apir.Error, match=message):
        aten_op(aten.cumsum.default).bind(args, kwargs)


@pytest.mark.parametrize(
    "name", ["aten.from_file", "c10d.allreduce_", "aten.no_such_op", "aten.__class__", "load_library.x"]
)
def test_only_ops_that_compute_tensors_can_be_named(name):
    with pytest.raises(apir.Error, match="there is no op"):
        lookup(name)
