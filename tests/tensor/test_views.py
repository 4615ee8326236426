import random

import pytest
import torch
from processes import run_in_processes
from sharded_tensors import assert_same, exchanges, randn, sharded

from apir.ir.dims import Dim, Factor
from apir.ir.mesh import Axis
from apir.tensor import version_of

pytestmark = pytest.mark.filterwarnings("ignore:.*has no sharding rule")


def test_views_have_true_strides():
    whole = randn(4, 6, 2)
    x = sharded(whole, "dp=2,tp=2", "dp", "tp")
    for take in (lambda t: t[1:, 2], lambda t: t.permute(2, 0, 1)[1], lambda t: t[:, ::2].mT):
        assert (take(x).stride(), take(x).storage_offset()) == (take(whole).stride(), take(whole).storage_offset())
    assert (x.mT * 2).stride() == (whole.mT * 2).stride()


def test_a_view_gathers_only_the_axes_that_it_must():
    logits = sharded(randn(4, 5, 6), "dp=2,tp=2", "dp", None, "tp")
    with exchanges("dp=2,tp=2") as seen:
        assert str(logits[:, -1].dist_type) == "f64[4@dp, 6@tp]"
        logits[:, -1].zero_(), logits.flatten(0, 1).mul_(2), logits.mT.unsqueeze(1).add_(1), logits.data.neg_()
        assert not seen
        assert str(logits[0].dist_type) == "f64[5, 6@tp]"


def test_taking_all_rows_gathers_once():
    whole = randn(6, 3)
    x = sharded(whole, "dp=2", "dp")
    with exchanges("dp=2") as seen:
        rows = list(x)
    assert len(seen) == 1
    rows[4].zero_(), whole[4].zero_()
    assert_same((x, rows), (whole, list(whole)))


def test_a_gathered_view_sees_later_writes_and_writes_back():
    def run(x):
        row, column = x[3], x[:, 1]
        x.mul_(2)
        row.add_(1)
        column[2:].neg_()
        torch._foreach_add_([x[0], x[1], x.t()[3:, 2:]], 5)
        return x, row, column

    whole = randn(4, 6)
    assert_same(run(sharded(whole, "dp=2,tp=2", "dp", "tp")), run(whole))


def test_every_write_moves_the_version():
    x = sharded(randn(4, 6), "dp=2", "dp")
    x.grad = torch.ones_like(x)
    for write in (
        lambda: x.add_(1),
        lambda: x.data.mul_(2),
        lambda: x[0].zero_(),
        lambda: x.detach().normal_(),
        lambda: torch._foreach_neg_([x]),
        torch.optim.AdamW([x], fused=True).step,
        lambda: setattr(x, "data", x + 1),
    ):
        before = version_of(x)
        x.sum(), x[0].exp()
        assert version_of(x) == before
        write()
        assert version_of(x) > before


@pytest.mark.parametrize("write", [lambda x: x[0].zero_(), lambda x: torch._foreach_neg_([x])])
def test_autograd_notices_a_write_to_a_saved_tensor(write):
    x = sharded(randn(4, 6), "dp=2", "dp").requires_grad_()
    loss = x.sin().sum()
    with torch.no_grad():
        write(x)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def random_step(rng, pool):
    """A function of the pool of tensors, which may write to them. It returns a tensor to add to the pool."""
    i = rng.randrange(len(pool))
    shape = pool[i].shape
    j = rng.choice([index for index, other in enumerate(pool) if other.shape == shape])
    number, steps = rng.uniform(-1, 1), []
    if 0 not in pool[i].stride():
        steps += [
            lambda p: p[i].mul_(number),
            lambda p: p[i].add_(p[j].clone(), alpha=number),
            lambda p: p[i].copy_(p[j].cos()),
            lambda p: p[i].uniform_(),
            lambda p: p[i].__setitem__(p[j] > 0.3, number),
            lambda p: p[i].__setitem__(p[j] > 0.3, p[j][p[j] > 0.3].sin()),
            lambda p: torch.sub(p[j].sin(), p[i].cos(), out=p[i]),
            lambda p: torch._foreach_add_([p[i]], [p[j].sin()]) and p[i],
        ]
    steps += [lambda p: p[i] * p[j].tanh(), lambda p: p[i].detach(), lambda p: p[i].reshape(-1), lambda p: p[i][None]]
    steps += [lambda p: p[i].contiguous(), lambda p: p[i].expand(2, *shape)[1], lambda p: p[i].squeeze()]
    if shape:
        dim, other = rng.randrange(len(shape)), rng.randrange(len(shape))
        start = rng.randrange(shape[dim])
        length, stride = rng.randint(1, shape[dim] - start), rng.randint(2, 3)
        factor = rng.choice([n for n in range(1, shape[dim] + 1) if shape[dim] % n == 0])
        steps += [
            lambda p: p[i].select(dim, start),
            lambda p: p[i].narrow(dim, start, length),
            lambda p: p[i].movedim(dim, 0)[start::stride],
            lambda p: p[i].transpose(dim, other),
            lambda p: p[i].unflatten(dim, (factor, -1)),
            lambda p: p[i].split(length, dim)[-1],
            lambda p: p[i].unfold(dim, length, length),
            lambda p: p[i].sum(dim, keepdim=True) + p[j],
            lambda p: p[i].softmax(dim).contiguous(),
            lambda p: torch.cat([p[i].contiguous(), p[j].contiguous()], dim),
        ]
    return rng.choice(steps)


def run_random_program(mesh, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [rng.choice([1, 2, 3, 4, 6]) for _ in range(rng.randint(1, 3))]
    plain, split = [randn(*shape), randn(*shape)], []
    sizes = {name: int(size) for name, size in (axis.split("=") for axis in mesh.split(","))}
    for whole in plain:
        dims = {name: rng.randrange(len(shape) + 1) for name in sizes if name != "pp"}
        splits = [" ".join(name for name in dims if dims[name] == dim) for dim in range(len(shape))]
        if shape[0] == 6 and splits[0] in sizes and rng.random() < 0.5:
            splits[0] = Dim.of([[Factor(2), Factor(3, (Axis(splits[0], sizes[splits[0]]),))]])
        split.append(sharded(whole, mesh, *splits, stages=rng.choice([None, (0,), (1,)]) if "pp" in sizes else None))
    # In `split` too this one is plain, and so are its views.
    plain.append(randn(*shape))
    split.append(plain[-1].clone())
    for count in range(16):
        step = random_step(rng, plain)
        for pool in (plain, split):
            torch.manual_seed(count)
            if (result := step(pool)) is not None:
                pool.append(result)
    assert_same(split, plain, msg=lambda text: f"mesh {mesh}, seed {seed}: {text}")


def run_random_programs(mesh, seeds):
    for seed in seeds:
        run_random_program(mesh, seed)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["dp=2", "x=3,y=2", "tp=2,pp=2"])
def test_random_programs_with_views_and_writes(mesh):
    run_random_programs(mesh, range(40))


@pytest.mark.slow
def test_random_programs_in_real_processes():
    run_in_processes(run_random_programs, 4, "tp=2,pp=2", range(100, 112))
