"""Going round `forward`: submodules, other methods, and the methods that libraries give their models."""

import copy

import peft
import pytest
import torch
import transformers as hf
from models import Residual, Stack, rows
from processes import run_in_processes
from torch import nn
from training import assert_mesh_changes_nothing, assert_same, train

import apir
from apir.tensor import type_of

PROMPT = {"input_ids": torch.tensor([[3, 4, 5], [6, 7, 8]]), "max_new_tokens": 2, "pad_token_id": 0}


class Coder(Stack):
    def __init__(self):
        super().__init__(Residual(), nn.BatchNorm1d(6), Residual())

    def encode(self, x):
        return self.layers[:2](x).tanh()


LOSSES = [
    lambda model, batch: model.encode(batch[0]).square().mean() + model(*batch),
    lambda model, batch: model(*batch),
    lambda model, batch: model.layers[2](model.encode(batch[0])).mean(),
    lambda model, batch: model.encode(batch[0]).square().mean() + model(*batch),
]


def test_methods_and_submodules_mix_with_calls_from_the_first_step_on():
    def scenario(parallel):
        model = parallel(Coder())
        return [train(model, rows(5), loss_of) for loss_of in LOSSES]

    assert_mesh_changes_nothing(scenario, "fsdp=2,tp=2")


def test_backward_refuses_statistics_that_a_later_call_has_changed():
    model, batch = apir.compile(Coder(), apir.Mesh(dp=2)), rows(5)[0]
    loss = model.eval()(*batch)
    model.train()(*batch)
    with pytest.raises(apir.Error, match=r"running_\w+ was changed in place"):
        loss.backward()


@pytest.mark.parametrize(("kind", "tolerance"), [(torch.optim.Adafactor, 1e-9), (torch.optim.Muon, 1e-4)])
def test_optimizers_that_need_whole_matrices(kind, tolerance):
    """Muon computes in bfloat16."""

    def scenario(parallel):
        model = parallel(Stack(Residual()))
        return train(model, rows(5, 5), optimizer=kind([each for each in model.parameters() if each.dim() == 2]))[:2]

    assert_mesh_changes_nothing(scenario, "fsdp=2,tp=2", tolerance)


def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 23, "hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True)).eval()


def adapted():
    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))


def test_a_wrappers_generate_is_split_from_the_start(tmp_path):
    eager = adapted()
    layout = {"base_model.*.down_proj.weight": ("tp", None)}
    model = apir.compile(copy.deepcopy(eager), apir.Mesh(tp=2), shard=layout)
    assert_same(model.generate(**PROMPT), eager.generate(**PROMPT))
    layer = model.get_base_model().model.layers[0]
    assert type_of(layer.self_attn.k_proj.weight).split_axes
    assert str(type_of(layer.mlp.down_proj.weight)) == "f32[8@tp, 12]"
    assert "forward" not in vars(model.get_base_model()) and "all_reduce" in str(apir.explain(model))
    model.save_pretrained(tmp_path)
    assert_same(peft.PeftModel.from_pretrained(llama(), tmp_path).state_dict(), eager.state_dict())
    assert vars(apir.uncompile(model)).keys() == vars(eager).keys()


class Grows(nn.Linear):
    def generate(self, x):
        for _ in range(3):
            x = torch.cat([x, self(x)[:2]])
        return x


class Wraps(nn.Sequential):
    def generate(self, x):
        return self[0].generate(x)


def test_a_wrappers_generate_is_explained_once_its_sizes_are_symbolic():
    model = apir.compile(Wraps(Grows(3, 3)), apir.Mesh(dp=2))
    with torch.no_grad():
        model.generate(torch.randn(7, 3))
    assert "f32[3, 3]" in str(apir.explain(model))


class Saves(Stack):
    def save_pretrained(self, path):
        torch.save(self.state_dict(), path)


def saves_on_real_ranks(folder):
    torch.manual_seed(0)
    expected = copy.deepcopy((model := Saves()).state_dict())
    apir.compile(model, apir.Mesh(tp=2))(*rows(4)[0])
    model.save_pretrained(folder / "model.pt")
    assert_same(torch.load(folder / "model.pt"), expected)
    with pytest.raises(apir.Error if apir.Mesh().rank else RuntimeError, match="does not exist"):
        model.save_pretrained(folder / "missing" / "model.pt")
    with pytest.raises(apir.Error, match="every rank must call"):
        model(*rows(4)[0]) if apir.Mesh().rank else model.save_pretrained(folder / "alone.pt")


def test_save_pretrained_on_real_ranks(tmp_path):
    run_in_processes(saves_on_real_ranks, 2, tmp_path)


def test_save_pretrained_needs_no_state_dict(tmp_path):
    model = apir.compile(llama(), apir.Mesh(fsdp=2))
    with torch.no_grad():
        model(PROMPT["input_ids"])
    model.save_pretrained(tmp_path)
    assert_same(hf.LlamaForCausalLM.from_pretrained(tmp_path).state_dict(), llama().state_dict())
    assert isinstance(model.lm_head.weight, apir.ShardedTensor)
