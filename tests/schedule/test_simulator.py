"""The times of a schedule's steps."""

import random
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

import numpy as np
import pytest

import apir
from apir.schedule.builtin import BUILTIN, named_schedule
from apir.schedule.schedule import Schedule, Work, simulate
from apir.schedule.simulator import Deadlock, Simulator, Task, barrier
from apir.schedule.steps import FORWARD, Part, Rendezvous, check_for_deadlock, rows_of
from apir.schedule.timing import ScheduleTimer

COSTS = {"F": 2, "B": 3, "W": 1}
SPLIT = Schedule.parse(["F0 B0 W0", "F0 B0 W0"])


def simulated(rows):
    return {work.text(): span for work, span in simulate(rows, COSTS).items()}


def test_times():
    forward = {"F0@0": (0, 2), "F0@1": (2, 4)}
    assert simulated(SPLIT.rows) == {**forward, "B0@1": (4, 7), "W0@1": (7, 8), "B0@0": (7, 10), "W0@0": (10, 11)}


def test_kinds_that_the_rows_lack_are_not_waited_for():
    assert simulated(SPLIT.only("F")) == {"F0@0": (0, 2), "F0@1": (2, 4)}
    assert simulated(SPLIT.only("BW")) == {"B0@1": (0, 3), "W0@1": (3, 4), "B0@0": (3, 6), "W0@0": (6, 7)}


def test_unchecked_rows_that_lack_a_needed_step():
    with pytest.raises(apir.Error, match="rank 1 waits in F1 for a step that no rank has"):
        simulate([[Work("F", 0, 0)], [Work("F", 0, 1), Work("F", 1, 1)]])


def test_messages_queue_for_their_own_link_while_the_sender_computes():
    rows = [[Task(sends="a"), Task(sends="b"), Task(sends="c", link=1)], [Task(["c"]), Task(["b"])]]
    ends, arrivals = Simulator(rows).run([1, 1, 1, 1, 1], [10, 10, 10, 0, 0])
    assert (ends, arrivals[:3]) == ([1, 2, 3, 14, 22], [11, 21, 13])


def test_a_barrier_holds_every_rank_until_the_last_has_come():
    simulator = Simulator([barrier("x", rank, range(3)) for rank in range(3)])
    assert simulator.run([0] * 6, starts=[1, 5, 2])[0][1::2] == [5, 5, 5]


@pytest.mark.parametrize("kind", ["recv", "collective"])
def test_a_program_that_waits_in_a_circle_is_refused(kind):
    def events(rank):
        waiting = Rendezvous(kind, rank, (0, 1), f"value {rank}")
        return [waiting, waiting._replace(kind=kind.replace("recv", "send"), number=1 - rank)]

    rows, program = rows_of(SPLIT, (FORWARD,)), {Part(rank, FORWARD, rank): events(rank) for rank in (0, 1)}
    with pytest.raises(Deadlock, match="rank 0 waits in F0@0 for value 0; rank 1 waits in F0@1 for value 1"):
        check_for_deadlock(rows, program)
    program[Part(0, FORWARD, 0)].reverse()
    check_for_deadlock(rows, program)


@pytest.mark.parametrize("name", BUILTIN)
def test_the_timer_extrapolates_to_the_time_of_the_long_schedule(name):
    schedule = named_schedule(name, 3, 30)
    count, costs = len(schedule.placement), [2, 3, 1 if schedule.splits_backward else 0]
    ends = ScheduleTimer(name, 3, 30, None).ends(np.outer(costs, np.ones(count)), np.zeros(count + 1), np.zeros(3))
    assert ends.max() == max(end for _, end in simulate(schedule.rows, COSTS).values())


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
        schedule = named_schedule(generator.choice(list(BUILTIN)), generator.randint(1, 4), generator.randint(1, 6))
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
                simulate(rows, COSTS)
            continue
        for work in order:
            start = max((expected[need][1] for need in before[work]), default=0)
            expected[work] = start, start + COSTS[work[0]]
        assert simulate(rows, COSTS) == expected
    assert 50 < deadlocks < trials - 50
