"""Running the model on stand-ins, forward and backward, and leaving no mark on it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn

from apir.errors import Error
from apir.frontend import torch_internals as internals
from apir.frontend.annotate import ACTIVE
from apir.frontend.autograd_graph import has_custom_function, takes_gradient
from apir.frontend.control_flow import ControlFlow
from apir.frontend.effects import PASSED, Change, line_that_makes, tensors_in
from apir.frontend.fetch import collecting
from apir.frontend.fingerprint import Fingerprint
from apir.frontend.invocation import Invocation
from apir.frontend.passed import can_repeat
from apir.frontend.places import places_in
from apir.frontend.recorder import Recorder
from apir.frontend.refusal import Refusal
from apir.frontend.returned import view_of
from apir.frontend.stand_ins import StandIn, StandIns, Substitution
from apir.frontend.structure import flatten
from apir.frontend.symbols import Symbols
from apir.frontend.watcher import Watcher
from apir.ir.mesh import Mesh
from apir.ir.module import Role


class Trace:
    """The graph of one call, and what its nodes mean to the caller."""

    def __init__(
        self,
        invocation: Invocation,
        mesh: Mesh,
        device: torch.device,
        same_inputs: Sequence[int],
        symbols: Symbols | None = None,
        lists_calls: bool = False,
    ) -> None:
        """In the place of each input, the model gets the stand-in of the one that `same_inputs` names."""
        self._invocation, self._mesh, self._same_inputs = invocation, mesh, same_inputs
        self._paths = {id(module): path for path, module in invocation.model.named_modules()}
        self._symbols, self.stand_ins = symbols, StandIns(device, symbols)
        self._recorder, self._substitution = self._modes()
        self.calls = self._substitution.calls = [] if lists_calls else None
        self.passed_changes: list[Change] = []
        """What the call does to the objects that it is passed. In `tree` their values follow those of `settled`."""
        self.rebound: dict[StandIn, tuple[nn.Module, str, fx.Node]] = {}
        """For `self.buffer = ...`: the module, the name and the new value."""
        self.settled: list[Change] = []
        """What the first call sets and later calls leave alone. The values follow the model's result in `tree`."""
        self.tangents: dict[int, fx.Node] = {}
        self.gradients: dict[StandIn, fx.Node] = {}
        self.has_custom_backward = False
        if any(isinstance(module, torch.jit.ScriptModule) for module in invocation.model.modules()):
            raise Error("a TorchScript module cannot be captured; compile the module that it was made from")
        self.watcher = Watcher(invocation.state, self._recorder.refuse)
        try:
            with internals.tracing_settings():
                self._run()
        finally:
            self.watcher.restore()

    def _modes(self) -> tuple[Recorder, Substitution]:
        recorder = Recorder(self.stand_ins, self._paths)
        return recorder, ControlFlow(recorder, lambda: self.watcher)

    def _prepare(self) -> set[int]:
        """Returns the ids of the objects that only the call's arguments reach."""
        invocation, recorder = self._invocation, self._recorder
        self._install_stand_ins()
        self.inputs = [
            self.stand_ins.make(real, Role.INPUT, [name], self._symbols and self._symbols.geometry(number, real))
            for number, (real, name) in enumerate(zip(invocation.inputs, invocation.input_names()))
        ]
        for stand_in in self.inputs:
            recorder.node_of(stand_in.fake)
        self._args, self._kwargs = invocation.with_inputs([self.inputs[number].fake for number in self._same_inputs])
        self.passed_objects = invocation.passed_objects((self._args, self._kwargs))
        passed = {id(each) for each in invocation.state.objects[invocation.first_argument_object :]}
        containers = Fingerprint(invocation.state)
        containers.add((self._args, self._kwargs))
        passed |= {id(each) for each in containers.objects[len(invocation.state.objects) :]}
        self.watcher.watch((self._args, self._kwargs))
        for stand_in in self.stand_ins.by_fake.values():
            self.watcher.keep(places_in(stand_in.fake))
        return passed

    def _run(self) -> None:
        passed, recorder = self._prepare(), self._recorder
        self._start = self.watcher.snapshot()
        returned = self._forward()
        changes = self._start.changes()
        self.passed_changes = [change for change in changes if id(change.place.owner) in passed]
        self._check_passed_changes(returned)
        changes = [change for change in changes if id(change.place.owner) not in passed]
        self.settled = [change for change in changes if not self._note_rebound_buffer(change)]
        for change in self.settled:
            if change.place.is_generator or isinstance(change.place.owner, torch.Tensor):
                raise self._refusal(change, "as it runs", from_start=True)
            if isinstance(change.value, nn.Parameter):
                raise self._refusal(change, "to another parameter", from_start=True)
        self._note_writes_with_gradient()
        outputs = self._flatten(returned, passed)
        self.end_of_forward = recorder.graph.placeholder("end_of_forward")
        before_backward = self.watcher.snapshot()
        self._backward(outputs)
        self.nodes = list(recorder.graph.nodes)
        if changes := before_backward.changes():
            before_backward.restore()
            location = line_that_makes(changes[0], self._step, self._paths)
            raise changes[0].refusal(location, "in backward")
        self.views = {
            node: view_of(node, tensor, self.outputs, self.has_custom_backward)
            for node, tensor in zip(self.outputs, outputs)
        }
        if self.settled:
            self._check_that_changes_settle()

    def _install_stand_ins(self) -> None:
        model, stand_ins = self._invocation.model, self.stand_ins
        for name, parameter in model.named_parameters(remove_duplicate=False):
            stand_ins.of(parameter, Role.PARAMETER, name)
        for name, buffer in model.named_buffers(remove_duplicate=False):
            stand_ins.of(buffer, Role.BUFFER, name)
        for path, module in model.named_modules():
            for entries in (*internals.members_of(vars(module)), vars(module)):
                for name, value in entries.items():
                    if isinstance(value, torch.Tensor):
                        entries[name] = stand_ins.of(value, Role.CONSTANT, f"{path}.{name}".lstrip(".")).fake

    @contextlib.contextmanager
    def _recording(self, is_backward: bool) -> Iterator[None]:
        recorder = self._recorder
        recorder.is_backward = is_backward
        token = ACTIVE.set((recorder, self._mesh))
        try:
            with self.stand_ins.fake_mode, recorder, self._substitution, self.watcher.following():
                yield
        except Exception:
            if recorder.refusal is None:
                raise
        finally:
            ACTIVE.reset(token)
        if recorder.refusal is not None:
            raise recorder.refusal

    def _forward(self) -> Any:
        with self._recording(is_backward=False), collecting() as self._fetched:
            return self._invocation.forward(*self._args, **self._kwargs)

    def _step(self) -> None:
        self._backward(tensors_in(self._forward(), self._invocation.state))

    def _check_passed_changes(self, returned: Any) -> None:
        """With gradients, `create_graph=True` could not repeat the call."""
        if not self.passed_changes:
            return
        live, reached = self._invocation.passed_objects(), self.watcher.state.numbers
        # A change to a copy does not show where the model reaches the original in another way.
        known = {id(each) for each, real in zip(self.passed_objects, live) if each is real or id(real) not in reached}
        tensors = tensors_in((returned, [change.value for change in self.passed_changes]), self._invocation.state)
        is_simple = len(set(map(id, live))) == len(live) and not any(tensor.requires_grad for tensor in tensors)
        for change in self.passed_changes:
            if not (is_simple and can_repeat(change) and id(change.place.owner) in known):
                raise self._refusal(change, PASSED, from_start=True)

    def _note_rebound_buffer(self, change: Change) -> bool:
        module, new = change.place.owner, change.value
        old = self.stand_ins.by_fake.get(id(self._start.contents[change.place].get(change.key)))
        if old is None or old.role != Role.BUFFER or len(old.names) > 1 or not isinstance(new, torch.Tensor):
            return False
        if not isinstance(module, nn.Module) or internals.members_of(vars(module))[1].get(change.key) is not new:
            return False
        if (new.shape, new.dtype) != (old.fake.shape, old.fake.dtype):
            return False
        if new.requires_grad:
            raise self._refusal(change, "to a value that needs a gradient (detach it)", from_start=True)
        self._recorder.node_of(old.fake)
        self.rebound[old] = module, change.key, self._recorder.node_of(new)
        return True

    def _note_writes_with_gradient(self) -> None:
        self.overwritten: dict[fx.Node, StandIn] = {}
        """The inputs that the model fills with values that need a gradient. Each is an output too."""
        for each in self.stand_ins.by_fake.values():
            if each.is_written_with_gradient:
                if each.role != Role.INPUT:
                    what = repr(each.names[0]) if each.names else "a tensor that outlives the call"
                    raise Refusal(
                        f"cannot capture the model: it stores a value that needs a gradient in {what}; detach it"
                    )
                self.overwritten[self._recorder.node_of(each.fake)] = each

    def _flatten(self, returned: Any, passed: set[int]) -> list[torch.Tensor]:
        """Sets `tree`, `leaves` and `outputs`, and returns the tensors of the outputs."""
        state = self.watcher.state
        kept = {number for number in state.numbers if number not in passed}
        kept.update(map(id, self.passed_objects if self.passed_changes else ()))
        for change in self.settled:
            if any(tensor.requires_grad for tensor in tensors_in(change.value, state)):
                raise self._refusal(change, "to a value that needs a gradient", from_start=True)
        stored = [change.value for change in self.settled + self.passed_changes]
        self.tree, leaves = flatten((returned, stored, self._fetched), kept)
        self.leaves = [self._recorder.node_of(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        for leaf in leaves:
            if isinstance(leaf, torch.Tensor) or id(leaf) in kept:
                continue
            if isinstance(leaf, Iterator) or not all(map(internals.is_real, tensors_in(leaf, self._invocation.state))):
                raise Refusal(
                    f"cannot capture the model: it returns or keeps a {type(leaf).__name__}, whose tensors apir cannot "
                    "replace. Use tuples, lists, dicts, dataclasses or plain objects"
                )
        tensors = {node: leaf for node, leaf in zip(self.leaves, leaves) if isinstance(node, fx.Node)}
        tensors |= {node: each.fake for node, each in self.overwritten.items()}
        self.outputs = list(tensors)
        return [self.stand_ins.swap(tensor) for tensor in tensors.values()]

    def _backward(self, outputs: list[torch.Tensor]) -> None:
        recorder = self._recorder
        roots = {number: tensor for number, tensor in enumerate(outputs) if takes_gradient(tensor)}
        sources = [each for each in self.stand_ins.by_fake.values() if each.edge]
        self.has_custom_backward |= has_custom_function(roots.values())
        if not roots or not sources:
            return
        with self.stand_ins.fake_mode:
            tangents = [torch.empty(root.shape, dtype=root.dtype, device=root.device) for root in roots.values()]
        self.tangents = {number: recorder.add_placeholder(tangent) for number, tangent in zip(roots, tangents)}
        calls = self.watcher.user_calls
        with self._recording(is_backward=True), internals.without_autocast():
            edges: list[Any] = [each.edge for each in sources]
            gradients = torch.autograd.grad(list(roots.values()), edges, tangents, allow_unused=True)
        self.gradients = {each: recorder.node_of(grad) for each, grad in zip(sources, gradients) if grad is not None}
        for stand_in in self.gradients:
            recorder.node_of(stand_in.fake)
        self.has_custom_backward |= self._substitution.saw_tensor_hook or self.watcher.user_calls > calls

    def _check_that_changes_settle(self) -> None:
        self.watcher.watch(tuple(change.value for change in self.settled))
        for change in self.passed_changes:
            change.place.write(self._start.contents[change.place])
        after_first_call = self.watcher.snapshot()
        self._forward()
        rebound = {(id(module), name) for module, name, _ in self.rebound.values()}
        rebound |= {(id(change.place.owner), change.key) for change in self.passed_changes}
        for change in after_first_call.changes():
            if (id(change.place.owner), change.key) not in rebound:
                raise self._refusal(change, "on every call", from_start=False)

    def _refusal(self, change: Change, when: str, from_start: bool) -> Refusal:
        (self._start if from_start else self.watcher.snapshots[-1]).restore()
        return change.refusal(line_that_makes(change, self._forward, self._paths), when)
