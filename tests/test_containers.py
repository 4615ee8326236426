"""The walker over the user's nested containers."""

import dataclasses
from collections import UserDict, namedtuple

import pytest
import torch

import apir
from apir.containers import (
    StructureMismatch,
    leaves_in,
    map_tensors,
    tensors_in,
    tree_leaves,
    tree_map_only,
    zip_leaves,
)

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    rest: object


def test_containers_that_pytree_does_not_open_keep_their_types_and_attributes():
    state = torch.nn.Linear(1, 1).state_dict()
    tree = Batch(torch.ones(1), UserDict(pair=Pair(torch.ones(2), "text"), state=state))
    doubled = map_tensors(lambda x: 2 * x, tree)
    assert (type(doubled), type(doubled.rest), doubled.rest["pair"].second) == (Batch, UserDict, "text")
    assert doubled.rest["state"]._metadata == state._metadata
    assert len(tensors_in(tree)) == 4
    assert all(torch.equal(new, 2 * old) for new, old in zip(tensors_in(doubled), tensors_in(tree), strict=True))


def test_trees_are_zipped_by_key_down_to_what_counts_as_a_leaf():
    def is_list(value):
        return isinstance(value, list)

    trees = [{"a": [1], "b": (2,)}, {"b": (4,), "a": [3]}]
    assert zip_leaves(lambda two: two[0] + two[1], trees, is_list) == {"a": [1, 3], "b": (6,)}
    assert leaves_in(trees[0], is_list) == [[1], 2]
    with pytest.raises(StructureMismatch, match=r"entries \['a', 'b'\]"):
        zip_leaves(sum, [trees[0], {"a": [1]}], is_list)


def test_a_container_that_holds_itself_is_an_error():
    loop = []
    loop.append(loop)
    with pytest.raises(apir.Error, match="holds itself"):
        tensors_in(loop)


def test_walking_nested_arguments():
    nested = ([1, "a"], {"key": (2,)})
    assert tree_leaves(nested) == [1, "a", 2]
    assert tree_map_only(int, str, nested) == (["1", "a"], {"key": ("2",)})
