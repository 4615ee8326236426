"""apir-opt: run passes on IR text or on a captured model, with the flags of mlir-opt."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from apir.codegen.python import python_source
from apir.errors import Error
from apir.ir.mesh import Mesh
from apir.ir.module import Module
from apir.ir.parser import parse
from apir.ir.pipeline import Observer, Pass, Pipeline
from apir.ir.syntax import Source
from apir.ir.verifier import verify
from apir.passes.default import default_passes
from apir.passes.lowering.lower_to_ranks import LowerToRanks
from apir.passes.pipeline_text import pass_called, read_pipeline, write_pipeline
from apir.passes.registry import known_passes
from apir.verify.checker import Checker
from apir.verify.example_inputs import example_inputs

from . import loading
from .diagnostics import diagnose, exit_status, unmet_expectations
from .listings import explain_rule, list_passes
from .observers import IRPrinter, Timer
from .options import DEFAULT_PIPELINE, early_options, read_options

MAX_RANKS_AT_ONCE = 1024
_SEPARATOR = re.compile(r"(?m)^[ \t]*// -----[ \t]*$")


def main(argv: Sequence[str] | None = None) -> int:
    return exit_status("apir-opt", _run, argv)


def _run(argv: Sequence[str]) -> int:
    # Standard output is for the result alone, whatever a model or a pass prints.
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(diagnose(message).shown)
        known = known_passes(map(loading.import_file, early_options(argv).load))
    options = read_options(argv, known)
    if options.list_passes or options.explain_rule is not None:
        text, succeeded = list_passes(known) if options.list_passes else explain_rule(options.explain_rule), True
    else:
        with contextlib.redirect_stdout(sys.stderr):
            text, succeeded = _Tool(options, known).run()
    if succeeded or options.output == "-":
        loading.write_text(options.output, text)
    return 0 if succeeded else 1


class _Tool:
    def __init__(self, options: argparse.Namespace, known: Mapping[str, type[Pass]]) -> None:
        self.options, self.known, self.printer, self.timer = options, known, IRPrinter(options), Timer()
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
        whole, line = loading.read_text(self.options.input), 0
        parts = _SEPARATOR.split(whole.text) if self.options.split_input_file else [whole.text]
        for part in parts:
            # The blank lines keep line numbers those of the file.
            source = Source("\n" * line + part, whole.filename)
            line += part.count("\n")
            if len(parts) == 1 or "expected-" in part or re.sub(r"//.*", "", part).strip():
                yield source, partial(parse, source.text, source.filename, self.mesh)

    def _passes(self, guarantees: Sequence[str] = ()) -> list[Pass]:
        passes: list[Pass] = []
        for text in self.options.pass_pipeline or [DEFAULT_PIPELINE] * self.wants_one_rank:
            if text is DEFAULT_PIPELINE:
                met = {*guarantees, *(fact for each in passes for fact in each.guarantees)}
                defaults = list(default_passes())
                done = [index for index, each in enumerate(defaults) if met.intersection(each.guarantees)]
                passes += defaults[max(done, default=-1) + 1 :]
            else:
                passes += read_pipeline(text, self.known)
        return passes

    def _process(self, module: Module) -> str:
        passes, rank = self._passes(module.guarantees), self.options.rank or 0
        if not 0 <= rank < module.mesh.size:
            raise Error(f"there is no rank {rank} in {module.mesh!r}; the last is {module.mesh.size - 1}")
        lowers_all = not self.wants_one_rank and any(isinstance(p, LowerToRanks) and not p.ranks for p in passes)
        if (lowers_all or self.options.check) and module.mesh.size > MAX_RANKS_AT_ONCE:
            raise Error(
                f"at most {MAX_RANKS_AT_ONCE} ranks are lowered or checked at once; use --rank, without --check"
            )
        observers: list[Observer] = [self.printer, self.timer]
        if self.options.check:
            if self.options.inputs:
                module.bound |= loading.read_inputs(self.options.inputs, module)
            observers.insert(0, Checker(example_inputs(module, self.options.seed)))
        elif self.wants_one_rank:
            passes = [dataclasses.replace(p, ranks=(rank,)) if isinstance(p, LowerToRanks) else p for p in passes]
        Pipeline(passes).run(module, observers, self.options.verify_each)
        if not self.options.verify_each:
            verify(module)
        if self.wants_one_rank:
            if all(function.attrs.get("rank") != rank for function in module.functions):
                raise Error(f"there is no program for rank {rank}: add --{LowerToRanks.name} or --default-pipeline")
            module.functions = [function for function in module.functions if function.attrs.get("rank", rank) == rank]
            module.options["ranks"] = (rank,)
        return python_source(module, rank) if self.options.emit == "python" else str(module)


if __name__ == "__main__":
    sys.exit(main())
