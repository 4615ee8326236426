"""From one call of a model to a module of the IR, and from that module's results back to what the model returns."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy
import torch
from torch import fx

from apir.dialect.torch_sizes import SYMBOLIC, from_torch
from apir.errors import Error
from apir.frontend.graph_break import GraphBreak
from apir.frontend.guards.fingerprint import MISSING, Scalar
from apir.frontend.guards.invocation import Invocation
from apir.frontend.guards.scalars import Group, Ref, ScalarGuards, ref_for
from apir.frontend.guards.side_effects import StateChange, state_refs_in
from apir.frontend.history import History
from apir.frontend.importer.function import assemble
from apir.frontend.lock import LOCK
from apir.frontend.prologue import on_host, solved
from apir.frontend.structure import leaves_along, unflatten
from apir.frontend.torch_internals import members_of, memory_range, write_unseen
from apir.frontend.tracing.ahead import CannotRunAhead
from apir.frontend.tracing.annotate import ACTIVE, EAGER_FALLBACK, deliver
from apir.frontend.tracing.attempts import with_attempts
from apir.frontend.tracing.backward import BackwardInputs
from apir.frontend.tracing.dynamic_shapes import DynamicShapes, summary
from apir.frontend.tracing.fake_tensors import FakeArg
from apir.frontend.tracing.kept_tensors import is_guarded, place_of
from apir.frontend.tracing.output_views import ViewOp, WithGradientOf
from apir.frontend.tracing.python_draws import advance_pythons_generator
from apir.frontend.tracing.recorder import Geometry
from apir.frontend.tracing.trace import Trace
from apir.frontend.tracing.values import Reading
from apir.ir.binding import bind
from apir.ir.interface import Role
from apir.ir.mesh import Mesh
from apir.ir.module import Module
from apir.ir.pass_manager import gc_paused
from apir.ir.sizes import Size, Symbol, Values
from apir.signals import signals_held


def capture(
    invocation: Invocation,
    mesh: Mesh,
    rng: str,
    device: torch.device,
    symbols: DynamicShapes | None = None,
    history: History | None = None,
) -> CapturedCall:
    if rng not in ("fast", "exact"):
        raise Error(f'rng is "fast" or "exact", not {rng!r}')
    with LOCK, signals_held(), gc_paused():
        reading = Reading(history or History(), invocation.ahead, may_gather=history is not None)
        settings = mesh, rng == "exact", torch.device(device), symbols
        return with_attempts(lambda: CapturedCall(invocation, *settings, reading), reading)


ALONE: ContextVar[bool] = ContextVar("alone", default=False)
"""Whether one rank is running a model's Python by itself, on full weights."""


def is_inside_a_call() -> bool:
    """Whether the Python of a compiled model is running: to be captured, in eager fallback, or on one rank alone."""
    return ACTIVE.get() is not None or EAGER_FALLBACK.get() is not None or ALONE.get()


class _Tensor(NamedTuple):
    """A tensor that the model returns: an argument or an output, or a view of one."""

    is_argument: bool
    number: int
    steps: tuple[ViewOp, ...]
    receiver: int | None
    """The output that gets its gradient, if that cannot go back through the steps."""
    attributes: dict[str, Any]


class _Shape(NamedTuple):
    """A `torch.Size` that the model returns, with symbolic sizes."""

    sizes: tuple[int, ...]


def _with_own_sizes(leaf: Any) -> Any:
    if type(leaf) is torch.Size and any(isinstance(size, SYMBOLIC) for size in leaf):
        return _Shape(from_torch(leaf))
    return from_torch(leaf) if isinstance(leaf, SYMBOLIC) else leaf


def _dim_order(geometry: Geometry) -> list[int]:
    shape, strides = summary((geometry.shape, geometry.stride))
    moving = [dim for dim, size in enumerate(shape) if size > 1 and strides[dim]]
    by_stride = iter(sorted(moving, key=lambda dim: -strides[dim]))
    return [next(by_stride) if dim in moving else dim for dim in range(len(shape))]


def _traced_again(trace: Trace, symbols: DynamicShapes, reading: Reading, *call: Any) -> Trace:
    """With symbols. Code can tell them from numbers, as by `isinstance`, so both traces must make the same calls."""
    try:
        again = Trace(*call, symbols=symbols, lists_calls=True, reading=reading)  # type: ignore[misc]
    except GraphBreak as error:
        raise Error(f"with dynamic shapes apir {error}") from error
    symbols.settle()
    if again.calls != trace.calls or again.tree != trace.tree or summary(again.leaves) != summary(trace.leaves):
        raise Error("the model computes something else when a size is not an int")
    if len(again.settled) > len(again.recurring):
        raise Error("the model keeps something for later calls that may depend on them")
    return again


class CapturedCall:
    """It serves every invocation that has the same key and for which it `holds`."""

    def __init__(
        self,
        invocation: Invocation,
        mesh: Mesh,
        is_exact: bool,
        device: torch.device,
        symbols: DynamicShapes | None,
        reading: Reading,
    ) -> None:
        invocation = invocation.under(None)
        separate = list(range(len(invocation.inputs)))
        history = self._history = reading.history
        lists_calls = bool(symbols) or history.has_numbers
        trace = Trace(invocation, mesh, device, separate, lists_calls=lists_calls, reading=reading)
        # Only code that asks `a is b` can tell that one tensor was passed twice.
        self._same_inputs = invocation.first_occurrences() if trace.watcher.compares_tensors else None
        if self._same_inputs is not None and self._same_inputs != separate:
            trace = Trace(invocation, mesh, device, self._same_inputs, lists_calls=lists_calls, reading=reading)
        call = invocation, mesh, device, self._same_inputs or separate
        history.note(trace.numbers, trace.functions.shapes)
        if functions := history.worth_running_ahead(trace.functions.found):
            reading.functions = functions
            trace = Trace(*call, lists_calls=True, reading=reading)
        if not symbols and any(history.places_for_symbols(*each) for each in trace.numbers.items()):
            symbols = DynamicShapes({}, invocation.inputs)
        if symbols:
            history.symbols = symbols
            try:
                trace = _traced_again(trace, symbols, reading, *call)
            finally:
                history.path = []  # What fails from here on is not down to a guess.
        self._settings = mesh, is_exact, device, symbols
        self._import(trace, invocation)
        if self._prologue is not None and self._operands(invocation) is None:
            if symbols:
                raise Error("its guards on values need a dynamic size that they cannot tell")
            if reading.functions:
                raise CannotRunAhead
            raise GraphBreak("cannot capture the model: it reads values in Python that differ for the same inputs")
        if not trace.watcher.writes.is_alone:
            views = invocation, invocation.under(self.focus)
            self._is_current &= all(each.again().key == each.key for each in views)

    def with_backward_for(self, invocation: Invocation) -> CapturedCall:
        """The same forward, and the backward that the model's Python gives in the state of `invocation`."""
        trace, symbols = self._trace, self._settings[3]
        assert trace is not None
        trace.trace_backward_again(invocation.under(None))
        if symbols:
            symbols.settle()
        other = copy.copy(self)
        other._import(trace, invocation, is_for_backward=True)
        return other

    def _import(self, trace: Trace, invocation: Invocation, is_for_backward: bool = False) -> None:
        mesh, is_exact, device, _ = self._settings
        self._guards, self._is_current = trace.guards, trace.is_current
        self.focus, invocation = trace.focus, invocation.under(trace.focus)
        """The attributes that it depends on. The objects of a call's state are numbered under it."""
        self.scalars = ScalarGuards(self._scalars_of(invocation), trace.scalars, device, is_for_backward)
        if not self.scalars.hold(self._scalars_of(invocation), invocation.ahead):
            raise Error("the numbers that the model computes cannot be computed again")
        function, fake_args = assemble(trace, is_exact, device)
        given = trace.scalars.arguments if trace.scalars else {}
        self._scalar_args = {fake_args.index(fake_arg): argument for argument, fake_arg in given.items()}
        self._trace = trace if trace.has_backward_python else None
        self.module = Module(mesh, function)
        self.module.bound = {number: each.real for number, each in enumerate(fake_args) if each.role != Role.INPUT}
        self._input_shapes = [arg.type.shape for arg in function.args if arg.attrs["role"] == Role.INPUT]
        self._input_shapes += [function.args[n].type.shape for n, each in self._scalar_args.items() if each.size]
        self._operand_shapes = [function.args[fake_args.index(each)].type.shape for each in trace.operands]
        self._prologue, self._path = trace.prologue, trace.path
        self._traced_shapes = [*trace.input_shapes, *(trace.scalars.traced_shapes if trace.scalars else ())]
        self._sizes = self.module.sizes
        orders = {number: _dim_order(node.meta["geometry"]) for number, node in enumerate(trace.outputs)}
        self.dim_orders = {number: order for number, order in orders.items() if order != sorted(order)}
        """For the outputs that the model's Python would give permuted, their dimensions from the outermost."""
        self.has_custom_backward = trace.has_custom_backward
        self.made_to_need_gradients = trace.made_to_need_gradients
        """The inputs on which the model calls `requires_grad_()` before it uses them."""
        self.sees_repeated_inputs = self._same_inputs is not None

        numbers = {id(each): number for number, each in enumerate(self.objects(invocation))}
        self._sources = [numbers.get(id(real), real) for real in self.module.bound.values()]
        """For each argument that is no input, its number among the objects, or else the tensor itself."""
        self._computed = {fake_args.index(each): place for place, each in enumerate(trace.operands)}
        """The arguments that the prologue gives instead."""
        if not all(isinstance(each, FakeArg) or id(each) in numbers for each in trace.sources.values()):
            raise CannotRunAhead
        self._read_ahead = {
            source: (True, fake_args.index(each)) if isinstance(each, FakeArg) else (False, numbers[id(each)])
            for source, each in trace.sources.items()
        }
        """For each source of the prologue, whether it is an argument or else an object, and its number."""
        derived = invocation.state.derived & {each for each in self._sources if isinstance(each, int)}
        self._derived = {number: invocation.state.objects[number].requires_grad for number in derived}
        self._names = [arg.name for arg in function.args]
        self._rebound = {
            fake_args.index(old): (numbers[id(module)], name) for old, (module, name, _) in trace.rebound.items()
        }
        updated = [attrs["of"] for attrs in function.result_attrs if attrs["role"] == Role.UPDATE]
        self._written = [number for number in updated if number not in self._rebound]
        self._statistics = {
            attrs["of"]
            for result, attrs in zip(function.results, function.result_attrs)
            if attrs["role"] == Role.UPDATE and result.producer and "batch_norm" in result.producer.name
        }
        self._overwritten = {fake_args.index(each): trace.outputs.index(n) for n, each in trace.overwritten.items()}

        def described(node: fx.Node) -> _Tensor:
            base, (steps, has_own_gradient) = trace.views[node]
            is_argument = "fake_arg" in base.meta
            number = fake_args.index(base.meta["fake_arg"]) if is_argument else trace.outputs.index(base)
            receiver = trace.outputs.index(node) if has_own_gradient else None
            settled = tuple(step.settled() for step in steps)
            return _Tensor(is_argument, number, settled, receiver, trace.attributes.get(node, {}))

        tensors = {node: described(node) for node in trace.outputs}
        self._views_of_inputs = {
            fake_args.index(old): view
            for old, (_, _, node) in trace.rebound.items()
            if node in trace.views and (view := described(node)).is_argument
        }
        """For `self.buffer = x[0]`, after which the buffer shares the memory of `x`."""
        self._tree, self._marks, self._python_draws = trace.tree, trace.marks, trace.python_draws
        passed_as = {id(each): PassedObject(number) for number, each in enumerate(trace.passed_objects)}
        self._leaves = [
            tensors[leaf] if isinstance(leaf, fx.Node) else passed_as.get(id(leaf)) or _with_own_sizes(leaf)
            for leaf in map(ref_for, trace.leaves)
        ]
        self._passed_changes = [
            PassedChange(passed_as[id(change.ref.owner)], change.ref.what, change.key)
            for change in trace.passed_changes
        ]
        self._changed_objects = {change.owner.number for change in self._passed_changes}
        self.changes_arguments = bool(self._passed_changes)
        self._uses_passed = self.changes_arguments or any(type(leaf) is PassedObject for leaf in self._leaves)
        self._copied = {
            id(x) for x in self._leaves if isinstance(x, set | bytearray | numpy.ndarray) and id(x) not in numbers
        }
        self._settled = [change._replace(value=None) for change in trace.settled]
        unguarded = {place_of(change) for change in trace.kept.changes if not is_guarded(change, self.focus)}
        self._guarded = [change for change in self._settled if place_of(change) not in unguarded]
        self.reads_what_it_keeps = len(unguarded) < len(trace.kept.changes)
        """Whether it is compiled for the shapes of tensors that the last call has left in attributes."""
        self.changes_python = bool(trace.python_draws or trace.kept.changes)
        # These very objects are returned or changed, so equal ones will not do.
        named = [*self._leaves, *(change.ref.owner for change in self._settled)]
        passed = range(invocation.first_argument_object, len(invocation.state.objects))
        self.backward_inputs: BackwardInputs | None = None
        """None unless the user's Python runs in backward."""
        if self._trace:
            self.backward_inputs = BackwardInputs(
                str(self.module), fake_args, trace.fake_args, trace.held_by_backward, numbers
            )
        own = invocation.state.objects[: passed.start]
        self.takes_ids = not trace.watcher.ids_taken.isdisjoint(map(id, own))
        """Whether it has asked for the `id` of a part of the model, which no guard tells from that of a like one."""
        self._pinned = [(numbers[id(x)], x) for x in named if id(x) in numbers and numbers[id(x)] not in passed]

    def sizes_for(self, invocation: Invocation) -> Values | None:
        """The values of the symbols in a call for which it `holds`, or None if the call's sizes or data do not fit."""
        if (operands := self._operands(invocation)) is None:
            return None
        if self._sizes is None:
            return {}
        shapes = [*self._shapes_given(invocation), *(each.shape for each in operands)]
        return self._sizes.solve(zip((*self._input_shapes, *self._operand_shapes), shapes))

    def _shapes_given(self, invocation: Invocation) -> list[Sequence[int]]:
        """Those of the inputs, and of the arguments that carry a dynamic number as a size."""
        return [*(each.shape for each in invocation.inputs), *self.scalars.shapes(invocation.ahead)]

    @property
    def is_predicted(self) -> bool:
        """Whether it takes each branch on weights as the last run did."""
        return self._history.expects(self._path)

    def note_run(self) -> None:
        self._history.note_run(self._path)

    def note_dropped_run(self, failure: GraphBreak) -> bool:
        """Returns whether another program may serve the call."""
        return self._history.note_dropped_run(self._path, failure)

    def _operands(self, invocation: Invocation) -> list[torch.Tensor] | None:
        if self._prologue is None:
            return []

        def source(number: int) -> Any:
            is_argument, place = self._read_ahead[number]
            if not is_argument:
                return self._object(invocation, place)
            return on_host(self._argument(invocation, place), invocation.ahead)

        if self._prologue not in invocation.ahead:
            symbols: dict[Symbol, int] = {}
            for shape, given in zip(self._traced_shapes, self._shapes_given(invocation)) if self._sizes else ():
                for size, number in zip(shape, given):
                    symbols |= solved(size, number) if type(size) is Size else {}
            invocation.ahead[self._prologue] = self._prologue.run(source, symbols)
        return invocation.ahead[self._prologue]

    def holds(self, invocation: Invocation) -> bool:
        """Whether the globals, closure values and class attributes that the model's code read are as they were.

        The methods below serve the invocation for which this was last true.
        """
        invocation = invocation.under(self.focus)
        if self._same_inputs is not None and self._same_inputs != invocation.first_occurrences():
            return False
        if self._passed_changes:
            counts = Counter(ids := list(map(id, invocation.passed_objects())))
            if any(counts[ids[number]] > 1 for number in self._changed_objects):
                return False
        if not self._is_current or not self._guards.hold(invocation.state):
            return False
        if not self.scalars.hold(self._scalars_of(invocation), invocation.ahead):
            return False
        if any(invocation.state.objects[number].requires_grad != did for number, did in self._derived.items()):
            return False
        return all(self._object(invocation, number) is each for number, each in self._pinned)

    def changing_numbers(self, invocation: Invocation) -> list[Group] | None:
        """For a call of the same family. None if it differs in other state too."""
        invocation = invocation.under(self.focus)
        return self.scalars.changing(self._scalars_of(invocation)) if self._guards.hold(invocation.state) else None

    def _scalars_of(self, invocation: Invocation) -> list[Scalar]:
        return invocation.state.scalars + self._guards.scalars

    def arguments(self, invocation: Invocation) -> list[torch.Tensor]:
        """The live tensors for the parameters, buffers, constants and inputs."""
        objects = self.objects(invocation)
        tensors = [objects[source] if isinstance(source, int) else source for source in self._sources]
        for number in (*self._computed, *self._scalar_args):
            tensors[number] = self._argument(invocation, number)
        tensors += invocation.inputs
        if self._written:
            self._check_that_writes_are_private(tensors)
        return tensors

    def apply_update(self, invocation: Invocation, arg_number: int, tensor: torch.Tensor) -> None:
        if arg_number in self._rebound:
            number, name = self._rebound[arg_number]
            members_of(vars(self._object(invocation, number)))[1][name] = tensor.detach()
        elif arg_number in self._statistics:
            write_unseen(self._argument(invocation, arg_number), tensor.detach())
        elif arg_number not in self._overwritten:
            with torch.no_grad() if torch.is_grad_enabled() else nullcontext():
                self._argument(invocation, arg_number).copy_(tensor)

    def output(self, invocation: Invocation, tensors: Any, sizes: Values = MappingProxyType({})) -> Any:
        """What the model returns, around the `output` results. It also sets what the model sets on its first call."""
        for argument, output in self._overwritten.items():
            self._argument(invocation, argument).copy_(tensors[output])
        if self._python_draws:
            advance_pythons_generator(self._python_draws)
        for number, name, value in self._marks:
            vars(invocation.inputs[number])[name] = value
        made: dict[int, Any] = {}
        passed = invocation.under(self.focus).passed_objects() if self._uses_passed else []

        def live(leaf: Any) -> Any:
            if type(leaf) is PassedObject:
                return passed[leaf.number]
            if type(leaf) is Ref:
                return self.scalars.value(leaf, invocation.ahead)
            if type(leaf) in (Size, _Shape):
                return bind(leaf, sizes) if type(leaf) is Size else torch.Size(bind(leaf.sizes, sizes))
            if type(leaf) is not _Tensor:
                return copy.copy(leaf) if id(leaf) in self._copied else leaf
            if id(leaf) not in made:
                tensor = self._argument(invocation, leaf.number) if leaf.is_argument else tensors[leaf.number]
                for step in leaf.steps:
                    tensor = step(tensor, sizes)
                if leaf.receiver is not None:
                    tensor = WithGradientOf.apply(tensors[leaf.receiver], tensor)
                vars(tensor).update(leaf.attributes)
                made[id(leaf)] = tensor
            return made[id(leaf)]

        for argument, view in self._views_of_inputs.items():
            self.apply_update(invocation, argument, live(view))
        returned, values, fetched = unflatten(self._tree, map(live, self._leaves).__next__)
        deliver(fetched)
        for change, value in zip(self._settled, values):
            change._replace(value=value).apply()
        refs = {number: {ref.what: ref for ref in state_refs_in(passed[number])} for number in self._changed_objects}
        for (owner, what, key), value in zip(self._passed_changes, values[len(self._settled) :]):
            refs[owner.number][what].put(key, value)
        return returned

    def settable_state(self, only_guarded: bool = False) -> list[StateChange]:
        """The present values of what `output` sets."""
        changes = self._guarded if only_guarded else self._settled
        return [each._replace(value=each.ref.read().get(each.key, MISSING)) for each in changes]

    def outputs_in(self, returned: Any) -> dict[int, torch.Tensor]:
        """The `output` results by number, from what the model's own Python has just returned and set in that call."""
        assert self._tree is not None
        stored = self._tree.children[1]
        assert stored is not None
        values = returned, *(change.value for change in self.settable_state())
        trees = self._tree.children[0], *stored.children
        pairs = zip(self._leaves, (leaf for each in zip(trees, values) for leaf in leaves_along(*each)))
        return {x.number: tensor for x, tensor in pairs if type(x) is _Tensor and not x.is_argument and not x.steps}

    def objects(self, invocation: Invocation) -> list[Any]:
        """Those of the call's state, and then those that the guards reach."""
        return invocation.under(self.focus).state.objects + self._guards.objects

    def _object(self, invocation: Invocation, number: int) -> Any:
        own = invocation.under(self.focus).state.objects
        return own[number] if number < len(own) else self._guards.objects[number - len(own)]

    def _argument(self, invocation: Invocation, number: int) -> torch.Tensor:
        if number >= len(self._sources):
            return invocation.inputs[number - len(self._sources)]
        if number in self._computed:
            return invocation.ahead[self._prologue][self._computed[number]]
        if number in self._scalar_args:
            return self.scalars.tensor(self._scalar_args[number], invocation.ahead)
        source = self._sources[number]
        return self._object(invocation, source) if isinstance(source, int) else source

    def _check_that_writes_are_private(self, tensors: list[torch.Tensor]) -> None:
        """Each argument was traced with memory of its own, so a write to one must not show in another."""
        late = self.backward_inputs.late if self.backward_inputs else ()
        earlier: list[tuple[int, int]] = []
        for (start, end), other in sorted(zip(map(memory_range, tensors), range(len(tensors)))):
            if start == end or other in late:
                continue
            while earlier and earlier[-1][0] <= start:
                earlier.pop()
            for its_end, number in earlier:
                if its_end > start and (number in self._written or other in self._written):
                    raise Error(
                        f"{self._names[number]!r} and {self._names[other]!r} share memory, and the model writes to "
                        "one of them. Pass a clone"
                    )
            earlier.append((end, other))


class PassedObject(NamedTuple):
    """One of `Invocation.passed_objects`, by number."""

    number: int


class PassedChange(NamedTuple):
    """A change that a call makes to an object that it is passed, as a step of decoding does to its key-value cache."""

    owner: PassedObject
    what: str
    key: Any
