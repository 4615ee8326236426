"""What the frontend assumes about PyTorch's private API."""

import pytest
import torch
from captured import MESH, Apply, assert_refused, rows
from torch import nn
from torch.nn.utils import prune
from torch.utils import checkpoint

import apir
from apir.frontend import patches
from apir.frontend import torch_internals as internals


class Log(internals.DispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})


def test_the_entries_of_a_module():
    module = nn.Sequential(nn.BatchNorm1d(2))
    norm = module[0]
    assert set(vars(module)) - internals.BOOKKEEPING == {"training"}
    assert [list(each) for each in internals.members_of(vars(module))] == [[], [], ["0"]]
    assert internals.members_of(vars(norm))[:2] == (dict(norm.named_parameters()), dict(norm.named_buffers()))
    assert all(hasattr(nn.Module, name) for name in internals.CALLS_A_MODULE)
    module.compile(backend="eager")
    assert set(vars(module)) - internals.BOOKKEEPING == {"training"}


@pytest.mark.parametrize("number", range(4))
def test_hooks(number):
    kind = ["forward_pre", "forward", "full_backward_pre", "full_backward"][number]
    module = nn.Tanh()
    getattr(module, f"register_{kind}_hook")(print)
    assert list(internals.hooks_of(vars(module))[number].values()) == [print]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)
        with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
            assert list(internals.global_hooks()[number].values()) == [print]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_derived_attributes():
    for derive in (nn.utils.weight_norm, nn.utils.spectral_norm, lambda layer: prune.identity(layer, "weight")):
        assert internals.derived_attributes(derive(nn.Linear(2, 2))) == {"weight"}
    recurrent = nn.GRU(2, 2)
    assert set(vars(recurrent)) >= internals.FLAT_WEIGHTS


def test_each_attention_backend_is_another_mode():
    backends, modes = nn.attention.SDPBackend, {internals.ambient_modes()}
    for backend in (backends.MATH, backends.FLASH_ATTENTION, backends.EFFICIENT_ATTENTION, backends.CUDNN_ATTENTION):
        with nn.attention.sdpa_kernel(backend):
            modes.add(internals.ambient_modes())
    with nn.attention.sdpa_kernel([backends.MATH], set_priority=True):
        modes.add(internals.ambient_modes())
    assert len(modes) == 6


def test_a_marked_fake_tensor_is_a_parameter():
    with internals.FakeTensorMode():
        fake = torch.empty(2)
    assert isinstance(fake, internals.FakeTensor) and not isinstance(fake, nn.Parameter)
    internals.mark_as_parameter(fake)
    assert isinstance(fake, nn.Parameter)


def test_an_autograd_node_has_one_number_in_forward_and_backward():
    y, seen = rows().requires_grad_().sin(), []
    number = internals.newest_autograd_node()
    y.grad_fn.register_prehook(lambda _: seen.append(internals.running_autograd_node()))
    y.sum().backward()
    assert seen == [number] and internals.running_autograd_node() is None


def test_in_custom_function():
    class Ask(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.tensor(internals.in_custom_function())

    with torch.no_grad():
        assert Ask.apply(rows()) and not internals.in_custom_function()


def test_without_autocast():
    x = torch.eye(2)
    with torch.autocast("cpu"), internals.without_autocast():
        assert (x @ x).dtype == torch.float32


def test_untraced():
    x = rows()
    with Log() as log:
        with internals.untraced():
            x.sin()
        x.cos()
    assert log.ops == ["cos"]


def test_tracing_settings_give_plain_ops():
    x = torch.randn(2, 2, 2, requires_grad=True)
    with patches.tracing_settings(torch.device("cpu")), Log() as log:
        h = checkpoint.checkpoint(torch.tan, x, use_reentrant=False)
        h = checkpoint.checkpoint(torch.erf, h, use_reentrant=True)
        h[0].mul_(2)
        torch.autograd.grad(h.sum(), x)
    assert log.ops.count("tan") == log.ops.count("erf") == 1
    assert not [name for name in log.ops if "as_strided" in name]


def test_tracing_settings_are_undone(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)

    def settings():
        patched = checkpoint._checkpoint_without_reentrant_generator, checkpoint.CheckpointFunction.apply
        return patched, torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled, internals.ambient_modes()

    with torch.inference_mode():
        before = settings()
        with pytest.raises(ZeroDivisionError), patches.tracing_settings(torch.device("cpu")):
            checkpoint.checkpoint(lambda: 1 / 0, use_reentrant=False)
        assert settings() == before and not internals.IN_CHECKPOINT.get()
    with pytest.raises(ValueError):
        torch.distributions.Normal(0.0, -1.0)


def test_a_submodule_under_torch_compile_is_captured_as_it_was_written():
    model = Apply(lambda self, x: self.inner(x), inner=torch.compile(nn.Tanh(), backend="eager"))
    assert [op.name for op in apir.capture(model, MESH, rows()).walk()] == ["aten.tanh"]


def test_a_higher_order_op_is_a_graph_break():
    assert_refused(Apply(lambda self, x: torch.ops.higher_order.map_impl(torch.sin, [x], ())), "higher-order op map")


def test_an_op_without_a_fake_kernel_is_a_graph_break():
    @torch.library.custom_op("frontend_test::opaque", mutates_args=())
    def opaque(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    assert_refused(Apply(lambda self, x: opaque(x)), "register_fake")


def test_is_real():
    with internals.FakeTensorMode():
        fake = torch.empty(2)
    assert internals.is_real(rows()) and not internals.is_real(fake)
    assert not torch.vmap(lambda row: torch.tensor(internals.is_real(row)))(rows()).any()


def test_base_of():
    x = rows()
    assert internals.base_of(x[0][1:]) is x and internals.base_of(x) is None


def test_overrides_ops():
    class Named(nn.Parameter):
        pass

    assert not any(map(internals.overrides_ops, (torch.Tensor, nn.Parameter, Named)))
    assert internals.overrides_ops(apir.ShardedTensor)


def test_memory_range():
    x = torch.zeros(4, 6)
    assert internals.memory_range(x[1:3, :2]) == (x.data_ptr() + 6 * 4, x.data_ptr() + 14 * 4)


def test_a_profile_shows_compiling_as_one_event_and_only_the_products_that_ran():
    model = apir.compile(torch.nn.Linear(3, 5, bias=False), apir.Mesh(dp=1))
    with torch.profiler.profile() as profile:
        model(torch.ones(2, 3))
    names = [event.name for event in profile.events()]
    assert names.count("apir.compile") == names.count("aten::mm") == 1


def test_the_arguments_of_an_autograd_function_can_be_swapped():
    class Same(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

    with patches.swapped_in_functions(lambda given: tuple(2 * each for each in given) or given):
        assert Same.apply(torch.ones(())) == 2
    assert Same.apply(torch.ones(())) == 1


def test_an_unseen_write_is_counted_apart_from_pytorchs_count():
    tensor = torch.zeros(2)
    internals.write_unseen(tensor, torch.ones(2))
    assert (tensor.sum(), tensor._version, internals.unseen_writes(tensor)) == (2, 0, 1)


def test_what_subclasses_see():
    assert internals.overrides_dispatch(apir.ShardedTensor) and not internals.overrides_dispatch(nn.Parameter)
    assert nn.Parameter.__torch_function__ is internals.NO_TORCH_FUNCTION and internals.subclasses_see_functions()
    assert not nn.Parameter.__torch_function__(internals.subclasses_see_functions, (), (), {})


def test_dict_version():
    entries = {"a": 1}
    before = internals.dict_version(entries)
    assert before == internals.dict_version(entries) != internals.dict_version({"a": 2})
    entries["a"] = 2
    assert internals.dict_version(entries) != before
