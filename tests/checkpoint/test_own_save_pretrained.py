"""A model's own `save_pretrained` writes what it writes on one device, and rank 0 fetches only what it needs."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import huggingface_hub
import pytest
import torch
import transformers as hf
from processes import run_in_processes
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from traffic import peak_bytes

import apir
from apir.storage.paths import names_in, path_of

IDS = torch.arange(12).view(2, 6)
SIZES = {"vocab_size": 51, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
CONFIG = hf.LlamaConfig(num_hidden_layers=6, tie_word_embeddings=True, **SIZES)


class Annotated(hf.LlamaForCausalLM):
    def save_pretrained(self, folder, **options):
        super().save_pretrained(folder, **options)
        largest = {name: each.abs().max().item() for name, each in self.named_parameters()}
        buffer = torch.empty(32, 32)
        largest |= {n: buffer.copy_(x.detach()).sum().item() for n, x in self.named_parameters() if "self_attn" in n}
        torch.save([largest, self.lm_head.weight[0].tolist()], f"{folder}/notes.pt")


class Filtered(hf.LlamaForCausalLM):
    def save_pretrained(self, folder):
        self.model.layers[0].requires_grad_(False)
        trained = {name for name, each in self.named_parameters() if each.requires_grad}
        state = {name: each.cpu().contiguous() for name, each in self.state_dict().items() if name in trained}
        super().save_pretrained(folder, state_dict=state)


class Wrapper(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.body, self.head = hf.LlamaForCausalLM(config), nn.Linear(51, 30)

    def forward(self, ids):
        return self.head(self.body(ids).logits)


class WithHead(Wrapper):
    def save_pretrained(self, folder):
        self.body.save_pretrained(folder)
        torch.save([self.head.state_dict(), self.head.weight, copy.deepcopy(self.head).bias], f"{folder}/head.pt")
        save_file(self.body.model.layers.state_dict(), f"{folder}/layers.safetensors")


class OnTheHub(Wrapper, huggingface_hub.PyTorchModelHubMixin):
    pass


class Edits(hf.LlamaForCausalLM):
    """What it does to its weights lasts."""

    def save_pretrained(self, folder):
        mlp = self.model.layers[0].mlp
        with torch.no_grad():
            mlp.up_proj.weight.mul_(2)
            self.lm_head.weight[3] = 1
        mlp.down_proj.weight.data = mlp.down_proj.weight.data + 1
        self.model.norm.weight.data.numpy()[1] = 5
        mlp.gate_proj.weight.data = (turned := mlp.gate_proj.weight.data.t().clone()).t()
        turned.mul_(3)
        self.double().eval()
        super().save_pretrained(folder)
        state = self.model.layers[0].self_attn.state_dict()
        torch.save([each.t_().unsqueeze_(0) for each in state.values()], f"{folder}/turned.pt")


class Unties(hf.LlamaForCausalLM):
    def save_pretrained(self, folder):
        self.lm_head.weight = nn.Parameter(self.lm_head.weight * 2)
        self.model.layers[1].mlp.up_proj.weight = self.model.layers[1].mlp.gate_proj.weight
        self.kept = [copy.deepcopy(self.model.layers[0].state_dict())]
        super().save_pretrained(folder, state_dict=self.model.norm.state_dict())
        torch.save(self.state_dict(), f"{folder}/all.pt")


class Exports(Wrapper):
    def save_pretrained(self, folder):
        with torch.inference_mode():
            self.body.save_pretrained(folder, state_dict=self.body.state_dict())
        torch.save(self(IDS).detach(), f"{folder}/sample.pt")
        with ThreadPoolExecutor(4) as pool:
            torch.save(list(pool.map(torch.clone, self.state_dict().values())), f"{folder}/threads.pt")
        for export in (torch.jit.script, partial(torch.jit.trace, example_inputs=torch.ones(51))):
            export(self.head).save(file := f"{folder}/head.script")
            torch.save(torch.jit.load(file).state_dict(), f"{folder}/{len(names_in(folder))}.pt")


def contents(folder):
    found = {file.name: torch.load(file) for file in folder.glob("*.pt")}
    found |= {file.name: load_file(file) for file in folder.glob("*.safetensors")}
    notes = {file.name: safe_open(file, "pt").metadata() for file in folder.glob("*.safetensors")}
    return found, (notes, sorted(names_in(folder)), [file.read_text() for file in sorted(folder.glob("*.json"))])


def described(model, before):
    places = {id(each): place for place, each in enumerate(before)}
    named = model.named_parameters()
    modes = [each.training for each in model.modules()]
    return modes, [(name, places.get(id(x)), x.requires_grad, getattr(x.grad, "dtype", None)) for name, x in named]


def saves_as_on_one_device(kinds, folder, mesh):
    mesh = apir.Mesh.parse(mesh)
    for kind in kinds:
        torch.manual_seed(0)
        model = apir.compile(copy.deepcopy(plain := kind(copy.deepcopy(CONFIG))), mesh)
        for each in (model, plain):
            each(IDS)[0].sum().backward()
        parameters = [list(each.parameters()) for each in (model, plain)]
        ours, theirs = folder / kind.__name__, folder / f"{kind.__name__}-{mesh.rank}"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(hf.LlamaForCausalLM, "should_save_on_this_rank", lambda *_: True, raising=False)
            plain.save_pretrained(theirs)
        peak = peak_bytes(lambda: apir.save_weights(model, ours))  # noqa: B023
        assert kind in (Edits, Unties, Exports) or peak < sum(each.nbytes for each in plain.parameters()) / 4
        if not mesh.rank:
            (tensors, rest), expected = contents(ours), contents(theirs)
            assert tensors and rest == expected[1]
            torch.testing.assert_close(tensors, expected[0], rtol=0, atol=0)
        torch.testing.assert_close(apir.full(model.state_dict()), plain.state_dict(), rtol=0, atol=0)
        assert described(model, parameters[0]) == described(plain, parameters[1])
        if not mesh.rank:
            torch.testing.assert_close(getattr(model, "kept", []), getattr(plain, "kept", []), rtol=0, atol=0)
        with torch.no_grad():
            torch.testing.assert_close(apir.full(model(IDS)[0]), plain(IDS)[0])


KINDS = [Annotated, Filtered, WithHead, OnTheHub, Edits, Unties, Exports]


@pytest.mark.parametrize("kind", KINDS)
def test_it_saves_as_on_one_device(kind, tmp_path):
    saves_as_on_one_device([kind], tmp_path, "fsdp=2")


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["tp=2", "pp=2"])
def test_on_real_ranks(mesh, tmp_path):
    run_in_processes(saves_as_on_one_device, 2, KINDS, tmp_path, mesh)


def test_it_may_save_to_a_url(tmp_path):
    apir.save_weights(model := Annotated(CONFIG), url := f"memory:/{tmp_path}")
    assert "notes.pt" in names_in(path_of(url))
    apir.load_weights(loaded := Annotated(CONFIG), url)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_it_may_not_resize_a_weight(tmp_path):
    class Shrinks(nn.Linear):
        def save_pretrained(self, folder):
            self.weight = nn.Parameter(self.weight[:2])

    (model := apir.compile(Shrinks(8, 8), apir.Mesh(fsdp=2)))(torch.ones(2, 8))
    with pytest.raises(apir.Error, match="has removed or resized weight"):
        model.save_pretrained(tmp_path)
    assert model.weight.shape == (8, 8)


@pytest.mark.parametrize("mesh", ["fsdp=2", "tp=2"])
def test_a_state_dict_that_it_is_given_follows_the_weights(mesh, tmp_path):
    class Doubles(nn.Sequential):
        def save_pretrained(self, file, state_dict):
            for each in self.parameters():
                each.data.mul_(2)
            save_file(state_dict, file)

    model = apir.compile(Doubles(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)), apir.Mesh.parse(mesh))
    model(torch.ones(2, 8))
    expected = {name: each * 2 for name, each in apir.full(model.state_dict()).items()}
    model.save_pretrained(tmp_path / "x", state_dict=model.state_dict())
    torch.testing.assert_close([load_file(tmp_path / "x"), apir.full(model.state_dict())], [expected] * 2)


def test_if_it_fails_nothing_is_written_or_fetched_later(tmp_path):
    class Fails(nn.Linear):
        def save_pretrained(self, folder):
            self.kept = copy.deepcopy(self.state_dict())
            self.weight.data.zero_()
            save_file(self.state_dict(), folder / "x", metadata={"step": 3})

    (model := apir.compile(Fails(8, 8), apir.Mesh(fsdp=2)))(torch.ones(2, 8))
    with pytest.raises(apir.Error, match="can hold only strings"):
        model.save_pretrained(tmp_path)
    assert not names_in(tmp_path) and model.weight.any()
    with pytest.raises(apir.Error, match="this copy of weight has no values"):
        model.kept["weight"].sum()
