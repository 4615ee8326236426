"""The matmuls of an optimizer's step are divided among the ranks."""

import copy
import math
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from processes import run_in_processes
from strict_nccl import device_of, run_on_nccl, waits
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.dlpack import to_dlpack
from training import assert_mesh_changes_nothing, assert_same, snapshot

import apir
from apir.driver import optimizer_steps
from apir.tensor import chains


def layers():
    sizes = [(6, 10), (10, 6)] * 2
    return nn.Sequential(*(nn.Linear(*size, bias=False) for size in sizes)).double()


@torch.compile(fullgraph=True, backend="eager")
def orthogonalized(gradient):
    x = gradient.mT if gradient.size(-2) > gradient.size(-1) else gradient
    x = x / (x.norm() + 1e-7)
    for _ in range(3):
        gram = x @ x.mT
        x = 3.4 * x + (-4.7 * gram + 2.0 * gram @ gram) @ x
    return x.mT if gradient.size(-2) > gradient.size(-1) else x


class Handwritten(torch.optim.Optimizer):
    """`finish` takes the lists of parameters, their states and their updates."""

    def __init__(self, parameters, finish):
        super().__init__(parameters, {})
        self.finish = finish

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and torch.enable_grad()(closure)()
        parameters, updates = self.param_groups[0]["params"], []
        for each in parameters:
            momentum = self.state[each].setdefault("momentum", torch.zeros_like(each))
            updates.append(orthogonalized(each.grad.lerp_(momentum.lerp_(each.grad, 0.1), 0.9)))
        self.finish(parameters, [self.state[each] for each in parameters], updates)
        return loss


def plainly(parameters, states, updates):
    for each, update in zip(parameters, updates):
        each.data.add_(update, alpha=-0.1).mul_(0.99)
    updates.clear()


def by_rows(parameters, states, updates):
    """It reads state that it has just written."""
    for each, state, update in zip(parameters, states, updates):
        scale = state.setdefault("scale", torch.ones(len(each), 1, dtype=each.dtype))
        scale.lerp_(update.square().mean(1, keepdim=True), 0.5)
        each.sub_(update.div_(scale.sqrt()) * 0.1 + 0.01 * each)
        state["momentum"].mul_(0.5)


def all_at_once(parameters, states, updates):
    torch._foreach_mul_(updates, 1 / torch.stack([each.norm() for each in updates]).sum())
    torch._foreach_sub_(parameters, updates)


def keeping(parameters, states, updates):
    for each, state, update in zip(parameters, states, updates):
        each.data = each.data - 0.1 * (update + state.get("last", 0))
        state["last"] = update


def reading(parameters, states, updates):
    readers = [lambda x: x.sum().item(), lambda x: x.tolist()[0][0], lambda x: apir.full(x).sum(), torch.rand_like]
    for each, state, update, read in zip(parameters, states, updates, readers):
        each.sub_((update @ update.mT @ update), alpha=0.1)
        state["read"] = torch.as_tensor(read(each.detach()), dtype=each.dtype)


def catching(parameters, states, updates):
    for each, update in zip(parameters, updates):
        try:
            torch.linalg.cholesky(-update @ update.mT)
        except torch.linalg.LinAlgError:
            each.sub_(update, alpha=0.1)


def logging_on_one_rank(parameters, states, updates):
    states[0]["count"] = count = states[0].get("count", 0) + 1
    if count == 2 and dist.get_rank() == 0:
        updates[0].norm().item()
    plainly(parameters, states, updates)


def keeping_on_one_rank(parameters, states, updates):
    """As garbage does, which the ranks collect at different times."""
    parameters[0].last_update = updates[dist.get_rank()]
    plainly(parameters, states, updates)


def trained(parallel, make):
    model = parallel(layers())
    optimizer, x = make(model.parameters()), torch.randn(4, 6, dtype=torch.float64)

    def closure():
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        return loss

    losses = [optimizer.step(closure).detach() for _ in range(3)]
    return losses, snapshot(dict(model.state_dict())), snapshot(optimizer.state_dict()["state"])


FINISHES = [plainly, by_rows, all_at_once, keeping, reading, catching]


def compare(mesh, finish):
    assert_mesh_changes_nothing(partial(trained, make=partial(Handwritten, finish=finish)), mesh)


@pytest.mark.parametrize("finish", FINISHES)
def test_a_handwritten_optimizer_gives_one_devices_results(finish):
    compare("fsdp=2,tp=2", finish)


def test_muon_gives_one_devices_bits_also_under_torch_compile():
    def weights(mesh, wrap):
        torch.manual_seed(0)
        step = wrap((optimizer := stepped(torch.optim.Muon, mesh)).step)
        step()
        step()
        return optimizer.param_groups[0]["params"]

    assert_same(weights(apir.Mesh(fsdp=2, tp=2), torch.compile(backend="eager")), weights(None, lambda step: step))


def test_chains_that_take_much_memory_run_before_more_start():
    with mock.patch.multiple(chains, MOST_BYTES=0, CHAINS_PER_RANK=1):
        compare("tp=2", by_rows)


def stepped(make, mesh):
    model = layers() if mesh is None else apir.compile(layers(), mesh)
    model(torch.randn(4, 6, dtype=torch.float64)).sum().backward()
    return make(model.parameters())


def test_an_exception_leaves_the_writes_before_it_done():
    def failing(*lists):
        plainly(*lists)
        raise KeyError

    def weights(mesh):
        torch.manual_seed(0)
        with pytest.raises(KeyError):
            (optimizer := stepped(partial(Handwritten, finish=failing), mesh)).step()
        return optimizer.param_groups[0]["params"]

    assert_same(weights(apir.Mesh(tp=2)), weights(None))


def test_a_matmul_has_the_precision_that_was_set_when_it_was_called():
    backend, seen = torch.backends.cuda.matmul, []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.mm.default and not args[0].is_meta:
                seen.append(backend.fp32_precision)
            return op(*args, **kwargs or {})

    def lowering(parameters, states, updates):
        backend.fp32_precision = "tf32"
        updates[0].mT @ updates[0]
        backend.fp32_precision = before

    optimizer, before = stepped(partial(Handwritten, finish=lowering), apir.Mesh(tp=2)), backend.fp32_precision
    with Noting():
        optimizer.step()
    assert seen == [before] * 36 + ["tf32"] and backend.fp32_precision == before


def test_another_stream_starts_only_once_the_chains_have_run_on_the_steps_own(monkeypatch):
    own, side, seen = torch.cpu.current_stream(), torch.cpu.Stream(), []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.mm.default and not args[0].is_meta:
                seen.append(torch.cpu.current_stream())
            return op(*args, **kwargs or {})

    def switching(parameters, states, updates):
        with torch.cpu.stream(side):
            updates[0].mT @ updates[0]

    optimizer = stepped(partial(Handwritten, finish=switching), apir.Mesh(tp=2))
    monkeypatch.setattr(torch.cpu, "synchronize", lambda device: seen.append("wait"))
    with Noting():
        optimizer.step()
    assert seen == [own] * 36 + ["wait", side]


def test_a_step_takes_keywords_of_any_name():
    class Counted(torch.optim.Optimizer):
        def step(self, step, optimizer):
            return step, optimizer

    assert stepped(partial(Counted, defaults={}), apir.Mesh(tp=2)).step(step=1, optimizer=2) == (1, 2)


def test_native_code_cannot_read_a_result_that_is_put_off():
    optimizer = stepped(partial(Handwritten, finish=lambda _, __, updates: to_dlpack(updates[0])), apir.Mesh(tp=2))
    with pytest.raises(RuntimeError, match="data pointer"):
        optimizer.step()


def test_an_optimizer_without_matmuls_is_soon_left_alone():
    class Plain(torch.optim.SGD):
        pass

    optimizer = stepped(Plain, apir.Mesh(tp=2))
    with mock.patch.object(optimizer_steps, "Chains", wraps=chains.Chains) as made:
        for _ in range(5):
            optimizer.step()
    assert made.call_count == optimizer_steps.WATCHED_STEPS


def matmul_work(optimizer):
    optimizer.step()
    with torch.profiler.profile(record_shapes=True) as profile:
        optimizer.step()
    places = {"aten::mm": 0, "aten::addmm": 1}
    shapes = [each.input_shapes[places[each.name] :] for each in profile.events() if each.name in places]
    return sum(math.prod(left) * right[-1] for left, right, *_ in shapes)


class Divided(torch.optim.Optimizer):
    """It divides its work by itself."""

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        for pair in zip(parameters[:2], parameters[2:]):
            pair[dist.get_rank()].sub_(orthogonalized(pair[dist.get_rank()].grad), alpha=0.1)
            for rank, each in enumerate(pair):
                dist.broadcast(each, rank)


def on_real_ranks():
    for mesh in map(apir.Mesh.parse, ("dp=2", "fsdp=2", "tp=2", "pp=2")):
        for make in (torch.optim.Muon, partial(Handwritten, finish=by_rows)):
            torch.manual_seed(0)
            model, alone = apir.compile(layers(), mesh), layers()
            model(torch.randn(4, 6, dtype=torch.float64)).sum().backward()
            alone.load_state_dict(model.state_dict())
            for ours, theirs in zip(model.parameters(), alone.parameters()):
                theirs.grad = copy.deepcopy(apir.full(ours.grad))
            with torch.compiler.set_stance("force_eager"):
                work, whole = (matmul_work(make(each.parameters())) for each in (model, alone))
            assert 2 * work == whole, (mesh, make, work / whole)
            assert_same(model.state_dict(), alone.state_dict())
    for finish in (*FINISHES, logging_on_one_rank):
        compare("dp=2", finish)
    for finish in (keeping, keeping_on_one_rank):
        compare("fsdp=2", finish)

    def weights(mesh):
        torch.manual_seed(0)
        optimizer = stepped(partial(Divided, defaults={}), mesh)
        for _ in range(3):
            optimizer.step()
        return optimizer.param_groups[0]["params"]

    assert_same(weights(apir.Mesh(dp=2)), weights(None))


@pytest.mark.slow
def test_each_of_two_real_ranks_does_half():
    run_in_processes(on_real_ranks, 2)


def on_nccl(path):
    torch.manual_seed(0)
    model, x = apir.compile(layers(), apir.Mesh(fsdp=2)), torch.randn(4, 6, dtype=torch.float64)
    model(x).sum().backward()
    (optimizer := torch.optim.Muon(model.parameters())).step()
    with device_of([(each, each.grad) for each in model.parameters()], list(optimizer.state.values())):
        optimizer.step()
    assert not waits, waits
    compare("pp=2", by_rows)
    compare("dp=2", keeping)

    other = apir.compile(layers(), apir.Mesh(tp=2))
    other(x)
    other.load_state_dict(model.state_dict())
    torch.save(other.state_dict(), path)
    assert_same(model.state_dict(), torch.load(path))


@pytest.mark.slow
def test_transfers_on_nccl_do_not_wait_for_the_device(tmp_path):
    run_on_nccl(on_nccl, 2, tmp_path / "state.pt")
