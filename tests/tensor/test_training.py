import copy
import io

import pytest
import torch
from processes import run_in_processes
from sharded_tensors import assert_same, exchanges, place, randn, sharded
from torch import nn, optim
from torch.utils._python_dispatch import TorchDispatchMode

from apir.tensor import ShardedTensor, full, local

pytestmark = pytest.mark.filterwarnings("ignore:.*has no sharding rule")


class UsersAdamW(optim.AdamW):
    """Its earlier state stays whole."""


OPTIMIZERS = {
    "users": lambda ps: UsersAdamW(ps, lr=0.1),
    "users_foreach": lambda ps: UsersAdamW(ps, lr=0.1, foreach=True),
    "users_fused": lambda ps: UsersAdamW(ps, lr=0.1, fused=True),
    "adamw": lambda ps: optim.AdamW(ps, lr=0.1),
    "adamw_foreach": lambda ps: optim.AdamW(ps, lr=0.1, amsgrad=True, foreach=True),
    "adamw_fused": lambda ps: optim.AdamW(ps, lr=0.1, fused=True),
    "adam_fused_tensor_lr": lambda ps: optim.Adam(ps, lr=torch.tensor(0.1), amsgrad=True, fused=True),
    "sgd": lambda ps: optim.SGD(ps, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "sgd_foreach": lambda ps: optim.SGD(ps, lr=0.1, momentum=0.9, weight_decay=0.1, foreach=True),
    "sgd_fused": lambda ps: optim.SGD(ps, lr=0.1, momentum=0.9, fused=True),
    "adagrad_fused": lambda ps: optim.Adagrad(ps, lr=0.1, fused=True),
    "rmsprop_foreach": lambda ps: optim.RMSprop(ps, centered=True, momentum=0.5, foreach=True),
    "nadam_foreach": lambda ps: optim.NAdam(ps, foreach=True),
    "rprop_foreach": lambda ps: optim.Rprop(ps, foreach=True),
    "adafactor": lambda ps: optim.Adafactor(ps),
    "adafactor_foreach": lambda ps: optim.Adafactor(ps, foreach=True),
}


def weights():
    torch.manual_seed(0)
    shapes = [(5, 4), (4,), (1, 3), (3, 7), (2, 2), (6,), ()]
    return nn.ParameterList(randn(*shape) for shape in shapes)


def set_gradients(model, seed):
    torch.manual_seed(seed)
    for parameter in model:
        parameter.grad = torch.empty_like(parameter).copy_(randn(*parameter.shape))


def train(model, optimizer, seeds, norm=2):
    norms = []
    for seed in seeds:
        set_gradients(model, seed)
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0, norm))
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return norms, list(model), optimizer.state_dict()["state"]


def check_optimizer(name, placed_after):
    results = []
    for arrange in (place, lambda model: model):
        model = weights()
        optimizer = OPTIMIZERS[name](model.parameters())
        train(model, optimizer, range(placed_after))
        results.append(train(arrange(model), optimizer, [5, 6]))
    assert_same(*results)


@pytest.mark.parametrize("placed_after", [0, 1])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_with_new_state_and_with_earlier_whole_state(name, placed_after):
    check_optimizer(name, placed_after)


def test_earlier_whole_state_stays_plain():
    state = torch.ones(4, 6, dtype=torch.float64)
    assert state.add_(sharded(state * 2, "tp=2", "tp")) is state
    assert type(state) is torch.Tensor and (state == 3).all()


@pytest.mark.parametrize("norm", [1, 3, 0, float("inf")])
def test_clipping_by_other_norms(norm):
    results = [train(model, optim.SGD(model.parameters()), [1], norm) for model in (place(weights()), weights())]
    assert_same(*results)


def test_optimizer_state_can_be_saved_whole_and_loaded():
    def run(model):
        first, second, file = (*(optim.AdamW(model.parameters(), fused=True) for _ in range(2)), io.BytesIO())
        train(model, first, [1])
        torch.save(full(first.state_dict()), file)
        second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        train(model, second, [2])
        first.load_state_dict(copy.deepcopy(second.state_dict()))
        return train(model, first, [3])

    assert_same(run(place(weights())), run(weights()))


@pytest.mark.parametrize("kind", [optim.AdamW, UsersAdamW])
def test_pytorchs_optimizers_split_loaded_state_and_then_do_not_communicate(kind):
    model = place(weights()[:6])
    optimizer = kind(model.parameters(), fused=True)
    train(model, optimizer, [1])
    optimizer.load_state_dict(full(optimizer.state_dict()))
    with exchanges("tp=2,pp=2") as seen:
        optimizer.step()
    moment = optimizer.state[model[0]]["exp_avg"]
    if kind is UsersAdamW:
        assert type(moment) is torch.Tensor
    else:
        assert moment.dist_type == model[0].dist_type and not seen


def test_fused_adamw_on_tensors_that_are_not_contiguous():
    def run(parameter, gradient):
        parameter.grad = gradient
        optim.AdamW([parameter], lr=0.1, fused=True).step()
        return parameter

    weight, gradient = randn(6, 4), randn(6, 4)
    expected = run(weight.t().contiguous(), gradient.t().contiguous())
    assert_same(run(sharded(weight, "tp=2", "tp").t(), sharded(gradient.t(), "tp=2", "tp")), expected)
    assert_same(run(sharded(weight.t(), "tp=2", "tp"), gradient.t()), expected)
    assert_same(run(weight.t(), sharded(gradient.t(), "tp=2", "tp")), expected)


def test_a_gradient_is_accumulated_without_a_copy():
    class Producer(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: torch.zeros(()))
        backward = staticmethod(lambda ctx, _: made.pop())

    x, made = sharded(randn(4, 6), "tp=2", "tp").requires_grad_(), [sharded(randn(4, 6), "tp=2", "tp")]
    address = local(made[0]).data_ptr()
    Producer.apply(x).backward()
    assert local(x.grad).data_ptr() == address


def test_clipping_and_a_fused_step_are_one_op_each_on_lists():
    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if ShardedTensor in types:
                seen.append(op.overloadpacket.__name__)
            return op(*args, **kwargs or {})

    model, seen = place(weights()), []
    optimizer = optim.AdamW(model.parameters(), fused=True)
    train(model, optimizer, [1])
    with Ops():
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert seen == ["_foreach_norm", "_foreach_mul_", "_fused_adamw_"]


def check_one_collective():
    model = place(weights())
    optimizer = optim.AdamW(model.parameters(), fused=True)
    with exchanges("tp=2,pp=2") as seen:
        train(model[:6], optimizer, [1, 2])
    assert len(seen) == 2, seen


def check_overflow_skips_the_step_everywhere(fused):
    model, scaler = place(weights().float()), torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer, before = optim.SGD(model.parameters(), lr=1.0, fused=fused), full([p.clone() for p in model])
    for overflows in (True, False):
        scaler.scale(torch.ones(()))
        for parameter in model:
            parameter.grad = torch.full_like(parameter, scaler.get_scale())
        if overflows:
            model[2].grad[0, 0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 2.0
    assert_same(list(model), [each - 1 for each in before])


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_in_one_shard_skips_the_step(fused):
    check_overflow_skips_the_step_everywhere(fused)


def check_all():
    for name in ("users", "adamw_foreach", "users_fused", "adagrad_fused", "sgd_foreach", "adafactor_foreach"):
        for placed_after in (0, 1):
            check_optimizer(name, placed_after)
    check_one_collective()
    for fused in (False, True):
        check_overflow_skips_the_step_everywhere(fused)


@pytest.mark.slow
def test_in_real_processes():
    run_in_processes(check_all, 4)
