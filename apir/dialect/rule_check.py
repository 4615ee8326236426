"""The machine check of a rule: the op on whole tensors must equal what the rule makes of it on pieces."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from apir.dialect.aten import AtenOp, Returned, aten_op
from apir.dialect.decompose import DECOMPOSITIONS, Expansion, canonical_form, expand
from apir.dialect.op_names import overloads
from apir.dialect.placement import Placement, assign, layouts_of
from apir.dialect.rule import RULES, Rule
from apir.dialect.rule_trials import AXIS, MAX_CANCELLED, compare, ways_to_split, with_gaps
from apir.dialect.signature import Expr, Signature
from apir.dialect.torch_internals import isolated, library_decomposition
from apir.errors import CheckError, Error
from apir.ir.definition import Attrs, Site
from apir.ir.dims import Dim
from apir.ir.graph import Function
from apir.ir.mesh import Axis
from apir.ir.shards import COMBINE, put, shard_of
from apir.ir.types import Partial, TensorType

Trial = tuple[str, Callable[[], Sequence[Tensor]]]


def check_rule(op: Any, *samples: Any) -> list[str]:
    """Check the op's rule, and its decomposition if it has one, on each sample. Returns what was checked.

    A sample is a tuple of arguments, perhaps ending in a dict of keyword arguments, or one tensor. Raises
    `CheckError` at the first claim that does not hold.
    """
    known = {*RULES, *DECOMPOSITIONS}
    candidates = [aten_op(each) for each in overloads(op) if each in known or library_decomposition(each)]
    if not candidates:
        raise Error(f"{op} has no rule to check; declare one with apir.rule")
    if not samples:
        raise Error(f"checking the rule of {op} needs a sample: a tuple of the op's arguments")
    checked = []
    with isolated():
        for number, given in enumerate(samples, 1):
            checked += _first_that_fits(candidates, given, number).check()
    return checked


def _first_that_fits(candidates: Sequence[AtenOp], given: Any, number: int) -> _Sample:
    items = given if isinstance(given, tuple) else (given,)
    args, kwargs = (items[:-1], items[-1]) if items and isinstance(items[-1], dict) else (items, {})
    failures = []
    for definition in candidates:
        try:
            return _Sample(definition, *definition.bind(args, kwargs), number)
        except Exception as error:
            failures.append(error)
    raise Error(f"{candidates[0]} cannot run on sample {number}: {failures[0]}") from failures[0]


class _Sample:
    def __init__(self, definition: AtenOp, operands: Sequence[Tensor], attrs: Attrs, number: int) -> None:
        self.definition, self.attrs, self.number = definition, attrs, number
        self.operands = [operand.detach().contiguous() for operand in operands]
        self.types = _types(operands)
        self.device = operands[0].device.type if operands else "cpu"
        self.returned = definition.returned(self.types, attrs, self.device)
        self.expected = self._run(self.operands)

    def check(self) -> list[str]:
        checked, claim = [], "the rule"
        try:
            self._check_types()
            for claim, trial in self._trials():
                compare(trial(), self.expected, self.operands)
                checked.append(claim)
                claim = "the rule"
        except Exception as error:
            shown = ", ".join([*map(str, self.types), *(f"{name}={value}" for name, value in self.attrs.items())])
            raise CheckError(f"{self.definition}: {claim} fails on sample {self.number} ({shown}): {error}") from error
        return checked

    def _check_types(self) -> None:
        inferred = tuple(filter(None, self.returned.items))
        if inferred != _types(self.expected):
            raise Error(f"the op returns {list(_types(self.expected))}, but its fake kernel says {list(inferred)}")

    def _trials(self) -> Iterator[Trial]:
        call = self.definition, self.types, self.attrs, self.device
        if simpler := canonical_form(*call):
            yield "the decomposition", functools.partial(self._evaluate, simpler)
        if not (declared := self.definition.rule) or not self.definition.has_rule(*call[1:]):
            return
        signature = self.definition.signature(self.types, self.attrs, Site(device=self.device))
        for label in (label for label in signature.sizes if label not in signature.whole):
            if expansion := declared.expansion(label):
                yield f"the expansion for {label!r}", functools.partial(self._run_expansion, expansion)
                continue
            for dim in ways_to_split(signature.sizes[label]):
                if placement := self._place(signature, label, dim):
                    claim = f"splitting {label!r} as {dim} over {dim.axes[0].size} ranks"
                    yield claim, functools.partial(self._run_in_pieces, placement, dim.axes[0])
        yield from self._other_trials(declared, signature)

    def _other_trials(self, declared: Rule, signature: Signature) -> Iterator[Trial]:
        share = [Partial(Axis(AXIS, 2))]
        for group in signature.linear:
            types = tuple(held.with_partials(share if i in group else ()) for i, held in enumerate(self.types))
            results = self.definition.place(types, self.attrs, Site(device=self.device)).results
            if results[0].partials and all(types[index].dtype != torch.bool for index in group):
                yield f"linearity in operands {list(group)}", functools.partial(self._run_on_shares, group)
        if declared.strides != "contiguous":
            scattered = [with_gaps(operand, declared.strides == "unit_last") for operand in self.operands]
            yield f"strides={declared.strides!r}", functools.partial(self._run, scattered)

    def _place(self, signature: Signature, label: str, dim: Dim) -> Placement | None:
        """None if the split cannot be written down, or drags along a label that stays whole."""
        splits = assign(signature, [(Expr((label,)), dim)], signature.whole | signature.expanded)
        if not splits or (layouts := layouts_of(signature, splits)) is None:
            return None
        types = tuple(held.with_dims(layout) for held, layout in zip(self.types, layouts))
        return self.definition.place(types, self.attrs, Site(device=self.device), tuple(layouts[len(types) :]))

    def _run(self, operands: Sequence[Tensor], local: Attrs | None = None) -> list[Tensor]:
        results = _call(self.definition, operands, {**self.attrs, **(local or {})}, self.device, self.returned)
        is_uninitialized = self.definition.name.startswith(("aten.empty", "aten.new_empty"))
        return [result.zero_() for result in results] if is_uninitialized else results

    def _run_expansion(self, expansion: Expansion) -> list[Tensor]:
        return self._evaluate(expand(expansion, self.definition, self.types, self.attrs, self.device))

    def _evaluate(self, function: Function) -> list[Tensor]:
        values = dict(zip(function.args, self.operands))
        for op in function.ops:
            assert isinstance(op.definition, AtenOp)
            operands = [values[operand].contiguous() for operand in op.operands]
            returned = op.definition.returned(op.operand_types, op.attrs, self.device)
            values.update(zip(op.results, _call(op.definition, operands, op.attrs, self.device, returned)))
        return [values[result] for result in function.results]

    def _run_in_pieces(self, placement: Placement, axis: Axis) -> list[Tensor]:
        pieces = []
        for at in ({axis.name: rank} for rank in range(axis.size)):
            if not placement.is_idle(at):
                operands = [shard_of(*pair, at).contiguous() for pair in zip(self.operands, placement.operands)]
                pieces.append((at, self._run(operands, placement.local_attrs(at))))
        joined = []
        for index, (held, like) in enumerate(zip(placement.results, self.expected)):
            for at, results in pieces:
                if results[index].shape != held.local_shape(at):
                    raise Error(f"rank {at[axis.name]} makes {list(results[index].shape)} as its piece of {held}")
            if (dim := held.dim_of(axis)) is None:
                combine: Any = COMBINE[placement.signature.reduction] if held.partials else lambda first, _: first
                joined.append(functools.reduce(combine, [results[index] for _, results in pieces] or [like * 0]))
                continue
            joined.append(like.new_zeros(like.shape))
            for at, results in pieces:
                put(joined[-1], results[index], dim, held.dims[dim], at)
        return joined

    def _run_on_shares(self, group: Sequence[int]) -> list[Tensor]:
        first, second, generator = list(self.operands), list(self.operands), torch.Generator().manual_seed(0)
        for index in group:
            # Shares of opposite signs, so that an op such as relu does not pass.
            whole = self.operands[index]
            factors = torch.randint(2, 4, whole.shape, generator=generator).to(whole)
            first[index] = whole * factors.masked_fill(whole.abs() > MAX_CANCELLED, 1)
            second[index] = whole - first[index]
        sums = map(torch.add, self._run(first), self._run(second))
        return [total.where(wanted.isfinite(), wanted) for total, wanted in zip(sums, self.expected)]


def _types(tensors: Sequence[Tensor]) -> tuple[TensorType, ...]:
    return tuple(TensorType.of(tensor.dtype, tensor.shape) for tensor in tensors)


def _call(
    definition: AtenOp, operands: Sequence[Tensor], attrs: Attrs, device: str, expected: Returned
) -> list[Tensor]:
    """Run an op as generated code does."""
    args, kwargs = definition.schema.call_arguments(operands, attrs, device)
    returned = (torch.reshape if definition.name == "aten.view" else definition.op)(*args, **kwargs)
    return [tensor for tensor, item in zip(returned if expected.is_sequence else [returned], expected.items) if item]
