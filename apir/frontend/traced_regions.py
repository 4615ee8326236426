"""A branch or a loop as one op of the trace and one node of autograd. Each region's graph holds its backward too."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from apir.frontend import torch_internals as internals
from apir.frontend.autograd_graph import leaves_behind, takes_gradient
from apir.frontend.recorder import Recorder
from apir.frontend.scopes import Scope

Gradients = Sequence[Tensor | None]


class Region:
    def __init__(self, name: str, recorder: Recorder) -> None:
        self.name, self.scope, self._recorder = name, Scope(recorder.scope), recorder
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
            raise self._recorder.refuse(
                "inside torch.cond or torch.while_loop, an autograd.Function takes a tensor from outside that needs a "
                "gradient. Pass that as an operand"
            )

    def with_tensors(self, tensors: Sequence[Tensor]) -> Any:
        """What the function returned, with these in the place of its tensors."""
        rest = iter(tensors)
        return internals.tree_unflatten(
            [next(rest) if isinstance(x, Tensor) else x for x in self.leaves], self.structure
        )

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


class Traced:
    """The target of the op's node in the graph, and of its backward op's."""

    __name__: str
    is_view, tags = False, ()

    def __init__(self, recorder: Recorder, regions: list[Region], leading: list[Tensor]) -> None:
        """`leading` has the predicate, or the first values of those that are carried."""
        self._recorder, self.regions, self._leading = recorder, regions, leading
        read = {id(tensor): tensor for region in regions for tensor in region.inputs()}
        self._inputs = list(read.values())
        self.overloadpacket = self

    def __call__(self, *args: Any) -> Any:
        raise NotImplementedError("the recorded graph never runs")

    def forward(self) -> tuple[Tensor, ...]:
        return self._record(self._leading, self._blanks(self.regions[-1].outputs))

    def backward(self, tangents: Gradients, needs: Sequence[bool]) -> Gradients:
        raise NotImplementedError

    def _apply(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        return _Node.apply(self, *map(self._recorder.lifted, inputs))

    def checked_backward(self, tangents: Gradients, needs: Sequence[bool]) -> Gradients:
        if torch.is_grad_enabled() or len(self.regions[-1].sources) > 1:
            raise self._recorder.refuse(f"it differentiates torch.{self.__name__} twice")
        return self.backward(tangents, needs)

    def _record(self, operands: Sequence[Tensor], results: list[Tensor]) -> tuple[Tensor, ...]:
        reads = [node for region in self.regions for node in region.sources[-1].values()]
        return self._recorder.add_op(self, list(operands), reads, tuple(results))

    def _blanks(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [self._recorder.blank(each) for each in tensors]


class TracedCond(Traced):
    __name__ = "cond"

    def apply(self) -> tuple[Tensor, ...]:
        return self._apply(self._inputs)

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


class TracedLoop(Traced):
    __name__ = "while_loop"

    def apply(self) -> tuple[Tensor, ...]:
        return self._apply([*self._leading, *self._inputs])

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


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, traced: Traced, *inputs: Tensor) -> tuple[Tensor, ...]:
        # The recorded graph holds it. A cycle through autograd's nodes would never be collected.
        ctx.traced, ctx.is_control_flow = weakref.ref(traced), True
        ctx.set_materialize_grads(False)
        return traced.forward()

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.traced().checked_backward(tangents, ctx.needs_input_grad[1:])
