"""`apir.load_weights` of folders that are quantized already, against `from_pretrained`."""

import json
import shutil
from functools import partial

import peft
import pytest
import torch
import transformers as hf
from processes import run_in_processes
from safetensors.torch import load_file, save_file
from torch import nn
from traffic import peak_bytes
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

import apir
from apir.checkpoint.formats.arrays import ArrayReader
from apir.frontend.inner_tensors import flat_parameters, flat_state
from apir.storage.paths import path_of

IDS = torch.arange(24).view(4, 6)
SIZES = {"vocab_size": 51, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_bias": True}
UP = "model.layers.0.mlp.up_proj"

pytestmark = pytest.mark.slow


class Offset(nn.Module):
    """Like GPTQ's layers, it has only buffers, and they must be converted once after they are loaded."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.register_buffer("codes", torch.empty(outputs, inputs, dtype=torch.int8))
        self.register_buffer("scales", torch.empty(outputs, 1))

    def forward(self, x):
        return x @ (self.codes * self.scales).T


@register_quantization_config("offset")
class OffsetConfig(QuantizationConfigMixin):
    def __init__(self, **_):
        self.quant_method = "offset"


@register_quantizer("offset")
class OffsetQuantizer(HfQuantizer):
    is_trainable = True

    def _process_model_before_weight_loading(self, model, **_):
        for path, module in list(model.named_modules()):
            if ".mlp." in path and isinstance(module, nn.Linear):
                model.set_submodule(path, Offset(module.in_features, module.out_features))

    def _process_model_after_weight_loading(self, model, **_):
        for module in (each for each in model.modules() if isinstance(each, Offset)):
            module.codes += 1

    def is_serializable(self):
        return True


def llama(**sizes):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES | sizes))


def _by_transformers(library, config, folder, **sizes):
    pytest.importorskip(library)
    llama(**sizes).save_pretrained(plain := folder.with_name("plain"))
    model = hf.LlamaForCausalLM.from_pretrained(plain, quantization_config=config(), device_map="cpu")
    model.save_pretrained(folder)
    return folder


def _int8():
    return hf.TorchAoConfig(pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig(version=2))


def _with_made_up_weights(config, dtype, pack, folder, part="_proj", build=llama):
    (model := build().to(dtype)).config.quantization_config = config
    model.save_pretrained(folder)
    state = load_file(folder / "model.safetensors")
    for name in [name for name in state if part in name and name.endswith(".weight")]:
        state |= {name.removesuffix("weight") + key: each for key, each in pack(*state.pop(name).shape).items()}
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    return folder


def _words(*shape):
    return torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32)


def _groups(outputs, inputs):
    zeros = torch.full((inputs // 32, outputs // 8), 0x77777777, dtype=torch.int32)
    return {"scales": torch.rand(inputs // 32, outputs).half() / 100, "qzeros": zeros}


def offset(folder):
    def pack(outputs, inputs):
        return {"codes": torch.randint(-9, 9, (outputs, inputs)).char(), "scales": torch.rand(outputs, 1) / 100}

    return _with_made_up_weights({"quant_method": "offset"}, torch.float32, pack, folder, ".mlp.")


def gptq(folder):
    def pack(outputs, inputs):
        groups = torch.arange(inputs, dtype=torch.int32) // 32
        return _groups(outputs, inputs) | {"qweight": _words(inputs // 8, outputs), "g_idx": groups}

    pytest.importorskip("gptqmodel")
    return _with_made_up_weights({"quant_method": "gptq", "bits": 4, "group_size": 32}, torch.half, pack, folder)


def awq(folder):
    def pack(outputs, inputs):
        return _groups(outputs, inputs) | {"qweight": _words(inputs, outputs // 8)}

    pytest.importorskip("gptqmodel")
    return _with_made_up_weights({"quant_method": "awq", "bits": 4, "group_size": 32}, torch.half, pack, folder)


def compressed(folder, **options):
    def pack(outputs, inputs):
        sizes = {"weight_shape": torch.tensor([outputs, inputs]), "weight_packed": _words(outputs, inputs // 8)}
        return sizes | {"weight_scale": torch.rand(outputs, inputs // 32) / 100}

    pytest.importorskip("compressed_tensors")
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed"}
    config |= {"config_groups": {"all": {"targets": ["Linear"], "weights": weights}}, "ignore": ["lm_head"]}
    return _with_made_up_weights(config, torch.float32, pack, folder, **options)


def mixtral():
    return hf.MixtralForCausalLM(hf.MixtralConfig(num_local_experts=2, **SIZES))


_bnb = partial(_by_transformers, "bitsandbytes")
_4bit = partial(hf.BitsAndBytesConfig, load_in_4bit=True)
FORMATS = {
    "nf4": partial(_bnb, partial(_4bit, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)),
    "fp4": partial(_bnb, partial(_4bit, llm_int8_skip_modules=["lm_head", "o_proj"])),
    "llm_int8": partial(_bnb, partial(hf.BitsAndBytesConfig, load_in_8bit=True)),
    "torchao": partial(_by_transformers, "torchao", _int8),
    "offset": offset,
    "gptq": gptq,
    "awq": awq,
    "compressed": compressed,
    "compressed experts": partial(compressed, part=".experts.", build=mixtral),
}
SHARDED = ["nf4", "torchao"]


def from_config(folder, device="meta"):
    with torch.device(device):
        return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(folder))


def pretrained(folder):
    """In training mode, since on some CPUs bitsandbytes has another kernel for evaluation."""
    config = hf.AutoConfig.from_pretrained(folder)
    if config.quantization_config["quant_method"] == "compressed-tensors":
        config.quantization_config["dequantize"] = True
    return hf.AutoModelForCausalLM.from_pretrained(folder, config=config, device_map="cpu").train()


def classes(model):
    return {path: type(each) for path, each in model.named_modules()}


def assert_same_logits(model, expected):
    with torch.no_grad():
        ours, theirs = apir.full(model(IDS).logits), expected(IDS).logits
    tolerance = 1e-5 if theirs.dtype == torch.float32 else 2e-3
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


@pytest.mark.filterwarnings("ignore::apir.CaptureWarning", "ignore:.*no sharding rule")
@pytest.mark.parametrize("format", FORMATS)
def test_the_result_is_that_of_from_pretrained(format, tmp_path):
    expected = pretrained(folder := FORMATS[format](tmp_path / "packed"))
    for model in (from_config(folder, "cpu"), apir.compile(from_config(folder), apir.Mesh(fsdp=2))):
        for _ in range(2):
            assert apir.load_weights(model, folder) == ([], [])
            assert classes(model) == classes(expected)
            assert_same_logits(model, expected)


@pytest.mark.parametrize("format", SHARDED)
def test_packed_weights_are_read_only_into_their_shards(format, tmp_path, monkeypatch):
    def counting(reader, key, chunk, boxes):
        sizes.extend(box.values.nbytes for box in boxes)
        read(reader, key, chunk, boxes)

    folder, sizes, read = FORMATS[format](tmp_path / "packed", num_hidden_layers=4), [], ArrayReader.read
    model, total = from_config(folder), (folder / "model.safetensors").stat().st_size
    monkeypatch.setattr(ArrayReader, "read", counting)
    assert peak_bytes(lambda: apir.load_weights(model, folder)) < total / 3
    assert sum(sizes) < total / 5
    assert_same_logits(apir.compile(model, apir.Mesh(fsdp=2)), pretrained(folder))
    packed = [each for name, each in flat_parameters(model).items() if name.startswith(UP)]
    assert sum(apir.local(each).nbytes for each in packed) < 128 * 256 * 1.1 / 2


def with_adapters(model):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]))


def losses(model):
    optimizer, seen = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 10), []
    for ids in (IDS, IDS[:3], IDS):
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        seen.append(loss.item())
    return seen


def trains_and_saves(folder, mesh):
    with apir.deferred_init():
        model = with_adapters(hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(folder)))
    apir.load_weights(apir.compile(model, apir.Mesh.parse(mesh)), folder)
    with torch.no_grad():
        model(IDS)
    expected = with_adapters(pretrained(folder))
    expected.load_state_dict(apir.full({k: x for k, x in model.state_dict().items() if "lora_" in k}), strict=False)
    assert classes(model) == classes(expected)
    assert losses(model) == pytest.approx(losses(expected), abs=1e-4)
    model.peft_config["default"].base_model_name_or_path = str(folder)
    apir.save_weights(model, adapter := folder.with_name("adapter"))
    apir.load_weights(loaded := apir.compile(from_config(folder), apir.Mesh(fsdp=2)), adapter)
    assert_same_logits(loaded.train(), expected)
    # Merging rounds again, so the last bits count.
    expected.load_state_dict(
        {k: x for k, x in apir.uncompile(model).state_dict().items() if "lora_" in k}, strict=False
    )
    assert_same_logits(model.merge_and_unload(), expected.merge_and_unload())


@pytest.mark.parametrize("format", SHARDED)
def test_adapters_train_on_a_packed_folder(format, tmp_path):
    trains_and_saves(FORMATS[format](tmp_path / "packed"), "fsdp=2,tp=2")


def test_adapters_train_on_real_ranks(tmp_path):
    run_in_processes(trains_and_saves, 2, FORMATS["nf4"](tmp_path / "packed"), "fsdp=2")


@pytest.mark.parametrize("format", SHARDED)
def test_a_packed_folder_goes_in_and_out_through_a_url(format, tmp_path):
    folder, url = FORMATS[format](tmp_path / "packed"), f"memory:/{tmp_path}"
    apir.load_weights(model := apir.compile(from_config(folder), apir.Mesh(tp=2)), folder)
    apir.save_weights(model, url)
    apir.load_weights(model := apir.compile(from_config(folder), apir.Mesh(fsdp=2)), path_of(url))
    apir.save_weights(model, tmp_path / "again")
    ours, theirs = (load_file(each / "model.safetensors") for each in (tmp_path / "again", folder))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert_same_logits(pretrained(tmp_path / "again"), pretrained(folder))


@pytest.mark.parametrize("format", SHARDED)
def test_a_model_that_is_sharded_already_keeps_its_hooks(format, tmp_path):
    folder = FORMATS[format](tmp_path / "packed")
    model, expected = apir.compile(llama(), apir.Mesh(fsdp=2)), pretrained(folder)
    for each in (model, expected):
        each.get_submodule(UP).register_forward_hook(lambda *call: call[2] * 30)
    with torch.no_grad():
        model(IDS)
    apir.load_weights(model, folder)
    assert torch.equal(apir.full(model.lm_head.weight), expected.lm_head.weight)
    assert_same_logits(model, expected)


def test_a_new_head_on_a_packed_base(tmp_path):
    folder = FORMATS["fp4"](tmp_path / "packed")
    with torch.device("meta"):
        model = hf.LlamaForSequenceClassification(hf.AutoConfig.from_pretrained(folder, pad_token_id=0))
    apir.initialize(apir.compile(model, apir.Mesh(fsdp=2)))
    assert apir.load_weights(model, folder, strict=False) == (["score.weight"], ["lm_head.weight"])
    with torch.no_grad():
        logits = apir.full(model(IDS + 1).logits)
        hidden = pretrained(folder).model(IDS + 1).last_hidden_state[:, -1]
    torch.testing.assert_close(logits, hidden @ apir.full(model.score.weight).T)


def assert_refused(model, path, message, **options):
    def described():
        layers = [(type(each), set(vars(each))) for each in model.modules()]
        return layers, model.config.to_dict(), {name: each.tolist() for name, each in flat_state(model).items()}

    before = described()
    with pytest.raises(apir.Error, match=message):
        apir.load_weights(model, path, **options)
    assert described() == before


@pytest.mark.parametrize(
    ("format", "scales"), [("fp4", "weight."), ("llm_int8", "SCB"), ("torchao", "_weight_scale"), ("offset", "scales")]
)
def test_a_folder_that_does_not_fit_changes_nothing(format, scales, tmp_path):
    folder = FORMATS[format](tmp_path / "packed")
    assert_refused(llama(intermediate_size=192), folder, r"mlp\..* in the model, but .*model.safetensors")
    problem = "does not fit the quantized layers" if format == "offset" else r"shape \[50, 128\] .*model.safetensors"
    assert_refused(with_adapters(llama(vocab_size=50)), folder, problem)
    assert_refused(llama(num_hidden_layers=2), folder, "model.safetensors does not fit the model: it lacks")
    optimizer = torch.optim.SGD((model := llama()).parameters())
    assert_refused(model, folder, "Load it before making the optimizer")
    del optimizer
    model.set_submodule(UP, nn.Sequential(model.get_submodule(UP)))
    assert_refused(model, folder, f"has a quantized {UP}, and the model's is not the Linear")

    shutil.copytree(folder, bare := tmp_path / "bare")
    (bare / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "unknown"}}))
    assert_refused(llama(), bare, "without their scales, and in .*model.safetensors", strict=False)
    with hf.modeling_utils.safe_open(file := folder / "model.safetensors", "pt") as opened:
        kept = {key: opened.get_tensor(key).clone() for key in opened.offset_keys() if f"{UP}.{scales}" not in key}
        metadata = opened.metadata()
    save_file(kept, file, metadata)
    for model in (llama(), apir.compile(llama(), apir.Mesh(fsdp=2))):
        assert_refused(model, folder, f"model.safetensors .*{UP}", strict=False)


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    folder = FORMATS["fp4"](tmp_path / "packed")
    monkeypatch.setattr("transformers.quantizers.quantizer_bnb_4bit.is_bitsandbytes_available", lambda: False)
    assert_refused(llama(), folder, "quantized layers of .*model.safetensors: .*pip install -U bitsandbytes")


def test_layers_that_the_user_built_are_filled_as_they_are(tmp_path):
    folder, model = offset(tmp_path), llama()
    OffsetQuantizer(OffsetConfig())._process_model_before_weight_loading(model)
    apir.load_weights(model, folder)
    assert torch.equal(model.get_submodule(UP).codes, load_file(folder / "model.safetensors")[f"{UP}.codes"])


@pytest.mark.parametrize(
    "format", [pytest.param("nf4", marks=pytest.mark.filterwarnings("ignore::apir.CaptureWarning")), "torchao"]
)
def test_an_adapter_whose_initialization_reads_the_weights(format, tmp_path):
    folder = FORMATS[format](tmp_path / "packed")
    config = peft.LoraConfig(r=2, target_modules=["up_proj"], use_dora=True, init_lora_weights=False)
    (expected := peft.get_peft_model(pretrained(folder), config)).save_pretrained(tmp_path / "dora")
    for paths in ([tmp_path / "dora"], [folder, tmp_path / "dora"]):
        model = apir.compile(from_config(folder), apir.Mesh(fsdp=2))
        for path in paths:
            apir.load_weights(model, path)
        assert_same_logits(model.train(), expected)

    state = load_file(file := tmp_path / "dora" / "adapter_model.safetensors")
    save_file({name: each.clone() for name, each in state.items() if "magnitude" not in name}, file)
    assert_refused(pretrained(folder), file.parent, "adapter_model.safetensors lacks .*magnitude", strict=False)


def test_a_config_that_other_models_share_is_not_changed(tmp_path):
    other = hf.LlamaForCausalLM((model := llama()).config)
    apir.load_weights(model, FORMATS["nf4"](tmp_path / "packed"))
    assert model.model.layers[0].self_attn.config.quantization_config.load_in_4bit
    assert "quantization_config" not in other.config.to_dict()


def test_its_own_save_pretrained_may_merge_adapters(tmp_path):
    class Merges(nn.Module):
        def __init__(self):
            super().__init__()
            config = peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False)
            torch.manual_seed(0)
            self.inner = peft.get_peft_model(pretrained(folder), config)

        def forward(self, ids):
            return self.inner(ids)

        def save_pretrained(self, path):
            self.cpu().inner.merge_and_unload().save_pretrained(path, max_shard_size="50KB", save_original_format=False)

    folder = FORMATS["nf4"](tmp_path / "packed")
    Merges().save_pretrained(tmp_path / "theirs")
    with torch.no_grad():
        (model := apir.compile(Merges(), apir.Mesh(fsdp=2)))(IDS)
    model.save_pretrained(tmp_path / "ours")
    ours, theirs = (tmp_path / each / "model.safetensors.index.json" for each in ("ours", "theirs"))
    assert json.loads(ours.read_text())["metadata"] == json.loads(theirs.read_text())["metadata"]
    assert_same_logits(pretrained(ours.parent), pretrained(theirs.parent))


@pytest.mark.filterwarnings("ignore:.*no sharding rule")
@pytest.mark.parametrize("format", ["offset", "gptq", "awq", "llm_int8"])
def test_a_saved_folder_is_right_or_refused(format, tmp_path):
    apir.load_weights(model := from_config(folder := FORMATS[format](tmp_path / "packed"), "cpu"), folder)
    if format in ("offset", "gptq"):
        with pytest.raises(ValueError, match="not serializable"):
            apir.save_weights(model, tmp_path / "again")
    else:
        apir.save_weights(model, tmp_path / "again")
        assert_same_logits(pretrained(tmp_path / "again"), pretrained(folder))
