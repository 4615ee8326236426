"""Errors and warnings as the commands show them, and `--verify-diagnostics`."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, NoReturn

import apir
from apir.errors import Error
from apir.ir.syntax import ParseError, Source

_EXPECTATION = re.compile(r"//.*?\bexpected-(error|warning)(-re)?\b")
_EXPECTED = re.compile(r"\s*(?:@([-+][0-9]{1,9}|above|below))?\s*\{\{(.*)\}\}\s*$")
_OWN_FOLDERS = (os.path.dirname(apir.__file__), os.path.dirname(os.path.dirname(__file__)))
_LIBRARY_FOLDERS = (*_OWN_FOLDERS, *map(sysconfig.get_path, ("stdlib", "purelib")))
_LIBRARIES = ("<", *(os.path.join(each, "") for each in _LIBRARY_FOLDERS))
"""The files whose frames are not the user's."""


class CommandParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Error(f"{message}; see --help")


class Diagnostic(NamedTuple):
    severity: str
    message: str
    line: int | None = None
    """Of the IR text, where that is known."""
    shown: str = ""


def exit_status(command: str, run: Callable[[Sequence[str]], int], argv: Sequence[str] | None) -> int:
    """What `run` returns for the arguments, or 1 after any error, or 130 after an interrupt."""
    argv = sys.argv[1:] if argv is None else argv
    try:
        return run(argv)
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        shown = traceback.format_exc() if "--traceback" in argv else diagnose(error, command=command).shown
        print(shown, file=sys.stderr)
    return 1


@contextlib.contextmanager
def warnings_shown(command: str) -> Iterator[None]:
    """Inside, a warning is one line on standard error, under the command's name."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(diagnose(message, command=command).shown, file=sys.stderr)
        yield


def diagnose(problem: BaseException, source: Source | None = None, command: str = "apir-opt") -> Diagnostic:
    if isinstance(problem, ParseError):
        return Diagnostic("error", problem.problem, problem.line, str(problem))
    severity, message = "warning" if isinstance(problem, Warning) else "error", _message(problem)
    # An op written without a location is known by its line in the text.
    found = source and re.search(rf"(?<![\w.]){re.escape(os.path.basename(source.filename))}:([0-9]+)", message)
    if source and found and (lines := source.text.split("\n")[: int(found[1])]) and len(lines) == int(found[1]):
        offset = len("\n".join(lines)) - len(lines[-1].lstrip())
        shown = str(source.error(offset, message)).replace(": error: ", f": {severity}: ", 1)
        return Diagnostic(severity, message, len(lines), shown)
    return Diagnostic(severity, message, None, f"{source.filename if source else command}: {severity}: {message}")


def _message(problem: BaseException) -> str:
    if isinstance(problem, Error | Warning):
        return str(problem)
    if isinstance(problem, SyntaxError):
        return f"{problem.filename}:{problem.lineno}:{problem.offset}: {problem.msg}"
    frames = [
        frame for frame in traceback.extract_tb(problem.__traceback__) if not frame.filename.startswith(_LIBRARIES)
    ]
    if isinstance(problem, OSError) and problem.filename and not frames:
        return f"cannot open {problem.filename}: {problem.strerror}"
    where = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
    return f"{where}{type(problem).__name__}: {problem} (--traceback shows more)"


def unmet_expectations(source: Source, diagnostics: list[Diagnostic]) -> list[Diagnostic]:
    """An error for each `// expected-error {{text}}` that nothing matches, and each diagnostic that none expects."""
    lines, left, unmet = source.text.split("\n"), list(diagnostics), []
    for comment in _EXPECTATION.finditer(source.text):
        line, (severity, is_regex) = source.text.count("\n", 0, comment.start()) + 1, comment.groups()
        if not (found := _EXPECTED.match(source.text[comment.end() :].partition("\n")[0])):
            raise source.error(comment.start(), f"write it like: expected-{severity} @+1 {{{{part of the message}}}}")
        parts = re.split(r"\{\{(.*?)\}\}", found[2]) if is_regex else [found[2]]
        try:
            wanted = re.compile("".join(f"(?:{part})" if i % 2 else re.escape(part) for i, part in enumerate(parts)))
        except re.error as error:
            raise source.error(comment.start(), f"bad regular expression: {error}") from None
        places = (None, _target_line(lines, line, found[1]))
        matching = [
            each for each in left if each.severity == severity and each.line in places and wanted.search(each.message)
        ]
        if matching:
            left.remove(matching[0])
        else:
            unmet.append(diagnose(source.error(comment.start(), f"expected {severity} {found[2]!r} was not produced")))
    marked = [
        each._replace(shown=each.shown.replace(f"{each.severity}: ", f"error: unexpected {each.severity}: ", 1))
        for each in left
    ]
    return [each._replace(severity="error") for each in marked] + unmet


def _target_line(lines: list[str], line: int, where: str | None) -> int:
    if where not in ("above", "below"):
        return line + int(where or 0)
    step = 1 if where == "below" else -1
    line += step
    while 1 <= line <= len(lines) and _EXPECTATION.match(lines[line - 1].lstrip()):
        line += step
    return line
