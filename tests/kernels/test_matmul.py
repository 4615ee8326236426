import pytest
import torch
from models import Residual, Stack, rows
from training import assert_mesh_changes_nothing, train

from apir.kernels import matmul

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build has no oneDNN")


def with_awkward_strides(size):
    wide = torch.randn(size, 2 * size)
    return [torch.randn(size, size).t(), wide[:, ::2], wide[:, :size], torch.randn(size).expand(size, size)]


def test_any_strides_give_the_same_result():
    bias = torch.randn(80)[::2]
    for left in with_awkward_strides(40):
        for right in with_awkward_strides(40):
            torch.testing.assert_close(matmul.onednn_mm(left, right), left @ right, rtol=1e-4, atol=1e-4)
            torch.testing.assert_close(
                matmul.onednn_addmm(bias, left, right), left @ right + bias, rtol=1e-4, atol=1e-4
            )


@pytest.mark.parametrize("enabled", [True, False])
def test_a_model_uses_it_for_large_matmuls_unless_onednn_is_off(monkeypatch, enabled):
    calls, linear = [], matmul.onednn_linear
    monkeypatch.setattr(matmul, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(matmul, "onednn_linear", lambda *args: calls.append(args[0].shape) or linear(*args))

    def scenario(parallel):
        model = parallel(Stack(Residual(256, 8), Residual(256, 512)).float())
        return train(model, [[x.float() for x in rows(256, width=256)[0]]])

    with torch.backends.mkldnn.flags(enabled=enabled):
        assert_mesh_changes_nothing(scenario, "tp=2", 1e-4)
    assert len(calls) == (2 * 6 if enabled else 0)
