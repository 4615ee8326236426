"""Making sharded tensors for tests without compiling a model, and comparing them with plain ones."""

import contextlib
from unittest import mock

import torch

from apir import Mesh
from apir.comm import world_for
from apir.ir.dims import Dim
from apir.ir.mesh import Axis
from apir.ir.types import TensorType
from apir.tensor import full, place_parameters, shards_in, wrap


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def type_for(tensor, mesh, *splits, stages=None):
    """A split is None, a `Dim`, or the names of axes with spaces between."""

    def dim(size, split):
        if isinstance(split, Dim):
            return split
        return Dim.split(size, *(Axis(name, mesh[name]) for name in (split or "").split()))

    splits += (None,) * (tensor.dim() - len(splits))
    return TensorType(tensor.dtype, tuple(map(dim, tensor.shape, splits)), stages=stages)


def sharded(tensor, mesh, *splits, stages=None):
    mesh = Mesh.parse(mesh)
    world, type = world_for(mesh), type_for(tensor, mesh, *splits, stages=stages)
    pieces = shards_in(world, tensor, type)
    copies = {id(piece): piece.clone() for piece in pieces.values()}
    return wrap(world, type, {rank: copies[id(piece)] for rank, piece in pieces.items()}, tensor.device)


def place(model, mesh="tp=2,pp=2"):
    """Parameters in turn: split, on one stage, both, split along the last dimension, and plain."""
    mesh = Mesh.parse(mesh)
    placements = []
    for index, parameter in enumerate(model.parameters()):
        last = (None,) * (parameter.dim() - 1) + ("tp",)
        splits, stages = [(("tp",), None), ((), (1,)), (("tp",), (0,)), (last, None), ((), None)][index % 5]
        splits, stages = splits[: parameter.dim()], stages if "pp" in mesh else None
        placements.append((parameter, type_for(parameter, mesh, *splits, stages=stages)))
    place_parameters(world_for(mesh), model, placements, "cpu")
    return model


def assert_same(actual, expected, **tolerances):
    torch.testing.assert_close(full(actual), expected, equal_nan=True, **tolerances)


@contextlib.contextmanager
def exchanges(mesh):
    """Yields a list that gets an entry each time the ranks communicate."""
    world, seen = world_for(Mesh.parse(mesh)), []
    meet = world.handshake

    def counting(what, *args, **kwargs):
        seen.append(what)
        return meet(what, *args, **kwargs)

    with mock.patch.object(world, "handshake", counting):
        yield seen
