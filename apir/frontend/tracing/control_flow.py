"""Tracing `torch.cond` and `torch.while_loop`, each as one op of the trace and one node of autograd.

Each of their functions is traced once, into a graph of its own that holds its backward too.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from apir.containers import tree_flatten, tree_unflatten
from apir.frontend import torch_internals as internals
from apir.frontend.guards.fingerprint import Fingerprint
from apir.frontend.guards.side_effects import StateSnapshot, state_refs_in
from apir.frontend.guards.watcher import CodeWatcher
from apir.frontend.patches import swapped_in_functions
from apir.frontend.tracing.backward import leaves_behind, takes_gradient
from apir.frontend.tracing.embeddings import LOOKUPS
from apir.frontend.tracing.fake_tensors import FakeSubstitution
from apir.frontend.tracing.recorder import GraphScope, Recorder
from apir.frontend.user_code import Unwatched
from apir.ir.definition import variety
from apir.ir.graph import MAX_REGION_DEPTH

MAX_UNROLLED_TRIPS = 256
Gradients = Sequence[Tensor | None]


class ControlFlow(FakeSubstitution):
    """Inside a region it also swaps each tensor from outside for the region's own."""

    def __init__(self, recorder: Recorder, watcher: Callable[[], CodeWatcher]) -> None:
        super().__init__(recorder.fake_args, recorder.graph_break)
        self._recorder, self._watcher, self._depth = recorder, watcher, 0

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function is not internals.COND and function is not internals.WHILE_LOOP:
            function = LOOKUPS.get(function, function)
            return function(*self._lifted(args), **self._lifted(kwargs)) if self._depth else function(*args, **kwargs)
        try:
            return self._cond(*args) if function is internals.COND else self._while_loop(*args)
        except RuntimeError as error:
            # If it is a mistake of the model's, running in eager fallback will show that.
            raise self._graph_break(f"torch.{function.name()} failed on tensors without data. {error}") from error

    def _lifted(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._recorder.lifted(self._fake_args.swap(value))
        if type(value) in (tuple, list):
            return type(value)(map(self._lifted, value))
        if type(value) is slice:
            return slice(*self._lifted([value.start, value.stop, value.step]))
        return {key: self._lifted(item) for key, item in value.items()} if type(value) is dict else value

    def _cond(self, predicate: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
        if not isinstance(predicate, Tensor):
            with self:
                return (if_true if predicate else if_false)(*operands)
        first, second = self._region("then", if_true, (), operands), self._region("else", if_false, (), operands)
        if first.structure != second.structure or _summary(first.leaves) != _summary(second.leaves):
            raise self._graph_break(
                "the branches of torch.cond differ in the shapes, dtypes or numbers that they return"
            )
        return first.with_tensors(TracedCond(self._recorder, [first, second], [predicate]).apply())

    def _while_loop(self, condition: Any, body: Any, carried: Sequence[Any], others: Sequence[Any]) -> Any:
        if not all(isinstance(each, Tensor) for each in carried):
            return self._unrolled(condition, body, carried, others)
        with torch.no_grad():
            test = self._region("condition", condition, carried, others)
        step = self._region("body", body, carried, others)
        if _summary(test.leaves) != [((), torch.bool)]:
            raise self._graph_break("the condition of torch.while_loop returns something other than one boolean tensor")
        if _summary(step.leaves) != _summary(carried):
            raise self._graph_break("the body of torch.while_loop changes the shapes or dtypes of what it carries")
        initial = self._lifted(list(carried))
        return step.with_tensors(TracedLoop(self._recorder, [test, step], initial).apply(initial))

    def _unrolled(self, condition: Any, body: Any, carried: Sequence[Any], others: Sequence[Any]) -> Any:
        """A loop that counts in Python takes the same trips in every call."""
        returned = None
        with self:
            for _ in range(MAX_UNROLLED_TRIPS + 1):
                if isinstance(goes_on := condition(*carried, *others), Tensor) or (returned is None and not goes_on):
                    break
                if not goes_on:
                    return returned
                returned = body(*carried, *others)
                carried = tree_flatten(returned)[0]
        raise self._graph_break(
            f"torch.while_loop carries a Python number, and does not take a fixed 1 to {MAX_UNROLLED_TRIPS} trips. "
            "Carry a tensor"
        )

    def _region(self, name: str, function: Any, carried: Sequence[Tensor], others: Sequence[Any]) -> TracedRegion:
        if self._depth == MAX_REGION_DEPTH:
            raise self._graph_break(f"torch.cond and torch.while_loop are nested more than {MAX_REGION_DEPTH} deep")
        region = TracedRegion(name, self._recorder)
        self._depth += 1
        try:
            with self._without_side_effects(function), region.entered(), swapped_in_functions(self._lifted):
                args = [*map(region.carry, carried), *self._lifted(list(others))]
                with self:
                    returned = function(*args)
                leaves, structure = tree_flatten(returned)
                region.end_forward(self._lifted(leaves), structure)
        finally:
            self._depth -= 1
        return region

    @contextlib.contextmanager
    def _without_side_effects(self, function: Any) -> Iterator[None]:
        """They would happen once, whether or not the region runs."""
        watcher = self._watcher()
        with Unwatched(), internals.untraced():
            reached = Fingerprint(watcher.state)
            start = len(reached.objects)
            reached.add(function)
            refs = (ref for each in reached.objects[start:] for ref in state_refs_in(each))
            local = StateSnapshot(lambda *_: True, refs)
            lasting = watcher.snapshot()
        try:
            yield
        finally:
            watcher.snapshots.remove(lasting)
        with Unwatched(), internals.untraced():
            changes = [*lasting.changes(), *local.changes()]
            local.restore()
        if changes:
            what = changes[0].ref.what.replace("{}", repr(changes[0].key))
            what = f"draws {what} random numbers" if changes[0].ref.is_generator else f"changes {what}"
            raise self._graph_break(f"a function of torch.cond or torch.while_loop {what}. Do that outside it")


def _summary(leaves: Sequence[Any]) -> list[Any]:
    return [(tuple(each.shape), each.dtype) if isinstance(each, Tensor) else (variety(each), each) for each in leaves]


class TracedRegion:
    def __init__(self, name: str, recorder: Recorder) -> None:
        self.name, self.scope, self._recorder = name, GraphScope(recorder.scope), recorder
        self.carried: list[Tensor] = []
        self.tangents: list[fx.Node] = []
        """In a loop, the arguments of backward that stand for the gradients of the carried values."""
        self.gradients: list[fx.Node] = []
        self.sources: list[dict[fx.Node, fx.Node]] = []
        """For forward and then for backward, the node outside that each argument stands for."""

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        outer, self._recorder.scope = self._recorder.scope, self.scope
        try:
            yield
        finally:
            self._recorder.scope = outer
        pairs = [(self.node_of(leaf), tensor) for tensor, leaf in self.scope.lifted.values()]
        used = [(node, tensor) for node, tensor in pairs if node.users or node in (*self.results, *self.gradients)]
        self.sources.append({node: self._recorder.node_of(tensor) for node, tensor in used})

    def node_of(self, tensor: Tensor) -> fx.Node:
        return self.scope.nodes[id(tensor)][1]

    def carry(self, initial: Tensor) -> Tensor:
        """A later trip may give it a value that needs a gradient, even if the first has none."""
        may_need = torch.is_grad_enabled() and (initial.is_floating_point() or initial.is_complex())
        self.carried.append(self._recorder.blank(initial, requires_grad=may_need))
        self._recorder.add_placeholder(self.carried[-1])
        return self.carried[-1]

    def end_forward(self, leaves: list[Any], structure: Any) -> None:
        self.leaves, self.structure = leaves, structure
        self.outputs = [each for each in leaves if isinstance(each, Tensor)]
        self.results = [self._recorder.node_of(each) for each in self.outputs]
        self.forward_nodes = len(self.scope.graph.nodes)
        self.reached = [set(map(id, leaves_behind(each))) for each in self.outputs]
        if not all(reached <= self.scope.nodes.keys() for reached in self.reached):
            raise self._recorder.graph_break(
                "inside torch.cond or torch.while_loop, an autograd.Function takes a tensor from outside that needs a "
                "gradient. Pass that as an operand"
            )

    def with_tensors(self, tensors: Sequence[Tensor]) -> Any:
        """What the function returned, with these in the place of its tensors."""
        rest = iter(tensors)
        return tree_unflatten([next(rest) if isinstance(x, Tensor) else x for x in self.leaves], self.structure)

    def inputs(self) -> list[Tensor]:
        return [tensor for tensor, leaf in self.scope.lifted.values() if self.node_of(leaf) in self.sources[0]]

    def leaf_for(self, tensor: Tensor) -> Tensor | None:
        return self.scope.lifted.get(id(tensor), (None, None))[1]

    def differentiate(self, tangents: Gradients, leaves: Gradients) -> list[Tensor | None]:
        pairs = [(y, dy) for y, dy in zip(self.outputs, tangents) if dy is not None and takes_gradient(y)]
        asked = [each for each in leaves if each is not None and each.requires_grad]
        if not pairs or not asked:
            return [None] * len(leaves)
        roots, given = [y for y, _ in pairs], [self._recorder.lifted(dy) for _, dy in pairs]
        found = dict(zip(map(id, asked), torch.autograd.grad(roots, asked, given, allow_unused=True)))
        return [found.get(id(each)) for each in leaves]


class TracedControlOp:
    """The target of the op's node in the graph, and of its backward op's."""

    __name__: str
    is_view, tags = False, ()

    def __init__(self, recorder: Recorder, regions: list[TracedRegion], leading: list[Tensor]) -> None:
        """`leading` has the predicate, or the first values of those that are carried."""
        self._recorder, self.regions, self._leading = recorder, regions, leading
        read = {id(tensor): tensor for region in regions for tensor in region.inputs()}
        self._inputs = list(read.values())
        self.overloadpacket = self

    def __call__(self, *args: Any) -> Any:
        raise NotImplementedError("the recorded graph never runs")

    def apply(self, carried: Sequence[Tensor] = ()) -> tuple[Tensor, ...]:
        return _ControlFunction.apply(self, *map(self._recorder.lifted, (*carried, *self._inputs)))

    def forward(self) -> tuple[Tensor, ...]:
        return self._record(self._leading, self._blanks(self.regions[-1].outputs))

    def backward(self, tangents: Gradients, needs: Sequence[bool]) -> Gradients:
        raise NotImplementedError

    def checked_backward(self, tangents: Gradients, needs: Sequence[bool]) -> Gradients:
        if torch.is_grad_enabled() or len(self.regions[-1].sources) > 1:
            raise self._recorder.graph_break(f"it differentiates torch.{self.__name__} twice")
        return self.backward(tangents, needs)

    def _record(self, operands: Sequence[Tensor], results: list[Tensor]) -> tuple[Tensor, ...]:
        reads = [node for region in self.regions for node in region.sources[-1].values()]
        return self._recorder.add_op(self, list(operands), reads, tuple(results))

    def _blanks(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [self._recorder.blank(each) for each in tensors]


class TracedCond(TracedControlOp):
    __name__ = "cond"

    def backward(self, tangents: Gradients, needs: Sequence[bool]) -> Gradients:
        """As in PyTorch, what only the other branch reads gets zeros, and not None."""
        found = []
        for region in self.regions:
            with region.entered():
                leaves = [region.leaf_for(each) if need else None for each, need in zip(self._inputs, needs)]
                gradients = enumerate(region.differentiate(tangents, leaves))
                found.append({i: self._recorder.node_of(each) for i, each in gradients if each is not None})
                region.gradients = list(found[-1].values())
        shared = [index for index in found[0] if index in found[1]]
        own = [[index for index in each if index not in shared] for each in found]
        for region, nodes, rest in zip(self.regions, found, own):
            region.gradients = [nodes[index] for index in (*shared, *rest)]
        self.own_results, order = (len(own[0]), len(own[1])), [*shared, *own[0], *own[1]]
        results = dict(zip(order, self._record([], self._blanks([self._inputs[index] for index in order]))))
        return _or_zeros(results, self._inputs, needs)


class TracedLoop(TracedControlOp):
    __name__ = "while_loop"

    def backward(self, tangents: Gradients, needs: Sequence[bool]) -> Gradients:
        body, inputs = self.regions[-1], [*self._leading, *self._inputs]
        leaves = [*body.carried, *map(body.leaf_for, self._inputs)]
        active = {id(leaf) for leaf, need in zip(leaves, needs) if need and leaf is not None}
        while more := {id(leaf) for leaf, reached in zip(body.carried, body.reached) if reached & active} - active:
            active |= more
        carried = [index for index, leaf in enumerate(body.carried) if id(leaf) in active]
        last = [_zeros_like(inputs[i]) if (given := tangents[i]) is None else given for i in carried]
        with body.entered():
            incoming = dict(zip(carried, self._blanks(last)))
            body.tangents = list(map(self._recorder.add_placeholder, incoming.values()))
            gradients = body.differentiate(
                [incoming.get(index) for index in range(len(body.carried))],
                [leaf if id(leaf) in active else None for leaf in leaves],
            )
            order = [i for i, each in enumerate(gradients) if i in incoming or each is not None]
            each_trip = [_zeros_like(inputs[i]) if (each := gradients[i]) is None else each for i in order]
            body.gradients = list(map(self._recorder.node_of, each_trip))
        results = dict(zip(order, self._record(last, self._blanks([inputs[index] for index in order]))))
        return _or_zeros(results, inputs, needs)


def _zeros_like(tensor: Tensor) -> Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _or_zeros(found: dict[int, Tensor], inputs: Sequence[Tensor], needs: Sequence[bool]) -> Gradients:
    return [None if not needs[i] else found[i] if i in found else _zeros_like(x) for i, x in enumerate(inputs)]


class _ControlFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, traced: TracedControlOp, *inputs: Tensor) -> tuple[Tensor, ...]:
        # The recorded graph holds it. A cycle through autograd's nodes would never be collected.
        ctx.traced, ctx.is_control_flow = weakref.ref(traced), True
        ctx.set_materialize_grads(False)
        return traced.forward()

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.traced().checked_backward(tangents, ctx.needs_input_grad[1:])
