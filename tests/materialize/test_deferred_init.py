"""`apir.deferred_init` gives the ordinary constructor's weights, bit for bit, and holds none of them before."""

import copy
import pickle
from functools import partial

import numpy
import pytest
import torch
from meta_models import assert_equal, saved
from processes import run_in_processes
from torch import nn
from traffic import peak_bytes
from training import assert_same, train

import apir
from apir.materialize.recorded import RecordedTensor


class Tagged(nn.Parameter):
    pass


class Everything(nn.Module):
    """Each way to initialize that constructors are seen to use."""

    def __init__(self):
        super().__init__()
        self.table, self.up, self.down = nn.Embedding(41, 36, padding_idx=2), nn.Linear(36, 50), nn.Linear(50, 36)
        self.head = nn.Linear(36, 41, bias=False)
        self.head.weight = self.table.weight
        nn.init.trunc_normal_(self.up.weight, std=0.5, a=-0.6, b=0.6)
        nn.init.orthogonal_(self.down.weight)
        self.up.bias.data[10:20].fill_(-4.6)
        self.down.bias.data = torch.linspace(0, 1, 36).log1p()
        with torch.no_grad():
            self.down.weight.T[::2].mul_(self.up.weight.norm() / 10)
            self.before = nn.Parameter(self.up.weight * 2)
            self.up.weight[self.up.weight > 0.5] = 0
        self.twin = copy.deepcopy(self.up)
        self.twin.weight.data.add_(1)
        self.first, self.second = map(nn.Parameter, torch.randn(80, 33).chunk(2))
        self.legacy = nn.Parameter(torch.Tensor(5, 3).uniform_(generator=torch.Generator().manual_seed(3)))
        with torch.random.fork_rng():
            torch.manual_seed(5)
            self.forked = nn.Parameter(torch.rand(7)[torch.randperm(7)], requires_grad=False)
        given = torch.from_numpy(numpy.arange(6, dtype="float32"))
        self.copied, self.grown = nn.Parameter(torch.zeros(6).copy_(given)), nn.Parameter(torch.empty(0))
        given.zero_()
        self.grown.data = torch.ones(4)
        self.picked = nn.Parameter(self.first.detach()[self.first.detach() > 1])
        self.tagged, self.scalar = Tagged(torch.randn(3)), nn.Parameter(torch.randn(()))
        self.through_numpy = nn.Parameter(torch.zeros(3))
        self.through_numpy.detach().numpy()[1] = 7
        self.rates = [each.item() for each in torch.linspace(0, 1, 3)] + torch.rand(2).tolist()
        self.register_buffer("frequencies", 1 / 10 ** (torch.arange(36) / 36), persistent=False)
        self.register_buffer("initial", self.up.weight.detach().clone())
        self.row = (self.up.weight * 2)[0]
        with torch.inference_mode():
            flat = self.down.weight.T.reshape(-1).to(torch.float64)
        self.flat = nn.Parameter(flat.float())
        self.masks = [torch.rand(36) < 0.5]
        self.lstm, self.normed = nn.LSTM(4, 5), nn.utils.parametrizations.weight_norm(nn.Linear(3, 4))
        self.probed = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Dropout())
        self.width = self.probed(torch.randn(2, 2, 5, 5)).numel()

    def forward(self, ids):
        x = self.table(ids) * self.frequencies * self.masks[0] * self.rates[-1]
        return self.head(self.down(self.up(x).tanh())).square().mean()


def stack():
    return nn.Sequential(*(nn.Linear(128, 128) for _ in range(16)))


def both(build, seed=0):
    torch.manual_seed(seed)
    ordinary, after = build(), torch.get_rng_state()
    torch.manual_seed(seed)
    with apir.deferred_init():
        deferred = build()
    assert torch.equal(torch.get_rng_state(), after)
    return deferred, ordinary


def without_data(model):
    return {name for name, each in model.named_parameters() if isinstance(each, RecordedTensor) or each.is_meta}


STACK_BYTES = 16 * 128 * 128 * 4
IDS = torch.arange(24).view(4, 6)


@pytest.mark.parametrize("mesh", ["fsdp=3", "tp=2,pp=2"])
def test_the_weights_are_the_constructors(mesh):
    model, ordinary = both(Everything)
    optimizer, batches = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), [(IDS,)] * 2
    apir.compile(model, apir.Mesh.parse(mesh))
    assert set(dict(model.named_parameters())) - without_data(model) == {"grown", "tagged", "scalar", "through_numpy"}
    with torch.no_grad():
        model(IDS)
    assert_equal(model, ordinary)
    assert model.head.weight is model.table.weight and isinstance(model.up.weight, apir.ShardedTensor)
    assert not model.forked.requires_grad and model.rates == ordinary.rates and torch.equal(model.row, ordinary.row)
    assert_same(train(model, batches, optimizer=optimizer), train(ordinary, batches), 1e-5)


def test_elements_of_a_weight_can_be_listed_and_formatted():
    def read():
        torch.manual_seed(0)
        bias, order = nn.Linear(4, 4).bias.detach(), torch.randperm(5)
        lists = [torch.tensor(list(each)).tolist() for each in (bias, order, bias > 0, bias * 1j)]
        return lists, f"{bias[0]:.3f}", torch.rand(1).item()

    with apir.deferred_init():
        found = read()
    assert found == read()


def test_edits_after_the_block_are_kept():
    def edited(model):
        torch.manual_seed(1)
        nn.init.normal_(model[0].weight)
        model[1].weight.data = torch.full((128, 128), 0.5)
        model[2].load_state_dict(nn.Linear(128, 128).state_dict())
        model[3].weight.register_hook(lambda gradient: gradient * 0)
        return copy.deepcopy(model).double(), model

    (copied, model), (ordinary_copy, ordinary) = map(edited, both(stack))
    assert len(without_data(copied)) == len(without_data(model)) - 2 == 29
    for each, expected in ((copied, ordinary_copy), (model, ordinary)):
        apir.compile(each, apir.Mesh(fsdp=2))(torch.ones(2, 128, dtype=each[0].bias.dtype)).sum().backward()
        assert_equal(each, expected)
    assert not model[3].weight.grad.any() and model[4].weight.grad.any()


def test_no_more_than_one_weight_is_full_at_a_time():
    models = []

    def build():
        with apir.deferred_init():
            models.append(stack())

    assert peak_bytes(build) < STACK_BYTES / 8
    model = apir.compile(models[0], apir.Mesh(pp=2))
    with torch.no_grad():
        assert peak_bytes(lambda: model(torch.ones(2, 128))) < STACK_BYTES * 1.25


def test_a_model_that_is_not_compiled_gets_its_values_as_it_uses_them():
    (model, ordinary), batches = (
        both(lambda: nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 1))),
        [(torch.ones(5),)],
    )
    assert_equal(pickle.loads(pickle.dumps(copy.deepcopy(model))), ordinary)
    assert_same(train(model, batches * 2), train(ordinary, batches * 2), 0)
    assert_same(apir.compile(model, apir.Mesh(tp=2))(*batches[0]), ordinary(*batches[0]), 1e-6)


@pytest.mark.filterwarnings("ignore:.*stay replicated")
def test_tensors_that_share_memory_go_on_sharing_it():
    class Sharing(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = nn.Linear(40, 40), nn.Linear(40, 40), nn.Linear(40, 40)
            self.b.weight.data = self.a.weight.data
            self.register_buffer("row", self.c.weight.detach()[0])

        def forward(self, x):
            return (self.c(self.b(self.a(x))) * self.row).square().mean()

    (model, ordinary), batches = both(Sharing), [(torch.ones(2, 40),)] * 2
    assert_same(train(apir.compile(model, apir.Mesh(tp=2)), batches), train(ordinary, batches), 1e-5)


def test_a_view_from_the_constructor_passes_its_gradient_on():
    with apir.deferred_init():
        layer = nn.Linear(3, 2)
        layer.transposed = layer.weight.T
    apir.compile(layer, apir.Mesh())
    layer.transposed.sum().backward()
    assert layer.weight.grad.eq(1).all() and torch.equal(layer.transposed, layer.weight.T)


def test_what_would_be_lost_after_compiling_is_an_error():
    model = both(stack)[0]
    state = model.state_dict()
    with pytest.raises(apir.Error, match="inside the block"):
        torch.ones(128).data = state["0.bias"]
    apir.compile(model, apir.Mesh(tp=2))
    with pytest.raises(apir.Error, match="does not follow it"):
        state["0.weight"].zero_()
    model[0].bias.data.zero_()
    with pytest.raises(apir.Error, match=r"0\.bias changed .* apir\.deferred_init"):
        model(torch.ones(2, 128))


def test_loading_and_initializing_go_on_top(tmp_path):
    (model, ordinary), x = both(stack), torch.ones(2, 128)
    apir.load_weights(
        apir.compile(model, apir.Mesh(fsdp=2)), saved(other := stack()[:3], tmp_path / "w.safetensors"), False
    )
    for each in (model, ordinary):
        apir.initialize(each[5], seed=3)
    apir.save(tmp_path / "saved", model)
    ordinary.load_state_dict(other.state_dict(), strict=False)
    assert_equal(model, ordinary)

    model = both(stack, seed=1)[0]
    apir.load(tmp_path / "saved", model)
    assert all(each.is_meta for each in model.parameters())
    assert_same(apir.compile(model, apir.Mesh(tp=2))(x), ordinary(x), 1e-6)


@pytest.mark.slow
def test_hugging_face_models_with_adapters():
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}

    def build():
        config = transformers.LlamaConfig(**sizes, intermediate_size=48, tie_word_embeddings=True, pad_token_id=0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))

    model, ordinary = both(build)
    assert without_data(model) == set(dict(model.named_parameters()))
    with torch.no_grad():
        apir.compile(model, apir.Mesh(fsdp=2))(IDS)
    assert_equal(model, ordinary)


def _with_a_seed_for_each_rank():
    for mesh in (apir.Mesh(fsdp=2), apir.Mesh(dp=2), apir.Mesh(pp=2)):
        model = apir.compile(both(stack, seed=mesh.rank)[0], mesh)
        with torch.no_grad():
            peak = peak_bytes(partial(model, torch.ones(2, 128)))
        assert "pp" not in mesh or peak < STACK_BYTES * 0.7
        assert_equal(model, both(stack)[1])


@pytest.mark.slow
def test_rank_0s_values_count():
    run_in_processes(_with_a_seed_for_each_rank, 2)
