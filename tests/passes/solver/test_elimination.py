import itertools

import numpy as np
import pytest

from apir.passes.sharding.elimination import Term, minimize


def random_problem(seed):
    generator = np.random.default_rng(seed)
    sizes = generator.integers(1, 4, 6).tolist()
    scopes = [tuple(generator.integers(6, size=generator.integers(1, 4)).tolist()) for _ in range(10)]
    return sizes, [Term(scope, generator.random([sizes[each] for each in scope])) for scope in scopes]


def total(terms, chosen):
    return sum(table[tuple(chosen[each] for each in variables)] for variables, table in terms)


@pytest.mark.parametrize("seed", range(10))
def test_it_equals_exhaustive_search(seed):
    sizes, terms = random_problem(seed)
    least = min(total(terms, chosen) for chosen in itertools.product(*map(range, sizes)))
    assert total(terms, minimize(sizes, terms)) == pytest.approx(least)


def test_a_graph_too_dense_for_one_table_is_still_solved():
    differing = 1 - np.eye(4)
    terms = [Term(pair, differing) for pair in itertools.combinations(range(30), 2)]
    terms += [Term((each,), np.array([1.0, 1, 0, 1])) for each in range(30)]
    assert minimize([4] * 30, terms, limit=256) == [2] * 30
