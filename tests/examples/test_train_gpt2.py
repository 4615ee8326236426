import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

SCRIPT = str(Path(__file__).parents[2] / "examples" / "train_gpt2.py")


@pytest.fixture(scope="module")
def tiny_gpt2(tmp_path_factory):
    """A folder with a GPT-2 whose tokens are bytes."""
    folder = tmp_path_factory.mktemp("gpt2")
    vocabulary = {token: index for index, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    config = transformers.GPT2Config(
        vocab_size=257, n_positions=64, n_embd=16, n_layer=2, n_head=2, bos_token_id=256, eos_token_id=256
    )
    config.initializer_range = 0.3  # Large weights, so that a wrong dropout mask shows in the loss.
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def run(tiny_gpt2, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [SCRIPT, "--model", tiny_gpt2, "--steps", "2", *map(str, arguments)])
        runpy.run_path(SCRIPT, run_name="__main__")

    return run


def check_report(printed):
    rows = re.findall(r"^ +(\d+) +(\d+\.\d{6}) +(\d+\.\d{6}) +\S+$", printed, re.MULTILINE)
    assert [step for step, _, _ in rows] == ["1", "2"]
    for _, loss, expected in rows:
        assert float(loss) == pytest.approx(float(expected), abs=1e-4)
    assert "c_attn.weight" in printed and "all_reduce" in printed
    assert printed.count("Training") == printed.count("The losses are equal") == 1


@pytest.mark.slow
def test_embedded_on_the_default_mesh_and_text(run, capsys):
    run()
    check_report(capsys.readouterr().out)


@pytest.mark.slow
def test_under_torchrun_only_rank_0_prints(tiny_gpt2):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    done = subprocess.run(
        [*torchrun, *rendezvous, SCRIPT, "--model", tiny_gpt2, "--steps", "2", "--mesh", "tp=2"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    check_report(done.stdout)


@pytest.mark.parametrize("loss", [2.0002, float("nan")])
def test_losses_that_differ_fail_the_run(loss):
    with pytest.raises(SystemExit, match="differ by more than"):
        runpy.run_path(SCRIPT)["compare"]([loss, 1.0], iter([2.0, 1.0]))


def test_bom_and_crlf_do_not_reach_the_model(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_bytes("naïve\r\ncafé\r\n".encode("utf-8-sig"))
    assert runpy.run_path(SCRIPT)["read_text"](path) == "naïve\ncafé\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read .*notes.txt"),
        (b"", "notes.txt is empty"),
        (" \r\n".encode("utf-8-sig"), "notes.txt is empty"),
        (b"x" * 63, "63 tokens.*at least 64"),
        ("café".encode("cp1252"), "notes.txt is not UTF-8"),
        ("text".encode("utf-16"), "notes.txt is not UTF-8"),
    ],
)
def test_unusable_text_is_a_clear_error(run, tmp_path, content, message):
    path = tmp_path / "notes.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run("--text", path)


def test_a_mistyped_mesh_is_a_clear_error(run):
    with pytest.raises(SystemExit, match="write it like dp=2,tp=2"):
        run("--mesh", "dp:2")


def test_a_folder_without_a_model_is_a_clear_error(run, tmp_path):
    with pytest.raises(SystemExit, match="cannot load"):
        run("--model", tmp_path)
