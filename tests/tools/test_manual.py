"""The shell commands of the manual, and its samples of the IR."""

import contextlib
import io
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from processes import run_in_processes

import apir
from apir.ir.pass_manager import walk_passes
from apir.passes.registry import builtin_passes
from apir_tools import opt as opt_tool
from apir_tools import plan as plan_tool

DOCS = Path(__file__).parents[2] / "docs"
MANUAL = (DOCS / "apir-opt.md").read_text(encoding="utf-8")
# Importing PyTorch takes seconds, so the shell hands each call of a command to this process.
RELAY = r"""() {
  cat > .in; for word in "$@"; do printf '%s\0' "$word"; done > .args
  echo >&$ASK; read -r status <&$ANSWER
  cat .out; cat .err >&2; return $status
}
"""


def run_shell(commands, tool, name="apir-opt"):
    (asked, ask), (answer, answered) = os.pipe(), os.pipe()
    script = f"ASK={ask} ANSWER={answer}\n{name}{RELAY}exec 2>&1\n{commands}"
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "pass_fds": (ask, answer)}
    with subprocess.Popen(["bash", "-eo", "pipefail", "-c", script], text=True, **pipes) as shell:
        os.close(ask)
        os.close(answer)
        with open(asked) as calls, open(answered, "w") as answers:
            for _ in calls:
                status, out, err = tool(*Path(".args").read_text().split("\0")[:-1], stdin=Path(".in").read_bytes())
                Path(".out").write_text(out)
                Path(".err").write_text(err)
                print(status, file=answers, flush=True)
        return shell.stdout.read(), shell.wait()


def test_shell_examples_print_what_the_page_shows(opt):
    examples = re.findall(r"(?ms)^```sh\n(.*?)^```\n```text\n(.*?)^```", MANUAL)
    assert len(examples) == MANUAL.count("```sh") > 0
    for commands, shown in examples:
        assert run_shell(commands, opt) == (shown, 0)


def test_the_tutorial_prints_what_it_shows(tmp_path):
    commands, shown = ("".join(blocks_of("tutorial.md", language)) for language in ("sh", "text"))
    assert run_in_processes(run_in_folder, 1, tmp_path, commands, opt_tool.main, "apir-opt", init=False) == [(shown, 0)]


def test_the_page_on_passes_lists_them_all_in_order():
    table = (DOCS / "passes.md").read_text(encoding="utf-8").partition("## Writing a pass")[0]
    names = dict.fromkeys(each.name for each in walk_passes(builtin_passes()))
    assert re.findall(r"(?m)^\| (?:&emsp;)?`([a-z-]+)`", table) == list(names)


def blocks_of(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (DOCS / page).read_text(encoding="utf-8"))


def run_in_folder(folder, commands, main, name):
    """For a process of its own, since the commands import files that declare ops and rules."""
    del os.environ["RANK"], os.environ["WORLD_SIZE"]
    os.chdir(folder)

    def tool(*argv, stdin):
        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
            return main(argv), out.getvalue(), err.getvalue()

    return run_shell(commands, tool, name)


def test_the_page_on_rules_shows_its_first_rule(tmp_path):
    (tmp_path / "my_rules.py").write_text(blocks_of("rules.md", "python")[0])
    (commands,) = blocks_of("rules.md", "sh")
    [(shown, status)] = run_in_processes(run_in_folder, 1, tmp_path, commands, opt_tool.main, "apir-opt", init=False)
    assert status == 0 and "manual::project" in shown and "m k, n k -> m n" in shown, shown


def test_the_page_on_planning_plans_a_config_and_a_function(tmp_path):
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 1, "n_positions": 4, "vocab_size": 9}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", **sizes}))
    commands = "".join(blocks_of("planning.md", "sh")).replace("--devices 8", "--devices 1")
    [(shown, status)] = run_in_processes(run_in_folder, 1, tmp_path, commands, plan_tool.main, "apir-plan", init=False)
    assert status == 0 and "fsdp=4, tp=2" in shown.rpartition("traffic")[2], shown
    assert apir.Plan.load(tmp_path / "plan.json").mesh.size == 1
    assert (tmp_path / "plan.html").exists() and (tmp_path / "trace.json").exists()


@pytest.mark.slow
def test_the_installed_command_stops_quietly_when_its_reader_does(tmp_path):
    command = shlex.quote(str(Path(sys.executable).with_name("apir-opt")))
    long = "func @f(%x: f32[2]) {" + "".join(f" %{'v' * 500}{n} = aten.neg %x" for n in range(500)) + "}"
    done = subprocess.run(f"{command} | head -1", shell=True, cwd=tmp_path, input=long, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("version 1\n", "")


def test_every_flag_is_in_the_manual():
    flags = set(re.findall(r"--[a-z-]+[a-z]", opt_tool._parser().format_usage()))
    assert flags - set(re.findall(r"--[a-z-]+", MANUAL)) == set()


def test_the_sample_of_the_text_form_compiles_and_its_types_are_canonical():
    page = (DOCS / "ir.md").read_text(encoding="utf-8")
    module = apir.parse(re.search(r"(?ms)^```apir\n(.*?)^```", page)[1])
    assert "lowered" in apir.default_passes().run(module).guarantees
    for written in re.findall(r"(?m)^\| `(f32.*?)` \|", page):
        assert written in str(apir.parse(f"mesh pp=4, dp=2, tp=2, mb=2 func @f(%x: {written}) {{}}"))
