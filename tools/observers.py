"""Printing the IR between passes, and timing them."""

from __future__ import annotations

import argparse
import re
import sys
import time
from collections import defaultdict
from pathlib import Path

from apir.ir.module import Module
from apir.ir.pipeline import Observer, Pass


class IRPrinter(Observer):
    """The `--print-ir-*` flags."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._count, self._text_before = options, 0, ""
        names_passes = options.print_ir_after or options.print_ir_before or options.print_ir_before_all
        self._after_all = options.print_ir_after_all or (
            (options.print_ir_after_change and not options.print_ir_after)
            or (options.print_ir_tree_dir and not names_passes)
        )

    def before(self, a_pass: Pass, module: Module) -> None:
        self._count += 1
        if self._options.print_ir_after_change:
            self._text_before = _functions(module)
        if self._options.print_ir_before_all or a_pass.name in self._options.print_ir_before:
            self._print("Before", a_pass, module)

    def after(self, a_pass: Pass, module: Module) -> None:
        is_wanted = self._after_all or a_pass.name in self._options.print_ir_after
        if is_wanted and not (self._options.print_ir_after_change and _functions(module) == self._text_before):
            self._print("After", a_pass, module)

    def _print(self, when: str, a_pass: Pass, module: Module) -> None:
        text = f"// -----// IR Dump {when} {a_pass.name} //----- //\n{module}"
        if self._options.print_ir_tree_dir:
            folder, name = Path(self._options.print_ir_tree_dir), re.sub(r"[^\w.-]", "_", a_pass.name)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{self._count:02}_{when.lower()}_{name}.apir").write_text(text, "utf-8")
        else:
            print(text, file=sys.stderr)


def _functions(module: Module) -> str:
    """The text without the guarantees, which grow even when a pass finds nothing to do."""
    return re.sub(r"(?m)^guarantees .*\n", "", str(module))


class Timer(Observer):
    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._created = self._started = time.perf_counter()

    def before(self, a_pass: Pass, module: Module) -> None:
        self._started = time.perf_counter()

    def after(self, a_pass: Pass, module: Module) -> None:
        self._seconds[a_pass.name] += time.perf_counter() - self._started

    def report(self) -> str:
        total = time.perf_counter() - self._created
        rest = total - sum(self._seconds.values())
        rows = [*self._seconds.items(), ("Rest (reading, checking, printing)", rest), ("Total", total)]
        lines = [f"  {seconds:8.4f} s ({seconds / total:6.1%})  {name}" for name, seconds in rows]
        return "\n".join(["===--- Execution time report ---===", *lines])
