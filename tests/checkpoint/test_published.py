"""`apir.load_weights` and `apir.save_weights`, against `from_pretrained` and `save_pretrained`."""

import errno
import json
import os
import pickle
import shutil
from functools import partial

import pytest
import torch
import transformers as hf
from meta_models import assert_equal, compiled, tensors_of
from processes import run_in_processes
from safetensors.torch import load_file, save_file
from torch import nn
from traffic import peak_bytes
from transformers import conversion_mapping
from transformers import core_model_loading as loading

import apir
from apir.checkpoint.formats import arrays
from apir.driver import publishing
from apir.storage import gathering, progress, safetensors
from apir.storage.paths import names_in, path_of

IDS = torch.arange(12).view(2, 6)
SIZES = {"vocab_size": 51, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}


def mixtral(experts=3):
    return hf.MixtralForCausalLM(hf.MixtralConfig(num_local_experts=experts, **SIZES)).eval()


def llama(tied=True):
    return hf.LlamaForCausalLM(hf.LlamaConfig(tie_word_embeddings=tied, **SIZES)).eval()


def contents(folder):
    """Whichever shard holds a tensor."""
    tensors = {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}
    return tensors, {file.name: json.loads(file.read_text()) for file in folder.glob("*config.json")}


def assert_same_files(ours, theirs):
    (tensors, configs), expected = contents(ours), contents(theirs)
    assert tensors and configs == expected[1]
    torch.testing.assert_close(tensors, expected[0], rtol=0, atol=0)


def assert_refused(model, path, message, **options):
    before, names = tensors_of(model), list(model.state_dict())
    with pytest.raises(apir.Error, match=message):
        apir.load_weights(model, path, **options)
    torch.testing.assert_close(tensors_of(model), before, rtol=0, atol=0)
    assert list(model.state_dict()) == names


def test_fused_experts_go_in_and_out_under_their_published_names(tmp_path):
    expected, model = mixtral(), compiled("ep=2,tp=2", mixtral)
    expected.save_pretrained(tmp_path / "theirs", max_shard_size="40KB")
    apir.load_weights(model, tmp_path / "theirs")
    with torch.no_grad():
        torch.testing.assert_close(apir.full(model(IDS).logits), expected(IDS).logits)
    apir.save_weights(model, tmp_path / "ours", max_shard_size="40KB")
    assert_same_files(tmp_path / "ours", tmp_path / "theirs")
    assert_equal(hf.MixtralForCausalLM.from_pretrained(tmp_path / "ours"), expected)


class Scaled(loading.ConversionOps):
    """It writes in place, and makes a tensor on the weights' device."""

    def convert(self, input_dict, target_patterns, **kwargs):
        ((tensor,),) = input_dict.values()
        return {target_patterns[0]: tensor.clone().mul_(torch.tensor([2.0], device=tensor.device))}


def test_conversions_that_split_permute_and_compute(tmp_path, monkeypatch):
    table = [
        loading.WeightConverter("gate_up", ["gate_proj", "up_proj"], [loading.Interleave(0), loading.Chunk(0)]),
        loading.WeightConverter("wq", "q_proj", [loading.PermuteForRope()]),
        loading.WeightConverter("kv", ["k_proj", "v_proj"], [loading.Split(0)]),
        loading.WeightConverter("wd", "down_proj", [loading.Transpose()]),
    ]
    conversion_mapping.get_checkpoint_conversion_mapping("legacy")
    monkeypatch.setitem(conversion_mapping._checkpoint_conversion_mapping_cache, "llama", table)
    monkeypatch.setattr(safetensors, "BLOCK_BYTES", 1000)
    (expected := llama()).save_pretrained(tmp_path / "theirs")
    assert "model.layers.0.mlp.gate_up.weight" in load_file(tmp_path / "theirs" / "model.safetensors")
    apir.load_weights(model := compiled("fsdp=3", llama), tmp_path / "theirs")
    model.save_pretrained(tmp_path / "ours")
    assert_equal(model, expected)
    assert_same_files(tmp_path / "ours", tmp_path / "theirs")

    table.append(loading.WeightConverter("o_proj", "o_proj", [Scaled()]))
    apir.load_weights(model, tmp_path / "theirs")
    assert_equal(model, hf.LlamaForCausalLM.from_pretrained(tmp_path / "theirs"))


def test_float8_weights_are_dequantized_with_their_scales(tmp_path):
    (source := mixtral()).config.quantization_config = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    source.save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    for name in [name for name in state if "experts" in name or "q_proj" in name]:
        state[f"{name}_scale_inv"] = torch.rand([size // 16 for size in state[name].shape])
        state[name] = (state[name] * 50).to(torch.float8_e4m3fn)
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    apir.load_weights(model := hf.MixtralForCausalLM(hf.AutoConfig.from_pretrained(tmp_path)), tmp_path)
    assert "quantization_config" not in model.config.to_dict()
    config = hf.FineGrainedFP8Config(dequantize=True)
    assert_equal(model, hf.MixtralForCausalLM.from_pretrained(tmp_path, quantization_config=config))
    for lost in ("layers.0.self_attn.q_proj", "layers.1.block_sparse_moe.experts.1.w2"):
        rest = {name: each for name, each in state.items() if name != f"model.{lost}.weight_scale_inv"}
        save_file(rest, tmp_path / "model.safetensors")
        assert_refused(model, tmp_path, "model.safetensors.*(without their scales|do not make|is stored as)")


def test_files_that_are_missing_cut_short_or_of_another_model(tmp_path):
    model, folder = mixtral(), tmp_path / "sharded"
    mixtral().save_pretrained(folder, max_shard_size="60KB")
    last = sorted(folder.glob("*.safetensors"))[-1]
    last.write_bytes(last.read_bytes()[:-5])
    assert_refused(model, folder, f"{last.name} is not a valid safetensors file")
    last.unlink()
    assert_refused(model, folder, f"cannot read .*{last.name}")
    mixtral(experts=2).save_pretrained(tmp_path)
    assert_refused(model, tmp_path, r"shape \[3, .*model.safetensors", strict=False)
    llama().save_pretrained(tmp_path)
    assert_refused(model, tmp_path, "model.safetensors does not fit the model: it lacks")
    mixtral().save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    del state["model.layers.1.block_sparse_moe.experts.1.w3.weight"]
    save_file(state, tmp_path / "model.safetensors")
    assert_refused(model, tmp_path, "model.safetensors does not fit the model: .* do not make .*gate_up", strict=False)


def test_tied_weights_that_differ_in_the_file_are_untied(tmp_path):
    (expected := llama(tied=False)).save_pretrained(tmp_path)
    apir.load_weights(model := compiled("tp=2", llama), tmp_path)
    with torch.no_grad():
        model(IDS)
    assert_equal(model, expected)
    (model := llama()).model.norm.weight = nn.Parameter(torch.ones(3))
    assert_refused(model, tmp_path, "norm.weight has the shape")
    optimizer = torch.optim.SGD(model.parameters())
    assert_refused(model, tmp_path, "differ in .*model.safetensors. Load the weights before making the optimizer")
    assert optimizer.param_groups[0]["params"][0] is model.lm_head.weight


def test_a_dtype_that_is_not_needed_is_passed_over(tmp_path):
    entries = [("a", "F4", [6], 3), ("bias", "F32", [1], 4), ("b", "F6_E2M3", [4], 3), ("c", "F8_E8M0", [2], 2)]
    header, end = {}, 0
    for name, dtype, shape, size in entries:
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size]}
    text = json.dumps(header).encode()
    data = bytes(3) + torch.tensor([1.5]).numpy().tobytes() + bytes(5)
    (tmp_path / "x").write_bytes(len(text).to_bytes(8, "little") + text + data)
    (model := nn.Module()).bias = nn.Parameter(torch.zeros(1))
    assert apir.load_weights(model, tmp_path / "x", strict=False) == ([], ["a", "b", "c"]) and model.bias == 1.5


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("is_zip", [True, False])
def test_files_of_torch_save(is_zip, tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "BUFFER_BYTES", 500)
    save, expected = partial(torch.save, _use_new_zipfile_serialization=is_zip), llama()
    for each in expected.parameters():
        each.data = each.data.bfloat16().float()
    state = dict(expected.state_dict(keep_vars=True))
    for name, each in state.items():
        if "q_proj" in name:
            state[name] = each.detach().t().contiguous().t()
        elif "mlp" in name:
            state[name] = torch.cat([each, each], 1).detach().bfloat16()[:, each.shape[1] :]
    shards = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(state)}
    for file in set(shards.values()):
        save({name: each for name, each in state.items() if shards[name] == file}, tmp_path / file)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    apir.load_weights(model := compiled("fsdp=3", llama), tmp_path)
    apir.save_weights(model, tmp_path / "out")
    assert_equal(model, expected)

    save(llama().state_dict(), file := tmp_path / "pytorch_model.bin")
    whole = file.read_bytes()
    for length in (0, 20, 500, len(whole) - 30):
        file.write_bytes(whole[:length])
        assert_refused(model, tmp_path, "pytorch_model.bin is not a valid file of torch.save: it is truncated")
    save(state | {"extra": RunsCode(tmp_path / "ran")}, file)
    assert_refused(model, tmp_path, r"pytorch_model.bin holds something other than named tensors: 'extra' is a .*mkdir")
    file.write_bytes(pickle.dumps(RunsCode(tmp_path / "ran")))
    assert_refused(model, tmp_path, "pytorch_model.bin is not")
    assert not (tmp_path / "ran").exists()


def test_weights_in_a_file_that_the_config_class_names(tmp_path, monkeypatch):
    monkeypatch.setattr(hf.LlamaConfig, "extra_files", ("head.safetensors", "absent.safetensors"))
    (expected := llama(tied=False)).save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    save_file({"lm_head.weight": state.pop("lm_head.weight")}, tmp_path / "head.safetensors")
    save_file(state, tmp_path / "rest")
    os.replace(tmp_path / "rest", tmp_path / "model.safetensors")
    apir.load_weights(model := llama(tied=False), tmp_path)
    assert_equal(model, expected)
    assert_equal(model, hf.LlamaForCausalLM.from_pretrained(tmp_path))


def saves_a_file_for_each_rank(folder):
    from torch.distributed import checkpoint, tensor

    torch.manual_seed(0)
    mesh, model = tensor.init_device_mesh("cpu", (3,)), mixtral(experts=2)
    state = {
        name: each if "norm" in name else tensor.distribute_tensor(each, mesh, [tensor.Shard(int("self_attn" in name))])
        for name, each in model.state_dict().items()
    }
    checkpoint.save(state, storage_writer=checkpoint.HuggingFaceStorageWriter(str(folder), save_distributed=True))
    model.config.save_pretrained(folder)


@pytest.mark.slow
def test_a_folder_with_a_file_for_each_rank(tmp_path, monkeypatch):
    run_in_processes(saves_a_file_for_each_rank, 3, tmp_path)
    torch.manual_seed(0)
    expected = mixtral(experts=2)
    assert_equal(hf.MixtralForCausalLM.from_pretrained(tmp_path), expected)
    table = conversion_mapping.get_checkpoint_conversion_mapping("mixtral")
    table = [*table, loading.WeightConverter("o_proj", "o_proj", [loading.Transpose()])]
    monkeypatch.setitem(conversion_mapping._checkpoint_conversion_mapping_cache, "mixtral", table)
    apir.load_weights(model := compiled("ep=2,tp=2", partial(mixtral, 2)), tmp_path)
    apir.save_weights(model, tmp_path / "ours")
    assert_equal(model, expected)
    expected.save_pretrained(tmp_path / "theirs")
    assert_same_files(tmp_path / "ours", tmp_path / "theirs")

    first, middle, last = sorted(tmp_path.glob("shard-*"))
    for file in (first, middle, last):
        os.rename(file, tmp_path / "aside")
        assert_refused(expected, tmp_path, f"{tmp_path.name}", strict=False)
        os.rename(tmp_path / "aside", file)
    save_file({"x": torch.ones(1)}, last)
    assert_refused(expected, tmp_path, f"{last.name} does not say where its shards start")
    apir.save_weights(other := mixtral(experts=2), tmp_path)
    assert_equal(hf.MixtralForCausalLM.from_pretrained(tmp_path), other)


def test_a_name_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    repository, commit = tmp_path / "cache" / "models--someone--tiny", "a" * 40
    (expected := mixtral()).save_pretrained(snapshot := repository / "snapshots" / commit, max_shard_size="60KB")
    (other := mixtral()).save_pretrained(snapshot / "other", variant="v2", max_shard_size="60KB")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    model, cached = mixtral(), {"cache_dir": tmp_path / "cache", "local_files_only": True}
    apir.load_weights(model, "someone/tiny", subfolder="other", variant="v2", **cached)
    assert_equal(model, other)
    apir.load_weights(model, "someone/tiny", **cached)
    assert_equal(model, expected)
    assert_refused(model, "someone/else", "someone/else is no file or folder, and neither the hub", **cached)
    assert_refused(model, snapshot, "no option 'revison'", revison="main")
    (last := sorted(snapshot.glob("*.safetensors"))[-1]).unlink()
    assert_refused(model, "someone/tiny", f"cannot read {last.name} of someone/tiny", **cached)


@pytest.mark.parametrize("renames", [True, False])
def test_saving_again_leaves_no_old_weights_to_be_found(renames, tmp_path, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no renaming")

    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    for name in () if renames else ("rename", "replace"):
        monkeypatch.setattr(os, name, refuse)
    for size in ("1GB", "40KB", "60KB", "1GB"):
        apir.save_weights(model := llama(), tmp_path, max_shard_size=size)
        assert_equal(hf.LlamaForCausalLM.from_pretrained(tmp_path), model)
    assert sorted(os.listdir(tmp_path)) == ["config.json", "generation_config.json", "model.safetensors"]
    apir.load_weights(llama(), tmp_path)
    shown = capsys.readouterr().err
    assert f"apir: saving weights to {tmp_path}: " in shown and "model.safetensors: 0 of 0 MiB (100%)" in shown


@pytest.mark.parametrize("is_url", [False, True])
@pytest.mark.parametrize("size", ["40KB", "60KB"])
def test_a_save_that_fails_leaves_the_folder_as_it_was(is_url, size, tmp_path, monkeypatch):
    def contents():
        return {name: (folder / name).read_bytes() for name in names_in(folder)}

    def fill_the_disk(file, *args):
        if "00002-of" in file.name:
            raise OSError(errno.ENOSPC, "the disk is full")
        write(file, *args)

    folder, write = path_of(f"memory:/{tmp_path}" if is_url else tmp_path), publishing.write_safetensors
    apir.save_weights(llama(), folder, max_shard_size="40KB")
    before, model = contents(), llama()
    model.config.note = "another config"
    with monkeypatch.context() as patch, pytest.raises(apir.Error, match="the disk is full"):
        patch.setattr(publishing, "write_safetensors", fill_the_disk)
        apir.save_weights(model, folder, max_shard_size=size)
    assert contents() == before
    apir.save_weights(model, folder, max_shard_size=size)
    apir.load_weights(loaded := llama(), folder)
    assert_equal(loaded, model)


def test_a_model_without_save_pretrained(tmp_path):
    def build():
        model = nn.Sequential(nn.Embedding(70, 20), nn.BatchNorm1d(20), nn.Linear(20, 70))
        model[2].weight = model[0].weight
        return model

    apir.save_weights(apir.initialize(compiled("tp=2", build), seed=3), tmp_path)
    assert "2.weight" not in load_file(tmp_path / "model.safetensors")
    apir.load_weights(model := build(), tmp_path)
    assert_equal(model, apir.initialize(build(), seed=3))
    with pytest.raises(apir.Error, match="a file is in its place"):
        apir.save_weights(model, tmp_path / "model.safetensors")
    with pytest.raises(apir.Error, match=r"0\.weight is on the meta device"):
        apir.save_weights(model.to("meta"), tmp_path)


def in_and_out(folder):
    gathering.BLOCK_BYTES = safetensors.BLOCK_BYTES = 3000
    for number, mesh in enumerate(["ep=2,tp=2", "dp=2,pp=2", "dp=4"]):
        apir.load_weights(model := compiled(mesh, mixtral), folder / "theirs")
        if not number:
            with torch.no_grad():
                model(IDS)
        apir.save_weights(model, folder / mesh)
        assert_same_files(folder / mesh, folder / "theirs")
        if not number:
            model.save_pretrained(folder / "given", state_dict=model.state_dict())
            assert_same_files(folder / "given", folder / "theirs")
            with pytest.MonkeyPatch.context() as patch, pytest.raises(apir.Error, match=r"cannot save .*No space left"):
                patch.setattr(progress.Progress, "advance", fill_the_disk)
                apir.save_weights(model, folder / mesh)
            assert_same_files(folder / mesh, folder / "theirs")


def saves_without_meeting(folder):
    """PEFT writes on every rank. Rank 1 finds no folder, and is halfway through its config when rank 0 reads that."""
    import peft

    def slowly(config, stage, **options):
        for _ in range(2):
            torch.distributed.barrier()
        with open(f"{stage}/adapter_config.json", "w"):
            for _ in range(2):
                torch.distributed.barrier()
        write(config, stage, **options)

    model, write = apir.compile(adapted(llama), apir.Mesh(dp=2)), peft.LoraConfig.save_pretrained
    if apir.Mesh().rank:
        peft.LoraConfig.save_pretrained = slowly
        return model.save_pretrained(folder)
    torch.distributed.barrier()
    model.save_pretrained(folder)
    for _ in range(2):
        torch.distributed.barrier()
    assert peft.LoraConfig.from_pretrained(folder).r == model.peft_config["default"].r
    torch.distributed.barrier()


def test_a_late_rank_tears_no_file(tmp_path):
    adapted(llama).save_pretrained(tmp_path / "theirs")
    run_in_processes(saves_without_meeting, 2, tmp_path / "ours")
    assert sorted(os.listdir(tmp_path / "ours")) == sorted(os.listdir(tmp_path / "theirs"))


def fill_the_disk(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.slow
def test_on_real_ranks(tmp_path):
    mixtral().save_pretrained(tmp_path / "theirs")
    run_in_processes(in_and_out, 4, tmp_path)


def adapted(build, **settings):
    import peft

    torch.manual_seed(0)
    kind = settings.pop("kind", "LoraConfig")
    usual = {"r": 2, "target_modules": ["q_proj", "o_proj"], "init_lora_weights": False} if kind == "LoraConfig" else {}
    return peft.get_peft_model(build(), getattr(peft, kind)(**usual | settings)).eval()


def trained(model):
    for each in model.parameters():
        each.data.add_(torch.randn_like(each) * each.requires_grad)
    return model


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize(
    ("build", "settings"),
    [
        (mixtral, {"use_dora": True, "modules_to_save": ["lm_head"]}),
        (mixtral, {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
        (partial(llama, False), {"kind": "PromptTuningConfig", "task_type": "CAUSAL_LM", "num_virtual_tokens": 40}),
    ],
)
def test_adapters_go_in_and_out(build, settings, tmp_path):
    torch.manual_seed(0)
    build().save_pretrained(tmp_path / "base")
    (expected := trained(adapted(build, **settings))).save_pretrained(tmp_path / "theirs")
    model = apir.compile(adapted(build, **settings).to("meta"), apir.Mesh(fsdp=2))
    apir.load_weights(model, tmp_path / "base")
    apir.load_weights(model, tmp_path / "theirs")
    apir.save_weights(model, tmp_path / "ours")
    assert_equal(model, expected)
    assert_same_files(tmp_path / "ours", tmp_path / "theirs")


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize("library", ["torchao", "bitsandbytes"])
def test_a_model_that_transformers_quantized_is_saved_in_its_format(library, tmp_path):
    pytest.importorskip(library)
    if library == "torchao":
        from torchao.quantization import Int8WeightOnlyConfig

        config = hf.TorchAoConfig(Int8WeightOnlyConfig(version=2))
    else:
        config = hf.BitsAndBytesConfig(load_in_4bit=True)
    hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES | {"hidden_size": 128, "num_hidden_layers": 1})).save_pretrained(
        tmp_path
    )
    model = hf.LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map="cpu")
    model.save_pretrained(tmp_path / "theirs")
    with torch.no_grad():
        apir.compile(model.train(), apir.Mesh(fsdp=2))(IDS)
    weights = sum(each.nbytes for each in load_file(tmp_path / "theirs/model.safetensors").values())
    assert peak_bytes(lambda: apir.save_weights(model, tmp_path / "ours")) < weights / 2
    assert_same_files(tmp_path / "ours", tmp_path / "theirs")
    loaded = [hf.LlamaForCausalLM.from_pretrained(tmp_path / name).train() for name in ("ours", "theirs")]
    assert torch.equal(*(each(IDS).logits for each in loaded))


@pytest.mark.usefixtures("offline")
def test_an_adapter_brings_its_base_model_and_its_layers(tmp_path):
    llama().save_pretrained(tmp_path / "base")
    trained(adapted(partial(hf.LlamaForCausalLM.from_pretrained, tmp_path / "base"))).save_pretrained(tmp_path / "lora")
    expected = hf.LlamaForCausalLM.from_pretrained(tmp_path / "lora")
    for model in (llama(), compiled("tp=2", llama)):
        apir.load_weights(model, tmp_path / "lora")
        with torch.no_grad():
            torch.testing.assert_close(apir.full(model(IDS).logits), expected(IDS).logits)
    model.save_pretrained(tmp_path / "again")
    torch.testing.assert_close(
        *(load_file(tmp_path / each / "adapter_model.safetensors") for each in ("again", "lora"))
    )

    assert_refused(adapted(llama, r=3), tmp_path / "lora", r"shape \[3, 32\] .*adapter_model.safetensors")
    assert_refused(adapted(llama, lora_alpha=1), tmp_path / "lora", "adapter_config.json does not fit .*lora_alpha=8")
    assert_refused(adapted(llama, target_modules=["q_proj", "v_proj"]), tmp_path / "lora", "lacks .*v_proj.*no place")
    assert_refused(mixtral(), tmp_path / "lora", "model.safetensors does not fit")
    shutil.rmtree(tmp_path / "base")
    assert_refused(llama(), tmp_path / "lora", "cannot read .*base")
    (tmp_path / "lora" / "adapter_model.safetensors").unlink()
    assert_refused(llama(), tmp_path / "lora", "lacks adapter_model.safetensors")
