"""Answering the Python that reads a tensor's value while it is traced, and guarding the answer.

A value that needs no weights is computed from the call's data, by steps that become the prologue. Any other branch is
predicted, and becomes a flag.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, fx

from apir.dialect.rules.ctc import WITH_STATIC_SHAPES
from apir.dialect.torch_sizes import from_torch
from apir.errors import Error
from apir.frontend import torch_internals as internals
from apir.frontend.graph_break import GraphBreak, RaisedAfterSideEffect
from apir.frontend.guards.fingerprint import Fingerprint
from apir.frontend.history import History, Site
from apir.frontend.prologue import (
    HOST,
    Evaluation,
    Guard,
    Ref,
    carrier_of,
    is_ordinary,
    numbers_in,
    on_host,
    steps_behind,
)
from apir.frontend.tracing.dependence import NOT_AHEAD, NOTHING, Dependence, Memory, On, Traced
from apir.frontend.tracing.dynamic_shapes import DynamicShapes, summary
from apir.frontend.tracing.fake_tensors import FakeArg, FakeArgs
from apir.frontend.tracing.output_views import lineage
from apir.frontend.tracing.recorder import LiteralRecorder
from apir.frontend.unknown_numbers import Count, Refuse, UnknownNumber
from apir.ir.graph import Location
from apir.ir.interface import Role
from apir.ir.sizes import hint

aten = torch.ops.aten
MAX_SYMBOLS = 32
MAX_TRIPS = 16
"""Of a loop whose condition is a flag."""
_MASKS = (torch.bool, torch.uint8)
_WRITES_BY_INDEX = (aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
_READS_A_VALUE = (
    "it reads a tensor's value in Python (item(), tolist() or the like) that no guard can stand for. Compute with "
    "tensors, or return the tensor and read it outside"
)
_ORDERINGS = {
    aten.lt.Scalar: operator.lt,
    aten.le.Scalar: operator.le,
    aten.gt.Scalar: operator.gt,
    aten.ge.Scalar: operator.ge,
}


class NeedsGathering(Error):
    """Ranks do not communicate inside a trace. It starts again once they have gathered the tensor."""

    tensor: Tensor


@dataclass
class Reading:
    """What the traces of one call share."""

    history: History
    copies: dict[Any, Any]
    """For `on_host`."""
    may_gather: bool = False
    """Whether all ranks are tracing. The planner runs on one."""
    functions: frozenset[Site] = frozenset()
    """The calls of Python functions that are to run ahead."""
    devices: dict[Site, torch.device] = field(default_factory=dict)
    """Of their results."""


class ValueRecorder(LiteralRecorder):
    def __init__(
        self, fake_args: FakeArgs, module_paths: dict[int, str], reading: Reading, symbols: DynamicShapes | None
    ) -> None:
        super().__init__(fake_args, module_paths)
        self._history, self._copies, self._symbols = reading.history, reading.copies, symbols
        self._may_gather = reading.may_gather
        self.dependence = Dependence(self.graph, fake_args, self._has_values)
        self.guards: list[Guard] = []
        self.numbers: dict[Site, tuple[Any, ...]] = {}
        """What each guard has found in this call."""
        self.operands: list[FakeArg] = []
        """The arguments of the graph that the prologue gives."""
        self.is_closed = False
        """Whether the prologue is final, so that only what it has can be read."""
        self.python_draws = 0
        self.first_postponed: GraphBreak | None = None
        self.follow_exceptions: Callable[[Callable[[BaseException], None]], None] = lambda _: None
        self._answers: dict[str, Any] = {}
        self._guarded: dict[str, Any] = {}
        self._evaluation, self._last_write = Evaluation(self._source, hint), -1
        self.begin_call()

    def begin_call(self) -> None:
        self._reads: Counter[Location] = Counter()
        self._history.path = []

    def end_call(self) -> None:
        self._guarded = dict(self._answers)

    def close(self) -> None:
        """It lets go of the call's data, and of what was read after `end_call`."""
        self._answers = self._guarded
        self.is_closed, self._copies, self._evaluation.results = True, {}, {}

    def _has_values(self, real: Tensor) -> bool:
        with internals.untraced():
            return not real.is_meta and (is_ordinary(real) or self._may_gather or id(real) in self._copies)

    def traced(self, tensor: Tensor) -> Traced | None:
        """None inside `torch.cond` and `torch.while_loop`."""
        return None if self.scope.outer else self.dependence[self.node_of(tensor)]

    # Values.

    def values_of(self, tensor: Tensor, as_text: bool = False) -> Sequence[Any]:
        """The elements, flat. Those that have changed between calls may be symbols."""
        traced = self.traced(tensor)
        is_float = tensor.is_floating_point() or tensor.is_complex()
        if traced is None or not traced.is_ahead or (is_float and traced.on & On.FLOATS):
            raise self._cannot_read(traced)
        if (key := self.dependence.number(traced)) not in self._answers:
            value = self.evaluate(traced)
            with internals.untraced():
                numbers = numbers_in(value, is_of_shape=False)
            if traced.on != NOTHING:
                numbers = self._guard(traced, False, numbers, self._site(is_of_values=True), may_vary=not as_text)
            self._answers[key] = numbers
        return [int(x) if type(x) is torch.SymInt else x for x in self._answers[key]] if as_text else self._answers[key]

    def _read_value(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is not internals.READS_A_NUMBER:
            raise self._cannot_read(None)
        tensor, traced = args[0], self.traced(args[0])
        if traced is None or tensor.dtype != torch.bool or (traced.is_ahead and not traced.on & On.LARGE):
            return self.values_of(tensor)[0]
        if traced.on & ~On.SIZES == On.DRAWS and (certain := _certain_outcome(self.node_of(tensor))) is not None:
            return certain
        if self.is_backward or (traced.on & On.DRAWS and not traced.on & On.PROGRAM):
            raise self._cannot_read(traced)
        return self._predict(tensor)

    def _is_check(self, node: fx.Node) -> bool:
        """Where a prologue runs anyway, it saves reading a flag."""
        is_read = self.guards and not self.is_backward and self.scope.outer is None
        is_cheap = is_read and self.dependence[node].is_ahead and not self.dependence[node].on & On.FLOATS
        return not is_cheap and super()._is_check(node)

    def _cannot_read(self, traced: Traced | None) -> Error:
        on = traced.on if traced else NOTHING
        if on & On.META and not on & On.PROGRAM:
            return self.graph_break("it reads the values of an input that is sharded or has none. Pass real inputs")
        if on & On.UNFILLED and not on & On.PROGRAM:
            return self.graph_break("it reads the values of a buffer that has none yet", RaisedAfterSideEffect)
        if on & On.DRAWS and not on & On.PROGRAM:
            return self.graph_break("it reads a tensor's value in Python that is drawn at random. Use torch.where")
        return self.graph_break(_READS_A_VALUE)

    def counts_in(self, tensor: Tensor) -> list[Count] | None:
        """For `tolist()` of a row of integers that only the program can compute."""
        traced = self.traced(tensor)
        if traced is None or not traced.on & On.PROGRAM or self.is_backward:
            return None
        if tensor.ndim != 1 or tensor.dtype not in (torch.int32, torch.int64):
            return None
        counts, refuse = tensor.clone(), self.postponed(_READS_A_VALUE)
        return [Count(counts, number, refuse) for number in range(len(tensor))]

    def postponed(self, problem: str) -> Refuse:
        """A graph break at this line, for when the value of an `UnknownNumber` turns out to be needed."""
        error = GraphBreak(f"cannot capture the model at {self._line()}: {problem}")
        self.first_postponed = self.first_postponed or error
        self.follow_exceptions(self._note_exception)

        def refuse() -> NoReturn:
            self.first_error = self.first_error or error
            raise error

        return refuse

    def _note_exception(self, error: BaseException) -> None:
        """C code may reject an `UnknownNumber` without calling any of its methods."""
        if isinstance(error, TypeError | ValueError):
            self.first_error = self.first_error or self.first_postponed

    def check_that_numbers_are_known(self, value: Any, known: Fingerprint) -> None:
        """Those in a value that outlives the call."""
        if self.first_postponed is not None:
            (reached := Fingerprint(known)).add(value)
            for each in reached.objects:
                if issubclass(type(each), UnknownNumber):
                    each.refuse()

    def evaluate(self, traced: Traced) -> Tensor:
        """On the host, from this call's data."""
        if self.is_closed:
            raise self._cannot_read(None)
        steps, evaluation = steps_behind(traced.needs), self._evaluation
        if any(step.order < self._last_write and step not in evaluation.results for step in steps):
            evaluation.results, self._last_write = {}, -1
        with internals.untraced(), torch.no_grad():
            for step in (step for step in steps if step not in evaluation.results):
                try:
                    evaluation.run(step)
                except Error:
                    raise
                except Exception as error:
                    problem = f"on this call's data, {step.function} raises {error!r}"
                    raise self.graph_break(problem, RaisedAfterSideEffect) from error
                self._last_write = step.order if step.writes else self._last_write
        assert traced.ref is not None
        return evaluation[traced.ref]

    def _source(self, number: int) -> Any:
        if not isinstance(source := self.dependence.sources[number], FakeArg):
            return source
        if not is_ordinary(source.real) and id(source.real) not in self._copies:
            error = self.graph_break("it reads the values of a sharded tensor", NeedsGathering)
            if isinstance(error, NeedsGathering):
                error.tensor = source.real
            raise error
        return on_host(source.real, self._copies).clone()

    def _site(self, is_of_values: bool = False) -> Site:
        line = self._line()
        self._reads[line] += 1
        return Site(line, self._reads[line], is_of_values)

    def _guard(
        self, traced: Traced, is_of_shape: bool, numbers: tuple[Any, ...], site: Site, may_vary: bool = True
    ) -> tuple[Any, ...]:
        history, answer = self._history, list(numbers)
        places = history.places_for_symbols(site, numbers) if self._symbols and may_vary else []
        if not may_vary or len(history.symbol_sites) + len(places) > MAX_SYMBOLS:
            history.static.add(site)
            places = []
        for place in places:
            assert self._symbols is not None
            history.symbol_sites[name := f"v{len(history.symbol_sites)}"] = site
            answer[place] = self._symbols.add(name, numbers[place])
            if not is_of_shape:
                with internals.untraced():
                    self._operand(carrier_of(numbers[place]), (0, answer[place]), HOST)
        assert traced.ref is not None
        expected = from_torch(tuple(answer))
        self.guards.append(Guard(self.dependence.now(), traced.ref, traced.needs, is_of_shape, expected))
        self.numbers[site] = numbers
        return tuple(answer)

    # Branches that depend on weights.

    def _predict(self, tensor: Tensor) -> bool:
        history, line = self._history, self._line()
        if history.unpredictable is not None:
            history.path = []
            raise self.graph_break(
                f"it reads a tensor's value in Python, and the branch at {history.unpredictable} has gone the other "
                "way too often. Use torch.where or torch.cond"
            )
        if sum(branch.line == line for branch, _ in history.path) == MAX_TRIPS:
            history.path = []
            raise self.graph_break("it reads a tensor's value in Python to end a loop. Use torch.while_loop")
        answer = history.take_branch(line, lambda: _outcome_for_ones(self.node_of(tensor)))
        holds = tensor if answer else self._record(aten.logical_not.default, (tensor,), {})
        self._assume(self.node_of(holds)).meta["branch"] = len(history.path) - 1
        return answer

    # Shapes that depend on data.

    def _record(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op in _WRITES_BY_INDEX and self.operands and self.scope.outer is None and args[2].dim():
            # It has no rule with a mask, and would wait for the device.
            args = (args[0], self._positions(args[0], args[1], only_known=True), *args[2:])
        if op is aten.split_with_sizes.default and self._history.symbol_sites and args[1]:
            # PyTorch would only note that the lengths add up, and what is joined again would get another size.
            rest = args[0].shape[args[2] if args[2:] else 0] - sum(args[1][:-1])
            args = (args[0], [*args[1][:-1], rest], *args[2:]) if rest == args[1][-1] else args
        if op is aten._ctc_loss.Tensor and args[1].dim() == 1:
            # The kernel will get a row for each sample, and cannot check that the lengths add up.
            total = self._record(aten.sum.default, (args[3],), {})
            self._assume(self.node_of(self._record(aten.eq.Scalar, (total, args[1].shape[0]), {})))
        return super()._record(WITH_STATIC_SHAPES.get(op, op), args, kwargs)

    def _shape_by_data(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is aten.index.Tensor:
            return self._record(op, (args[0], self._positions(*args)), {})
        if op is aten.masked_select.default:
            shape = torch.broadcast_shapes(*(each.shape for each in args))
            x, mask = (self._record(aten.expand.default, (each, shape), {}) for each in args)
            return self._record(aten.index.Tensor, (x, self._positions(x, [mask])), {})
        if op is aten.bincount.default and args[2:] and args[1] is None and args[2] > 0:
            is_usual = args[0].ndim == 1 and args[0].dtype in (torch.int32, torch.int64)
            if is_usual and self._key(op, args, kwargs) is None:
                return self._bincount(args[0], args[2])
        results = [self._record(aten.clone.default, (each,), {}) for each in self._computed_ahead(op, args, kwargs)]
        return tuple(results) if len(results) > 1 else results[0]

    def _bincount(self, ids: Tensor, length: int) -> Tensor:
        """With a flag for ids that would make it longer than `minlength`."""

        def record(op: Any, *args: Any, **kwargs: Any) -> Any:
            return self._record(op, args, kwargs)

        wide = ids if ids.dtype == torch.int64 else record(aten._to_copy.default, ids, dtype=torch.int64)
        within = record(aten.clamp.default, wide, 0, length - 1)
        self._assume(self.node_of(record(aten.eq.Tensor, within, wide)))
        zeros = record(aten.new_zeros.default, within, [length])
        return record(aten.scatter_add.default, zeros, 0, within, record(aten.ones_like.default, within))

    def _positions(self, x: Tensor, indices: Sequence[Tensor | None], only_known: bool = False) -> list[Tensor | None]:
        """The same indices, with those of its true elements for each mask."""
        found: list[Tensor | None] = []
        for index in indices:
            if index is None or index.dtype not in _MASKS:
                found.append(index)
                continue
            if only_known and self._key(aten.nonzero.default, (index,), {}) not in self._answers:
                return list(indices)
            if not index.dim() or index.shape != x.shape[len(found) : len(found) + index.dim()]:
                raise self.graph_break("the shape of a mask does not match what it indexes", RaisedAfterSideEffect)
            (positions,) = self._computed_ahead(aten.nonzero.default, (index,), {})
            found += self._record(aten.unbind.int, (positions, 1), {})
        return found

    def _traced_in(self, tree: Any) -> tuple[Any, On]:
        found = NOTHING

        def convert(item: Any) -> Any:
            nonlocal found
            if not isinstance(item, Tensor):
                return from_torch(item)
            traced = self.traced(item)
            found |= traced.on if traced else On.PROGRAM
            return traced

        return fx.node.map_aggregate(tree, convert), found

    def _key(self, op: Any, args: Any, kwargs: Any) -> str | None:
        """None if the op cannot run ahead."""
        tree, on = self._traced_in((args, kwargs))
        if on & NOT_AHEAD or op.namespace != "aten" or internals.mutates(op):
            return None
        return repr((op, fx.node.map_aggregate(tree, lambda x: self.dependence.number(x) if type(x) is Traced else x)))

    def _computed_ahead(self, op: Any, args: Any, kwargs: Any) -> list[Tensor]:
        """The op's results, as further arguments of the graph."""
        if (key := self._key(op, args, kwargs)) is None:
            return super()._shape_by_data(op, args, kwargs)
        if key not in self._answers:
            (own_args, own_kwargs), on = self._traced_in((args, kwargs))
            step = self.dependence.step(op, own_args, own_kwargs)
            self.evaluate(Traced(Ref(step), Memory(), on))
            device = next(each.device for each in args if isinstance(each, Tensor))
            self._answers[key] = [
                self.add_operand(Traced(Ref(step, index), Memory(), on), value, device, self._site())
                for index, value in enumerate(self._evaluation.results[step])
            ]
        return self._answers[key]

    def add_operand(self, traced: Traced, value: Tensor, device: torch.device, site: Site) -> Tensor:
        """The fake tensor for one that the prologue hands to the program."""
        with internals.untraced():
            value = value.clone(memory_format=torch.contiguous_format)
            shape = self._guard(traced, True, tuple(value.shape), site)
        return self._operand(value, shape, device, traced).fake

    def _operand(
        self, value: Tensor, shape: Sequence[Any], device: torch.device, traced: Traced | None = None
    ) -> FakeArg:
        strides = [math.prod(size if summary(size) else 1 for size in shape[dim + 1 :]) for dim in range(len(shape))]
        operand = self.fake_args.make(value, Role.CONSTANT, [f"ahead{len(self.operands)}"], (shape, strides), device)
        self.operands.append(operand)
        self.node_of(operand.fake).meta["computed"] = traced
        return operand

    def check_that_reads_can_recur(self, updated: Sequence[FakeArg]) -> None:
        """A counter has another value in every call."""
        for guard, site in zip(self.guards, self.numbers):
            sources = (self.dependence.sources[x.args[0]] for x in steps_behind(guard.needs) if x.function is None)
            is_number = not guard.is_of_shape and any(type(each) is not bool for each in guard.expected)
            if is_number and any(source is each for source in sources for each in updated):
                raise GraphBreak(
                    f"cannot capture the model at {site.line}: it reads a tensor's value in Python, and changes that "
                    "tensor on every call. Compute with tensors"
                )


def _certain_outcome(node: fx.Node) -> bool | None:
    """Of comparing a uniform draw with a number outside its range, as LayerDrop does when it is off."""
    call: Any = node.args[0]
    if call.target not in _ORDERINGS or len(node.users) or type(bound := call.args[1]) not in (int, float):
        return None
    line = list(lineage(call.args[0]))
    maker = line[-1].args[0] if line[-1].args else None
    if getattr(maker, "target", None) is not aten.rand.default or any(len(each.users) > 1 for each in line):
        return None
    compare = _ORDERINGS[call.target]
    return compare(0, bound) if compare(0, bound) == compare(math.nextafter(1, 0), bound) else None


def _outcome_for_ones(node: fx.Node) -> bool:
    """A guess. Most branches look for trouble, such as NaN, and there is none if each number compared is 1."""

    def value(each: fx.Node) -> Tensor:
        geometry = each.meta["geometry"]
        call: Any = each.args[0] if each.args else None
        is_logic = geometry.dtype == torch.bool and call is not None and call.all_input_nodes
        if not is_logic or torch.Tag.nondeterministic_seeded in call.target.tags:
            return torch.ones([1] * len(geometry.shape), dtype=geometry.dtype, device="cpu")
        args, kwargs = fx.node.map_arg((call.args, call.kwargs), value)
        return args[0] if call.target.is_view else call.target(*fx.node.map_aggregate(args, summary_of_size), **kwargs)

    def summary_of_size(item: Any) -> Any:
        return summary(item) if isinstance(item, torch.SymInt) else item

    with internals.untraced():
        try:
            return bool(value(node).all())
        except Exception:
            return False
