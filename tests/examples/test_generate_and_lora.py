import re
import runpy
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

import apir

pytestmark = pytest.mark.filterwarnings("ignore::apir.CaptureWarning")


@pytest.fixture(scope="module")
def tiny_llama(tmp_path_factory):
    """A folder with a chat model whose tokens are bytes."""
    folder = tmp_path_factory.mktemp("llama")
    vocabulary = {token: index for index, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])}
    template = "{% for message in messages %}{{ message.content }}{% endfor %}:"
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], chat_template=template).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes, vocab_size=257, initializer_range=0.3, eos_token_id=256)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def run(tiny_llama, monkeypatch, capsys):
    def run(script, *arguments):
        path = str(Path(__file__).parents[2] / "examples" / script)
        monkeypatch.setattr(sys, "argv", [path, "--model", tiny_llama, *map(str, arguments)])
        runpy.run_path(path, run_name="__main__")
        return capsys.readouterr().out

    return run


def test_generate(run):
    printed = run("generate.py", "--tokens", 3, "--prompt", "Hi", "--sample")
    assert "first layer: f32[1, 2@tp, 5, 8]" in printed and "generates the same text" in printed


def test_lora_saves_the_adapter_of_one_device(run, tmp_path, monkeypatch):
    def trained(name):
        printed = run("train_lora.py", "--steps", 2, "--output", tmp_path / name)
        losses = torch.tensor([float(loss) for loss in re.findall(r"loss (\S+)", printed)])
        return losses, safetensors.torch.load_file(tmp_path / name / "adapter_model.safetensors")

    actual = trained("compiled")
    monkeypatch.setattr(apir, "compile", lambda model, mesh: model)
    torch.testing.assert_close(actual, trained("uncompiled"), rtol=1e-4, atol=2e-4)
    assert len(actual[0]) == 2 and all(weight.abs().max() > 1e-3 for weight in actual[1].values())


@pytest.mark.slow
@pytest.mark.filterwarnings("error::apir.CaptureWarning")
def test_trl_saves_the_model_of_one_device(run, tiny_llama, tmp_path, monkeypatch):
    class OnOneDevice:
        def __init__(self, *args, mesh, **options):
            super().__init__(*args, **options)

    def trained(name):
        printed = run("train_trl.py", "--steps", 2, "--output", tmp_path / name)
        losses = torch.tensor([float(loss) for loss in re.findall(r"'(?:eval_)?loss': '?([\d.]+)", printed)])
        return losses, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name).state_dict()

    pytest.importorskip("trl")
    actual = trained("compiled")
    monkeypatch.setattr("apir.huggingface.Trainer", OnOneDevice)
    torch.testing.assert_close(actual, trained("uncompiled"), rtol=1e-3, atol=2e-5)
    before = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama).lm_head.weight
    assert len(actual[0]) == 3 and (actual[1]["lm_head.weight"] - before).abs().max() > 1e-4


@pytest.mark.parametrize("script", ["generate.py", "train_lora.py"])
def test_a_folder_without_a_model_is_a_clear_error(run, script, tmp_path):
    with pytest.raises(SystemExit, match="cannot load"):
        run(script, "--model", tmp_path)
