import warnings

import pytest
import torch
import torch.nn.functional as F
from sharded_tensors import assert_same, exchanges, randn, sharded
from torch.utils._python_dispatch import TorchDispatchMode

import apir
from apir.dialect.base import _describe
from apir.tensor import ShardedTensor, full

pytestmark = pytest.mark.filterwarnings("ignore:.*has no sharding rule")

LAYOUTS = {
    "rows": ("dp=2", ("dp",), None),
    "uneven": ("dp=2,tp=3", ("tp", "dp"), None),
    "empty": ("x=3,y=2", ("x y",), None),
    "stage": ("tp=2,pp=2", (None, "tp"), (1,)),
}
INDEX = torch.tensor([3, 0, 3, 4])


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def into(function, out):
    assert function(out) is out
    return out


DIFFERENTIABLE = {
    "arithmetic": lambda x, y: (x * y + 2 - x / 3).tanh(),
    "broadcast": lambda x, y: x * y[0] + y.sum(1, keepdim=True),
    "cast": lambda x, y: x.to(torch.complex128).real + y.to("cpu"),
    "where": lambda x, y: torch.where(x > 0, x, y).masked_fill(y > 1, 0.5),
    "reductions": lambda x, y: (x.sum(), x.mean(0), x.amax(1), y.var(), x.norm(), x.logsumexp(1), x.max()),
    "products": lambda x, y: (x @ y.t(), F.linear(x, y, y[:, 0]), x @ y[0], torch.einsum("ij,ik->jk", x, y)),
    "softmax": lambda x, y: (x.softmax(0), x.log_softmax(1)),
    "losses": lambda x, y: (
        F.mse_loss(x, y),
        F.cross_entropy(x, torch.tensor([0, 5, -100, 2, 2]), label_smoothing=0.1),
    ),
    "layer_norm": lambda x, y: F.layer_norm(x, [6], y[0], y[1]),
    "attention": lambda x, y: F.scaled_dot_product_attention(*(t.view(5, 1, 3, 2) for t in (x, y, x))),
    "shapes": lambda x, y: (x.reshape(6, 5), x.t().flatten(), x[None, :, 1:4], x.view(5, 2, 3).permute(2, 0, 1)),
    "joins": lambda x, y: (torch.cat([x, y]), torch.stack([x, y], 2), x.split(4, 1), x.unbind(), y.chunk(2)),
    "odd_views": lambda x, y: (x.diagonal(), x.unfold(1, 2, 2), x.as_strided((2, 2), (7, 2), 1), x[::2, ::3]),
    "indexing": lambda x, y: (x[INDEX], x[:, INDEX], x[y > 0], F.embedding(INDEX, x), x.gather(1, y.argsort(1))),
    "assignment": lambda x, y: (assigned(x, INDEX[1:], y[:3]), assigned(x, y > 0, 1.0), assigned(x, 2, y[1])),
    "write_to_a_view": lambda x, y: (z := x * 1, z[1:3, ::2].mul_(y[:2, :3]), z.t()[4].exp_()),
    "plain_written": lambda x, y: (z := torch.ones(7, 6, dtype=x.dtype), z[1:6].mul_(x), z[0].copy_(y[2])),
    "in_place": lambda x, y: ((x * 1).cumsum_(0), (x @ y.t()).addmm_(y, x.t()), (x * 1).tril_(), (x * 1).add_(y[0])),
    "in_place_shapes": lambda x, y: ((x * 1).t_(), (x * 1).unsqueeze_(1), (x * 1)[:1].squeeze_(0)),
    "no_rule": lambda x, y: (torch.linalg.svdvals(x), x.sort(0).values, x.topk(2).values, x.roll(1, 0)),
    "complex": lambda x, y: torch.view_as_real(torch.complex(x, y).conj() * torch.view_as_complex(x[:, :2])[:, None]),
    "dropout": lambda x, y: (F.dropout(x), F.dropout(x.t() * 2 + y[:, 0]), x + torch.randn_like(x.t()).t()),
}
OTHERS = {
    "integers": lambda x, y: (x.argmax(1), x.argmax(), (x > y).sum(), (x > 0).any(0), x.long() // 2, (x > 0).nonzero()),
    "new": lambda x, y: (x.new_zeros(5, 6), x.new_full((2,), 3), torch.ones_like(x, dtype=torch.int8), x.new_ones(())),
    "out": lambda x, y: (
        into(lambda out: torch.add(x, y, out=out), x.clone()),
        into(lambda out: torch.cumsum(y, 0, out=out), x.clone()),
        into(lambda out: torch.mm(x, y.t(), out=out), torch.empty(0, dtype=x.dtype)),
        into(lambda out: torch.mul(y, y, out=out), x.float()),
        tuple(torch.max(y, 1, out=(x[:, 0].clone(), x[:, 0].long()))),
    ),
    "fills": lambda x, y: (x.clone().normal_(), x.clone().fill_(y[1, 1]), x.clone().zero_(), x.int().copy_(y[0] * 9)),
    "bits": lambda x, y: (x.view(torch.int64), x.view(torch.int32)[:, 1::2], (x > 0).__ior__(y > 0)),
    "scalars": lambda x, y: (x[1, 2].item(), torch.equal(x, y), x.allclose(x), bool(x[4, 5] > 0), x.is_same_size(y)),
    "numbers": lambda x, y: (
        torch.tensor([x[0, 0], y[4, 1]]),
        torch.tensor([x.long()[4, 5]]),
        "ab"[(x > 0)[4, 0]] == "a",
    ),
    "conj": lambda x, y: (z := torch.complex(x, y), c := z.conj(), z.mul_(2), c.imag, z.mH @ z, c.conj() + c[0]),
    "batch_norm": lambda x, y: (mean := y[0].clone(), var := y[1].abs(), F.batch_norm(x, mean, var, training=True)),
}


def operands(layout):
    torch.manual_seed(0)
    mesh, splits, stages = LAYOUTS[layout]
    x, y = randn(5, 6), randn(5, 6)
    other = sharded(y, mesh, *reversed((*splits, None)[:2]), stages=stages and (0,))
    return (x, y), (sharded(x, mesh, *splits, stages=stages), other)


def results_of(function, x, y):
    torch.manual_seed(1)
    return torch.utils._pytree.tree_leaves(function(x, y))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_values_and_gradients_equal_those_of_replicated_tensors(name, layout):
    def run(x, y):
        results = results_of(DIFFERENTIABLE[name], x.requires_grad_(), y.requires_grad_())
        sum((result * randn(*result.shape)).sum() for result in results).backward()
        return results, x.grad, y.grad

    plain, split = operands(layout)
    assert_same(run(*split), run(*plain))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", OTHERS)
def test_ops_without_gradients(name, layout):
    plain, split = operands(layout)
    assert_same(results_of(OTHERS[name], *split), results_of(OTHERS[name], *plain))


@pytest.mark.parametrize("name", DIFFERENTIABLE | OTHERS)
def test_inference_mode(name):
    function, (plain, split) = (DIFFERENTIABLE | OTHERS)[name], operands("uneven")
    with torch.inference_mode():
        assert_same(results_of(function, *split), results_of(function, *plain))


def test_one_element_results_are_replicated_and_larger_ones_stay_sharded():
    x = sharded(randn(4, 6), "dp=2,pp=2", "dp", stages=(1,))
    for result in (x.sum(), x.mean(), x.norm(), x.argmax(), F.mse_loss(x, x + 1), x.sum((0, 1), keepdim=True)):
        assert type(result) is torch.Tensor
    assert str(x.sum(1).dist_type) == "f64[4@dp] on(1)"
    assert type(sharded(randn(4, 6), "dp=2", "dp").sum(0)) is torch.Tensor


def test_assigning_a_number_through_a_mask_does_not_communicate():
    whole = randn(4, 6)
    x = sharded(whole, "dp=2", "dp")
    with exchanges("dp=2") as seen:
        x[x < 0] = -torch.inf
    assert not seen
    assert_same(x, whole.masked_fill(whole < 0, -torch.inf))


@pytest.mark.parametrize(("rows", "training"), [(2, True), (1, False)])
def test_batch_norm_of_very_few_rows(rows, training):
    whole = randn(rows, 3)
    results = [
        F.batch_norm(x, whole[0].clone(), whole[0].exp(), training=training)
        for x in (sharded(whole, "dp=2", "dp"), whole)
    ]
    assert_same(*results)


def test_results_share_no_memory_with_operands():
    whole = randn(4, 6)
    x = sharded(whole, "dp=2", "dp")
    for result in (x.clone(), torch.cat([x]), torch.t_copy(x), x.repeat(1, 1), x.to(copy=True), x.sum(1)):
        result.zero_()
    assert_same(x, whole)


def test_changing_scalars_enter_no_cache():
    x = sharded(randn(4, 6), "dp=2", "dp")
    before = _describe.cache_info()
    with exchanges("dp=2") as seen:
        for step in range(1, 4):
            x.mul_(1 / step).addcdiv_(x / step, x.exp().add(step), value=-step).add_(torch.tensor(step))
            (x + randn(4, 6)).lerp_(x, 1 / step)
    assert _describe.cache_info() == before and not seen


def test_cross_entropy_does_not_gather_the_logits(monkeypatch):
    whole, labels = randn(4, 50).requires_grad_(), torch.tensor([3, 49, -100, 25])
    logits = sharded(whole, "tp=2", None, "tp").requires_grad_()
    link, sent = type(logits.world.communicator(0)), []
    exchange = link._exchange
    monkeypatch.setattr(link, "_exchange", lambda self, out, *rest: sent.extend(out) or exchange(self, out, *rest))
    F.cross_entropy(logits, labels).backward()
    assert sent and max(message.numel() for message in sent) <= 4
    F.cross_entropy(whole, labels).backward()
    assert logits.grad.dist_type == logits.dist_type
    assert_same(logits.grad, whole.grad)


@torch.library.custom_op("tensor_tests::unruled", mutates_args=())
def unruled(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


unruled.register_fake(torch.empty_like)


def test_an_op_with_no_rule_warns_once_and_a_random_op_never():
    whole = randn(4, 6)
    x = sharded(whole, "dp=2", "dp")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same([unruled(x), unruled(x)], [whole.flip(0)] * 2)
        torch.bernoulli(x.sigmoid()), x[x > 0], x[0, 0].item()
    (message,) = (str(warning.message) for warning in caught)
    assert all(word in message for word in ("tensor_tests.unruled", "test_ops.py:", "apir.rule"))


def test_mistakes_raise_as_on_one_device():
    x = sharded(randn(4, 6), "dp=2", "dp")
    for mistake in (
        lambda: x + randn(3, 6),
        lambda: x @ x,
        lambda: x.t().view(-1),
        lambda: x.long().add_(0.5),
        lambda: x[:1].add_(x),
        lambda: x[:1].expand(4, 6).add_(1),
    ):
        with pytest.raises(RuntimeError):
            mistake()
    with pytest.raises(IndexError):
        x[4]


def test_what_cannot_work_is_a_clear_error():
    x = sharded(randn(4, 6), "dp=2", "dp")
    for word, mistake in (
        ("another mesh", lambda: x + sharded(randn(4, 6), "tp=2", "tp")),
        ("another mesh", lambda: x.add_(sharded(randn(4, 6), "dp=3", "dp"))),
        ("resize", lambda: x.resize_(2)),
        ("resize", lambda: torch.add(randn(7), 1, out=x)),
        ("no memory", lambda: randn(4, 6).set_(x)),
        ("no memory", x.data_ptr),
        ("no memory", x.untyped_storage),
        ("no memory", x.share_memory_),
        ("no memory", lambda: x.apply_(abs)),
        ("conj", lambda: torch.complex(x, x).conj().mul_(2)),
        ("conj", lambda: torch.complex(x, x).conj()[0].normal_()),
        ("apir.from_local", lambda: ShardedTensor([1.0])),
    ):
        with pytest.raises(apir.Error, match=word), warnings.catch_warnings(action="ignore"):
            mistake()


def test_a_dispatch_mode_sees_the_whole_op():
    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(tuple(args[0].shape))
            return op(*args, **kwargs or {})

    whole, seen = randn(4, 6), []
    x = sharded(whole, "dp=2", "dp")
    with Shapes():
        result = x.exp()
    assert seen == [(4, 6)] and torch.equal(full(result), whole.exp())


def test_torch_compile_of_a_function_gives_the_right_result():
    def function(x):
        return (x.sin() @ x.t()).sum(0) + x[1].mean()

    whole = randn(4, 6)
    assert_same(torch.compile(function, backend="aot_eager")(sharded(whole, "dp=2", "dp")), function(whole))
