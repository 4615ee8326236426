"""Adapters on quantized weights: tensor subclasses with inner tensors, and custom ops."""

import copy

import pytest
import torch
from processes import run_in_processes
from quantized_models import FORMATS, HIDDEN, WIDTH, Net, batches, bnb_fp4, bnb_nf4, int8, nf4, own
from torch import nn
from traffic import kept_bytes, peak_bytes, traffic
from training import assert_mesh_changes_nothing, assert_same, train

import apir
from apir.frontend.inner_tensors import flat_parameters, flat_state, flattened

TOLERANCE = 2e-5
WEIGHT = 4 * WIDTH * HIDDEN
"""The bytes of one, dequantized."""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quantize", "mesh", "options"),
    [
        (own, "dp=2,tp=2", {"recompute": "full"}),
        (int8, "fsdp=2,tp=3", {"check": True}),
        (nf4, "tp=2,pp=2", {}),
        (bnb_nf4, "fsdp=2,tp=3", {"check": True}),
        (bnb_fp4, "fsdp=2,pp=2", {"zero_stage": 2}),
    ],
)
def test_adapters_train_as_on_one_device(quantize, mesh, options):
    def scenario(parallel):
        return train(parallel(Net(quantize, 1)), batches(7, 7))[0]

    assert_mesh_changes_nothing(scenario, mesh, TOLERANCE, **options)


@pytest.mark.slow
@pytest.mark.parametrize("quantize", FORMATS)
def test_weights_stay_quantized_and_are_sharded(quantize):
    model, (batch,) = apir.compile(Net(quantize), apir.Mesh(fsdp=2)), batches(2)
    model(*batch).backward()
    program = model.forward.last.program
    frozen = [each for each in flat_parameters(model).values() if not each.requires_grad]
    size = sum(each.nbytes for each in frozen)
    assert size < 4 * WEIGHT * (0.26 if quantize in (own, int8) else 0.15)
    assert sum(apir.local(each).nbytes for each in frozen) == size / 2
    assert kept_bytes(lambda: model(*batch)) < WEIGHT / 4
    model.zero_grad()
    # A rank sends its half once in each direction, and the adapters weigh little.
    assert size / 2 < traffic(lambda: model(*batch).backward())["all_gather"] < size * 1.2
    assert model.forward.last.program is program


@pytest.mark.slow
def test_no_dequantized_weight_is_kept_without_fsdp_either():
    model, (batch,) = Net(int8), batches(2)
    assert kept_bytes(lambda: model(*batch)) > 3 * WEIGHT
    apir.compile(model, apir.Mesh(dp=2))(*batch).backward()
    assert kept_bytes(lambda: model(*batch)) < WEIGHT / 4


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [own, bnb_nf4])
def test_microbatches_do_not_share_dequantized_weights(quantize):
    model, (batch,) = apir.compile(Net(quantize, 4), apir.Mesh(), microbatches=2), batches(2)
    model(*batch).backward()
    assert peak_bytes(lambda: model(*batch).backward()) < 3 * WEIGHT


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::apir.CaptureWarning")
@pytest.mark.parametrize("quantize", [int8, nf4, bnb_nf4])
def test_a_graph_break_in_a_quantized_layer(quantize):
    def scenario(parallel):
        model = Net(quantize, 1)
        model.blocks[0][2].base.register_forward_hook(lambda *call: call[2] * (call[2].sum().item() * 0 + 1))
        return train(parallel(model), batches(4, 4))[0]

    assert_mesh_changes_nothing(scenario, "fsdp=2,tp=2", TOLERANCE)


def _with_a_seed_for_each_rank(folder):
    for quantize, mesh in ((int8, apir.Mesh(fsdp=2)), (nf4, apir.Mesh(pp=2)), (bnb_nf4, apir.Mesh(fsdp=2))):
        torch.manual_seed(mesh.rank)
        model = apir.compile(Net(quantize, 1), mesh)
        torch.manual_seed(0)
        plain, data = Net(quantize, 1), batches(4, 4)
        assert_same(train(model, data)[0], train(plain, data)[0], TOLERANCE)
        apir.save(folder / quantize.__name__, model)
        apir.load(folder / quantize.__name__, other := Net(quantize, 1))
        assert torch.equal(other(*data[0]), apir.uncompile(model)(*data[0]))


@pytest.mark.slow
def test_real_ranks_get_rank_0s_weights(tmp_path):
    for quantize in (int8, bnb_nf4):
        Net(quantize, 1)  # The ranks inherit the imports.
    run_in_processes(_with_a_seed_for_each_rank, 2, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [int8, nf4])
def test_quantizing_is_deferred_too(quantize):
    torch.manual_seed(0)
    plain, data = Net(quantize, 1), batches(4)
    torch.manual_seed(0)
    with apir.deferred_init():
        model = Net(quantize, 1)
    assert all(each.is_meta for each in flat_parameters(apir.compile(model, apir.Mesh(fsdp=2))).values())
    assert_same(train(model, data)[0], train(plain, data)[0], TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [bnb_nf4, bnb_fp4])
def test_the_rules_of_bitsandbytes(quantize):
    layer, ops = quantize(nn.Linear(256, 6)), torch.ops.bitsandbytes
    state, packed = layer.weight.quant_state, layer.weight.data
    scales, nested = state.absmax, ()
    if state.nested:
        scales, nested = state.state2.absmax, (state.absmax, state.state2.code, state.offset)
    call = torch.randn(2, 3, 256), packed, [6, 256], scales, 64, state.quant_type
    apir.check_rule(ops.gemm_4bit.default, (*call, None, *nested), (*call, layer.bias.data, *nested))
    apir.check_rule(
        ops.dequantize_4bit.default, (packed, torch.rand(24), 64, state.quant_type, [6, 256], torch.float32)
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::apir.CaptureWarning", "ignore:.*no sharding rule")
def test_bitsandbytes_may_repack_its_weights_for_inference():
    def scenario(parallel):
        model, (batch,) = parallel(Net(bnb_nf4, 1)), batches(4)
        model(*batch).backward()
        with torch.no_grad():
            return [model.eval()(*batch) for _ in range(2)]

    assert_mesh_changes_nothing(scenario, "fsdp=2", TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [nf4, bnb_nf4])
def test_tuning_leaves_the_weights_as_they_were(quantize):
    model, (batch,) = Net(quantize, 1), batches(4)
    engine = apir.Engine(model, None, torch.optim.SGD(model.parameters(), 0.1), mesh=apir.Mesh(fsdp=2))
    loss = model(*batch).item()
    engine.tune(torch.utils.data.TensorDataset(*batch), batch_size=4, search={"tp": [2]}, trials=1, steps=1)
    assert model(*batch).item() == pytest.approx(loss, rel=1e-6)


class Doubling(nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs or {})
        return result * 2 if function is torch.tanh and isinstance(args[0], cls) else result


class Tagged(nn.Parameter):
    pass


@pytest.mark.filterwarnings("ignore::apir.CaptureWarning")
@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize(
    "asks", [lambda x: isinstance(x, Tagged), lambda x: type(x) is Tagged, lambda x: x.__class__.__name__ == "Tagged"]
)
def test_a_sharded_parameter_answers_with_its_own_class(asks, breaks, tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Tagged(torch.randn(4, 4)), nn.Parameter(torch.randn(4, 4))

        def forward(self, x):
            for weight in (self.first, self.second):
                x = (x @ weight).tanh() * (2 if asks(weight) else 3)
            return x.sum() + (x.sum().item() if breaks else 0)

    def scenario(parallel):
        steps = train(model := parallel(Model()), [(torch.randn(size, 4),) for size in (2, 4)])
        torch.save(list(model.parameters()), tmp_path / "saved.pt")
        assert [type(each) for each in apir.uncompile(model).parameters()] == [Tagged, nn.Parameter]
        return steps, torch.load(tmp_path / "saved.pt")

    assert_mesh_changes_nothing(scenario, "fsdp=2", TOLERANCE)


def test_a_sharded_parameter_keeps_what_its_class_defines():
    class Slow(nn.Parameter):
        rate = 0.1

        @property
        def fan_in(self):
            return self.shape[1]

        @property
        def slowness(self):
            return 1 / self.rate

        @slowness.setter
        def slowness(self, value):
            self.rate = 1 / value

        def scaled(self, by):
            return self * by

    model = nn.Linear(4, 6)
    model.weight = Slow(torch.ones(6, 4))
    apir.compile(model, apir.Mesh(fsdp=2))(torch.ones(2, 4))
    assert isinstance(model.weight, apir.ShardedTensor)
    assert [getattr(each, "rate", 1) for each in model.parameters()] == [0.1, 1]
    assert model.weight.fan_in == 4 and model.weight.scaled(2).sum() == 48 and not hasattr(model.weight, "other")
    model.weight.slowness = model.bias.slowness = 4
    assert model.weight.rate == 0.25 and model.bias.slowness == 4 and not hasattr(model.bias, "rate")


def test_what_a_subclass_would_lose_is_an_error():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = Doubling(torch.ones(4, 4))

        def forward(self, x, function):
            return x @ function(self.weight)

    model, x = apir.compile(Model(), apir.Mesh(fsdp=2)), torch.ones(2, 4)
    assert_same(model(x, torch.sin), Model()(x, torch.sin), TOLERANCE)
    assert isinstance(model.weight, apir.ShardedTensor)
    with pytest.raises(apir.Error, match="a Doubling has its own tanh"):
        model(x, torch.tanh)

    with pytest.raises(apir.Error, match="a Scaled requires a gradient"):
        apir.compile(Net(own, 1).requires_grad_(), apir.Mesh())(*batches(2)[0])


@pytest.mark.slow
def test_a_checkpoint_of_another_format_is_refused(tmp_path):
    apir.save(tmp_path / "saved", Net(bnb_nf4, 1))
    with pytest.raises(apir.Error, match="Params4bit"):
        apir.load(tmp_path / "saved", Net(lambda layer: bnb_nf4(layer, "fp4"), 1), strict=False)


@pytest.mark.slow
@pytest.mark.parametrize("quantize", FORMATS)
def test_state_goes_in_and_out(quantize, tmp_path):
    torch.manual_seed(0)
    plain, (batch,) = Net(quantize, 1), batches(4)
    model = apir.compile(copy.deepcopy(plain), apir.Mesh(fsdp=2))
    loss, classes = plain(*batch), [type(each) for each in plain.parameters()]
    assert_same(model(*batch), loss, TOLERANCE)

    state, expected = apir.full(model.state_dict()), plain.state_dict()
    assert {name: type(each) for name, each in state.items()} == {name: type(x) for name, x in expected.items()}
    assert_same(dict(flattened(state.items())), dict(flattened(expected.items())), 0)

    twin = copy.deepcopy(model if quantize is own else model.to("cpu"))
    assert_same(twin(*batch), loss, TOLERANCE)

    apir.save(tmp_path / "saved", model)
    for other in (Net(quantize, 1), apir.compile(Net(quantize, 1), apir.Mesh(tp=2))):
        other(*batch)
        apir.load(tmp_path / "saved", other)
        assert_same(other(*batch), loss, TOLERANCE)

    for each in (model, twin):
        apir.uncompile(each)
        assert [type(each) for each in each.parameters()] == classes
        assert not any(isinstance(each, apir.ShardedTensor) for each in flat_state(each).values())
        assert torch.equal(each(*batch), loss)
