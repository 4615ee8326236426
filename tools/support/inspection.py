"""What apir-opt shows beside its result: the passes, an op's rule, the IR between passes, and their times."""

from __future__ import annotations

import argparse
import inspect
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from apir.dialect.aten import AtenOp
from apir.dialect.decompose import DECOMPOSITIONS
from apir.dialect.rule import Rule
from apir.dialect.signature import Spec
from apir.dialect.torch_internals import library_decomposition, schema_of
from apir.ir.definition import OpDef, lookup
from apir.ir.module import Module
from apir.ir.pipeline import Observer, Pass
from apir.passes.pipeline_text import options_of, write_value


def list_passes(known: Mapping[str, type[Pass]]) -> str:
    width, lines = max(map(len, known)) + 4, []
    for name, kind in known.items():
        lines.append(f"--{name}".ljust(width) + _summary(kind))
        for option, default in options_of(kind).items():
            lines.append(f"    {option}" + (" (required)" if default is ... else f"={write_value(default)}"))
    return "".join(f"{line.rstrip()}\n" for line in lines)


def _summary(kind: type[Pass]) -> str:
    own = kind.__doc__ or ""
    # A dataclass without a docstring is given its signature as one.
    text = own if own and not own.startswith(f"{kind.__name__}(") else sys.modules[kind.__module__].__doc__ or ""
    return text.strip().partition("\n")[0]


def explain_rule(name: str) -> str:
    name = name.removeprefix("torch.ops.").replace("::", ".")
    found = lookup(name if "." in name else f"aten.{name}")
    pure = [each for each in found if not (isinstance(each, AtenOp) and schema_of(each.op).is_mutable)]
    return "\n".join(_explain(each) for each in pure or found)


def _explain(definition: OpDef) -> str:
    if not isinstance(definition, AtenOp):
        summary = (type(definition).__doc__ or "").partition("\n")[0]
        return f"{definition}\n  an op of apir's own, defined at {_place(type(definition))}. {summary}".rstrip() + "\n"
    own, rule = DECOMPOSITIONS.get(definition.op), definition.rule
    lines = [f"decomposed by {_function(own)}, unless that declines"] if own else []
    if schema_of(definition.op).is_mutable:
        lines = ["no rule: it writes to an operand, and capture replaces it with the op that does not"]
    elif rule:
        lines += _rule_lines(rule)
    elif not own:
        if library_decomposition(definition.op):
            lines.append("no rule: PyTorch's decomposition serves if it ends in ops that have rules")
            lines.append("otherwise it runs replicated, with a warning; add a rule with apir.rule")
        else:
            lines.append("no rule: it runs replicated, with a warning; add one with apir.rule")
    return "\n  ".join([f"{definition}: {schema_of(definition.op)}", *lines]) + "\n"


def _rule_lines(rule: Rule) -> list[str]:
    spec = rule.spec.text if isinstance(rule.spec, Spec) else rule.spec
    lines = [f"rule: {spec if isinstance(spec, str) else f'for each call, by {_function(spec)}'}"]
    lines.append(f"linear: {', '.join(rule.linear) or 'in nothing'}")
    if rule.reduction != "sum":
        lines.append(f"reduction: {rule.reduction}")
    return lines + [f"when_split {label}: {_function(expansion)}" for label, expansion in rule.when_split.items()]


def _function(function: Callable[..., Any]) -> str:
    function = getattr(function, "func", function)
    named = function if inspect.isfunction(function) else type(function)
    return f"{named.__qualname__.partition('.<locals>')[0]} at {_place(named)}"


def _place(source: Any) -> str:
    try:
        return f"{inspect.getsourcefile(source)}:{inspect.getsourcelines(source)[1]}"
    except (OSError, TypeError):
        return "an unknown line"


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


class PassTimer(Observer):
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
