"""`x.split(counts.tolist())`, a loop over the chunks, and `torch.cat`, where the counts depend on weights.

The chunks' lengths are not known, but their sum is. So the calls on a chunk are only noted. If every chunk has had the
same calls when they are joined, each call is recorded once for all rows, and a matmul becomes a grouped one. Any other
use of a count or a chunk is a graph break.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn import functional as F

from apir.containers import tree_flatten, tree_leaves, tree_unflatten
from apir.dialect.rules.helpers import aten, ops
from apir.errors import Error
from apir.frontend import torch_internals as internals
from apir.frontend.guards.fingerprint import ATOMS
from apir.frontend.tracing.backward import takes_gradient
from apir.frontend.tracing.values import ValueRecorder
from apir.frontend.unknown_numbers import Count

_ROWS = 3
"""Of the fake tensor of a chunk. The model never learns it."""
_SPLITS = (torch.split, Tensor.split)
_JOINS = (torch.cat, torch.concat, torch.concatenate)
_MATMULS = (torch.mm, torch.matmul, Tensor.mm, Tensor.matmul, Tensor.__matmul__)
_IGNORE_ROWS = (Tensor.dim, *(getattr(Tensor, name).__get__ for name in ("dtype", "device", "ndim")))
_WITHOUT_OPS = (Tensor.requires_grad_, Tensor.detach_, torch.detach_)
"""They change a tensor, and no dispatch mode sees that."""
_CUTS = (aten.split.Tensor, aten.split_with_sizes.default, aten.slice.Tensor)
_TRANSPOSES = [(aten.t.default, ()), (aten.permute.default, (1, 0))]
_TRANSPOSES += [(aten.transpose.int, dims) for dims in ((0, 1), (1, 0), (-1, -2), (-2, -1))]
_ADVICE = "Give all the same matmuls and elementwise ops and join them with torch.cat, or use F.grouped_mm"


@dataclass(eq=False)
class _Call:
    """One that has made chunks: a split, with its tensor and counts for leaves, or else a call on other chunks."""

    function: Any
    leaves: list[Any]
    tree: Any
    state: Any
    """What must not change before it is recorded."""


class _Chunk(NamedTuple):
    fake: Tensor
    counts: Tensor
    number: int
    """Among the counts."""
    call: _Call
    result: int


class SplitByCounts:
    def __init__(self, recorder: ValueRecorder, hooked: dict[int, Tensor]) -> None:
        self._recorder, self._hooked = recorder, hooked
        self._chunks: dict[int, _Chunk] = {}
        self._ends: dict[int, Tensor] = {}
        self._wholes: dict[tuple[_Call, ...], list[Tensor]] = {}

    def is_involved(self, args: Any, kwargs: Any) -> bool:
        return any(type(each) is Count or id(each) in self._chunks for each in tree_leaves((args, kwargs)))

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A function of PyTorch that `is_involved`."""
        if function in _IGNORE_ROWS:
            return function(*args)
        args, kwargs = self._recorder.fake_args.swap((args, kwargs))
        if self._recorder.scope.outer is None and not self._recorder.is_backward:
            if function in _SPLITS and (chunks := self._split(*args, **kwargs)):
                return chunks
            if function in _JOINS and (joined := self._join(*args, **kwargs)) is not None:
                return joined
            if (result := self._note(function, args, kwargs)) is not None:
                return result
        for count in (each for each in tree_leaves((args, kwargs)) if type(each) is Count):
            count.refuse()
        raise self._graph_break(f"gives one to {getattr(function, '__name__', function)}")

    def _graph_break(self, problem: str) -> Error:
        return self._recorder.graph_break(
            f"it splits a tensor into chunks whose shape depends on the data, and {problem}. {_ADVICE}"
        )

    def _state(self, leaves: Sequence[Any]) -> Any:
        """A tensor's version would miss a write through `.data`, or by batch norm."""
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        found = [self._recorder.dependence[self._recorder.node_of(each)] for each in tensors]
        gradients = [each.requires_grad for each in tensors]
        return internals.ambient_modes(), gradients, [(id(each), each.memory.writes) for each in found]

    def _split(self, x: Tensor, sizes: Any = None, dim: int = 0, **others: Any) -> tuple[Tensor, ...] | None:
        if others or type(sizes) not in (list, tuple) or any(type(each) is not Count for each in sizes):
            return None
        if id(x) in self._chunks or x.ndim != 2 or dim not in (0, -2):
            return None
        counts = sizes[0].counts
        if [(id(each.counts), each.number) for each in sizes] != [(id(counts), n) for n in range(len(counts))]:
            return None
        ends = ops.group_ends(counts.to(x.device), x.shape[0])
        self._ends.setdefault(id(counts), ends)
        call = _Call(None, [x], None, self._state([x]))
        with internals.untraced(), self._recorder.fake_args.fake_mode:
            # Or else a chunk could pass through an `autograd.Function` unseen.
            fakes = tuple(x.new_empty(_ROWS, x.shape[1], requires_grad=x.requires_grad) for _ in sizes)
        self._chunks |= {id(fake): _Chunk(fake, counts, number, call, 0) for number, fake in enumerate(fakes)}
        return fakes

    def _note(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Its results, or None unless it treats each row by itself."""
        leaves, tree = tree_flatten((args, kwargs))
        chunks = [self._chunks[id(each)] for each in leaves if id(each) in self._chunks]
        others = [each for each in leaves if isinstance(each, Tensor) and id(each) not in self._chunks]
        if len({(id(each.counts), each.number) for each in chunks}) != 1:
            return None
        if not all(isinstance(each, Tensor) or _is_constant(each) for each in leaves):
            return None
        with internals.untraced(), self._recorder.fake_args.fake_mode, _RowwiseOps() as seen:
            try:
                result = function(*args, **kwargs)
            except Exception:
                return None
        if function is F.linear or function in _MATMULS:
            is_weight = [each.ndim == 2 and each.is_floating_point() for each in others]
            fits = len(chunks) == 1 and args[1:] and args[0] is chunks[0].fake and is_weight in ([True], [True, False])
            fits = fits and "out" not in kwargs and all(each.ndim for each in others)
        elif function is Tensor.__getitem__:
            fits = not others and type(args[1]) is tuple and args[1][:-1] in ((slice(None),), (...,))
            fits = fits and type(args[1][1]) is slice
        else:
            fits = seen.are_all and all(each.ndim < 2 for each in others) and function not in _WITHOUT_OPS
        results = list(result) if type(result) in (tuple, list) else [result]
        if not fits or not all(isinstance(each, Tensor) and each.ndim == 2 for each in results):
            return None
        call = _Call(function, [self._chunks.get(id(each), each) for each in leaves], tree, self._state(others))
        for index, fake in enumerate(results):
            self._chunks.setdefault(id(fake), _Chunk(fake, chunks[0].counts, chunks[0].number, call, index))
        return result

    def _join(self, tensors: Any, dim: int = 0, **others: Any) -> Tensor | None:
        if others or dim not in (0, -2) or not all(id(each) in self._chunks for each in tensors):
            return None
        chunks = [self._chunks[id(each)] for each in tensors]
        counts = chunks[0].counts
        if [(id(each.counts), each.number) for each in chunks] != [(id(counts), n) for n in range(len(counts))]:
            return None
        return self._whole(chunks).clone(memory_format=torch.contiguous_format)

    def _whole(self, chunks: Sequence[_Chunk]) -> Tensor:
        """Of one chunk for each count, in order."""
        calls = tuple(each.call for each in chunks)
        if any(_outline(each) != _outline(chunks[0]) for each in chunks):
            raise self._graph_break("does not treat them all alike")
        if any(call.state != self._state(call.leaves) for call in calls):
            raise self._graph_break("changes their operands, the grad mode or autocast before it joins them")
        if calls[0].function is None:
            return calls[0].leaves[0]
        if calls not in self._wholes:
            result = self._record(calls, self._ends[id(chunks[0].counts)], chunks[0].fake.dtype)
            self._wholes[calls] = list(result) if type(result) in (tuple, list) else [result]
        return self._wholes[calls][chunks[0].result]

    def _record(self, calls: Sequence[_Call], ends: Tensor, dtype: torch.dtype) -> Any:
        function, columns = calls[0].function, list(zip(*(call.leaves for call in calls)))
        wholes = {at: self._whole(column) for at, column in enumerate(columns) if type(column[0]) is _Chunk}
        own = [at for at, (first, *rest) in enumerate(columns) if at not in wholes and isinstance(first, Tensor)]
        own = [at for at in own if any(each is not columns[at][0] for each in columns[at])]
        leaves = [wholes.get(at, column[0]) for at, column in enumerate(columns)]
        for at in own:
            if not columns[at][0].ndim:
                raise self._graph_break("combines each with a number of its own")
            leaves[at] = self._stacked(columns[at])
            if leaves[at].ndim == 2:
                rows = torch.arange(next(iter(wholes.values())).shape[0], device=ends.device)
                leaves[at] = leaves[at][torch.bucketize(rows, ends, right=True)]
        if own and (function is F.linear or function in _MATMULS):
            # `dtype` is what autocast has chosen.
            rows, weight, *bias = (each.to(dtype) for each in leaves if isinstance(each, Tensor))
            weight = weight.mT if function is F.linear else weight
            product = F.grouped_mm(rows, weight, offs=ends) if weight.ndim == 3 else rows @ weight
            return product + bias[0] if bias else product
        args, kwargs = tree_unflatten(leaves, calls[0].tree)
        return function(*args, **kwargs)

    def _stacked(self, tensors: Sequence[Tensor]) -> Tensor:
        """Where they are the slices of one tensor, that tensor. It is not copied, and `ep` can shard it."""
        views = [view for each in tensors if (view := self._view_behind(each))]
        if len(views) == len(tensors):
            bases, places = zip(*views)
            if set(places) == {None} and bases[0].ndim == 2:
                return self._stacked(bases).mT
            if all(base is bases[0] for base in bases) and places == tuple(range(bases[0].shape[0])):
                return bases[0]
        return torch.stack(list(tensors))

    def _view_behind(self, tensor: Tensor) -> tuple[Tensor, int | None] | None:
        """For `base[place]`, and with no place for `base.t()`, unless the gradient takes another way."""
        node: Any = self._recorder.node_of(tensor)
        if node.target is not operator.getitem or id(tensor) in self._hooked:
            return None
        call, index = node.args
        op, rest = call.target, tuple(tree_leaves(list(call.args[1:])))
        if (op, rest) in _TRANSPOSES:
            place = None
        elif op is aten.select.int and rest[0] == 0:
            place = rest[1]
        elif op is aten.unbind.int and rest in ((), (0,)):
            place = index
        else:
            return None
        base = next((each for each, own in self._recorder.scope.nodes.values() if own is call.args[0]), None)
        if base is None or takes_gradient(tensor) != takes_gradient(base):
            return None
        return None if isinstance(tensor.grad_fn, BackwardCFunction) else (base, place)


def _is_constant(leaf: Any) -> bool:
    if type(leaf) is slice:
        return all(map(_is_constant, (leaf.start, leaf.stop, leaf.step)))
    return type(leaf) in ATOMS or type(leaf) in (float, type(...))


def _outline(chunk: _Chunk) -> Any:
    """Equal for chunks that one call on all rows can give."""

    def of(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.shape, leaf.dtype, leaf.device
        return _Chunk if type(leaf) is _Chunk else repr(leaf)

    call = chunk.call
    return call if call.function is None else (call.function, call.tree, chunk.result, list(map(of, call.leaves)))


class _RowwiseOps(internals.DispatchMode):
    """Whether the ops are all elementwise, or cut columns."""

    are_all = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _CUTS:
            at = 1 if op is aten.slice.Tensor else 2
            self.are_all &= tuple(args[at : at + 1]) in ((1,), (-1,))
        elif op.namespace != "prim":
            is_elementwise = torch.Tag.pointwise in op.tags or op in (aten._to_copy.default, aten.alias.default)
            is_pure = not internals.mutates(op) and torch.Tag.nondeterministic_seeded not in op.tags
            self.are_all &= is_elementwise and is_pure
        return op(*args, **kwargs or {})
