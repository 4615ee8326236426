import os
import random
import threading
from unittest import mock

import accelerate
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from processes import run_in_processes
from training import assert_same

import apir
import apir.huggingface
from apir.driver.compiled import CompiledForward
from apir.huggingface.fused_head import replace_fused_heads

datasets, peft, trl = map(pytest.importorskip, ("datasets", "peft", "trl"))
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_accelerate")]

WORDS = ["<pad>", "<eos>", *(f"w{number}" for number in range(29))]
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}


@pytest.fixture
def fresh_accelerate(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def llama(**options):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, vocab_size=len(WORDS), initializer_range=0.3, eos_token_id=1, **options)
    return transformers.LlamaForCausalLM(config)


@pytest.fixture
def base(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
    for each in (tokenizer, llama()):
        each.save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


def rows(*columns, shortest=2, longest=6):
    draw = random.Random(0)

    def text():
        return f" {' '.join(draw.choices(WORDS[2:], k=draw.randint(shortest, longest)))} "

    return datasets.Dataset.from_list([{name: text() for name in columns} for _ in range(24)])


def settings(kind, folder, **options):
    usual = {"use_cpu": True, "bf16": False, "max_steps": 3, "per_device_train_batch_size": 4, "learning_rate": 0.01}
    usual |= {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "per_device_eval_batch_size": 4}
    return kind(folder, **usual | options)


def trainer_of(kind, mesh, *args, **options):
    if mesh is None:
        return kind(*args, **options)
    return type("OnMesh", (apir.huggingface.Trainer, kind), {})(*args, **options, mesh=mesh or None)


def trained(trainer, **options):
    """What it logs, except for times."""
    trainer.train(**options)
    return [
        {name: torch.tensor(float(value)) for name, value in log.items() if "time" not in name and "second" not in name}
        for log in trainer.state.log_history[:-1]
    ]


def counting_compiles():
    return mock.patch.object(CompiledForward, "_compile", autospec=True, side_effect=CompiledForward._compile)


def sft(base, folder, on_mesh):
    """By name, with LoRA, packing, bf16 and evaluation, and resumed on another mesh."""

    def trainer(mesh):
        chosen = {"bf16": True, "packing": True, "max_length": 16, "pad_to_multiple_of": 16}
        chosen |= {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 3}
        data = {"train_dataset": rows("text", shortest=7, longest=7), "eval_dataset": rows("text").select(range(6))}
        adapter = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"])
        arguments = settings(trl.SFTConfig, folder, **chosen)
        return trainer_of(trl.SFTTrainer, mesh if on_mesh else None, base, arguments, peft_config=adapter, **data)

    logs = trained(trainer(apir.Mesh(fsdp=2)))
    return logs, trained(trainer(apir.Mesh(cp=2)), resume_from_checkpoint=f"{folder}/checkpoint-2")


def dpo(base, folder, on_mesh):
    """Compiled beforehand, with a reference model, and all by position. trl switches checkpointing at each step."""
    model, reference = (transformers.AutoModelForCausalLM.from_pretrained(base) for _ in range(2))
    if on_mesh:
        apir.compile(model, apir.Mesh(tp=2), timeout=77)
    arguments, data = settings(trl.DPOConfig, folder, pad_to_multiple_of=16), rows("prompt", "chosen", "rejected")
    trainer = trainer_of(trl.DPOTrainer, () if on_mesh else None, model, reference, arguments, None, data)
    with counting_compiles() as compile:
        logs = trained(trainer)
    trainer.save_model()
    if on_mesh:
        assert compile.call_count == 2 and model.forward.strategy.timeout == 77
        assert apir.local(reference.lm_head.weight).numel() < reference.lm_head.weight.numel()
        with open(f"{folder}/training_args.bin", "rb") as pickled:
            assert b"apir." not in pickled.read()
    return logs, safetensors.torch.load_file(f"{folder}/model.safetensors")


def dpo_with_precomputed_reference(base, folder, on_mesh):
    arguments = settings(trl.DPOConfig, folder, pad_to_multiple_of=16, precompute_ref_log_probs=True, max_steps=2)
    mesh, data = apir.Mesh(pp=2) if on_mesh else None, rows("prompt", "chosen", "rejected").select(range(8))
    return trained(trainer_of(trl.DPOTrainer, mesh, base, args=arguments, train_dataset=data))


def grpo(base, folder, on_mesh):
    def reward(completions, **_):
        """Rank 0's counts."""
        return [float(each.count("1" if os.environ.get("RANK", "0") == "0" else "2")) for each in completions]

    chosen = {"num_generations": 2, "max_completion_length": 2, "beta": 0.1, "max_steps": 2}
    arguments, data = settings(trl.GRPOConfig, folder, **chosen), rows("prompt", shortest=3, longest=3)
    return trained(trainer_of(trl.GRPOTrainer, apir.Mesh(dp=2) if on_mesh else None, base, reward, arguments, data))


def generation_batches(base, folder, on_mesh):
    def trainer(**options):
        arguments = settings(trl.GRPOConfig, folder, **options)
        return trainer_of(trl.GRPOTrainer, apir.Mesh(dp=2) if on_mesh else None, base, len, arguments, rows("prompt"))

    with pytest.raises(apir.Error if on_mesh else ValueError, match="generation_batch_size"):
        trainer(num_generations=8)
    given = [{}, {"generation_batch_size": 8}, {"steps_per_generation": 2}]
    found = [trainer(num_generations=2, **each).args for each in given]
    return torch.tensor([(each.generation_batch_size, each.steps_per_generation) for each in found])


def all_jobs(base, folder, on_mesh):
    jobs = (sft, dpo, dpo_with_precomputed_reference, grpo, generation_batches)
    return [job(base, f"{folder}/{job.__name__}", on_mesh) for job in jobs]


def test_the_trainers_give_the_results_of_one_device(base, tmp_path):
    (in_bf16, *others) = all_jobs(base, tmp_path / "alone", False)
    assert all(log["grad_norm"] > 0 for log in others[2])
    for found in run_in_processes(all_jobs, 2, base, tmp_path / "mesh", True, init=False, timeout=400):
        assert_same(found[0], in_bf16, 0.02)
        assert_same(found[1:], others, 1e-3)


def test_packed_batches_stop_compiling(base, tmp_path):
    """Each comes with the length of its longest document, as a Python number. Progress bars leave a thread running."""
    arguments = settings(trl.SFTConfig, tmp_path, packing=True, max_length=16, pad_to_multiple_of=16, max_steps=4)
    arguments.per_device_train_batch_size = 2
    trainer = trainer_of(trl.SFTTrainer, apir.Mesh(dp=1), base, arguments, train_dataset=rows("text", longest=14))
    lengths, is_done = set(), threading.Event()
    trainer.model.register_forward_pre_hook(lambda _, __, given: lengths.add(given["max_length_q"]), with_kwargs=True)
    threading.Thread(target=is_done.wait, daemon=True).start()
    with counting_compiles() as compile:
        trainer.train()
    is_done.set()
    assert len(lengths) > 2 and compile.call_count == 2


@pytest.mark.parametrize(
    ("ids", "words"), [((), None), ((), 20), (("score_ids",), 20), (("support_ids", "score_ids"), None)]
)
def test_the_formula_gives_what_the_fused_head_does(ids, words):
    tokens = torch.randint(2, words or len(WORDS), (3, 5), generator=torch.Generator().manual_seed(0))
    tokens[0, 1:3] = torch.tensor([2, 3])
    some = torch.stack([tokens, torch.ones_like(tokens), torch.full_like(tokens, -1), tokens - 1], -1)
    fields = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")

    def outcome(is_replaced):
        model = llama(final_logit_softcapping=3.0, logit_scale=0.7, unpadded_vocab_size=words)
        # Words 2 and 3 tie for the largest logit, and only the first is the prediction.
        model.lm_head.weight.data[2:4] = 0
        model.lm_head.bias = torch.nn.Parameter(torch.zeros(len(WORDS)).index_fill(0, torch.tensor([2, 3]), 5))
        trl.trainer.utils.add_fused_lm_head(model, temperature=0.8, outputs=fields)
        if is_replaced:
            replace_fused_heads(model)
        labels = tokens.masked_fill(tokens % 7 == 0, -100)
        with mock.patch.object(kernel, "apply", wraps=kernel.apply) as apply:
            output = model(input_ids=tokens, labels=labels, fused_lm_head=True, **dict.fromkeys(ids, some))
        assert apply.called != is_replaced and output.is_top1[0, :2].tolist() == [True, False]
        sum(each.square().sum() for each in output.values() if each.requires_grad).backward()
        return dict(output), [each.grad for each in model.parameters()]

    kernel = trl.kernels.ChunkedLogProbFunction
    torch.testing.assert_close(outcome(True), outcome(False), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::apir.CaptureWarning")
def test_a_kernel_with_other_arguments_stays(base, tmp_path, monkeypatch):
    class Later(kernel := trl.kernels.ChunkedLogProbFunction):
        @staticmethod
        def forward(ctx, hidden, *others):
            return kernel.forward(ctx, hidden * 2, *others)

    def logs(mesh):
        arguments = settings(trl.SFTConfig, tmp_path, max_steps=2, pad_to_multiple_of=8)
        return trained(trainer_of(trl.SFTTrainer, mesh, base, arguments, train_dataset=rows("text")))

    monkeypatch.setattr(trl.trainer.utils, "_ChunkedLogProbFunction", Later)
    assert_same(logs(apir.Mesh(fsdp=2)), logs(None), 1e-4)


def test_what_cannot_be_followed_is_refused(base, tmp_path):
    def refuses(match, mesh, model=base, **options):
        arguments = settings(trl.GRPOConfig, tmp_path, num_generations=2, **options)
        with pytest.raises(apir.Error, match=match):
            trainer_of(trl.GRPOTrainer, mesh, model, len, arguments, rows("prompt"))

    refuses("use_vllm", apir.Mesh(dp=2), use_vllm=True)
    refuses("plans for one model", "auto", beta=0.1)
    spread = transformers.AutoModelForCausalLM.from_pretrained(base)
    spread.hf_device_map = {"model": "cpu", "lm_head": "disk"}
    refuses("device_map=None", apir.Mesh(dp=2), spread)
