"""The command line of apir-opt."""

from __future__ import annotations

import argparse
import difflib
from collections.abc import Collection, Sequence
from typing import NoReturn

from apir.errors import Error

DEFAULT_PIPELINE = None
"""Stands for the default pipeline among the texts of `pass_pipeline`."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Error(f"{message}; see --help")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _parser() -> Parser:
    parser = Parser(
        prog="apir-opt",
        description="Run passes on apir's IR, and print the result.",
        epilog="Each pass is also a flag, as in --canonicalize or --plan-axes=microbatches=4. They run in order.",
        allow_abbrev=False,
    )
    add = parser.add_argument_group("input and output").add_argument
    add("input", nargs="?", default="-", help="IR text, - for standard input, or file.py:function")
    add("-o", dest="output", default="-", metavar="FILE", help="write here, and only on success")
    add("--mesh", metavar="dp=2,tp=2", help="for file.py:function, or for text without a mesh line")
    add("--rank", type=int, metavar="N", help="keep only this rank's program")
    add("--emit", choices=("ir", "python"), default="ir", help="python: one rank's generated code")
    add("--split-input-file", action="store_true", help="treat each part between lines of '// -----' on its own")

    add = parser.add_argument_group("passes").add_argument
    add(
        "-p",
        "--pass-pipeline",
        action="append",
        default=[],
        metavar="TEXT",
        help="as in canonicalize,plan-axes{microbatches=4}",
    )
    add(
        "--default-pipeline",
        action="append_const",
        dest="pass_pipeline",
        const=DEFAULT_PIPELINE,
        help="the built-in passes that the input has not been through",
    )
    add("--load", action="append", default=[], metavar="FILE.py", help="run this file for its passes and rules")
    add("--list-passes", action="store_true", help="list the passes and their options, and stop")
    add("--dump-pass-pipeline", action="store_true", help="print the pipeline to standard error")
    add("--explain-rule", metavar="OP", help="say how an op such as aten.mm is split, and stop")

    add = parser.add_argument_group("printing between passes, to standard error").add_argument
    for when in ("before", "after"):
        add(f"--print-ir-{when}", action="extend", type=_names, default=[], metavar="PASS,...")
        add(f"--print-ir-{when}-all", action="store_true")
    add("--print-ir-after-change", action="store_true", help="after a pass, print only if it changed the IR")
    add("--print-ir-tree-dir", metavar="DIR", help="print to numbered files in this folder")
    add("--timing", action="store_true", help="report the time of each pass")

    add = parser.add_argument_group("checking").add_argument
    add(
        "--verify-each",
        choices=("true", "false", "1", "0"),
        default="true",
        help="verify after each pass (default), or with =false only at the end",
    )
    add("--verify-diagnostics", action="store_true", help="succeed if errors match the // expected-error comments")
    add("--check", action="store_true", help="run the IR after each pass, and fail if a result changes")
    add("--inputs", metavar="FILE", help="for --check: a list or dict of tensors, saved by torch.save")
    add("--seed", type=int, default=0, metavar="N", help="for drawn inputs and a model's weights (default 0)")
    add("--traceback", action="store_true", help="show Python's traceback of an error")
    return parser


def early_options(argv: Sequence[str]) -> argparse.Namespace:
    """`--load`, which is needed before the flags of the passes are known."""
    parser = Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--load", action="append", default=[])
    return parser.parse_known_args(argv)[0]


def read_options(argv: Sequence[str], pass_names: Collection[str]) -> argparse.Namespace:
    parser = _parser()
    own = {word.strip("[],") for word in parser.format_usage().split()} | {"--pass-pipeline", "--help"}
    options, unknown = parser.parse_known_args([_spelled_out(word, own, pass_names) for word in argv])
    if unknown:
        flags = [*(f"--{name}" for name in pass_names), *(word for word in own if word.startswith("--"))]
        close = difflib.get_close_matches(unknown[0].partition("=")[0], flags, 1, 0.8)
        parser.error(f"unrecognized arguments: {' '.join(unknown)}" + (f" (did you mean {close[0]}?)" if close else ""))
    options.verify_each = options.verify_each in ("true", "1")
    if options.inputs and not options.check:
        parser.error("--inputs is for --check")
    if options.check and not (options.pass_pipeline or options.rank is not None or options.emit == "python"):
        parser.error("--check needs passes to check, such as --default-pipeline")
    if not 0 <= options.seed < 2**63:
        parser.error("--seed takes a number from 0 to 2**63 - 1")
    return options


def _spelled_out(word: str, own: Collection[str], pass_names: Collection[str]) -> str:
    """As mlir-opt does, take a pass as a flag, one dash for two, and the prefix `mlir-`."""
    name, equals, value = word.lstrip("-").removeprefix("mlir-").partition("=")
    if not word.startswith("-"):
        return word
    if f"--{name}" in own:
        return "--verify-each=true" if (name, equals) == ("verify-each", "") else f"--{name}{equals}{value}"
    return f"--pass-pipeline={name}{{{value}}}" if name in pass_names else word
