"""Models, passes and rules that apir-opt gets from Python files and installed packages."""

import re
import sys
from pathlib import Path

import pytest
import torch

import apir
from apir.passes import registry

MODEL = """
import torch

def model():
    print("building")
    return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Dropout(), torch.nn.Linear(6, 4))

x = torch.ones(5, 4)
in_tuple = lambda: (model(), (x,))
by_name = lambda: (model(), {"input": x})
both = lambda: (model(), (), {"input": x})
bare = lambda: (model(), x)
fails = lambda: 1 / 0

class Distance(torch.nn.Module):
    def forward(self, small, large):
        return (large - small).abs()

ordered = lambda: (Distance(), {"large": x + 1, "small": x})
"""
PASSES = """
from dataclasses import dataclass
import apir

@dataclass
class Drop(apir.Pass):
    '''Skip an op.'''
    name = "drop"
    op: str = "aten.tanh"

    def run(self, module):
        for op in module.walk():
            if op.name == self.op:
                op.result.replace_uses_with(op.operands[0])
                op.erase()

class Swap(apir.Pass):
    name = "swap"

    def run(self, module):
        first, second = module.entry.ops
        old = first.operands[0]
        first.set_operand(0, second.result if old.producer is None else module.entry.args[0])
"""
RULE = """
import torch, apir

@torch.library.custom_op("{0}::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x

twice.register_fake(torch.empty_like)
apir.rule(torch.ops.{0}.twice, "... -> ...")
"""
TEXT = "func @f(%x: f32[3]) {\n  %a = aten.abs %x\n  %y = aten.tanh %a\n}"


@pytest.fixture(autouse=True)
def files(opt):
    Path("model.py").write_text(MODEL)
    Path("my passes.py").write_text(PASSES)


@pytest.mark.parametrize("function", ["in_tuple", "by_name", "both", "bare"])
def test_a_model_is_captured(opt, function):
    status, out, err = opt(f"model.py:{function}", "--mesh", "dp=2,tp=2")
    assert (status, err) == (0, "building\n")
    assert apir.parse(out).mesh == apir.Mesh(dp=2, tp=2) and re.search(r"aten.tanh_backward .* backward", out)


def test_a_model_is_checked_on_its_example_inputs(opt):
    command = ("model.py:ordered", "--mesh=dp=2", "--load", "my passes.py", "--check", "--drop=op=aten.abs")
    assert opt(*command).status == 0
    torch.save({"large": torch.zeros(5, 4)}, "inputs.pt")
    assert "at model.py:17" in opt(*command, "--inputs", "inputs.pt").err


def test_a_model_is_checked(opt):
    command = ("model.py:bare", "--mesh=dp=2,tp=2", "--load", "my passes.py", "--check")
    assert opt(*command, "--default-pipeline").status == 0
    status, _, err = opt(*command, "--drop", "--default-pipeline")
    assert status == 1 and "the pass drop changed" in err and "removed aten.tanh" in err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["model.py:bare"], "needs a mesh"),
        (["model.py", "--mesh=dp=2"], "as in model.py:build"),
        (["model.py:nope", "--mesh=dp=2"], "no function called 'nope'"),
        (["model.py:model", "--mesh=dp=2"], "must return a model and its inputs"),
        (["model.py:fails", "--mesh=dp=2"], "model.py:13: ZeroDivisionError"),
        (["model.py:fails", "--mesh=dp=2", "--traceback"], "Traceback"),
        (["--load", "broken.py"], "broken.py:1:"),
        (["--load", "my passes.py", "--load", "copy.py"], "two passes are called 'drop'"),
    ],
)
def test_mistakes(opt, arguments, words):
    Path("broken.py").write_text("def f(:\n")
    Path("copy.py").write_text(PASSES)
    status, _, err = opt(*arguments)
    assert status == 1 and words in err


def test_loaded_passes_have_flags_and_options(opt):
    assert re.search(r"--drop +Skip an op.\n    op=aten.tanh", opt("--load", "my passes.py", "--list-passes").out)
    out = opt("--drop=op=aten.abs", "--load=my passes.py", stdin=TEXT).out
    assert "aten.tanh %x" in out and "aten.abs" not in out


def test_verify_each(opt):
    command = ("--load", "my passes.py", "--swap")
    for flags in ([], ["--verify-each"]):
        assert "the pass swap left the IR invalid" in opt(*command, "--swap", *flags, stdin=TEXT).err
    assert opt(*command, "--swap", "--verify-each=false", stdin=TEXT).status == 0
    assert "not defined before it" in opt(*command, "--verify-each=0", stdin=TEXT).err


@pytest.mark.parametrize("pack", [lambda x: x, lambda x: [x], lambda x: {"x": x}])
def test_check_uses_the_given_inputs(opt, pack):
    command = ("--load", "my passes.py", "--drop=op=aten.abs", "--check", "--inputs", "inputs.pt")
    torch.save(pack(torch.ones(3)), "inputs.pt")
    assert opt(*command, stdin=TEXT).status == 0
    torch.save(pack(-torch.ones(3)), "inputs.pt")
    assert re.match(r"<stdin>:\d:3: error: the pass drop changed", opt(*command, stdin=TEXT).err)


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        ({"y": torch.ones(3)}, "the arguments are x"),
        ([torch.ones(3)] * 2, "holds 2"),
        (torch.ones(4), "[4]"),
        ([1], "int"),
    ],
)
def test_wrong_inputs(opt, saved, words):
    torch.save(saved, "inputs.pt")
    status, _, err = opt("--canonicalize", "--check", "--inputs", "inputs.pt", stdin=TEXT)
    assert status == 1 and words in err and "--traceback" not in err and "found no inputs" not in err


def split_twice(opt, namespace, *flags):
    text = f"mesh dp=2 func @f(%x: f32[5@dp]) {{ %y = {namespace}.twice %x }}"
    status, out, err = opt("--default-pipeline", "--check", *flags, stdin=text)
    assert status == 0 and f"{namespace}.twice %x : f32[2]" in out
    return err


def test_a_loaded_rule(opt):
    Path("rules.py").write_text(RULE.format("loaded_test"))
    assert split_twice(opt, "loaded_test", "--load", "rules.py") == ""


def test_installed_packages_add_passes_and_rules_and_a_broken_one_is_skipped(opt, tmp_path):
    Path("plugin_passes.py").write_text(PASSES)
    Path("plugin_rules.py").write_text(RULE.format("plugin_test"))
    (info := Path("plugin-1.dist-info")).mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[apir.passes]\none = plugin_passes:Drop\nbroken = plugin_missing\n[apir.rules]\nall = plugin_rules\n"
    )
    sys.path.append(str(tmp_path))
    registry.load_plugins.cache_clear()
    assert split_twice(opt, "plugin_test", "--drop").startswith("apir-opt: warning: skipping the passes of the plug-in")
    with pytest.warns(UserWarning, match="plug-in broken"):
        assert set(registry.known_passes()) - set(registry.builtin_names()) == {"drop"}
