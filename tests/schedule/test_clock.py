"""The times of a schedule's steps."""

import random
from fractions import Fraction
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

import pytest

import apir
from apir.schedule.named import NAMES, named_schedule
from apir.schedule.simulator import idle_share, play
from apir.schedule.work import Schedule, Work

COSTS = {"F": 2, "B": 3, "W": 1}
SPLIT = Schedule.parse(["F0 B0 W0", "F0 B0 W0"])


def played(rows):
    return {work.text(): span for work, span in play(rows, COSTS).items()}


def test_times_and_idle_share():
    forward = {"F0@0": (0, 2), "F0@1": (2, 4)}
    assert played(SPLIT.rows) == {**forward, "B0@1": (4, 7), "W0@1": (7, 8), "B0@0": (7, 10), "W0@0": (10, 11)}
    assert idle_share(SPLIT, COSTS) == Fraction(5, 11)


def test_kinds_that_the_rows_lack_are_not_waited_for():
    assert played(SPLIT.only("F")) == {"F0@0": (0, 2), "F0@1": (2, 4)}
    assert played(SPLIT.only("BW")) == {"B0@1": (0, 3), "W0@1": (3, 4), "B0@0": (3, 6), "W0@0": (6, 7)}


def test_unchecked_rows_that_lack_a_needed_step():
    with pytest.raises(apir.Error, match="rank 1 waits in F1 for a step that no rank has"):
        play([[Work("F", 0, 0)], [Work("F", 0, 1), Work("F", 1, 1)]])


def predecessors(rows):
    before = {}
    for row in rows:
        for work in row:
            _, m, v = work
            before[work] = {"F": [("F", m, v - 1)], "B": [("F", m, v), ("B", m, v + 1)], "W": [("B", m, v)]}[work.kind]
        for first, second in pairwise(row):
            before[second].append(first)
    return {work: [need for need in needs if need in before] for work, needs in before.items()}


def test_shuffled_schedules_agree_with_a_topological_sort():
    generator, deadlocks, trials = random.Random(0), 0, 400
    for _ in range(trials):
        schedule = named_schedule(generator.choice(NAMES), generator.randint(1, 4), generator.randint(1, 6))
        rows = [list(row) for row in schedule.rows]
        for _ in range(generator.randint(1, 4)):
            row = generator.choice(rows)
            at = generator.randrange(len(row) - 1)
            row[at], row[at + 1] = row[at + 1], row[at]
        before, expected = predecessors(rows), {}
        try:
            order = list(TopologicalSorter(before).static_order())
        except CycleError:
            deadlocks += 1
            with pytest.raises(apir.Error, match="would deadlock"):
                play(rows, COSTS)
            continue
        for work in order:
            start = max((expected[need][1] for need in before[work]), default=0)
            expected[work] = start, start + COSTS[work[0]]
        times = play(rows, COSTS)
        assert times == expected
        position = {work: index for index, work in enumerate(times)}
        assert all(position[need] < position[work] for work, needs in before.items() for need in needs)
    assert 50 < deadlocks < trials - 50
