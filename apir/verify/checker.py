"""`check=True`: run the IR after every pass, and name the first pass that changes a result."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch

from apir.analysis.dependence import results_with
from apir.analysis.gradients import all_tangents, training_tangents
from apir.dialect.aten import AtenOp
from apir.dialect.base import without_layout
from apir.dialect.schema import OWN_NAMESPACES
from apir.errors import CheckError, Error, warn
from apir.ir import facts
from apir.ir.graph import Function, Op, Value
from apir.ir.interface import Role
from apir.ir.module import Module
from apir.ir.pass_manager import Observer, Pass, PassGroup, Pipeline, is_builtin
from apir.passes.lowering.late import specialized, with_functions
from apir.rng import fork_rng
from apir.verify.comparison import Comparison
from apir.verify.example_inputs import complete_inputs
from apir.verify.interpreter import absent_tangents, evaluate
from apir.verify.widening import Copy, Precisions, wide

_NAMED_AT_MOST = 3


class _Run(NamedTuple):
    fingerprint: list[object]
    copy: Copy
    results: tuple[torch.Tensor, ...]


class Checker(Observer):
    """Compares, in float64, the results after each pass with those just before it.

    `inputs` holds a full tensor for each argument of the entry function; the random and tangent ones may be left out.
    With `is_a_call`, inputs that fail the model's own checks of values are left to the model to deal with.
    """

    needs_valid_ir = True

    def __init__(self, inputs: Sequence[torch.Tensor], seed: int = 0, is_a_call: bool = False) -> None:
        self._given, self._seed, self._is_a_call = list(inputs), seed, is_a_call
        self._is_skipped = False
        self._module: Module | None = None
        self._depth = 0
        self._deferred: list[tuple[Pass, Module]] = []
        self._last: _Run
        self._inputs: list[torch.Tensor]

    def before_group(self, group: PassGroup, module: Module) -> None:
        self._depth += 1

    def after_group(self, group: PassGroup, module: Module) -> None:
        self._depth -= 1
        self._check_deferred()

    def before(self, a_pass: Pass, module: Module) -> None:
        if self._is_skipped or self._deferred:
            return
        # A copy of the last module carries on from it.
        if module is not self._module and not self._is_as_last_run(module):
            self._start(module)
        self._module = module
        self._note(module)

    def after(self, a_pass: Pass, module: Module) -> None:
        if self._is_skipped:
            return
        if self._depth and is_builtin(a_pass) and not a_pass.tolerance:
            self._deferred.append((a_pass, with_functions(module, module.functions[1:])))
        else:
            self._check_deferred()
            self._check(a_pass, module)

    def _check_deferred(self) -> None:
        """One run covers a group's built-in passes. Only if it fails does each get its own, to find the culprit."""
        deferred, self._deferred = self._deferred, []
        if not deferred:
            return
        start = self._last, self._inputs
        try:
            self._check(*deferred[-1])
        except CheckError:
            self._last, self._inputs = start
        else:
            return self._note(deferred[-1][1])
        for a_pass, module in deferred:
            self._check(a_pass, module)
            self._note(module)

    def _note(self, module: Module) -> None:
        """What the next pass is judged against, beside the last run."""
        self._precisions = Precisions(module)
        self._interface = _interface(module)
        if len(module.functions) == 1:
            self._producers = [op and _describe(op) for op in map(_computed_by, module.entry.results)]

    def _check(self, a_pass: Pass, module: Module) -> None:
        if self._is_as_last_run(module):
            return
        for before, after in zip([*self._interface, "nothing"], [*_interface(module), "nothing"]):
            if before != after:
                raise CheckError(f"the pass {a_pass.name} changed the function's signature: {before} became {after}")
        rounded = self._precisions.new_narrowings(module)
        try:
            run = self._run(module, rounded)
        except Exception as error:
            raise CheckError(f"after the pass {a_pass.name} the module no longer runs: {error}") from error
        if absent_tangents(module) != absent_tangents(self._last.copy.module):
            self._zero_absent_tangents(module, run)
        rounding = max(self._last.copy.rounding, run.copy.rounding)
        comparison = Comparison([*self._inputs, *self._last.results], a_pass.tolerance, rounding)
        differences = enumerate(map(comparison.difference, self._last.results, run.results))
        if wrong := {index: difference for index, difference in differences if difference}:
            raise CheckError(self._report(a_pass, run, wrong, comparison))
        self._last = self._run(module) if rounded else run

    def check_late(self, module: Module, late: Pipeline, is_linear: bool) -> None:
        """Check the late passes on copies of the module that was checked last: with all tangents, and with a loss's.

        Only to a backward that is linear are absent tangents the same as zeros.
        """
        if self._is_skipped:
            return
        start, cases = (self._last, self._inputs), [all_tangents(module), training_tangents(module)]
        for tangents in dict.fromkeys(cases if is_linear else cases[:1]):
            self._depth += 1  # They count as one group.
            specialized(module, late, tangents, observers=[self])
            self._depth -= 1
            self._check_deferred()
            self._module, (self._last, self._inputs) = module, start

    def _is_as_last_run(self, module: Module) -> bool:
        return self._module is not None and _fingerprint(module) == self._last.fingerprint

    def _zero_absent_tangents(self, module: Module, pruned: _Run) -> None:
        """Zero times infinity is NaN, where pruned code has no term at all. Those elements are not compared."""
        absent = absent_tangents(module)
        self._inputs = [torch.zeros_like(each) if index in absent else each for index, each in enumerate(self._inputs)]
        pairs = zip(self._evaluate(self._last.copy), pruned.results)
        self._last = self._last._replace(results=tuple(torch.where(old.isnan(), new, old) for old, new in pairs))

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
                    return self._skip(str(error))
                raise Error(f"cannot check the passes: the module does not run on these inputs: {error}") from error
            warn(f"checking in the model's own precision, which hides small faults: {in_float64}")
        if self._is_a_call and any(self._last.results[index] for index in results_with(module.entry, Role.CHECK)):
            return self._skip("they fail a check of values")
        if any(result.numel() and result.isnan().all() for result in self._last.results):
            warn("a result is all NaN on these inputs, so the check cannot see it change")

    def _skip(self, cause: str) -> None:
        self._is_skipped = True
        warn(f"the passes go unchecked, because the model's program does not run on these inputs: {cause}")

    def _converted_inputs(self) -> list[torch.Tensor]:
        return [tensor.to(self._convert(tensor.dtype), copy=True) for tensor in self._inputs]

    def _run(self, module: Module, rounded: Collection[Op] = ()) -> _Run:
        copy = Copy(module, self._convert, rounded)
        return _Run(_fingerprint(module), copy, self._evaluate(copy))

    def _evaluate(self, copy: Copy) -> tuple[torch.Tensor, ...]:
        device = next((tensor.device for tensor in self._inputs if not tensor.is_cpu), None)
        # A custom op may draw from the default generators: it gets the same numbers each time, and uses none up.
        with fork_rng(device) if _has_custom_op(copy.module) else nullcontext():
            return evaluate(copy.module, self._converted_inputs())

    def _report(self, a_pass: Pass, run: _Run, wrong: dict[int, str], comparison: Comparison) -> str:
        index, before, after = min(wrong), self._last.copy, run.copy
        lines = [f"the pass {a_pass.name} changed {len(wrong)} of {len(run.results)} results."]
        if len(before.module.functions) == len(after.module.functions) == 1:
            op = _first_difference(before, after, self._converted_inputs(), wrong, comparison)
            lines += [f"Values first differ at {_describe(op)}."] if op else []
        lines += [f"The pass {edit}." for edit in _edits(before, after)]
        producer = f", from {self._producers[index]}" if self._producers[index] else ""
        lines.append(f"Result {index} ({_meaning(after.module, index)}{producer}): {wrong[index]}.")
        if a_pass.tolerance:
            lines.append(f"That is more than the pass's tolerance of {a_pass.tolerance}.")
        else:
            lines.append("A pass that changes results on purpose declares a `tolerance`.")
        return "\n  ".join(lines)


def _fingerprint(module: Module) -> list[object]:
    """All that a run depends on. Annotations and options matter only once the pipeline is split."""
    is_split = facts.PIPELINE_SPLIT in module.guarantees
    modes = [fact in module.guarantees for fact in (facts.LAYOUTS_MATCH, facts.PIPELINE_SPLIT, facts.LOWERED)]
    functions = [each for function in module.functions for each in function.nested()]
    settings = repr((module.options, module.microbatches)) if is_split else None
    return [modes, settings, *(_function_fingerprint(function, is_split) for function in functions)]


def _function_fingerprint(function: Function, with_attrs: bool) -> object:
    """Types and attributes go in as text, since comparing dynamic sizes would add guards."""
    ops = function.ops
    values = [*function.args, *(result for op in ops for result in op.results)]
    numbers = {value: number for number, value in enumerate(values)}
    wiring = [[numbers.get(operand) for operand in op.operands] for op in (*ops, function.terminator)]
    attrs = [function.attrs, [arg.attrs for arg in function.args], function.result_attrs] if with_attrs else None
    return wiring, list(map(_identity, ops)), repr((function, attrs))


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


def _describe(op: Op) -> str:
    captured = op.location.op
    source = f" (from {captured})" if captured and captured not in (op.name, op.name.partition(".")[2]) else ""
    return f"{op.name}{source}{' in backward' if op.is_backward else ''} at {op.location}"


def _computed_by(value: Value) -> Op | None:
    """The op that gives a value its numbers, before any collective moves them."""
    while (op := value.producer) and op.name.startswith("dist."):
        value = op.operands[op.results.index(value)]
    return op


def _first_difference(
    before: Copy, after: Copy, inputs: Sequence[torch.Tensor], wrong: Iterable[int], comparison: Comparison
) -> Op | None:
    """The earliest op behind the wrong results whose source line gave no such value before. Both are one function."""
    earlier: defaultdict[Hashable, list[torch.Tensor]] = defaultdict(list)
    agrees: dict[Value, bool] = {}

    def key(op: Op, tensor: torch.Tensor) -> Hashable:
        return op.location, op.is_backward, tensor.shape, tensor.dtype

    def record(op: Op, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            earlier[key(op, tensor)].append(tensor.clone())

    def judge(op: Op, tensors: Sequence[torch.Tensor]) -> None:
        for value, tensor in zip(op.results, tensors):
            if candidates := earlier.get(key(op, tensor)):
                agrees[value] = any(comparison.difference(each, tensor) is None for each in candidates)

    evaluate(before.module, inputs, record)
    evaluate(after.module, inputs, judge)
    # Going back only as far as values that agree passes over those that the pass changed and then made good.
    pending, seen = [after.module.entry.results[index] for index in wrong], set()
    while pending:
        if (value := pending.pop()) not in seen and not agrees.get(value) and value.producer:
            seen.add(value)
            pending += value.producer.operands
            pending += [result for region in value.producer.regions for result in region.results]
    differing = [value.producer for value in seen if value in agrees and value.producer]
    return min(differing, key=_position, default=None)


def _position(op: Op) -> list[tuple[int, ...]]:
    owner = op.function and op.function.owner
    return [*(_position(owner) if owner else ()), op.order]


def _edits(before: Copy, after: Copy) -> list[str]:
    """What the pass removed and added or, if it did neither, which ops it gave other operands or attributes."""

    def only_in(copy: Copy, other: Copy, key: Callable[[Op], Hashable]) -> list[str]:
        unmatched = Counter(map(key, other.own_ops))
        found = []
        for op in copy.own_ops:
            unmatched[key(op)] -= 1
            if unmatched[key(op)] < 0:
                found.append(_describe(op))
        return list(dict.fromkeys(found))

    lists = {"removed": only_in(before, after, _identity), "added": only_in(after, before, _identity)}
    if not any(lists.values()):
        lists = {"changed": only_in(after, before, _contents)}
    return [
        f"{verb} {', '.join(ops[:_NAMED_AT_MOST])}"
        + (f" and {more} more" if (more := len(ops[_NAMED_AT_MOST:])) else "")
        for verb, ops in lists.items()
        if ops
    ]


def _identity(op: Op) -> Hashable:
    return op.definition, op.location, op.is_backward


def _contents(op: Op) -> Hashable:
    sources = tuple(_identity(value.producer) if value.producer else value.name for value in op.operands)
    own = {name: value for name, value in without_layout(op.attrs).items() if name not in op.definition.regions}
    return _identity(op), repr(own), sources
