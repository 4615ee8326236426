"""apir-opt: run passes on IR text or on a captured model, with the flags of mlir-opt."""

from __future__ import annotations

import argparse
import contextlib
import difflib
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

from apir.codegen.python import python_source
from apir.errors import Error
from apir.ir.mesh import Mesh
from apir.ir.module import Module
from apir.ir.parser import parse
from apir.ir.pass_manager import Observer, Pass, PassGroup, Pipeline, flatten
from apir.ir.syntax import Source
from apir.ir.verifier import verify
from apir.passes.lowering.lower_to_ranks import LowerToRanks
from apir.passes.pipeline_text import pass_called, read_pipeline, write_pipeline
from apir.passes.registry import (
    KnownPasses,
    builtin_passes,
    default_passes,
    known_passes,
    missing_late_passes,
    split_late,
)
from apir.verify.checker import Checker
from apir.verify.example_inputs import example_inputs

from .support import loading
from .support.diagnostics import CommandParser, diagnose, exit_status, unmet_expectations, warnings_shown
from .support.inspection import IRPrinter, PassTimer, explain_rule, list_passes

MAX_RANKS_AT_ONCE = 1024
_SEPARATOR = re.compile(r"(?m)^[ \t]*// -----[ \t]*$")
DEFAULT_PIPELINE = None
"""Stands for the default pipeline among the texts of `pass_pipeline`."""


def main(argv: Sequence[str] | None = None) -> int:
    return exit_status("apir-opt", _run, argv)


def _run(argv: Sequence[str]) -> int:
    # Standard output is for the result alone, whatever a model or a pass prints.
    with contextlib.redirect_stdout(sys.stderr), warnings_shown("apir-opt"):
        known = known_passes(map(loading.import_file, _early_options(argv).load))
    options = _read_options(argv, known)
    if options.list_passes:
        text, succeeded = list_passes(builtin_passes(), known), True
    elif options.explain_rule is not None:
        text, succeeded = explain_rule(options.explain_rule), True
    else:
        with contextlib.redirect_stdout(sys.stderr):
            text, succeeded = _Opt(options, known).run()
    if succeeded or options.output == "-":
        loading.write_text(options.output, text)
    return 0 if succeeded else 1


class _Opt:
    def __init__(self, options: argparse.Namespace, known: KnownPasses) -> None:
        self.options, self.known, self.printer, self.timer = options, known, IRPrinter(options), PassTimer()
        self.mesh = None if options.mesh is None else Mesh.parse(options.mesh)
        self.wants_one_rank = options.rank is not None or options.emit == "python"
        for name in (*options.print_ir_before, *options.print_ir_after):
            pass_called(name, known)
        # Mistakes in the pipeline are reported before any input is read.
        passes = self._passes()
        if options.dump_pass_pipeline:
            print(f"Pass Manager with {len(passes)} passes:\n{write_pipeline(passes)}\n", file=sys.stderr)

    def run(self) -> tuple[str, bool]:
        outputs, succeeded = [], True
        for source, load in self._inputs():
            failures = []
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                try:
                    outputs.append(self._process(load()))
                except Exception as error:
                    failures.append(error)
                    if self.options.traceback:
                        traceback.print_exc()
            warned = [each.message for each in caught if isinstance(each.message, UserWarning)]
            diagnostics = list(dict.fromkeys(diagnose(each, source) for each in (*warned, *failures)))
            if self.options.verify_diagnostics and source:
                diagnostics = unmet_expectations(source, diagnostics)
            for each in diagnostics:
                print(each.shown, file=sys.stderr)
            succeeded &= all(each.severity != "error" for each in diagnostics)
        if self.options.timing:
            print(self.timer.report(), file=sys.stderr)
        return ("# -----\n" if self.options.emit == "python" else "// -----\n").join(outputs), succeeded

    def _inputs(self) -> Iterator[tuple[Source | None, Callable[[], Module]]]:
        if loading.is_python(self.options.input):
            if self.mesh is None:
                raise Error(f"capturing {self.options.input} needs a mesh, such as --mesh dp=2,tp=2")
            yield None, partial(loading.capture_function, self.options.input, self.mesh, self.options.seed)
            return
        file, line = loading.read_text(self.options.input), 0
        parts = _SEPARATOR.split(file.text) if self.options.split_input_file else [file.text]
        for part in parts:
            # The blank lines keep line numbers those of the file.
            source = Source("\n" * line + part, file.filename)
            line += part.count("\n")
            if len(parts) == 1 or "expected-" in part or re.sub(r"//.*", "", part).strip():
                yield source, partial(parse, source.text, source.filename, self.mesh)

    def _passes(self, guarantees: Sequence[str] = ()) -> list[Pass]:
        """The late passes go last, so that `--default-pipeline --fuse` fuses before them, as `apir.compile` does."""
        texts = self.options.pass_pipeline or [DEFAULT_PIPELINE] * self.wants_one_rank
        passes: list[Pass] = []
        for position, text in enumerate(texts, 1):
            if text is DEFAULT_PIPELINE:
                defaults = default_passes() if position == len(texts) else split_late(default_passes())[0]
                met = {*guarantees, *(fact for each in passes for fact in each.guarantees)}
                passes += _remaining(list(defaults), met)
            else:
                passes += read_pipeline(text, self.known)
        if texts[-1:] != [DEFAULT_PIPELINE] and (DEFAULT_PIPELINE in texts or self.options.emit == "python"):
            passes += missing_late_passes(passes, guarantees)
        return passes

    def _process(self, module: Module) -> str:
        pipeline, rank = Pipeline(self._passes(module.guarantees)), self.options.rank or 0
        if not 0 <= rank < module.mesh.size:
            raise Error(f"there is no rank {rank} in {module.mesh!r}; the last is {module.mesh.size - 1}")
        lowerings = [each for each in flatten(pipeline) if isinstance(each, LowerToRanks)]
        lowers_all = not self.wants_one_rank and any(not each.ranks for each in lowerings)
        if (lowers_all or self.options.check) and module.mesh.size > MAX_RANKS_AT_ONCE:
            raise Error(
                f"at most {MAX_RANKS_AT_ONCE} ranks are lowered or checked at once; use --rank, without --check"
            )
        observers: list[Observer] = [self.printer, self.timer]
        if self.options.check:
            if self.options.inputs:
                module.bound |= loading.read_inputs(self.options.inputs, module)
            observers.insert(0, Checker(example_inputs(module, self.options.seed)))
        elif self.wants_one_rank and lowerings:
            pipeline = pipeline.with_options(LowerToRanks.name, ranks=(rank,))
        self.printer.reset()
        self.timer.reset()
        pipeline.run(module, observers, self.options.verify_each)
        if not self.options.verify_each:
            verify(module)
        if self.wants_one_rank:
            if all(function.attrs.get("rank") != rank for function in module.functions):
                raise Error(f"there is no program for rank {rank}: add --{LowerToRanks.name} or --default-pipeline")
            module.functions = [function for function in module.functions if function.attrs.get("rank", rank) == rank]
            module.options["ranks"] = (rank,)
        return python_source(module, rank) if self.options.emit == "python" else str(module)


def _remaining(passes: Sequence[Pass], met: set[str]) -> list[Pass]:
    """Those after the last one whose guarantee is met, which may be in the middle of a group."""
    done = [index for index, each in enumerate(passes) if met.intersection(each.guarantees)]
    if not done:
        return list(passes)
    last, *rest = passes[done[-1] :]
    if isinstance(last, PassGroup) and not met.issuperset(last.guarantees):
        return [last.with_members(_remaining(last.members, met)), *rest]
    return rest


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _parser() -> CommandParser:
    parser = CommandParser(
        prog="apir-opt",
        description="Run passes on apir's IR, and print the result.",
        epilog="Passes and groups are flags too, as in --canonicalize or --plan-axes=microbatches=4, run in order.",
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
    example = "canonicalize,plan-axes{microbatches=4}"
    add("-p", "--pass-pipeline", action="append", default=[], metavar="TEXT", help=f"as in {example}")
    remaining = "the built-in passes that the input has not been through"
    add("--default-pipeline", action="append_const", dest="pass_pipeline", const=DEFAULT_PIPELINE, help=remaining)
    add("--load", action="append", default=[], metavar="FILE.py", help="run this file for its passes and rules")
    add("--list-passes", action="store_true", help="list the passes, groups and their options, and stop")
    add("--dump-pass-pipeline", action="store_true", help="print the pipeline to standard error")
    add("--explain-rule", metavar="OP", help="show the sharding rule and traits of an op such as aten.mm")

    add = parser.add_argument_group("printing between passes, to standard error").add_argument
    for when in ("before", "after"):
        add(f"--print-ir-{when}", action="extend", type=_names, default=[], metavar="PASS,...")
        add(f"--print-ir-{when}-all", action="store_true")
    add("--print-ir-after-change", action="store_true", help="after a pass, print only if it changed the IR")
    add("--print-ir-tree-dir", metavar="DIR", help="print to numbered files in this folder")
    add("--timing", action="store_true", help="report the time of each pass")

    add = parser.add_argument_group("checking").add_argument
    each = "verify after each pass (default), or with =false only at the end"
    add("--verify-each", choices=("true", "false", "1", "0"), default="true", help=each)
    add("--verify-diagnostics", action="store_true", help="succeed if errors match the // expected-error comments")
    add("--check", action="store_true", help="run the IR after each pass, and fail if a result changes")
    add("--inputs", metavar="FILE", help="for --check: a list or dict of tensors, saved by torch.save")
    add("--seed", type=int, default=0, metavar="N", help="for drawn inputs and a model's weights (default 0)")
    add("--traceback", action="store_true", help="show Python's traceback of an error")
    return parser


def _early_options(argv: Sequence[str]) -> argparse.Namespace:
    """`--load`, which is needed before the flags of the passes are known."""
    parser = CommandParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--load", action="append", default=[])
    return parser.parse_known_args(argv)[0]


def _read_options(argv: Sequence[str], pass_names: Collection[str]) -> argparse.Namespace:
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


if __name__ == "__main__":
    sys.exit(main())
