"""The least sum of cost tables over a few variables each, by dynamic programming: variables go one at a time."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

LARGEST_TABLE = 2**22
"""The result is exact while no step needs more entries. Past that, a variable's terms are minimized in groups."""


class Term(NamedTuple):
    variables: tuple[int, ...]
    table: np.ndarray
    """It has a dimension for each of the variables."""


def minimize(sizes: Sequence[int], terms: Iterable[Term], limit: int = LARGEST_TABLE) -> list[int]:
    """A value for each variable, below its size."""
    around: list[dict[int, Term]] = [{} for _ in sizes]

    def add(term: Term) -> None:
        for variable in term.variables:
            around[variable][id(term)] = term

    def entries(among: Iterable[Term]) -> int:
        return math.prod(sizes[variable] for variable in _variables(among))

    for term in terms:
        add(_without_settled(term, sizes))
    queue = [(entries(around[variable].values()), variable) for variable in range(len(sizes))]
    heapq.heapify(queue)
    gone: dict[int, list[Term]] = {}
    while queue:
        queued, variable = heapq.heappop(queue)
        if variable in gone or queued != entries(around[variable].values()):
            continue
        bucket = gone[variable] = list(around[variable].values())
        for term in bucket:
            for each in term.variables:
                del around[each][id(term)]
        groups: list[list[Term]] = []
        for term in bucket:
            if (group := next((each for each in groups if entries([*each, term]) <= limit), None)) is None:
                groups.append(group := [])
            group.append(term)
        for group in groups:
            variables = _variables(group)
            total = sum(_spread(term, variables) for term in sorted(group, key=lambda term: term.table.size))
            add(Term(tuple(each for each in variables if each != variable), np.min(total, variables.index(variable))))
        for neighbour in _variables(bucket):
            heapq.heappush(queue, (entries(around[neighbour].values()), neighbour))

    chosen = [0] * len(sizes)
    for variable, bucket in reversed(gone.items()):
        rows = [t.table[tuple(slice(None) if v == variable else chosen[v] for v in t.variables)] for t in bucket]
        chosen[variable] = int(np.argmin(sum(rows)))
    return chosen


def _variables(terms: Iterable[Term]) -> list[int]:
    return sorted({variable for term in terms for variable in term.variables})


def _without_settled(term: Term, sizes: Sequence[int]) -> Term:
    """With its variables in order and once each, less those that have no choice and so connect nothing."""
    variables = _variables([term])
    table = np.einsum(term.table, [variables.index(each) for each in term.variables], list(range(len(variables))))
    kept = tuple(variable for variable in variables if sizes[variable] > 1)
    return Term(kept, table.reshape([sizes[variable] for variable in kept]))


def _spread(term: Term, variables: Sequence[int]) -> np.ndarray:
    return term.table[tuple(slice(None) if variable in term.variables else None for variable in variables)]
