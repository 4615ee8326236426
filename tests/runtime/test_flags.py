"""Checks of values: a compiled model raises, or catches, what the uncompiled one does."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from models import Residual, stirred
from processes import run_in_processes
from torch import distributions, nn
from training import assert_same, gradients, snapshot

import apir
from apir.runtime.entry import Flags


@pytest.fixture(autouse=True)
def validating(monkeypatch):
    """Any earlier `torch.compile` in the process has switched it off."""
    monkeypatch.setattr(distributions.Distribution, "_validate_args", True)


def spread(h, bad):
    """Matrices that are positive definite, but for the rows that `bad` marks."""
    factor = h.view(-1, 2, 3)
    return (factor @ factor.mT + torch.eye(2)) * (1 - 2 * bad).view(-1, 1, 1)


@torch.library.custom_op("test_flags::validated", mutates_args=())
def validated(bad: torch.Tensor) -> torch.Tensor:
    if bad.any():
        raise ValueError("a bad row")
    return bad + 1


validated.register_fake(torch.empty_like)


def asserted(check):
    return lambda h, bad: (check(h.square() >= 1e9 * bad[:, None]), h)[1]


def unused(op):
    return lambda h, bad: (op(h, bad), h)[1]


# From activations [rows, 6], and a 1 for each row that is to fail.
CHECKS = {
    "cholesky": lambda h, bad: torch.linalg.cholesky(spread(h, bad)),
    "check_errors": lambda h, bad: torch.linalg.cholesky_ex(spread(h, bad), check_errors=True).L,
    "custom_op": lambda h, bad: h * validated(bad)[:, None],
    "inverse": lambda h, bad: torch.linalg.inv(spread(h, bad) * (1 - bad).view(-1, 1, 1)),
    "svd": lambda h, bad: torch.linalg.svdvals(spread(h, bad) * (0 * bad / (1 - bad) + 1).view(-1, 1, 1)),
    "one_hot": lambda h, bad: F.one_hot(5 + bad, 6) * h,
    "negative_one_hot": lambda h, bad: F.one_hot(-bad, num_classes=6) * h,
    "quantile": lambda h, bad: h.quantile(0.5 + bad.to(h.dtype), dim=1),
    "normal": lambda h, bad: distributions.Normal(h, 0.5 - bad[:, None]).log_prob(h.sin()),
    "sample": lambda h, bad: distributions.Exponential(h.exp()).log_prob(0.5 - bad[:, None]),
    "covariance": lambda h, bad: distributions.MultivariateNormal(h[:, :2], spread(h, bad)).log_prob(h[:, 2:4]),
    "assert_async": asserted(lambda valid: torch._assert_async(valid.all(), "too small")),
    "check_tensor_all": asserted(torch._check_tensor_all),
    "assert": asserted(lambda valid: torch._assert(valid.all(), "too small")),
    "label": lambda h, bad: F.cross_entropy(h, 5 + bad),
    "token": lambda h, bad: F.embedding(-bad, h.T),
    "bernoulli": lambda h, bad: h * torch.bernoulli(1 + bad.to(h.dtype))[:, None],
    "probability": lambda h, bad: F.binary_cross_entropy(h.sigmoid() + bad[:, None], torch.ones_like(h)),
    "unused_gather": unused(lambda h, bad: h.gather(1, 6 * bad[:, None])),
    "unused_index": unused(lambda h, bad: h[:, -6 - bad]),
    "unused_label": unused(lambda h, bad: F.cross_entropy(h, -100 + bad)),
    "unused_division": unused(lambda h, bad: bad // (1 - bad)),
    "token_for_its_shape": lambda h, bad: h + torch.zeros_like(F.embedding(6 * bad, h.T)).sum(),
}


class Checking(nn.Module):
    def __init__(self, name, catches=False):
        super().__init__()
        self.name, self.catches = name, catches
        self.first, self.second, self.dropout = Residual(), Residual(), nn.Dropout(0.5)
        self.register_buffer("steps", torch.zeros(()))
        stirred(self)

    def forward(self, x, bad):
        h = self.dropout(self.first(x))
        self.steps += 1
        try:
            term = CHECKS[self.name](h, bad).sum()
        except (RuntimeError, ValueError, IndexError, AssertionError):
            if not self.catches:
                raise
            term = h.cos().sum()
        return term + self.second(h).square().mean()


def three_calls(name, catches, mesh=None, **options):
    """Only the second fails, in its last row. It alone may run in eager fallback."""
    torch.manual_seed(0)
    model, seen = Checking(name, catches), []
    if mesh:
        apir.compile(model, apir.Mesh.parse(mesh), rng="exact", **options)
    for fails in (0, 1, 0):
        x, bad = torch.randn(4, 6, dtype=torch.float64), torch.tensor([0, 0, 0, fails])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("ignore" if fails else "error", apir.CaptureWarning)
            try:
                (loss := model(x, bad)).backward()
                seen.append((None, snapshot((loss, gradients(model), model.steps))))
            except (RuntimeError, ValueError, IndexError, AssertionError) as error:
                seen.append((type(error), snapshot(model.steps)))
    return seen


def compare(name, catches, mesh, **options):
    expected, actual = three_calls(name, catches), three_calls(name, catches, mesh, **options)
    assert [error is None for error, _ in expected] == [True, catches, True]
    assert [error for error, _ in actual] == [error for error, _ in expected]
    assert_same([values for _, values in actual], [values for _, values in expected])


@pytest.mark.parametrize("name", CHECKS)
def test_a_failed_check_raises_what_the_uncompiled_model_does(name):
    compare(name, False, "dp=2")


@pytest.mark.parametrize("name", ["cholesky", "one_hot", "label"])
@pytest.mark.parametrize("mesh", ["tp=2", "fsdp=2", "pp=2"])
def test_the_model_catches_a_failed_check(name, mesh):
    compare(name, True, mesh)


@pytest.mark.slow
def test_every_pass_keeps_the_flags():
    compare("normal", True, "dp=2,pp=2", check=True)


@pytest.mark.filterwarnings("ignore::apir.CaptureWarning")
@pytest.mark.parametrize("name", ["cholesky", "label"])
def test_the_passes_are_not_checked_on_inputs_that_fail(name):
    model, inputs = Checking(name, catches=True).eval(), (torch.randn(4, 6).double(), torch.tensor([0, 1, 0, 0]))
    expected = model(*inputs)
    with pytest.warns(UserWarning, match="go unchecked"):
        assert_same(apir.compile(model, apir.Mesh(dp=2), check=True)(*inputs), expected)


def test_a_check_that_is_left_to_the_device_is_an_assertion():
    text = (
        """func @f(%x: i64[4@dp]) { %n = aten.sum %x  return (%n {role = "check", async = true, line = "a.py:3"}) }"""
    )
    flags = Flags(apir.parse(f"mesh dp=2 {text}").entry)
    assert flags.checked(lambda: {0: {0: torch.tensor(0)}}, None, "a call") == {}
    with pytest.raises(RuntimeError, match=r"a\.py:3"):
        flags.checked(lambda: {0: {0: torch.tensor(1)}}, None, "a call")


def in_real_processes():
    for name, catches, mesh in [("cholesky", True, "pp=2"), ("label", True, "dp=2"), ("token", False, "fsdp=2")]:
        compare(name, catches, mesh, **{"zero_stage": 1} if "fsdp" in mesh else {})


@pytest.mark.slow
def test_ranks_whose_own_rows_pass_drop_the_run_too():
    run_in_processes(in_real_processes, 2)


def test_one_hot_under_vmap_takes_any_label_as_in_pytorch():
    class Mapping(nn.Module):
        def forward(self, labels):
            return torch.vmap(lambda label: F.one_hot(label, 3))(labels)

    labels = torch.tensor([0, 3])
    assert_same(apir.compile(Mapping(), apir.Mesh(dp=2))(labels), Mapping()(labels))


def test_a_flag_is_never_sent():
    model = Checking("one_hot").eval()
    module = apir.capture(model, apir.Mesh(dp=2), torch.randn(4, 6).double(), torch.zeros(4, dtype=torch.int64))
    entry = apir.parse(str(apir.default_passes().run(module))).entry
    flags = [value for value, attrs in zip(entry.results, entry.result_attrs) if attrs["role"] == "check"]
    assert flags and not any(
        op.name == "dist.all_reduce" and op.result.type.dtype == torch.int64 for op in module.walk()
    )


class InBranch(nn.Linear):
    def forward(self, x, bad):
        return torch.cond(x.sum() < 1e9, lambda h: F.one_hot(5 + bad, 6) * h, torch.sin, (super().forward(x),))


class BeforeLoop(nn.Linear):
    def forward(self, x, bad):
        torch._assert_async((bad == 0).all())
        return torch.while_loop(lambda n, h: n < 2, lambda n, h: (n + 1 - bad.max(), h.sin()), (bad[0], x))[1]


class Asserting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, bad):
        ctx.save_for_backward(bad)
        return h.clone()

    @staticmethod
    def backward(ctx, grad):
        torch._assert_async((ctx.saved_tensors[0] == 0).all())
        return grad, None


class InBackward(nn.Linear):
    def forward(self, x, bad):
        return Asserting.apply(super().forward(x), bad)


@pytest.mark.parametrize("kind", [InBranch, BeforeLoop, InBackward])
def test_a_check_that_no_flag_can_stand_for_runs_op_by_op(kind):
    model = apir.compile(kind(6, 6), apir.Mesh(dp=2))
    with pytest.warns(apir.CaptureWarning, match="check"), pytest.raises(RuntimeError):
        model(torch.randn(4, 6), torch.tensor([0, 0, 0, 1])).sum().backward()
