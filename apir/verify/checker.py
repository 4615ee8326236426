"""`check=True`: run the IR after every pass, and name the first pass that changes a result."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch

from apir.analysis.dependence import results_with
from apir.dialect.aten import OWN_NAMESPACES, AtenOp
from apir.errors import CheckError, Error, warn
from apir.ir.graph import Op
from apir.ir.module import Module, Role
from apir.ir.pipeline import Observer, Pass
from apir.runtime.borrowing import borrowed
from apir.verify.blame import computed_by, describe, edits, first_difference
from apir.verify.comparison import Comparison
from apir.verify.example_inputs import complete_inputs
from apir.verify.interpreter import evaluate
from apir.verify.widening import Copy, Precisions, wide


class _Run(NamedTuple):
    copy: Copy
    results: tuple[torch.Tensor, ...]


class Checker(Observer):
    """Compares, in float64, the results after each pass with those just before it.

    `inputs` holds a whole tensor for each argument of the entry function; the random and tangent ones may be left out.
    With `is_a_call`, inputs that fail the model's own checks of values are left to the model to deal with.
    """

    def __init__(self, inputs: Sequence[torch.Tensor], seed: int = 0, is_a_call: bool = False) -> None:
        self._given, self._seed, self._is_a_call = list(inputs), seed, is_a_call
        self._is_skipped = False
        self._module: Module | None = None
        self._last: _Run

    def before(self, a_pass: Pass, module: Module) -> None:
        if module is not self._module:
            self._start(module)
        if self._is_skipped:
            return
        self._precisions = Precisions(module)
        self._interface = _interface(module)
        if len(module.functions) == 1:
            self._producers = [op and describe(op) for op in map(computed_by, module.entry.results)]

    def after(self, a_pass: Pass, module: Module) -> None:
        if self._is_skipped:
            return
        for before, after in zip([*self._interface, "nothing"], [*_interface(module), "nothing"]):
            if before != after:
                raise CheckError(f"the pass {a_pass.name} changed the function's signature: {before} became {after}")
        rounded = self._precisions.new_narrowings(module)
        try:
            run = self._run(module, rounded)
        except Exception as error:
            raise CheckError(f"after the pass {a_pass.name} the module no longer runs: {error}") from error
        rounding = max(self._last.copy.rounding, run.copy.rounding)
        comparison = Comparison([*self._inputs, *self._last.results], a_pass.tolerance, rounding)
        differences = enumerate(map(comparison.difference, self._last.results, run.results))
        if wrong := {index: difference for index, difference in differences if difference}:
            raise CheckError(self._report(a_pass, run, wrong, comparison))
        self._last = self._run(module) if rounded else run

    def _start(self, module: Module) -> None:
        self._inputs = complete_inputs(module, self._given, self._seed)
        self._producers = [None] * len(module.entry.results)
        self._convert = wide
        try:
            self._last = self._run(module)
        except Exception as in_float64:
            self._convert = lambda dtype: dtype
            try:
                self._last = self._run(module)
            except Exception as error:
                if self._is_a_call and module.entry.attrs.get("may_raise"):
                    return self._skip(module, str(error))
                raise Error(f"cannot check the passes: the module does not run on these inputs: {error}") from error
            warn(f"checking in the model's own precision, which hides small faults: {in_float64}")
        if self._is_a_call and any(self._last.results[index] for index in results_with(module.entry, Role.CHECK)):
            return self._skip(module, "they fail a check of values")
        if any(result.numel() and result.isnan().all() for result in self._last.results):
            warn("a result is all NaN on these inputs, so the check cannot see it change")
        self._module = module

    def _skip(self, module: Module, cause: str) -> None:
        self._module, self._is_skipped = module, True
        warn(f"the passes go unchecked, because the model's program does not run on these inputs: {cause}")

    def _converted_inputs(self) -> list[torch.Tensor]:
        return [tensor.to(self._convert(tensor.dtype), copy=True) for tensor in self._inputs]

    def _run(self, module: Module, rounded: Collection[Op] = ()) -> _Run:
        copy = Copy(module, self._convert, rounded)
        device = next((tensor.device for tensor in self._inputs if not tensor.is_cpu), None)
        # A custom op may draw from the default generators: it gets the same numbers each time, and uses none up.
        with borrowed(device) if _has_custom_op(module) else nullcontext():
            return _Run(copy, evaluate(copy.module, self._converted_inputs()))

    def _report(self, a_pass: Pass, run: _Run, wrong: dict[int, str], comparison: Comparison) -> str:
        index, before, after = min(wrong), self._last.copy, run.copy
        lines = [f"the pass {a_pass.name} changed {len(wrong)} of {len(run.results)} results."]
        if len(before.module.functions) == len(after.module.functions) == 1:
            op = first_difference(before, after, self._converted_inputs(), wrong, comparison)
            lines += [f"Values first differ at {describe(op)}."] if op else []
        lines += [f"The pass {edit}." for edit in edits(before, after)]
        producer = f", from {self._producers[index]}" if self._producers[index] else ""
        lines.append(f"Result {index} ({_meaning(after.module, index)}{producer}): {wrong[index]}.")
        if a_pass.tolerance:
            lines.append(f"That is more than the pass's tolerance of {a_pass.tolerance}.")
        else:
            lines.append("A pass that changes results on purpose declares a `tolerance`.")
        return "\n  ".join(lines)


def _has_custom_op(module: Module) -> bool:
    definitions = {op.definition for function in module.functions for op in function.walk_all()}
    return any(isinstance(each, AtenOp) and each.op.namespace not in OWN_NAMESPACES for each in definitions)


def _interface(module: Module) -> list[str]:
    sides = {"argument": module.entry.args, "result": module.entry.results}
    return [f"{side} {index} of {value.type.replicated}" for side in sides for index, value in enumerate(sides[side])]


def _meaning(module: Module, index: int) -> str:
    attrs = module.entry.result_attrs[index]
    role = attrs.get("role", Role.OUTPUT)
    return f"{role} of {module.entry.args[attrs['of']].name}" if "of" in attrs else role
