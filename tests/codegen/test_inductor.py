"""Only the last test starts a C++ compiler. The others run each kernel's text as plain Python."""

import math
import os

import pytest
import torch
import torch.nn.functional as F
from models import Residual, Stack, Transformer, rows, sentences, stirred
from torch import nn
from training import assert_mesh_changes_nothing, assert_same, gradients, train

import apir
from apir.codegen import inductor as kernel
from apir.codegen import torch_internals


@pytest.fixture(autouse=True)
def forget_kernels():
    yield
    kernel.kernel_for.cache_clear()


@pytest.fixture
def bodies(monkeypatch):
    """For each kernel that was compiled, the operands of its calls."""
    calls = {}

    def compile_body(body, is_dynamic):
        return lambda *args: calls.setdefault(body, []).append(args[1:]) or body(*args)

    monkeypatch.setattr(kernel, "has_cpp_compiler", lambda: True)
    monkeypatch.setattr(kernel, "compile_body", compile_body)
    return calls


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(6, 10), nn.Linear(6, 10), nn.Linear(10, 6)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.scales = nn.Linear(6, 6), nn.ParameterList([*torch.randn(2, 6)])
        stirred(self)

    def forward(self, x):
        h = self.trunk(x).tanh()
        return [(h * scale).sin() for scale in self.scales]


@pytest.mark.parametrize(
    ("mesh", "options"),
    [("fsdp=2,tp=2", {"recompute": "full_attn"}), ("dp=2,pp=2", {"schedule": "zero-bubble", "microbatches": 2})],
)
def test_training_gives_the_same_results(bodies, mesh, options):
    def scenario(parallel):
        return train(parallel(Transformer(dropout=0.2)), sentences((5, 4), (5, 4)))

    assert_mesh_changes_nothing(scenario, mesh, backend="inductor", rng="exact", **options)
    assert bodies


def test_random_numbers_are_those_of_the_eager_backend(bodies):
    results = []
    for backend in ("eager", "inductor"):
        torch.manual_seed(0)
        model = Stack(Residual(), nn.Dropout(0.5), Residual())
        results.append(train(apir.compile(model, apir.Mesh(dp=2), backend=backend), rows(5, 5)))
    assert_same(*results)
    assert bodies


def test_layers_ranks_and_microbatches_share_kernels(bodies):
    def count(depth, mesh, batch, **options):
        train(apir.compile(Stack(*(Gated() for _ in range(depth))), mesh, backend="inductor", **options), rows(batch))
        return len(bodies)

    few = count(2, apir.Mesh(dp=2), 4)
    assert count(5, apir.Mesh(dp=2), 4) == few > 0
    assert count(5, apir.Mesh(dp=4), 16, microbatches=2) <= few + 3  # The loss divides by another number.


def test_one_kernel_serves_all_dynamic_sizes(bodies):
    def scenario(parallel):
        model = parallel(Stack(Gated()))
        results = train(model, rows(8, 10, 12, 14))
        counts.append(len(bodies))
        results += train(model, rows(17, 22, 9))
        counts.append(len(bodies))
        return results

    counts = []
    assert_mesh_changes_nothing(scenario, "dp=2", backend="inductor")
    assert counts[-1] == counts[-2] > 0


def test_absent_gradients_stay_absent(bodies):
    def scenario(parallel):
        model, found = parallel(TwoHeads()), []
        for head in (0, 1):
            model.zero_grad()
            model(rows(5)[0][0])[head].sum().backward()
            assert model.scales[1 - head].grad is None
            found.append(gradients(model))
        return found

    assert_mesh_changes_nothing(scenario, "dp=2", backend="inductor")
    assert bodies


def test_no_kernel_gets_an_empty_shard(bodies):
    assert_mesh_changes_nothing(lambda parallel: train(parallel(Stack(Gated())), rows(2)), "dp=3", backend="inductor")
    assert bodies and all(operand.numel() for calls in bodies.values() for call in calls for operand in call)


def test_backward_computes_cheap_values_again_in_place_of_keeping_them(bodies):
    def saved(backend):
        model = apir.compile(Stack(Gated()), apir.Mesh(dp=2), backend=backend)
        model(*rows(8)[0])
        forward = model.forward.last[0].stage_functions[0]
        return sum(value.type.shape == (8, 10) for value in forward.results)

    assert (saved("eager"), saved("inductor")) == (4, 3)


def test_backward_leaves_out_of_kernels_what_gains_nothing_there(bodies):
    model = apir.compile(Stack(Gated(), Gated()), apir.Mesh(dp=2), backend="inductor")
    with torch.profiler.profile() as profile:
        train(model, rows(8))
    assert any(event.name == "aten::addmm_" for event in profile.events())
    names = [body.__code__.co_names for body in bodies]
    assert any("silu_backward" in each for each in names)
    assert not any("sum" in each and "silu_backward" not in each and "mse_loss" not in each for each in names)


def test_a_kernel_is_compiled_again_only_for_other_strides(monkeypatch):
    compiled = []
    monkeypatch.setattr(kernel, "compile_for", lambda body, examples, _: compiled.append(examples) or body)
    run, x = kernel.compile_body(lambda device, x: [x + 1], False), torch.randn(3, 3)
    for operand in (x, 2 * x, x.t(), x):
        assert_same(run(x.device, operand), [operand + 1])
    assert [examples[0].stride() for examples in compiled] == [(3, 1), (1, 3)]


def test_tanh_is_exact_up_to_rounding():
    sizes = torch.cat([torch.logspace(-30, 30, 1000), torch.linspace(0, 10, 10000), torch.tensor([math.inf, math.nan])])
    x = torch.cat([sizes, -sizes])
    torch.testing.assert_close(kernel.tanh(x).double(), x.double().tanh(), rtol=3e-7, atol=0, equal_nan=True)
    assert kernel.tanh(torch.tensor(-0.0)).signbit()


def test_check_covers_the_kernels(bodies, monkeypatch):
    def call():
        apir.compile(Stack(Gated()), apir.Mesh(dp=2), backend="inductor", check=True)(*rows(4)[0])

    call()
    kernel.kernel_for.cache_clear()
    monkeypatch.setattr(kernel, "compile_body", lambda body, _: lambda *args: [2 * x for x in body(*args)])
    with pytest.raises(apir.CheckError, match="the pass outline-kernels changed"):
        call()


def test_what_inductor_cannot_compile_runs_unfused(bodies, monkeypatch):
    monkeypatch.setattr(kernel, "compile_body", lambda body, _: lambda *args: 1 / 0)
    model, (x, _) = Stack(Gated()), rows(4)[0]
    expected = model(x)
    with pytest.warns(UserWarning, match=r"test_inductor.py:\d+ .* run unfused: division by zero"):
        assert_same(apir.compile(model, apir.Mesh(dp=2), backend="inductor")(x), expected)


@pytest.mark.filterwarnings("ignore:Inductor cannot compile")
def test_an_unfused_kernel_gives_results_that_may_be_overwritten(monkeypatch):
    """A user's pass may leave a body that returns its operand, or one value twice."""
    monkeypatch.setattr(kernel, "compile_body", lambda body, _: lambda *args: 1 / 0)
    run, x = kernel.InductorKernel("def kernel(device, x): y = -x; return x, y, y", False), torch.ones(2)
    for _ in range(2):
        assert [result.mul_(3).tolist() for result in run("here", x.device, x)] == [[3, 3], [-3, -3], [-3, -3]]
        assert x.tolist() == [1, 1]


def test_a_missing_compiler_is_a_clear_error():
    model = apir.compile(Stack(), apir.Mesh(dp=2), backend="inductor")
    with torch._inductor.config.patch({"cpp.cxx": (os.devnull + "/g++",)}), pytest.raises(apir.Error, match=r"C\+\+"):
        model(*rows(4)[0])


def test_triton_is_looked_for():
    assert torch_internals.has_triton() in (False, torch.accelerator.is_available())


def test_an_unknown_backend_is_refused():
    with pytest.raises(apir.Error, match='"eager" or "inductor"'):
        apir.Strategy(backend="triton")


class Rounding(nn.Module):
    """What a coarser dtype loses, which a compiler that drops casts takes for zero. So it may a NaN times 0."""

    def forward(self, x):
        return (x - x.bfloat16().float() + (x.log() * 0).nan_to_num(1.0)).t()


@pytest.mark.skipif(not torch_internals.has_cpp_compiler(), reason="needs a C++ compiler")
@pytest.mark.filterwarnings("error:Inductor cannot compile")
def test_with_the_real_compiler():
    x = torch.randn(4, 6)
    model = apir.compile(Rounding(), apir.Mesh(dp=2), backend="inductor")
    # Precompiling headers and probing vector instructions pay off only over many kernels.
    with torch._inductor.config.patch({"cpp_cache_precompile_headers": False, "cpp.vec_isa_ok": False}):
        assert_same(model(x), Rounding()(x))
    with torch.profiler.profile() as profile:
        model(x)
    names = [event.name for event in profile.events()]
    assert "aten::sub" not in names and any("CompiledFxGraph" in name for name in names)


class PlusZero(nn.Module):
    """Inductor drops the sum and hands back `x` itself, over which the last op would then write."""

    def forward(self, x):
        h = torch.zeros(4, 4) + x
        return h * (h @ h)


@pytest.mark.skipif(not torch_internals.has_cpp_compiler(), reason="needs a C++ compiler")
@pytest.mark.filterwarnings("error:Inductor cannot compile")
def test_a_kernel_never_returns_its_operand():
    x = torch.randn(4, 4)
    given, model = x.clone(), apir.compile(PlusZero(), apir.Mesh(dp=1), backend="inductor")
    with torch._inductor.config.patch({"cpp_cache_precompile_headers": False, "cpp.vec_isa_ok": False}):
        assert_same((model(given), given), (PlusZero()(x), x))


def test_a_kernel_for_any_sizes_leaves_the_checks_of_distributions_on(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: torch.distributions.Normal.set_default_validate_args(False))
    kernel.compile_body(lambda x: (x,), is_dynamic=True)
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0.0, -1.0)
