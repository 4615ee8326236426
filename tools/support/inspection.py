"""What apir-opt shows beside its result: the passes, an op's rule, the IR between passes, and their times."""

from __future__ import annotations

import argparse
import inspect
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from apir.dialect.aten import AtenOp
from apir.dialect.decompose import DECOMPOSITIONS
from apir.dialect.rule import Rule
from apir.dialect.signature import Spec
from apir.dialect.torch_internals import library_decomposition, schema_of
from apir.ir.definition import OpDef, lookup
from apir.ir.module import Module
from apir.ir.pass_manager import Observer, Pass, PassGroup, Pipeline, walk_passes
from apir.ir.traits import Trait
from apir.passes.pipeline_text import options_of, write_value
from apir.passes.registry import KnownPasses


def list_passes(builtin: Pipeline, known: KnownPasses) -> str:
    """The built-in passes in their order, with each group's members below it, and then the user's."""
    listed = {type(each) for each in walk_passes(builtin)}
    others = [kind for kind in known.values() if isinstance(kind, type) and kind not in listed]
    rows = [row for each in (*builtin, *others) for row in _pass_rows(each, "")]
    width = max(len(flag) for flag, summary in rows if summary) + 2
    return "".join(f"{flag:{width}}{summary}".rstrip() + "\n" for flag, summary in rows)


def _pass_rows(a_pass: Pass | type[Pass], indent: str) -> Iterator[tuple[str, str]]:
    if isinstance(a_pass, PassGroup):
        summary, options, members = a_pass.description, a_pass.options, a_pass.members
    else:
        kind = a_pass if isinstance(a_pass, type) else type(a_pass)
        summary, options, members = _summary(kind), options_of(kind), ()
    yield f"{indent}--{a_pass.name}", summary
    for option, default in options.items():
        yield f"{indent}    {option}" + (" (required)" if default is ... else f"={write_value(default)}"), ""
    for member in members:
        yield from _pass_rows(member, f"{indent}  ")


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
    traits = f"traits: {', '.join(each for each in Trait if each in definition.traits) or 'none'}"
    if not isinstance(definition, AtenOp):
        summary = (type(definition).__doc__ or "").partition("\n")[0]
        origin = f"an op of apir's own, defined at {_place(type(definition))}. {summary}".rstrip()
        return f"{definition}\n  {origin}\n  {traits}\n"
    own, rule = DECOMPOSITIONS.get(definition.op), definition.rule
    lines = [f"decomposed by {_function(own)}, unless that declines"] if own else []
    if schema_of(definition.op).is_mutable:
        lines = ["no rule: it writes to an operand, and capture replaces it with the op that does not"]
    elif rule:
        lines += _rule_lines(rule)
    elif not own and library_decomposition(definition.op):
        lines.append("no rule: PyTorch's decomposition serves if it ends in ops that have rules")
        lines.append("otherwise it runs replicated, with a warning; add a rule with apir.rule")
    elif not own:
        lines.append("no rule: it runs replicated, with a warning; add one with apir.rule")
    return "\n  ".join([f"{definition}: {schema_of(definition.op)}", *lines, traits]) + "\n"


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
    """The `--print-ir-*` flags. A group is printed like a pass, around its members."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._numbers = [0]
        """The position in the pipeline, and in each group that is running."""
        self._texts_before: list[str] = []
        names_passes = options.print_ir_after or options.print_ir_before or options.print_ir_before_all
        self._after_all = options.print_ir_after_all or (
            (options.print_ir_after_change and not options.print_ir_after)
            or (options.print_ir_tree_dir and not names_passes)
        )

    def reset(self) -> None:
        """For the next input, after a run that may have failed in the middle of a group."""
        del self._numbers[1:], self._texts_before[:]

    def before(self, a_pass: Pass, module: Module) -> None:
        self._numbers[-1] += 1
        self._texts_before.append(_functions(module) if self._options.print_ir_after_change else "")
        if self._options.print_ir_before_all or a_pass.name in self._options.print_ir_before:
            self._print("Before", a_pass, module)

    def after(self, a_pass: Pass, module: Module) -> None:
        is_wanted = self._after_all or a_pass.name in self._options.print_ir_after
        text_before = self._texts_before.pop()
        if is_wanted and not (self._options.print_ir_after_change and _functions(module) == text_before):
            self._print("After", a_pass, module)

    def before_group(self, group: PassGroup, module: Module) -> None:
        self.before(group, module)
        self._numbers.append(0)

    def after_group(self, group: PassGroup, module: Module) -> None:
        self._numbers.pop()
        self.after(group, module)

    def _print(self, when: str, a_pass: Pass, module: Module) -> None:
        text = f"// -----// IR Dump {when} {a_pass.name} //----- //\n{module}"
        if self._options.print_ir_tree_dir:
            folder, name = Path(self._options.print_ir_tree_dir), re.sub(r"[^\w.-]", "_", a_pass.name)
            folder.mkdir(parents=True, exist_ok=True)
            number = ".".join(f"{each:02}" for each in self._numbers)
            (folder / f"{number}_{when.lower()}_{name}.apir").write_text(text, "utf-8")
        else:
            print(text, file=sys.stderr)


def _functions(module: Module) -> str:
    """The text without the guarantees, which grow even when a pass finds nothing to do."""
    return re.sub(r"(?m)^guarantees .*\n", "", str(module))


class PassTimer(Observer):
    """`--timing`. A group's time is the sum of its members'."""

    def __init__(self) -> None:
        self._seconds: dict[tuple[str, ...], float] = defaultdict(float)
        """By the names of a pass's groups, and its own."""
        self._groups: list[str] = []
        self._created = self._started = time.perf_counter()

    def reset(self) -> None:
        self._groups.clear()

    def before(self, a_pass: Pass, module: Module) -> None:
        self._started = time.perf_counter()

    def after(self, a_pass: Pass, module: Module) -> None:
        seconds, path = time.perf_counter() - self._started, (*self._groups, a_pass.name)
        for depth in range(1, len(path) + 1):
            self._seconds[path[:depth]] += seconds

    def before_group(self, group: PassGroup, module: Module) -> None:
        self._groups.append(group.name)

    def after_group(self, group: PassGroup, module: Module) -> None:
        self._groups.pop()

    def report(self) -> str:
        total = time.perf_counter() - self._created
        rest = total - sum(seconds for path, seconds in self._seconds.items() if len(path) == 1)
        rows = [*self._rows(()), ("Rest (reading, checking, printing)", rest), ("Total", total)]
        lines = [f"  {seconds:8.4f} s ({seconds / total:6.1%})  {name}" for name, seconds in rows]
        return "\n".join(["===--- Execution time report ---===", *lines])

    def _rows(self, group: tuple[str, ...]) -> Iterator[tuple[str, float]]:
        for path, seconds in self._seconds.items():
            if path[:-1] == group:
                yield "  " * len(group) + path[-1], seconds
                yield from self._rows(path)
