"""A write to a tensor on the meta device has no effect, so it is refused."""

import collections
import copy

import pytest
import torch
import transformers
from meta_models import assert_equal, compiled
from safetensors.torch import save_file
from torch import nn

import apir

X = torch.ones(4, 3)


def layers():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))


WRITES = [
    lambda m: m[2].weight.data.zero_(),
    lambda m: m[2].weight.data[1:].T.data.zero_(),
    lambda m: m[2].weight.detach().view(-1).mul_(2),
    lambda m: m.state_dict()["2.bias"].data.copy_(torch.ones(3)),
    lambda m: setattr(m[2].weight, "data", m[2].weight.data / 2),
    lambda m: nn.init.trunc_normal_(m[2].weight),
    lambda m: nn.init.orthogonal_(m[2].weight.data),
    lambda m: m.load_state_dict(layers().state_dict()),
    lambda m: m[1].running_var.data.fill_(2),
    lambda m: setattr(m[1], "running_var", m[1].running_var * 2),
    lambda m: (m[1].running_var.fill_(2), m.double().float()),
]


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta")
@pytest.mark.parametrize("write", WRITES)
def test_a_write_after_the_request_is_refused(write):
    write(model := apir.initialize(compiled("tp=2", layers)))
    with pytest.raises(apir.Error, match="changed after"):
        model(X)


@pytest.mark.parametrize(
    "write",
    [
        lambda m: m[0].weight.data[0].mul_(2),
        lambda m: nn.init.orthogonal_(m[0].weight),
        lambda m: nn.init.normal_(m[0].weight),
    ],
)
def test_the_error_has_the_line_of_the_write(write):
    write(model := apir.initialize(compiled("tp=2", layers)))
    with pytest.raises(apir.Error, match=rf"at test_lost_writes.py:{write.__code__.co_firstlineno}\."):
        model(X)


def test_reads_conversions_and_copies_are_no_writes():
    model = compiled("dp=2", layers)
    model[1].running_var = torch.ones(3)
    apir.initialize(model)
    assert "Parameter containing" in repr(model[0].weight) and model[0].weight.data.abs().shape == (3, 3)
    model[0].weight.data = model[0].weight.data.double()
    twin = copy.deepcopy(model)
    model.double().double()(X.double())
    assert_equal(model[0], apir.initialize(layers().double())[0])
    for each in (model, twin):
        assert {type(tensor) for tensor in (*each.parameters(), *each.buffers())} == {nn.Parameter, torch.Tensor}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x):
        return self.down(self.up(x))


def halve(module):
    for parameter in module.parameters():
        parameter.data /= 2


class Zeroed(Block):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.down.weight)


class ThroughData(Block):
    def __init__(self):
        super().__init__()
        self.down.bias.data[:2] = 1


class InAMethod(Block):
    def __init__(self):
        super().__init__()
        self.draw()

    def draw(self):
        nn.init.trunc_normal_(self.down.weight, std=0.02)


class InAFunction(Block):
    def __init__(self):
        super().__init__()
        self.down.apply(halve)


class Replaced(Block):
    def __init__(self):
        super().__init__()
        self.down.weight = nn.Parameter(torch.eye(3))


class AfterTheInitializer(Block):
    def __init__(self):
        super().__init__()
        self.apply(self._init_weights)
        self.down.weight.data.mul_(0.1)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight)


class ByAnArgument(Block):
    def __init__(self, draw=nn.init.orthogonal_):
        super().__init__()
        draw(self.down.weight)


class ByName(Block):
    def __init__(self, name="trunc_normal_"):
        super().__init__()
        getattr(nn.init, name)(self.down.weight)


def test_data_that_is_no_tensor_may_be_written():
    class Configured(Block):
        def __init__(self, config):
            super().__init__()
            config.data["width"] = 3

    model = apir.initialize(compiled("dp=2", lambda: Configured(collections.UserDict())))
    model(X)
    assert_equal(model, apir.initialize(Block()))


@pytest.mark.parametrize(
    "kind", [Zeroed, ThroughData, InAMethod, InAFunction, Replaced, AfterTheInitializer, ByAnArgument, ByName]
)
def test_initialization_in_a_constructor_is_refused_with_its_line(kind):
    model = apir.initialize(compiled("tp=2", lambda: nn.Sequential(copy.deepcopy(kind()))))
    with pytest.raises(apir.Error, match=r"0\.down\.\w+ got at .*test_lost_writes.py:\d+ are lost"):
        model(X)


def test_initialization_after_the_constructor_is_refused():
    model = compiled("tp=2", Block)
    nn.init.zeros_(model.down.bias)
    with pytest.raises(apir.Error, match=r"down\.bias got before apir\.initialize"):
        apir.initialize(model)(X)


def test_a_head_on_a_library_model_is_refused():
    class Headed(transformers.GPT2LMHeadModel):
        def __init__(self, config):
            super().__init__(config)
            self.lm_head.weight.data.zero_()

    config = transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    with pytest.raises(apir.Error, match=r"lm_head\.weight got at"):
        apir.initialize(compiled("dp=2", lambda: Headed(config)))(X.long())


class Repeated(Zeroed):
    def reset_parameters(self):
        nn.init.zeros_(self.down.weight)


class ResetTwice(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.reset_parameters()
        self.data = {}
        self.data["mask"] = torch.ones(3, 3, device="cpu").triu_()
        self.weight.requires_grad_(False)


def transformer():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(3, 1, 4), 2, enable_nested_tensor=False)


@pytest.mark.parametrize("build", [Repeated, ResetTwice, transformer])
def test_what_the_initializers_do_again_is_not_refused(build):
    model = apir.initialize(compiled("dp=2", build))
    model(X)
    assert_equal(model, apir.initialize(build()))


def test_a_checkpoint_makes_the_constructor_needless(tmp_path):
    save_file({"down.weight": torch.zeros(3, 3)}, tmp_path / "x")
    model = apir.initialize(compiled("tp=2", Zeroed))
    apir.load_weights(model, tmp_path / "x", strict=False)
    model(X)
    assert_equal(model, apir.initialize(Repeated()))


def test_a_layer_that_is_added_after_the_request_keeps_its_values():
    model = apir.initialize(compiled("dp=2", Repeated))
    model.down = nn.Linear(3, 3)
    expected = copy.deepcopy(model.down)
    model(X)
    assert_equal(model.down, expected)


def test_a_state_dict_from_before_the_first_call_cannot_be_used_after_it():
    model = apir.initialize(compiled("tp=2", layers))
    state = model.state_dict()
    model(X)
    assert state["0.bias"].shape == (3,)
    for write in (lambda: state["0.bias"].zero_(), lambda: state["1.running_var"].data.copy_(X[0])):
        with pytest.raises(apir.Error, match="take it again"):
            write()
