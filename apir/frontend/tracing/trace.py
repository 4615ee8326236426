"""Running the model on fake tensors, forward and backward, and leaving no mark on it."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import fx, nn

from apir.dialect.torch_sizes import from_torch
from apir.errors import Error
from apir.frontend import patches
from apir.frontend import torch_internals as internals
from apir.frontend.graph_break import GraphBreak, RaisedAfterSideEffect
from apir.frontend.guards.builtin_overrides import as_instances_of, symbolic_len, uncompiled_isinstance, uncompiled_type
from apir.frontend.guards.checks import Guards
from apir.frontend.guards.fingerprint import ATOMS, Fingerprint
from apir.frontend.guards.invocation import Invocation
from apir.frontend.guards.scalars import reaches_proxy
from apir.frontend.guards.side_effects import (
    ARRAYS,
    PASSED,
    StateChange,
    StateSnapshot,
    reachable_tensors,
    reaches_fake_tensor,
    state_refs_in,
)
from apir.frontend.guards.watcher import CodeWatcher, Stop
from apir.frontend.history import History
from apir.frontend.inner_tensors import flat_buffers, flat_parameters, flattened
from apir.frontend.prologue import Prologue
from apir.frontend.structure import flatten
from apir.frontend.torch_internals import ORDINARY_TENSORS
from apir.frontend.tracing.ahead import AheadFunctions
from apir.frontend.tracing.annotate import ACTIVE, collecting
from apir.frontend.tracing.backward import handed_to, has_custom_function, takes_gradient
from apir.frontend.tracing.dependence import On
from apir.frontend.tracing.dynamic_scalars import ScalarMode
from apir.frontend.tracing.dynamic_shapes import DynamicShapes
from apir.frontend.tracing.fake_tensors import FakeArg, FakeArgs, FakeSubstitution
from apir.frontend.tracing.kept_tensors import KeptTensors, is_guarded, place_of
from apir.frontend.tracing.output_views import lineage, shared_bases, view_of
from apir.frontend.tracing.python_draws import DrawWatcher
from apir.frontend.tracing.reads import ValueReads, symbolic_int
from apir.frontend.tracing.recorder import Recorder
from apir.frontend.tracing.values import Reading, ValueRecorder
from apir.frontend.user_code import running_line
from apir.ir.interface import Role
from apir.ir.mesh import Mesh


class Trace:
    """The graph of one call, and what its nodes mean to the caller."""

    def __init__(
        self,
        invocation: Invocation,
        mesh: Mesh,
        device: torch.device,
        same_inputs: Sequence[int],
        symbols: DynamicShapes | None = None,
        lists_calls: bool = False,
        reading: Reading | None = None,
    ) -> None:
        """In the place of each input, the model gets the fake tensor of the one that `same_inputs` names."""
        self._invocation, self._mesh, self._same_inputs = invocation, mesh, same_inputs
        self._paths = {id(module): path for path, module in invocation.model.named_modules()}
        self._symbols, self.fake_args = symbols, FakeArgs(device, symbols)
        self._reading = reading or Reading(History(), {})
        self._has_varying_values = bool(self._reading.history.varying)
        self.scalars = symbols.scalars if symbols else None
        self._recorder, self._substitution = self._modes()
        self.read_ahead: list[FakeArg] = []
        """The arguments that the prologue takes or gives."""
        self.calls = self._substitution.calls = [] if lists_calls else None
        self.passed_changes: list[StateChange] = []
        """What the call does to the objects that it is passed. In `tree` their values follow those of `settled`."""
        self.marks: list[tuple[int, str, Any]] = []
        """For `x.name = "text"`: the number of the input, the name and the value."""
        self.rebound: dict[FakeArg, tuple[nn.Module, str, fx.Node]] = {}
        """For `self.buffer = ...`: the module, the name and the new value."""
        self.settled: list[StateChange] = []
        """What the first call sets and later calls leave alone. The values follow the model's result in `tree`."""
        self.kept = KeptTensors(self._paths, lambda: self.watcher)
        """Those of `settled` that every call makes after all."""
        self._with_gradient: list[StateChange] = []
        self.tangents: dict[int, fx.Node] = {}
        self.gradients: dict[FakeArg, fx.Node] = {}
        self.has_custom_backward = self.has_backward_python = False
        self.held_by_backward: list[Any] = []
        """The objects from before the call that forward hands to backward's Python."""
        if torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled() and torch.is_grad_enabled():
            raise GraphBreak("cannot capture the model under detect_anomaly, which checks each op of backward")
        with self._tracing(invocation):
            self._run()
        self._check_old_values()
        # A capture may keep the trace, which must not keep a batch.
        del self._invocation, self._reading
        for each in self.inputs if self.has_backward_python else ():
            each.real = each.fake

    def _modes(self) -> tuple[Recorder, FakeSubstitution]:
        self.values = recorder = ValueRecorder(self.fake_args, self._paths, self._reading, self._symbols)
        self.functions = AheadFunctions(recorder, self._reading, lambda: self.watcher, self._invocation.state)
        return recorder, ValueReads(recorder, lambda: self.watcher, self.functions)

    def _new_watcher(self, state: Fingerprint) -> CodeWatcher:
        watcher = DrawWatcher(state, self._recorder.graph_break)
        watcher.functions, watcher.recorder = self.functions, self.values
        self.values.follow_exceptions = partial(setattr, watcher, "on_exception")
        return watcher

    @contextlib.contextmanager
    def _tracing(self, invocation: Invocation, is_whole: bool = True) -> Iterator[None]:
        """It sets `focus`, and `guards` for what the code read beyond the call's state. It leaves all as it was."""
        fake_args, is_inference = self.fake_args, torch.is_inference_mode_enabled()
        with (
            patches.tracing_settings(fake_args.device),
            patches.swapped_in_functions(fake_args.swap),
            patches.Assignments(fake_args.decoy_for, self._paths) as assignments,
            patches.swapped_in_assignments(partial(self._assign, assignments)),
            self.scalars.substituted(fake_args) if self.scalars else contextlib.nullcontext(),
        ):
            self.watcher = watcher = self._new_watcher(invocation.state)
            watcher.builtins.lift = self.scalars.lifted if self.scalars else None
            watcher.hides_inference_mode, watcher.is_constant = is_inference, self._is_constant
            if self._symbols:
                watcher.builtins.replacements |= {"len": symbolic_len, "isinstance": uncompiled_isinstance}
            if self._symbols and self._has_varying_values:
                watcher.builtins.replacements["int"] = partial(
                    symbolic_int, self.scalars.lifted(int) if self.scalars else int
                )
            try:
                yield
            finally:
                watcher.restore()
        if watcher.builtins.may_confuse_types:
            raise Error("the model asks whether a type is int or float")
        self.focus = (
            invocation.allowed(self.kept.narrowed(watcher.focus(), watcher.state.objects)) if is_whole else None
        )
        self.guards = Guards(watcher.reads.guards(), invocation.under(self.focus).state)
        self.is_current = watcher.writes.is_alone or watcher.original.holds()
        """Whether the guards are those of the state that was traced. Another thread may have changed it."""

    def _assign(self, assignments: patches.Assignments, module: nn.Module, name: str, value: Any) -> Any:
        self.kept.note_assignment(module, name)
        return assignments(module, name, value)

    def _prepare(self) -> set[int]:
        """Returns the ids of the objects that only the call's arguments reach."""
        invocation, recorder = self._invocation, self._recorder
        self._name_fake_args()
        self.inputs = [
            self.fake_args.make(real, Role.INPUT, [name], self._symbols and self._symbols.geometry(number, real))
            for number, (real, name) in enumerate(zip(invocation.inputs, invocation.input_names()))
        ]
        for fake_arg in self.inputs:
            recorder.node_of(fake_arg.fake)
        self._args, self._kwargs = invocation.with_inputs([self.inputs[number].fake for number in self._same_inputs])
        self.passed_objects = invocation.passed_objects((self._args, self._kwargs))
        passed = {id(each) for each in invocation.state.objects[invocation.first_argument_object :]}
        containers = Fingerprint(invocation.state)
        containers.add((self._args, self._kwargs))
        passed |= {id(each) for each in containers.objects[len(invocation.state.objects) :]}
        self.watcher.reads.watch((self._args, self._kwargs))
        if kinds := {id(x.fake): type(x.real) for x in self.inputs if uncompiled_type(x.real) not in ORDINARY_TENSORS}:
            self.watcher.builtins.replacements |= as_instances_of(kinds)
        for fake_arg in self.fake_args.by_fake.values():
            self.watcher.keep(state_refs_in(fake_arg.fake))
        return passed

    def _run(self) -> None:
        passed, recorder = self._prepare(), self._recorder
        self._start = self.watcher.snapshot()
        self.functions.begin_call(self._start)
        self.input_shapes = [from_torch(tuple(each.fake.shape)) for each in self.inputs]
        modes = internals.ambient_modes()
        returned = self._forward_or_effects()
        self.kept.end_forward()
        self.python_draws = self.values.python_draws
        if internals.ambient_modes() != modes:
            raise GraphBreak("cannot capture the model: it leaves the grad mode or another setting of PyTorch changed")
        changes = [change for change in self._changes(self._start) if not self._note_mark(change)]
        stored = [(change.key, change.value) for change in changes]
        self.values.check_that_numbers_are_known((returned, stored, self._fetched), self.watcher.state)
        self.passed_changes = [change for change in changes if id(change.ref.owner) in passed]
        self._check_passed_changes()
        changes = [change for change in changes if id(change.ref.owner) not in passed]
        self.settled = [change for change in changes if not self._note_rebound_buffer(change)]
        for change in self.settled:
            if change.ref.is_generator or isinstance(change.ref.owner, torch.Tensor):
                raise self._graph_break(change, "as it runs")
            if isinstance(change.value, nn.Parameter):
                raise self._graph_break(change, "to another parameter")
        self._note_writes_with_gradient()
        self.made_to_need_gradients = [
            n for n, x in enumerate(self.inputs) if x.fake.is_leaf and x.fake.requires_grad and not x.edge
        ]
        outputs = self._flatten(returned, passed)
        self.end_of_forward = recorder.graph.placeholder("end_of_forward")
        if self.scalars:
            self.scalars.end_forward(self.leaves)
        self._backward(outputs)
        tensors = {node: tensor for tensor, node in recorder.scope.nodes.values()} | dict(zip(self.outputs, outputs))
        self.views = {node: view_of(node, tensors, self.outputs, self._substitution.hooked) for node in self.outputs}
        for _, _, node in self.rebound.values():
            if (fake_arg := [*lineage(node)][-1].meta.get("fake_arg")) and fake_arg.role == Role.INPUT:
                self.views[node] = view_of(node, tensors, (), ())
        self.values.check_borrowed_memory(self.watcher.state.objects, ([*lineage(x)][-1] for x in self.outputs))
        self._end_prologue()
        self.recurring = [change for change in self.settled if self._is_from_inputs(change.value)]
        """Those of `settled` that later calls may make again."""
        if any(not _is_derived(change) for change in self.settled):
            self._check_that_changes_settle()
        for change in self._with_gradient:
            if not self.kept.may_have_gradient(change):
                raise self._graph_break(change, "to a value that needs a gradient")
        self.recurring += self.kept.changes
        self.values.close()
        self.functions.close()

    def _end_prologue(self) -> None:
        values = self.values
        state = [each for each in self.fake_args.by_fake.values() if each.role != Role.INPUT]
        if values.guards:
            values.check_that_reads_can_recur([x for x in state if x in self.rebound or internals.is_written(x.fake)])
        self.prologue, self.operands = Prologue(values.guards) if values.guards else None, list(values.operands)
        self.numbers, self.path = dict(values.numbers), tuple(self._reading.history.path)
        self.sources = (
            {number: values.dependence.sources[number] for number in self.prologue.sources} if self.prologue else {}
        )
        self.read_ahead = [*self.operands, *(each for each in self.sources.values() if isinstance(each, FakeArg))]
        values.end_call()

    def _is_from_inputs(self, value: Any) -> bool:
        """As the offsets of positions that a model works out from its inputs, and keeps for decoding."""
        if self.prologue is None or not isinstance(value, torch.Tensor):
            return False
        traced = self.values.traced(value)
        return traced is not None and traced.is_ahead and not traced.on & On.STATE

    def trace_backward_again(self, invocation: Invocation) -> None:
        """Under another state. What forward has left for it stays as it was."""
        scope = self._recorder.scope
        forward = set(self.nodes[: self.nodes.index(self.end_of_forward) + 1])
        for node in reversed(list(scope.graph.nodes)):
            if node not in forward:
                scope.graph.erase_node(node)
        scope.nodes = {key: entry for key, entry in scope.nodes.items() if entry[1] in forward}
        self._recorder.first_error, self.fake_args.late = None, {}
        earlier = self.watcher.reads
        if self.scalars:
            self.scalars.return_to_backward(invocation.ahead[self.scalars])
        with self._tracing(invocation, is_whole=False):
            self.watcher.reads.inherit(earlier)
            self._backward(self._roots)

    def _name_fake_args(self) -> None:
        model, fake_args = self._invocation.model, self.fake_args
        for name, parameter in flat_parameters(model, remove_duplicate=False).items():
            fake_args.of(parameter, Role.PARAMETER, name)
        for name, buffer in flat_buffers(model, remove_duplicate=False).items():
            fake_args.of(buffer, Role.BUFFER, name)
        for path, module in model.named_modules():
            for name, value in flattened(list(vars(module).items())):
                if isinstance(value, torch.Tensor):
                    fake_args.of(value, Role.CONSTANT, f"{path}.{name}".lstrip("."))

    @contextlib.contextmanager
    def _recording(self, is_backward: bool) -> Iterator[None]:
        recorder = self._recorder
        recorder.is_backward = is_backward
        token = ACTIVE.set((recorder, self._mesh))
        try:
            with (
                patches.as_ordinary_tensors(),
                self.fake_args.fake_mode,
                recorder,
                ScalarMode() if self.scalars else contextlib.nullcontext(),
                self._substitution,
                self.watcher.following(),
            ):
                yield
        except (Exception, Stop):
            if recorder.first_error is None:
                raise
        finally:
            ACTIVE.reset(token)
        if recorder.first_error is not None:
            raise recorder.first_error

    def _forward(self) -> Any:
        with self._recording(is_backward=False), collecting() as self._fetched:
            return self._invocation.forward(*self._args, **self._kwargs)

    def _forward_or_effects(self) -> Any:
        """An exception is the caller's, unless what happened before it must happen for real."""
        unwritten = [each.fake for each in self.fake_args.by_fake.values() if not internals.is_written(each.fake)]
        try:
            return self._forward()
        except Error:
            raise
        except Exception as error:
            if self.values.first_postponed is not None:
                raise self.values.first_postponed from error
            if re.search(rf"{internals.FakeTensor.__name__}(?!\()", str(error)):
                raise GraphBreak(f"cannot capture the model, which fails on tensors without data: {error}") from error
            has_effect = any(map(internals.is_written, unwritten)) or self._start.changes()
            if has_effect or reaches_fake_tensor((error.args, vars(error)), self.watcher.state):
                raise RaisedAfterSideEffect(
                    f"cannot capture a call that raises {type(error).__name__} after it has had an effect"
                ) from error
            raise

    def _is_constant(self, tensor: torch.Tensor) -> bool:
        pending, seen = [self._recorder.node_of(tensor)], set()
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += node.all_input_nodes
                pending += [user for user in node.users if internals.mutates(user.target)]
        states = (node.meta["fake_arg"].real for node in seen if "fake_arg" in node.meta)
        is_random = any(torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) for node in seen)
        inputs = {id(each.real) for each in self.inputs}
        return not is_random and not any(id(x) in self.watcher.state.numbers or id(x) in inputs for x in states)

    def _changes(self, snapshot: StateSnapshot) -> list[StateChange]:
        return [change._replace(value=self.fake_args.behind(change.value)) for change in snapshot.changes()]

    def _needs_gradient(self, value: Any) -> bool:
        tensors = reachable_tensors(value, self._invocation.state)
        return any(self.fake_args.behind(each).requires_grad for each in tensors)

    def _check_passed_changes(self) -> None:
        if not self.passed_changes:
            return
        live, reached = self._invocation.passed_objects(), self.watcher.state.numbers
        # A change to a copy does not show where the model reaches the original in another way.
        pairs, counts = zip(self.passed_objects, live), Counter(map(id, live))
        known = {
            id(each) for each, real in pairs if counts[id(real)] == 1 and (each is real or id(real) not in reached)
        }
        for change in self.passed_changes:
            if not (_can_repeat(change) and id(change.ref.owner) in known):
                raise self._graph_break(change, PASSED)

    def _note_mark(self, change: StateChange) -> bool:
        number = next((n for n, each in enumerate(self.inputs) if each.fake is change.ref.owner), None)
        if number is None or type(change.value) not in (str, bool):
            return False
        self.marks.append((number, change.key, change.value))
        return True

    def _note_rebound_buffer(self, change: StateChange) -> bool:
        module, new = change.ref.owner, change.value
        before = self._start.contents[change.ref].get(change.key)
        old = self.fake_args.of(before) if isinstance(module, nn.Module) and isinstance(before, torch.Tensor) else None
        if old is None or old.role != Role.BUFFER or len(old.names) > 1 or not isinstance(new, torch.Tensor):
            return False
        if self.fake_args.behind(internals.members_of(vars(module))[1].get(change.key)) is not new:
            return False
        if (new.shape, new.dtype) != (old.fake.shape, old.fake.dtype):
            return False
        if new.requires_grad:
            raise self._graph_break(change, "to a value that needs a gradient (detach it)")
        self._recorder.node_of(old.fake)
        self.rebound[old] = module, change.key, self._recorder.node_of(new)
        return True

    def _note_writes_with_gradient(self) -> None:
        self.overwritten: dict[fx.Node, FakeArg] = {}
        """The inputs that the model fills with values that need a gradient. Each is an output too."""
        for each in self.fake_args.by_fake.values():
            if each.is_written_with_gradient:
                if each.role != Role.INPUT:
                    what = repr(each.names[0]) if each.names else "a tensor that outlives the call"
                    raise GraphBreak(
                        f"cannot capture the model: it stores a value that needs a gradient in {what}; detach it"
                    )
                self.overwritten[self._recorder.node_of(each.fake)] = each

    def _flatten(self, returned: Any, passed: set[int]) -> list[torch.Tensor]:
        """Sets `tree`, `leaves` and `outputs`, and returns the tensors of the outputs."""
        state = self.watcher.state
        kept = {number for number in state.numbers if number not in passed}
        kept.update(map(id, self.passed_objects))
        self._with_gradient = [x for x in self.settled if self._needs_gradient(x.value) and not _is_derived(x)]
        stored = [change.value for change in self.settled + self.passed_changes]
        self.tree, leaves = flatten((returned, stored, self._fetched), kept, containers := list[Any]())
        self.kept.note_containers([*containers, *self.passed_objects])
        self.leaves = [self._recorder.node_of(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        if self.scalars and reaches_proxy(self.tree, self._invocation.state):
            raise Error("the model returns a dict with a number that changes as a key")
        for leaf in leaves:
            if isinstance(leaf, torch.Tensor) or id(leaf) in kept:
                continue
            is_stale = self.scalars and reaches_proxy(leaf, self._invocation.state)
            if is_stale or isinstance(leaf, Iterator) or reaches_fake_tensor(leaf, self._invocation.state):
                raise GraphBreak(
                    f"cannot capture the model: it returns or keeps a {type(leaf).__name__}, whose tensors apir cannot "
                    "replace. Use tuples, lists, dicts, dataclasses or plain objects"
                )
        tensors = {node: leaf for node, leaf in zip(self.leaves, leaves) if isinstance(node, fx.Node)}
        added = self.fake_args.attributes_added_to
        self.attributes = {node: added(self.fake_args.swap(tensor)) for node, tensor in tensors.items()}
        for name, value in (item for each in self.attributes.values() for item in each.items()):
            if type(value) not in (*ATOMS, float):
                raise GraphBreak(f"cannot capture the model: it keeps a {type(value).__name__} in a result's {name!r}")
        tensors |= {node: each.fake for node, each in self.overwritten.items()}
        if bases := shared_bases(tensors):
            tensors |= {node: tensor for tensor, node in self._recorder.scope.nodes.values() if node in bases}
        self.outputs = list(tensors)
        return [self.fake_args.swap(tensor) for tensor in tensors.values()]

    def _backward(self, outputs: list[torch.Tensor]) -> None:
        recorder, fake_args, watcher = self._recorder, self.fake_args, self.watcher
        self._roots = outputs
        roots = {number: tensor for number, tensor in enumerate(outputs) if takes_gradient(tensor)}
        sources = [each for each in fake_args.by_fake.values() if each.edge]
        self.has_custom_backward |= has_custom_function(roots.values())
        if roots and sources:
            with fake_args.fake_mode:
                tangents = [torch.empty(root.shape, dtype=root.dtype, device=root.device) for root in roots.values()]
            self.tangents = {number: recorder.add_placeholder(tangent) for number, tangent in zip(roots, tangents)}
            before, calls = watcher.snapshot(), watcher.user_calls
            fake_args.held_by_backward, watcher.on_entry = set(), self._note_what_backward_holds
            try:
                with self._recording(is_backward=True), internals.without_autocast():
                    gradients = internals.gradients_of(list(roots.values()), [x.edge for x in sources], tangents)
            finally:
                fake_args.held_by_backward = watcher.on_entry = None
            self.gradients = {x: recorder.node_of(grad) for x, grad in zip(sources, gradients) if grad is not None}
            for fake_arg in self.gradients:
                recorder.node_of(fake_arg.fake)
            self.has_backward_python = watcher.user_calls > calls
            self.has_custom_backward |= bool(self._substitution.hooked) or self.has_backward_python
            if changes := before.changes():
                raise self._graph_break(changes[0], "in backward")
        for fake_arg in self.scalars.arguments.values() if self.scalars else ():
            recorder.node_of(fake_arg.fake)
        self.nodes = list(recorder.graph.nodes)

    def _note_what_backward_holds(self, frame: FrameType) -> None:
        held = handed_to(frame, state := self.watcher.state)
        self.held_by_backward += [each for each in held if id(each) in state.numbers and not torch.is_tensor(each)]
        assert self.fake_args.held_by_backward is not None
        self.fake_args.held_by_backward.update(map(id, held))

    def _check_that_changes_settle(self) -> None:
        known = set(self.watcher.state.numbers)
        self.watcher.reads.watch(tuple(change.value for change in self.settled))
        for change in self.passed_changes:
            change.ref.write(self._start.contents[change.ref])
        after_first_call = self.watcher.snapshot()
        self.values.begin_call()
        self.functions.begin_call(None)
        self._forward()
        rebound = {(id(module), name) for module, name, _ in self.rebound.values()}
        rebound |= set(map(place_of, self.passed_changes + self.recurring))
        changes = [x for x in self._changes(after_first_call) if place_of(x) not in rebound and not _is_derived(x)]
        self.kept.find(self.settled, changes, known)
        for change in changes:
            if place_of(change) not in map(place_of, self.kept.changes):
                raise self._graph_break(change, "on every call")

    def _check_old_values(self) -> None:
        """Those of the tensors that every call assigns, where the program depends on them."""
        for change in (change for change in self.kept.changes if is_guarded(change, self.focus)):
            if self.has_backward_python and self.kept.is_read(change):
                raise self._graph_break(change, "on every call, and its own backward code may read that")
            # A call holds its state until backward, so without one no call's graph would ever be freed.
            olds = reachable_tensors(self._start.contents[change.ref].get(change.key))
            if self.gradients and any(
                old.requires_grad and self.fake_args.of(old) not in self.gradients for old in olds
            ):
                raise self._graph_break(
                    change, "to a value that needs a gradient, which the next call drops (detach it)"
                )

    def _graph_break(self, change: StateChange, when: str) -> GraphBreak:
        lines = (node.meta["location"] for node in self._recorder.graph.nodes if "location" in node.meta)
        line = self.watcher.writes.line_of(change.ref, change.key) or next(lines, None) or running_line()
        return change.graph_break(replace(line, module=self._paths.get(id(change.ref.owner), "")), when)


def _is_derived(change: StateChange) -> bool:
    """Such a weight is set by every call, and by none read before that."""
    owner = change.ref.owner
    return isinstance(owner, nn.Module) and change.key in internals.derived_attributes(owner)


def _can_repeat(change: StateChange) -> bool:
    """A set has no fixed places."""
    return not change.ref.is_generator and not isinstance(change.ref.owner, (nn.Module, torch.Tensor, set, *ARRAYS))
