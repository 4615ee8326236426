"""`--list-passes` and `--explain-rule`."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from apir.dialect.aten import AtenOp
from apir.dialect.decompose import DECOMPOSITIONS
from apir.dialect.rule import Rule
from apir.dialect.signature import Spec
from apir.dialect.torch_internals import library_decomposition, schema_of
from apir.ir.definition import OpDef, lookup
from apir.ir.pipeline import Pass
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
