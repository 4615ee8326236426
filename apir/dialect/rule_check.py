"""`check_rule`: an op on full tensors must equal what its rule makes of it on shards."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from apir.dialect.aten import AtenOp, Returned, aten_op
from apir.dialect.decompose import DECOMPOSITIONS, Expansion, canonical_form, expand
from apir.dialect.placement import Placement, assign, layouts_of
from apir.dialect.rule import RULES, Rule
from apir.dialect.schema import overloads
from apir.dialect.signature import Expr, Signature
from apir.dialect.torch_internals import isolated, library_decomposition
from apir.errors import CheckError, Error
from apir.ir.definition import Attrs, Site
from apir.ir.dims import Dim, Factor
from apir.ir.graph import Function
from apir.ir.mesh import Axis
from apir.ir.shards import COMBINE, put, shard_of
from apir.ir.traits import Trait
from apir.ir.types import Partial, TensorType

_Claim = tuple[str, Callable[[], Sequence[Tensor]]]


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
            for claim, trial in self._claims():
                _compare(trial(), self.expected, self.operands)
                checked.append(claim)
                claim = "the rule"
        except Exception as error:
            shown = ", ".join([*map(str, self.types), *(f"{name}={value}" for name, value in self.attrs.items())])
            raise CheckError(f"{self.definition}: {claim} fails on sample {self.number} ({shown}): {error}") from error
        return checked

    def _check_types(self) -> None:
        if (inferred := self.returned.types) != _types(self.expected):
            raise Error(f"the op returns {list(_types(self.expected))}, but its fake kernel says {list(inferred)}")

    def _claims(self) -> Iterator[_Claim]:
        call = self.definition, self.types, self.attrs, self.device
        if simpler := canonical_form(*call):
            yield "the decomposition", functools.partial(self._evaluate, simpler)
        if not (declared := self.definition.rule) or not self.definition.has_rule(*call[1:]):
            return
        signature = self.definition.signature(self.types, self.attrs, Site(device=self.device))
        for label in (label for label in signature.sizes if label not in signature.unsplittable):
            if expansion := declared.expansion(label):
                yield f"the expansion for {label!r}", functools.partial(self._run_expansion, expansion)
                continue
            for dim in _ways_to_split(signature.sizes[label]):
                if placement := self._place(signature, label, dim):
                    claim = f"splitting {label!r} as {dim} over {dim.axes[0].size} ranks"
                    yield claim, functools.partial(self._run_on_shards, placement, dim.axes[0])
        yield from self._other_claims(declared, signature)

    def _other_claims(self, declared: Rule, signature: Signature) -> Iterator[_Claim]:
        share = [Partial(Axis(_AXIS, 2))]
        for group in signature.linear:
            types = tuple(held.with_partials(share if i in group else ()) for i, held in enumerate(self.types))
            results = self.definition.place(types, self.attrs, Site(device=self.device)).results
            if results[0].partials and all(types[index].dtype != torch.bool for index in group):
                yield f"linearity in operands {list(group)}", functools.partial(self._run_on_partials, group)
        if declared.strides != "contiguous":
            scattered = [_with_gaps(operand, declared.strides == "unit_last") for operand in self.operands]
            yield f"strides={declared.strides!r}", functools.partial(self._run, scattered)
        if Trait.FRESH in declared.traits:
            yield "the trait 'fresh'", self._run_into_new_memory

    def _run_into_new_memory(self) -> list[Tensor]:
        results = self._run(self.operands)
        taken = {tensor.untyped_storage().data_ptr() for tensor in (*self.operands, *self.expected)}
        for index, result in enumerate(results):
            if result.numel() and result.untyped_storage().data_ptr() in taken:
                raise Error(f"result {index} shares memory with an operand, another result or an earlier call's")
            taken.add(result.untyped_storage().data_ptr())
        return results

    def _place(self, signature: Signature, label: str, dim: Dim) -> Placement | None:
        """None if the split cannot be written down, or drags along a label that stays unsharded."""
        splits = assign(signature, [(Expr((label,)), dim)], signature.unsplittable | signature.expanded)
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

    def _run_on_shards(self, placement: Placement, axis: Axis) -> list[Tensor]:
        shards = []
        for at in ({axis.name: rank} for rank in range(axis.size)):
            if not placement.is_idle(at):
                operands = [shard_of(*pair, at).contiguous() for pair in zip(self.operands, placement.operands)]
                shards.append((at, self._run(operands, placement.local_attrs(at))))
        joined = []
        for index, (held, like) in enumerate(zip(placement.results, self.expected)):
            for at, results in shards:
                if results[index].shape != held.local_shape(at):
                    raise Error(f"rank {at[axis.name]} makes {list(results[index].shape)} as its shard of {held}")
            if (dim := held.dim_of(axis)) is None:
                combine: Any = COMBINE[placement.signature.reduction] if held.partials else lambda first, _: first
                joined.append(functools.reduce(combine, [results[index] for _, results in shards] or [like * 0]))
                continue
            joined.append(like.new_zeros(like.shape))
            for at, results in shards:
                put(joined[-1], results[index], dim, held.dims[dim], at)
        return joined

    def _run_on_partials(self, group: Sequence[int]) -> list[Tensor]:
        first, second, generator = list(self.operands), list(self.operands), torch.Generator().manual_seed(0)
        for index in group:
            # Shares of opposite signs, so that an op such as relu does not pass.
            full = self.operands[index]
            factors = torch.randint(2, 4, full.shape, generator=generator).to(full)
            first[index] = full * factors.masked_fill(full.abs() > _MAX_CANCELLED, 1)
            second[index] = full - first[index]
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
    return expected.results_in(returned)


_AXIS = "x"
_MAX_SHARDS = 9
_MAX_CANCELLED = 100.0


def _ways_to_split(size: int) -> list[Dim]:
    """Evenly, unevenly, with an empty shard, by an inner factor, and in two segments."""
    factor = next((count for count in range(2, min(size, _MAX_SHARDS) + 1) if size % count == 0), 1)
    uneven = next(count for count in range(2, size + 2) if size % count)
    two = (Axis(_AXIS, 2),)
    ways = [Dim.split(size, Axis(_AXIS, uneven))]
    if factor > 1:
        ways += [Dim.of([[Factor(factor, (Axis(_AXIS, n),)), Factor(size // factor)]]) for n in (factor, factor + 1)]
    if 1 < factor < size:
        ways.append(Dim.of([[Factor(factor), Factor(size // factor, two)]]))
    if size > 3:
        ways.append(Dim.of([[Factor(2, two)], [Factor(size - 2, two)]]))
    return list(dict.fromkeys(ways))


def _with_gaps(tensor: Tensor, unit_last: bool) -> Tensor:
    """The same elements, with the dimensions in reverse order in memory and with gaps between them."""
    strides, step = [], 2 * (tensor.shape[-1] if unit_last and tensor.ndim else 1)
    for size in tensor.shape:
        strides.append(step)
        step *= size + 1
    if unit_last and strides:
        strides[-1] = 1
    return tensor.new_zeros(step + 2).as_strided(tensor.shape, strides, 2).copy_(tensor)


def _largest(tensors: Sequence[Tensor]) -> float:
    return max((tensor.abs().nan_to_num(0, 0).max().item() for tensor in tensors if tensor.numel()), default=0.0)


def _compare(results: Sequence[Tensor], expected: Sequence[Tensor], operands: Sequence[Tensor]) -> None:
    inputs = [tensor for tensor in operands if tensor.is_floating_point() or tensor.is_complex()]
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        if result.dtype == wanted.dtype == torch.complex32:
            # PyTorch cannot compare this dtype on the CPU.
            result, wanted = torch.view_as_real(result), torch.view_as_real(wanted)
        if result.dtype == wanted.dtype and result.equal(wanted):
            continue
        relative = absolute = 0.0
        if wanted.is_floating_point() or wanted.is_complex():
            # Half the digits leave room for rounding, and none for a wrong term. Operands may also cancel.
            epsilon = max(torch.finfo(tensor.dtype).eps for tensor in (wanted, *inputs))
            relative = math.sqrt(epsilon)
            absolute = relative * _largest([wanted]) + 8 * epsilon * min(_largest(inputs), _MAX_CANCELLED)
        try:
            torch.testing.assert_close(result, wanted, rtol=relative, atol=absolute, equal_nan=True)
        except AssertionError as error:
            raise Error(f"result {index} is wrong. {' '.join(str(error).split())}") from None
