"""Recording the ATen ops of forward and backward in a torch.fx graph, writes and views included."""

from __future__ import annotations

import bisect
import itertools
import math
import operator
import traceback
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, fx

from apir.dialect.torch_internals import ASSERTS
from apir.dialect.torch_sizes import SYMBOLIC, from_torch, kernels_for
from apir.errors import Error
from apir.frontend import torch_internals as internals
from apir.frontend.graph_break import GraphBreak
from apir.frontend.inner_tensors import is_wrapper_class
from apir.frontend.tracing.dynamic_shapes import summary
from apir.frontend.tracing.fake_tensors import FakeArgs
from apir.frontend.user_code import Unwatched, is_user_file, running_line
from apir.ir.graph import Location

aten = torch.ops.aten
_MAX_ELEMENTS_TRIED = 2**28
_VALIDATING = {f"torch.distributions.{name}" for name in ("constraints", "continuous_bernoulli", "geometric")}


class GraphScope:
    """The graph that is being recorded: the call's, or that of one function of `torch.cond` or `torch.while_loop`."""

    def __init__(self, outer: GraphScope | None = None) -> None:
        self.outer, self.graph = outer, fx.Graph()
        self.nodes: dict[int, tuple[torch.Tensor, fx.Node]] = {}
        """By the `id` of the tensor."""
        self.lifted: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """By its `id`, each tensor from outside, with the leaf that takes its place. Autograd stops at those."""

    def is_outside(self, tensor: torch.Tensor) -> bool:
        return self.outer is not None and (id(tensor) in self.outer.nodes or self.outer.is_outside(tensor))


class Geometry(NamedTuple):
    """What a tensor was like when it was made. Later ops may change the tensor itself."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> Geometry:
        offset: Any = tensor.storage_offset()
        return Geometry(tuple(tensor.shape), tensor.stride(), offset, tensor.dtype, tensor.device)

    def settled(self) -> Geometry:
        """With the IR's symbolic sizes for PyTorch's, which keep changing until the trace is over."""
        return Geometry(*from_torch(tuple(self)))


class Recorder(internals.DispatchMode):
    """Each op's node has `location` and `is_backward` in its `meta`, and each tensor's node has `geometry`.

    An assertion with `is_read` stands for a check that Python makes, or with `branch` for the answer at a branch.
    """

    def __init__(self, fake_args: FakeArgs, module_paths: dict[int, str]) -> None:
        super().__init__()
        self.scope, self.fake_args, self.module_paths = GraphScope(), fake_args, module_paths
        self.is_backward = False
        self.first_error: Error | None = None
        """The first graph break or error, kept in case the model catches it."""
        self._autograd_numbers = [internals.newest_autograd_node()]
        self._autograd_locations = [replace(running_line(), origin=0)]
        self._origins = 0

    @property
    def graph(self) -> fx.Graph:
        return self.scope.graph

    def graph_break(self, problem: str, kind: type[Error] = GraphBreak) -> Error:
        error = kind(f"cannot capture the model at {self._line()}: {problem}")
        self.first_error = self.first_error or error
        return error

    def node_of(self, tensor: torch.Tensor) -> fx.Node:
        tensor = self.lifted(self.fake_args.swap(tensor))
        if id(tensor) not in self.scope.nodes:
            if id(tensor) not in self.fake_args.by_fake:
                raise self.graph_break("it uses a tensor that no op made, or that is left over from another trace")
            self.add_placeholder(tensor).meta["fake_arg"] = self.fake_args.by_fake[id(tensor)]
        return self.scope.nodes[id(tensor)][1]

    def add_placeholder(self, tensor: torch.Tensor) -> fx.Node:
        with Unwatched():
            return self._track(tensor, self.graph.placeholder("argument"))

    def lifted(self, tensor: torch.Tensor) -> torch.Tensor:
        """In a region, the leaf that takes the place of a tensor from outside. Any other tensor stays."""
        scope = self.scope
        if scope.outer is None or id(tensor) in scope.nodes:
            return tensor
        fake_arg = self.fake_args.by_fake.get(id(tensor))
        if id(tensor) not in scope.lifted and (fake_arg or scope.is_outside(tensor)):
            scope.lifted[id(tensor)] = tensor, (leaf := self.blank(tensor, keeps_strides=True))
            self.add_placeholder(leaf).meta["name"] = fake_arg and next(iter(fake_arg.names), None)
        return scope.lifted.get(id(tensor), (tensor, tensor))[1]

    def blank(self, like: torch.Tensor, requires_grad: bool = False, keeps_strides: bool = False) -> torch.Tensor:
        """A tensor that no op made. With `keeps_strides` it is alike in its need of a gradient too."""
        with Unwatched(), internals.untraced(), (mode := self.fake_args.fake_mode), kernels_for(mode):
            if not keeps_strides:
                return torch.empty_like(like, requires_grad=requires_grad)
            made = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)
            return made.requires_grad_(like.requires_grad)

    def add_op(self, op: Any, operands: list[torch.Tensor], reads: list[fx.Node], results: Any) -> Any:
        """Record an op with regions, which use `reads`."""
        with Unwatched():
            return self._add(op, tuple(map(self.node_of, operands)), {"reads": reads}, operands, results)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with Unwatched(), internals.without_function_modes():
            if isinstance(op, internals.HigherOrderOperator):
                raise self.graph_break(
                    f"the higher-order op {op.name()} is not supported. Write it with plain ops", Error
                )
            if op.namespace in ("prim", "profiler"):
                return op(*args, **kwargs or {})
            if any(map(is_wrapper_class, types)):
                return NotImplemented  # Its own code turns the op into others, on its inner tensors.
            return self._record(op, args, kwargs or {})

    def _record(self, op: Any, args: Any, kwargs: Any) -> Any:
        if "c10d" in op.namespace:
            raise self.graph_break("it calls torch.distributed itself. Write the model as for one device", Error)
        if op is aten.lift_fresh.default and not isinstance(args[0], internals.FakeTensor):
            # The op gets the real tensor, so that `item()` of a literal works.
            literal, result = self.node_of(args[0]), op(*args)
            literal.meta["is_literal"] = True
            return self._add(aten.clone.default, (literal,), {}, [], result)
        args, kwargs = self.fake_args.swap((args, kwargs))
        operands: list[torch.Tensor] = []

        def to_node(item: Any) -> Any:
            if not isinstance(item, torch.Tensor):
                return item
            operands.append(item)
            return self.node_of(item)

        node_args, node_kwargs = fx.node.map_aggregate((args, kwargs), to_node)
        try:
            with kernels_for(self.fake_args.fake_mode):
                result = op(*args, **kwargs)
        except internals.DataDependentOutputException:
            if op is internals.READS_A_NUMBER and self._is_check(node_args[0]):
                self._assume(node_args[0])
                return True
            return self._read_value(op, args, kwargs)
        except internals.DynamicOutputShapeException:
            return self._shape_by_data(op, args, kwargs)
        except internals.UnsupportedOperatorException:
            raise self.graph_break(f"{op} cannot run without data. Give it a kernel with register_fake") from None
        except Error:
            raise
        except (RuntimeError, AssertionError, TypeError) as error:
            if op.namespace == "aten" and not _runs_on_zeros(op, args, kwargs):
                raise
            raise self.graph_break(f"{op} failed on tensors without data. {error}") from error
        return self._add(op, node_args, node_kwargs, operands, result)

    def _assume(self, node: fx.Node) -> fx.Node:
        """Record that the tensor has to be true."""
        self._add(aten._assert_async.default, (node,), {}, [], ())
        (assertion := next(reversed(self.graph.nodes))).meta["is_read"] = True
        return assertion

    def _is_check(self, node: fx.Node) -> bool:
        """Whether Python reads the tensor only to raise if it is false. The trace goes on as if it were true."""
        if node.meta["geometry"].dtype != torch.bool:
            return False
        source: Any = node.args[0] if node.target is operator.getitem else node
        if source.target is aten._is_all_true.default:
            return True
        frames = (frame for frame, _ in traceback.walk_stack(None))
        inner = itertools.takewhile(lambda frame: not is_user_file(frame.f_code.co_filename), frames)
        return any(
            (frame.f_globals.get("__name__") in _VALIDATING and source.target is aten.all.default)
            or frame.f_code is ASSERTS
            for frame in inner
        )

    def _read_value(self, op: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def _shape_by_data(self, op: Any, args: Any, kwargs: Any) -> Any:
        raise self.graph_break(
            f"the shape of the result of {op} depends on the data. Keep the shape and mask with torch.where"
        ) from None

    def _add(self, op: Any, args: Any, kwargs: Any, operands: list[torch.Tensor], result: Any) -> Any:
        node = self.graph.call_function(op, name="op")
        # Given at once, symbolic sizes would draw a warning from torch.fx.
        node.args, node.kwargs = args, kwargs
        node.meta.update(location=self._locate(op, operands), is_backward=self.is_backward)
        node.meta["in_checkpoint"] = internals.IN_CHECKPOINT.get()
        is_sequence = isinstance(result, tuple | list)
        tensors = [item for item in (result if is_sequence else [result]) if isinstance(item, torch.Tensor)]
        if any(tensor.layout is not torch.strided for tensor in tensors):
            raise self.graph_break(f"{op} gives a sparse tensor, which is not supported. Use sparse=False", Error)
        node.meta["results"] = [Geometry.of(tensor) for tensor in tensors]
        for index, tensor in enumerate(tensors):
            # A tensor that was written to keeps its node, unless the op made it another view.
            if id(tensor) not in self.scope.nodes or torch.Tag.inplace_view in op.tags:
                self._track(tensor, self.graph.call_function(operator.getitem, (node, index), name="item"))
        return result

    def _track(self, tensor: torch.Tensor, node: fx.Node) -> fx.Node:
        self.scope.nodes[id(tensor)] = tensor, node
        node.meta["geometry"] = Geometry.of(tensor)
        return node

    def _line(self) -> Location:
        if not self.is_backward:
            return running_line(self.module_paths)
        # A node that no op of its own made, such as that of a write to a view, goes with the op before it.
        number = internals.running_autograd_node()
        index = 0 if number is None else bisect.bisect_right(self._autograd_numbers, number)
        return self._autograd_locations[index - 1]

    def _locate(self, op: Any, operands: list[torch.Tensor]) -> Location:
        location = replace(self._line(), op=op.overloadpacket.__name__)
        if self.is_backward:
            return location
        number, in_function = internals.newest_autograd_node(), internals.in_custom_function()
        is_new = number != self._autograd_numbers[-1]
        if in_function and not is_new:
            return replace(location, origin=self._autograd_locations[-1].origin)
        location = replace(location, origin=self._origins)
        self._origins += 1
        if is_new and (in_function or any(operand.requires_grad for operand in operands)):
            self._autograd_numbers.append(number)
            self._autograd_locations.append(location)
        return location


def _runs_on_zeros(op: Any, args: Any, kwargs: Any) -> bool:
    """Whether the real kernel takes what the fake one has refused."""

    def real(item: Any) -> Any:
        if not isinstance(item, Tensor):
            return summary(item) if isinstance(item, SYMBOLIC) else item
        shape, strides = summary((tuple(item.shape), item.stride()))
        if math.prod(shape) > _MAX_ELEMENTS_TRIED:
            raise MemoryError
        storage = torch.zeros(
            1 + sum(max(n - 1, 0) * step for n, step in zip(shape, strides)), dtype=item.dtype, device="cpu"
        )
        return storage.as_strided(shape, strides)

    if torch.Tag.nondeterministic_seeded in op.tags:
        return False
    with internals.untraced():
        try:
            args, kwargs = fx.node.map_aggregate((args, kwargs), real)
            op(*args, **kwargs)
        except Exception:
            return False
    return True


class _Borrowed(NamedTuple):
    real: Tensor
    fake: Tensor
    contents: bytes
    line: Location


class LiteralRecorder(Recorder):
    """It also notes tensors on foreign memory, as from `torch.from_numpy`, whose values the graph copies."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._borrowed: list[_Borrowed] = []

    def _record(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = super()._record(op, args, kwargs)
        if op is torch.ops.aten.lift_fresh.default and internals.is_real(args[0]):
            with internals.untraced():
                if not args[0].untyped_storage().resizable():
                    self.note_shared_memory(args[0], result)
        return result

    def note_shared_memory(self, real: Tensor, fake: Tensor) -> None:
        self._borrowed.append(_Borrowed(real, fake, real.numpy().tobytes(), running_line()))

    def check_borrowed_memory(self, lasting: Iterable[Any], roots: Iterable[fx.Node]) -> None:
        """`lasting` are the objects that outlive the call, and `roots` own the memory of the results."""
        arrays = [each for each in lasting if isinstance(each, numpy.ndarray)] if self._borrowed else []
        roots = set(roots)
        for real, fake, contents, line in self._borrowed:
            is_returned = self.scope.nodes.get(id(fake), (None, None))[1] in roots
            with internals.untraced():
                is_written = internals.is_written(fake) or real.numpy().tobytes() != contents
                is_shared = is_returned and any(numpy.may_share_memory(real.numpy(), each) for each in arrays)
            if is_written or is_shared:
                raise GraphBreak(
                    f"cannot capture the model at {line}: it makes a tensor that shares memory with an array, and "
                    f"{'writes to one of them' if is_written else 'returns it'}. Use torch.tensor(array), or a buffer"
                )
