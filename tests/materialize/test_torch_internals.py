import torch
from torch import nn

from apir.materialize import torch_internals as internals

aten = torch.ops.aten


def test_written_by():
    assert internals.written_by(aten.add.Tensor) == {} and internals.written_by(aten.add_.Tensor) == {0: "self"}
    assert internals.written_by(aten.native_batch_norm.default) == {3: "running_mean", 4: "running_var"}


def test_subclasses_made_from():
    with internals.subclasses_made_from(torch.ones_like):
        assert nn.Parameter(torch.zeros(2)).all()
    assert not nn.Parameter(torch.zeros(2)).any()
