"""`apir.compile` beside the other things that people do to a model."""

import copy
import inspect
import pickle

import pytest
import torch
from models import Residual, Stack, rows
from processes import run_in_processes
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import assert_mesh_changes_nothing, assert_same, snapshot, train

import apir

MESHES = ["dp=2", "tp=2", "pp=2"]


def compiled_twice(parallel):
    model = parallel(parallel(Stack()))
    return train(model, rows(4)), train(parallel(model), rows(4))


def torch_compile_before(parallel):
    return train(parallel(torch.compile(Stack(), backend="eager")), rows(4, 4))


def torch_compile_after(parallel):
    return train(torch.compile(parallel(Stack()), backend="eager"), rows(4, 4))


def torch_compile_in_place(parallel):
    model = Stack()
    model.compile(backend="eager")
    return train(parallel(model), rows(4, 4))


def torch_compile_inside(parallel):
    return train(parallel(Stack(Residual(), torch.compile(Residual(), backend="eager"))), rows(4, 4))


def compiled_inside_compiled(parallel):
    return train(parallel(Stack(Residual(), parallel(Stack()))), rows(4, 4))


def cast_afterwards(parallel):
    model = parallel(Stack().float())
    with torch.no_grad():
        model(rows(4)[0][0].float())
    return train(model.double().to("cpu"), rows(4, 4))


def copied(parallel):
    model = parallel(Stack())
    train(model, rows(4))
    twin = copy.deepcopy(model)
    return train(twin, rows(4)), train(model, rows(4))


def pickled_before_the_first_call(parallel):
    return train(pickle.loads(pickle.dumps(parallel(Stack()))), rows(4))


def parameters_replaced(parallel):
    model = parallel(Stack())
    train(model, rows(4))
    model.load_state_dict(Stack().state_dict(), assign=True)
    return train(model, rows(4))


def layer_added(parallel):
    model = parallel(Stack())
    train(model, rows(4))
    model.layers.insert(1, Stack(Residual()))
    return train(model, rows(4))


def submodule_called_directly(parallel):
    model = parallel(Stack())
    train(model, rows(4))
    return train(model.layers[2], rows(4), lambda layer, batch: layer(batch[0]).square().mean())


def computed_weights(parallel):
    model = parallel(Stack())
    halved = {name: weight / 2 for name, weight in model.named_parameters()}
    torch.func.functional_call(model, halved, rows(4)[0]).backward()
    return train(model, rows(4))


def aliases_and_graphs_from_before_the_first_call(parallel):
    model, (x, target) = parallel(Stack()), rows(4)[0]
    alias, penalty = model.layers[0].up.weight.data, model.layers[1].up.weight.square().sum()
    (model(x + model.layers[2].down.bias, target) + penalty).backward()
    alias.mul_(2)
    return train(model, rows(4, 4)), alias


def checkpoint_around(parallel):
    return train(parallel(Stack()), rows(4), lambda model, batch: checkpoint(model, *batch, use_reentrant=False))


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize(
    "scenario",
    [
        compiled_twice,
        torch_compile_before,
        torch_compile_after,
        torch_compile_in_place,
        torch_compile_inside,
        compiled_inside_compiled,
        cast_afterwards,
        copied,
        pickled_before_the_first_call,
        parameters_replaced,
        layer_added,
        submodule_called_directly,
        computed_weights,
        aliases_and_graphs_from_before_the_first_call,
        checkpoint_around,
    ],
)
def test_as_eager(scenario, mesh):
    assert_mesh_changes_nothing(scenario, mesh)


def test_the_model_keeps_its_class_names_and_objects():
    model = Stack()
    before, signature = dict(model.named_parameters()), inspect.signature(model.forward)
    assert apir.compile(model, apir.Mesh(tp=2, pp=2)) is model
    model(*rows(4)[0])
    assert type(model) is Stack and inspect.signature(model.forward) == signature
    assert all(before[name] is parameter for name, parameter in model.named_parameters())
    assert all(isinstance(parameter, nn.Parameter) for parameter in model.parameters())


def test_placed_parameters_cannot_move_to_another_mesh():
    model = apir.compile(Stack(), apir.Mesh(tp=2))
    model(*rows(4)[0])
    with pytest.raises(apir.Error, match="cannot move"):
        apir.compile(model, apir.Mesh(pp=2))


def wrap_in_ddp():
    model = apir.compile(Stack(), apir.Mesh(dp=2))
    with pytest.raises(apir.Error, match="drop DistributedDataParallel"):
        nn.parallel.DistributedDataParallel(model)(*rows(4)[0])
    with pytest.raises(apir.Error, match="unwrapped model"):
        apir.compile(nn.parallel.DistributedDataParallel(Stack()), apir.Mesh(dp=2))
    torch.manual_seed(0)
    model = apir.compile(Stack(), apir.Mesh(tp=2))
    model(*rows(4)[0])
    with pytest.raises(apir.Error, match="apir does the communication"):
        nn.parallel.DistributedDataParallel(model)(*rows(4)[0])


def test_distributed_data_parallel_is_refused():
    run_in_processes(wrap_in_ddp, 2)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_captured_module_runs_before_and_after_the_passes(compiled):
    model, batch, mesh = Stack(), rows(5)[0], apir.Mesh(dp=2, tp=2, pp=2)
    loss = model(*batch)
    expected = snapshot((loss, *torch.autograd.grad(loss, list(model.parameters()))))
    del loss
    if compiled:
        apir.compile(model, mesh)(*batch)
    module = apir.capture(model, mesh, *batch)
    assert_same(module.run(*batch), expected)
    assert_same(apir.default_passes().run(module).run(*batch), expected)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"microbatch": 2}, "did you mean microbatches"),
        ({"microbatches": 0}, "from 1 to"),
        ({"rng": "same"}, "exact"),
        ({"stages": ["layers.9"]}, "no module 'layers.9'"),
        ({"stages": ["layers.1", "layers.2"]}, "2 stages need 1"),
        ({"shard": {"*.up.weight": ("tp",)}}, "2 dimensions"),
        ({"shard": {"*.up.weight": ("pp", None)}}, "splits layers"),
        ({"inputs": {"y": ("tp", None)}}, "matches no input"),
        ({"passes": apir.default_passes().without("lower-to-ranks")}, "lower-to-ranks"),
        ({"passes": apir.default_passes().without("insert-collectives")}, "runs too early"),
    ],
)
def test_mistakes_are_named(options, words):
    with pytest.raises(apir.Error, match=words):
        apir.compile(Stack(), apir.Mesh(tp=2, pp=2), **options)(*rows(4)[0])


@pytest.mark.parametrize("axis", ["sp", "dp"])
def test_an_axis_that_splits_nothing_warns_at_the_users_line(axis):
    model = apir.compile(Stack(), apir.Mesh(**{axis: 2}), inputs={"*": (None, None)})
    with pytest.warns(UserWarning, match=f"'{axis}' splits nothing") as caught:
        model(*rows(4)[0])
    assert caught[0].filename == __file__


def test_a_short_last_batch_does_not_warn(recwarn):
    train(apir.compile(Stack(), apir.Mesh(dp=2, pp=2)), rows(4, 1))
    assert not recwarn.list


def test_a_parameter_is_placed_once_nothing_else_holds_it():
    model = apir.compile(Stack(), apir.Mesh(tp=2))
    state = model.state_dict()
    with pytest.warns(UserWarning, match="stay replicated"):
        train(model, rows(4))
    del state
    model(*rows(4)[0]).backward()
    assert isinstance(model.layers[0].up.weight, apir.ShardedTensor)
    assert copy.deepcopy(model).layers[0].up.weight.grad is None


def test_transforms_around_the_model_are_refused():
    model, x = apir.compile(Stack(), apir.Mesh(dp=2)), rows(4)[0][0]
    with pytest.raises(apir.Error, match="vmap"):
        torch.vmap(model)(x[None])
    with pytest.raises(apir.Error, match="forward-mode"), torch.autograd.forward_ad.dual_level():
        model(torch.autograd.forward_ad.make_dual(x, x))
    with pytest.raises(apir.Error, match="vectorize=False"):
        torch.autograd.functional.jacobian(model, x, vectorize=True)


class Causal(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True), 1).double()

    def forward(self, x, mask):
        return self.encoder(x, mask).sin().mean()


def test_the_stock_encoder_is_captured_with_a_mask():
    def scenario(parallel):
        models.append(parallel(Causal()))
        mask = nn.Transformer.generate_square_subsequent_mask(5, dtype=torch.float64)
        return train(models[-1], [(torch.randn(4, 5, 6, dtype=torch.float64), mask)])

    models = []
    assert_mesh_changes_nothing(scenario, "dp=2")
    assert "all_reduce (gradients)" in str(apir.explain(models[-1]))


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_a_torchscript_module_inside_the_model_is_refused_by_a_clear_error():
    with pytest.raises(apir.Error, match="1 is a TorchScript module"):
        apir.compile(nn.Sequential(nn.Linear(4, 4), torch.jit.script(nn.Linear(4, 4))), apir.Mesh(dp=2))
    # One without weights does no harm until it is called.
    model = apir.compile(nn.Sequential(nn.Linear(4, 4), torch.jit.script(nn.ReLU())), apir.Mesh(dp=2))
    with pytest.raises(apir.Error, match="TorchScript module"):
        model(torch.ones(4, 4))
