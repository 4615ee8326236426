"""Each use of PyTorch's private API, alone, so that a new release fails here first."""

import sys
import weakref

import pytest
import torch
from sharded_tensors import randn, sharded
from torch import nn
from torch.optim.optimizer import _default_to_fused_or_foreach
from torch.utils._foreach_utils import _has_foreach_support

import apir
from apir.frontend.torch_internals import mark_as_parameter
from apir.tensor import torch_internals

aten = torch.ops.aten


class Hollow(torch.Tensor):
    __torch_function__ = torch_internals.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return hollow(args[0].shape) if op is aten.detach.default else torch.tensor(7)


def hollow(shape, dtype=torch.float32, strides=None, offset=None):
    return torch_internals.make_wrapper(Hollow, shape, dtype, torch.device("cpu"), strides, offset)


def geometry(tensor):
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def test_a_wrapper_has_a_geometry_and_its_results_are_not_wrapped():
    x = hollow((2, 3), torch.int8, (1, 2), 4)
    assert geometry(x) == ((2, 3), (1, 2), 4, torch.int8)
    assert type(x.sum()) is torch.Tensor and x.sum() == 7


def test_the_parameter_mark():
    x = hollow((2,))
    assert not isinstance(x, nn.Parameter)
    mark_as_parameter(x)
    assert isinstance(x, nn.Parameter)


@pytest.mark.parametrize(
    ("copy", "dtype"), [(torch_internals.copy_metadata, torch.float64), (torch_internals.copy_geometry, torch.float32)]
)
def test_copying_what_describes_a_wrapper(copy, dtype):
    target, source = hollow((6,)), hollow((2, 2), dtype, (1, 2), 1)
    copy(target, source)
    assert geometry(target) == geometry(source)


def test_writes_are_counted_but_not_through_an_untracked_alias():
    x = torch.zeros(2, requires_grad=True)
    torch_internals.untracked_alias(x).add_(1)
    assert x.tolist() == [1, 1] and torch_internals.write_count(x) == 0
    x.detach().add_(1)
    assert torch_internals.write_count(x) == 1
    with torch.inference_mode():
        assert torch_internals.write_count(torch.zeros(2).add_(1)) == 0


def test_data_assignment_is_checked_and_otherwise_works():
    x = torch.zeros(2)
    with pytest.raises(apir.Error, match="plain tensor"):
        x.data = sharded(randn(2), "dp=2", "dp")
    x.data = torch.ones(3)
    assert x.tolist() == [1, 1, 1]


def test_composite_kernels():
    x, weight = randn(2, 3), randn(4, 3)
    torch.testing.assert_close(torch_internals.composite_kernel(aten.linear.default)(x, weight), x @ weight.t())
    assert torch_internals.composite_kernel(aten.mm.default) is None


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_hidden_function_and_its_callees_are_not_compiled(is_hidden):
    def callee(x):
        return x.sin()

    def function(x):
        return callee(x).cos()

    graphs = []
    torch.compiler.reset()
    if is_hidden:
        torch_internals.hidden_from_compile(function)
    torch.compile(function, backend=lambda graph, inputs: graphs.append(graph) or graph)(randn(2))
    assert len(graphs) == (0 if is_hidden else 1)


def test_the_class_takes_the_foreach_paths(monkeypatch):
    monkeypatch.setattr(sys.modules["torch.optim.optimizer"], "_get_foreach_kernels_supported_devices", lambda: ["cpu"])
    for tensor, expected in ((sharded(randn(2), "dp=2", "dp"), True), (hollow((2,)), False)):
        assert _has_foreach_support([tensor], tensor.device) == expected
        assert _default_to_fused_or_foreach([tensor], differentiable=False) == (False, expected)


def test_sharing_and_holding():
    x = torch.zeros(3)
    assert torch_internals.holder_count(x) == 0
    view = x[1:]
    assert torch_internals.holder_count(x) == 1
    assert torch_internals.shares_memory(x, view) and not torch_internals.shares_memory(x, x.clone())


def test_hooks_run_after_a_swap_only_once_renewed():
    x, calls = torch.zeros((), requires_grad=True), []
    x.register_hook(calls.append)
    x.register_post_accumulate_grad_hook(calls.append)
    torch.utils.swap_tensors(x, torch.ones((), requires_grad=True))
    (x * 2).backward()
    assert not calls
    torch_internals.renew_hooks(x)
    (x * 2).backward()
    assert len(calls) == 2


def test_a_recurrent_layer_lets_go_of_its_weights_for_a_while():
    layer = nn.GRU(2, 2)
    with torch_internals.weak_references_dropped(layer):
        assert not weakref.getweakrefs(layer.weight_ih_l0)
    assert weakref.getweakrefs(layer.weight_ih_l0)


def test_a_step_is_wrapped_once_and_from_the_running_one_on():
    class Own(torch.optim.Optimizer):
        def step(self):
            return 1

    def around(step, optimizer):
        return step(optimizer) + 1

    optimizer = Own([torch.zeros(1)], {})
    optimizer.register_step_pre_hook(lambda *_: torch_internals.wrap_step(Own, around))
    assert [optimizer.step(), optimizer.step()] == [2, 2]


def test_memory_is_withheld_and_then_given_to_the_views_too():
    torch_internals.withhold_memory(x := torch.zeros(2, 3))
    view = x.t()
    with pytest.raises(RuntimeError, match="data pointer"):
        view.data_ptr()
    torch_internals.swap_memory(x.untyped_storage(), torch.ones(6).untyped_storage())
    assert view.add_(1).sum() == 12 and view.data_ptr()


def test_ops_are_hidden_from_a_profile():
    x = torch.ones(1)
    with torch.profiler.profile() as profile:
        with torch_internals.profiled(False):
            x.sin()
        x.cos()
    assert {"aten::sin", "aten::cos"} & {event.name for event in profile.events()} == {"aten::cos"}


def test_swap_contents():
    tensor, parameter = torch.zeros(2), nn.Parameter(torch.ones(3))
    tensor.note, view, reference = "kept", tensor[:1], weakref.ref(tensor)
    torch_internals.swap_contents(tensor, parameter)
    assert type(tensor) is nn.Parameter and tensor.tolist() == [1, 1, 1] and tensor.note == "kept"
    assert reference() is tensor and view.tolist() == [0]


def test_before_torchscript():
    layer, x, calls = nn.Linear(2, 2), torch.ones(2), []
    with torch_internals.before_torchscript(lambda: calls.append(None)):
        for run in (
            lambda: torch.jit.script(layer),
            lambda: torch.jit.trace(layer, x),
            lambda: torch.jit.trace(torch.tanh, x),
            lambda: torch.jit._get_trace_graph(layer, x),
        ):
            calls.clear()
            run()
            assert calls
