"""Runs the `// RUN: apir-opt %s ... | filecheck %s` lines of every .apir file here, in this process.

As in lit, `%s` is the file, `%S` its folder, `2>&1` adds standard error, and `not` expects the command to fail.
"""

import contextlib
import io
import re
import shlex
from pathlib import Path
from unittest import mock

import pytest
from filecheck.main import main as filecheck_main

from apir.ir.pass_manager import flatten
from apir.passes.registry import builtin_passes
from apir_tools.opt import main as apir_opt

FILES = sorted(Path(__file__).parent.rglob("*.apir"))


def filecheck(arguments):
    try:
        filecheck_main(["filecheck", *arguments])
    except SystemExit as stop:
        return stop.code
    raise AssertionError("filecheck needs the file with the CHECK lines")


def run_command(words, piped):
    expects_failure = words[0] == "not"
    program, *arguments = (word for word in words[expects_failure:] if word != "2>&1")
    output = io.StringIO()
    errors = output if "2>&1" in words else io.StringIO()
    with (
        mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(piped.encode()))),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(errors),
    ):
        status = {"apir-opt": apir_opt, "filecheck": filecheck}[program](arguments)
    assert bool(status) == expects_failure, f"{shlex.join(words)} gave {status}:\n{errors.getvalue()}\n{piped}"
    return output.getvalue()


def run_file(path):
    lines = re.findall(r"(?m)^\s*// RUN:(.*)$", path.read_text())
    assert lines, f"{path} has no RUN line"
    for line in lines:
        piped = ""
        for command in line.split(" | "):
            words = [word.replace("%s", str(path)).replace("%S", str(path.parent)) for word in shlex.split(command)]
            piped = run_command(words, piped)


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_file(path):
    run_file(path)


def fails(path):
    try:
        run_file(path)
    except AssertionError:
        return True
    return False


@pytest.mark.parametrize(
    "a_pass", {each.name: each for each in flatten(builtin_passes())}.values(), ids=lambda p: p.name
)
def test_each_pass_has_a_test_that_fails_without_it(a_pass, monkeypatch):
    own = [path for path in FILES if path.parent.name == a_pass.name]
    assert own, f"add a test in tests/passes/{a_pass.name}/"
    monkeypatch.setattr(type(a_pass), "run", lambda self, module: None)
    assert any(map(fails, own))


@pytest.mark.parametrize(
    ("header", "passes"),
    [
        ("// RUN: apir-opt %s | apir-opt | filecheck %s\n// CHECK: aten.neg", True),
        ("// RUN: not apir-opt %s --nope 2>&1 | filecheck %s\n// CHECK: --nope", True),
        ("// RUN: apir-opt %s | filecheck %s\n// CHECK: aten.abs", False),
        ("// RUN: apir-opt %s --nope", False),
        ("// RUN: not apir-opt %s", False),
        ("// CHECK: aten.neg", False),
    ],
)
def test_the_runner_can_fail(tmp_path, header, passes):
    path = tmp_path / "test.apir"
    path.write_text(f"{header}\nfunc @f(%x: f32[2]) {{ %y = aten.neg %x }}\n")
    with contextlib.nullcontext() if passes else pytest.raises(AssertionError):
        run_file(path)
