from functools import partial

import pytest
import torch
import transformers
from meta_models import assert_equal, compiled, on_meta, tensors_of
from safetensors.torch import save_file
from training import assert_same

import apir

IDS = torch.arange(12).view(2, 6)
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


def llama(kind=transformers.LlamaForCausalLM):
    config = transformers.LlamaConfig(
        vocab_size=51, num_key_value_heads=2, tie_word_embeddings=True, pad_token_id=0, **SIZES
    )
    return kind(config).eval()


def gpt2(kind=transformers.GPT2LMHeadModel):
    config = transformers.GPT2Config(vocab_size=51, n_embd=32, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=1)
    return kind(config).eval()


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=51, **SIZES)).eval()


@pytest.mark.parametrize(("build", "shard_size"), [(llama, "20KB"), (gpt2, "1GB")])
def test_a_saved_folder_loads_with_its_ties_and_unsaved_buffers(build, shard_size, tmp_path):
    expected, model = build(), compiled("tp=3,pp=2", build)
    expected.save_pretrained(tmp_path, max_shard_size=shard_size)
    assert (tmp_path / "model.safetensors.index.json").exists() == (build is llama)
    apir.load_weights(model, tmp_path)
    with torch.no_grad():
        assert_same(model(IDS).logits, expected(IDS).logits, 1e-5)
    assert_equal(model, expected)


@pytest.mark.parametrize("build", [llama, gpt2, bert])
def test_initialization_is_the_librarys(build):
    model = apir.initialize(compiled("tp=2", build))
    with torch.no_grad():
        model(IDS)
    assert_equal(model, apir.initialize(build()))
    torch.manual_seed(0)
    ours, theirs = tensors_of(model), tensors_of(build())
    for name, tensor in theirs.items():
        if "weight" in name and tensor.dim() == 2:
            assert 0.7 < ours[name].std() / tensor.std() < 1.4, name
            assert torch.equal(ours[name].any(1), tensor.any(1)), name
        else:
            assert torch.equal(ours[name], tensor), name


def test_a_pretrained_model_can_be_initialized(tmp_path):
    gpt2().save_pretrained(tmp_path)
    assert_equal(apir.initialize(transformers.GPT2LMHeadModel.from_pretrained(tmp_path)), apir.initialize(gpt2()))


def test_base_models_and_models_with_heads_load_each_other(tmp_path):
    source, base, head = gpt2(), gpt2(transformers.GPT2Model), gpt2()
    source.save_pretrained(tmp_path / "head")
    apir.load_weights(base, tmp_path / "head")
    save_file(base.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, tmp_path / "base")
    apir.load_weights(head, tmp_path / "base")
    assert_equal(head, source)


def test_old_names_and_buffers_that_are_no_longer_saved(tmp_path):
    source, model = bert(), bert()
    state = {name.replace("Norm.weight", "Norm.gamma"): t.data.normal_() for name, t in source.named_parameters()}
    save_file(state | {"bert.embeddings.position_ids": torch.zeros(3)}, tmp_path / "bert")
    apir.load_weights(model, tmp_path / "bert")
    assert_equal(model, source)
    state = llama(transformers.LlamaModel).state_dict() | {"layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    save_file(state, tmp_path / "llama")
    assert apir.load_weights(on_meta(llama), tmp_path / "llama") == ([], [])


def test_a_renamed_architecture_loads(tmp_path):
    build = partial(transformers.ViTForImageClassification, transformers.ViTConfig(image_size=16, **SIZES))
    (source := build()).save_pretrained(tmp_path)
    apir.load_weights(model := build(), tmp_path)
    assert_equal(model, source)


def test_a_tensor_that_the_model_declares_optional_is_initialized(tmp_path):
    source, model = llama(), compiled("dp=1", llama)
    model._keys_to_ignore_on_load_missing = [r"model\.norm"]
    save_file({name: t.data for name, t in source.named_parameters() if name != "model.norm.weight"}, tmp_path / "x")
    apir.load_weights(model, tmp_path / "x")
    with torch.no_grad():
        model(IDS)
    assert_equal(model, source)
