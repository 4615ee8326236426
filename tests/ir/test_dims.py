"""Each operation on dimensions, against lists of the indices that every rank holds."""

import itertools
import math
import pickle
import random

import pytest
import torch

import apir
from apir.ir.dims import Dim, Factor
from apir.ir.mesh import Axis
from apir.ir.shards import assemble, points, shard_of
from apir.ir.types import Partial, TensorType

A, B = Axis("a", 2), Axis("b", 3)
POINTS = points([A, B])


def indices(segments, at):
    held, offset = [], 0
    for segment in segments:
        inside = [0]
        for size, axes in segment:
            own = torch.arange(size)
            for axis in axes:
                own = own.tensor_split(axis.size)[at[axis.name]]
            inside = [outer * size + index for outer in inside for index in own.tolist()]
        held += [offset + index for index in inside]
        offset += math.prod(size for size, _ in segment)
    return tuple(held)


def shards(segments):
    return tuple(indices(segments, at) for at in POINTS)


def random_segments(generator, choices=(A, B), most=2):
    axes, segments = generator.sample(choices, generator.randint(0, len(choices))), []
    for _ in range(generator.randint(1, most)):
        groups = [[] for _ in range(generator.randint(1, 3))]
        for axis, group in zip(axes, sorted(generator.randrange(len(groups)) for _ in axes)):
            groups[group].append(axis)
        segments.append([Factor(generator.choice([1, 2, 2, 3, 4, 5, 6]), tuple(group)) for group in groups])
    return segments


def random_dims(count=200):
    generator = random.Random(0)
    return [(generator, Dim.of(random_segments(generator))) for _ in range(count)]


def test_the_canonical_form_keeps_the_shards_and_is_final():
    generator = random.Random(0)
    for _ in range(300):
        dim = Dim.of(segments := random_segments(generator))
        assert shards(dim.segments) == shards(segments)
        assert [dim.local_size(at) for at in POINTS] == list(map(len, shards(segments)))
        assert Dim.of(dim.segments) == dim == pickle.loads(pickle.dumps(dim))
        assert apir.parse(f"mesh a=2, b=3 func @f(%x: f32[{dim}]) {{}}").entry.args[0].type.dims == (dim,)


def test_equal_shards_mean_equal_dims_where_no_factor_has_an_empty_shard():
    generator, seen = random.Random(0), {}
    for _ in range(2500):
        segments = random_segments(generator)
        if all(size >= math.prod(axis.size for axis in axes) for segment in segments for size, axes in segment):
            assert seen.setdefault(shards(segments), Dim.of(segments)) == Dim.of(segments)
    assert len(seen) > 300


@pytest.mark.parametrize(
    ("written", "canonical"),
    [
        ("2*3 + 4", "10"),
        ("4@a*3", "12@a"),
        ("3@a*4", "3@a*4"),
        ("2@a*6@b", "12@(a,b)"),
        ("4@a + 4@a + 4@a", "3*4@a"),
        ("1*4@one*2@a", "4*2@a"),
        ("0@a + 4@a", "4@a"),
    ],
)
def test_known_forms(written, canonical):
    assert (
        str(apir.parse(f"mesh a=2, b=3, one=1 func @f(%x: f32[{written}]) {{}}").entry.args[0].type.dims[0])
        == canonical
    )


def test_impossible_dims_are_refused():
    with pytest.raises(apir.Error, match="twice"):
        Dim.of([[Factor(2, (A,)), Factor(2, (A,))]])
    with pytest.raises(apir.Error, match="same axes"):
        Dim.of([[Factor(2, (A,))], [Factor(2)]])
    assert Dim.concat([Dim.split(4, A), Dim.unsharded(4)]) is None


def test_cut_and_concat():
    cuts = 0
    for generator, dim in random_dims():
        other = Dim.of(random_segments(generator))
        if (joined := Dim.concat([dim, other])) is not None:
            assert shards(joined.segments) == shards(dim.segments + other.segments)
            assert joined.cut([dim.size, other.size]) == [dim, other]
        first = generator.randint(0, dim.size)
        if (parts := dim.cut([first, dim.size - first])) is not None and dim.axes:
            cuts += 1
            assert parts[0].size == first and shards(parts[0].segments + parts[1].segments) == shards(dim.segments)
    assert cuts > 10 and Dim.split(4, A).cut([1, 3]) is None


def flattened(outer, inner):
    return tuple(
        tuple(i * inner.size + j for i, j in itertools.product(*pair))
        for pair in zip(shards(outer.segments), shards(inner.segments))
    )


def test_product_and_factorize():
    generator = random.Random(0)
    for _ in range(200):
        outer, inner = Dim.of(random_segments(generator, [A])), Dim.of(random_segments(generator, [B], most=1))
        product = Dim.product([outer, inner])
        assert shards(product.segments) == flattened(outer, inner)
        assert flattened(*product.factorize([outer.size, inner.size])) == shards(product.segments)
    for generator, dim in random_dims():
        size = generator.choice([size for size in range(1, dim.size + 1) if dim.size % size == 0])
        if (parts := dim.factorize([dim.size // size, size])) is not None:
            assert flattened(*parts) == shards(dim.segments)
    assert Dim.split(6, A).factorize([3, 2]) is None


def test_gathering_an_axis_joins_the_shards_along_it():
    for _, dim in random_dims(100):
        for axis, at in itertools.product(dim.axes, POINTS):
            if (gathered := dim.without(axis)) is not None:
                group = [indices(dim.segments, at | {axis.name: index}) for index in range(axis.size)]
                held = indices(gathered.segments, at)
                assert sorted(sum(group, ())) == list(held)
                assert tuple(held[i] for i in indices(dim.along(axis, at).segments, at)) == group[at[axis.name]]
        if len(dim.segments) == 1:
            assert {axis for axis, _ in dim.path_from(Dim.unsharded(dim.size))} == set(dim.axes)
            assert dim.only(()) == Dim.unsharded(dim.size)
    assert Dim.split(7, A, B).without(A) is None and Dim.split(6, A).path_from(Dim.split(6, B)) is None


def test_tensors_are_cut_and_put_together_as_their_type_says():
    c = Axis("c", 2)
    for _, dim in random_dims(40):
        whole = torch.arange(2.0 * dim.size).view(2, -1)
        layout = TensorType(whole.dtype, (Dim.unsharded(2), dim), frozenset([Partial(c)]))
        held = [(at, shard_of(whole, layout, at)) for at in points(layout.axes)]
        for at, piece in held:
            assert tuple(piece[0].tolist()) == indices(dim.segments, at) and piece.shape == layout.local_shape(at)
        assert torch.equal(assemble(held, layout), 2 * whole)


def test_segments_agree_on_the_order_of_their_axes():
    assert Dim.concat([Dim.split(5, A, B), Dim.split(5, B, A)]) is None
    with pytest.raises(apir.Error, match="same order"):
        Dim.of([[Factor(5, (A, B))], [Factor(5, (B, A))]])


def test_a_refinement_divides_each_shard():
    generator = random.Random(0)
    for _ in range(100):
        dim = Dim.of(random_segments(generator, choices=(A,)))
        assert dim.refinements(B) or dim.size == 1
        for finer, a in itertools.product(dim.refinements(B), range(A.size)):
            parts = [indices(finer.segments, {"a": a, "b": b}) for b in range(B.size)]
            assert sorted(sum(parts, ())) == list(indices(dim.segments, {"a": a}))
