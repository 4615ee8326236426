"""The examples of the pages on the IR and apir-opt."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import apir
from apir.tools.options import _parser

DOCS = Path(__file__).parents[2] / "docs"
MANUAL = (DOCS / "apir-opt.md").read_text(encoding="utf-8")
# Importing PyTorch takes seconds, so the shell hands each call of apir-opt to this process.
RELAY = r"""apir-opt() {
  cat > .in; for word in "$@"; do printf '%s\0' "$word"; done > .args
  echo >&$ASK; read -r status <&$ANSWER
  cat .out; cat .err >&2; return $status
}
"""


def run_shell(commands, opt):
    (asked, ask), (answer, answered) = os.pipe(), os.pipe()
    script = f"ASK={ask} ANSWER={answer}\n{RELAY}exec 2>&1\n{commands}"
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "pass_fds": (ask, answer)}
    with subprocess.Popen(["bash", "-eo", "pipefail", "-c", script], text=True, **pipes) as shell:
        os.close(ask)
        os.close(answer)
        with open(asked) as calls, open(answered, "w") as answers:
            for _ in calls:
                status, out, err = opt(*Path(".args").read_text().split("\0")[:-1], stdin=Path(".in").read_bytes())
                Path(".out").write_text(out)
                Path(".err").write_text(err)
                print(status, file=answers, flush=True)
        return shell.stdout.read(), shell.wait()


def test_shell_examples_print_what_the_page_shows(opt):
    examples = re.findall(r"(?ms)^```sh\n(.*?)^```\n```text\n(.*?)^```", MANUAL)
    assert len(examples) == MANUAL.count("```sh") > 0
    for commands, shown in examples:
        assert run_shell(commands, opt) == (shown, 0)


def test_the_installed_command_stops_quietly_when_its_reader_does(tmp_path):
    command = shlex.quote(str(Path(sys.executable).with_name("apir-opt")))
    long = "func @f(%x: f32[2]) {" + "".join(f" %{'v' * 500}{n} = aten.neg %x" for n in range(500)) + "}"
    done = subprocess.run(f"{command} | head -1", shell=True, cwd=tmp_path, input=long, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("version 1\n", "")


def test_every_flag_is_in_the_manual():
    flags = set(re.findall(r"--[a-z-]+[a-z]", _parser().format_usage()))
    assert flags - set(re.findall(r"--[a-z-]+", MANUAL)) == set()


def test_the_sample_of_the_text_form_compiles_and_its_types_are_canonical():
    page = (DOCS / "ir.md").read_text(encoding="utf-8")
    module = apir.parse(re.search(r"(?ms)^```apir\n(.*?)^```", page)[1])
    assert "lowered" in apir.default_passes().run(module).guarantees
    for written in re.findall(r"(?m)^\| `(f32.*?)` \|", page):
        assert written in str(apir.parse(f"mesh pp=4, dp=2, tp=2, mb=2 func @f(%x: {written}) {{}}"))
