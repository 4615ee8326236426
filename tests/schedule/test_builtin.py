"""The built-in schedules: valid at any size, bounded in memory, and as busy as their papers say."""

from fractions import Fraction
from itertools import accumulate, product

import pytest

import apir
from apir.schedule.builtin import BUILTIN, named_schedule, placement_of
from apir.schedule.schedule import Schedule, simulate

RANKS = (1, 2, 3, 4, 7)
VARIANTS = [(name, None) for name in BUILTIN] + [("gpipe", 3), ("interleaved", 1), ("interleaved", 3)]
COSTS = [{"F": 1, "B": 1}, {"F": 1, "B": 2}, {"F": 3, "B": 7}]


def idle_share(schedule, costs=None):
    """The part of all ranks' time, from the first step's start to the last one's end, that goes on waiting."""
    spans = simulate(schedule.rows, costs).values()
    available = len(schedule.rows) * max(end for _, end in spans)
    return 1 - Fraction(sum(end - start for start, end in spans)) / Fraction(available)


def most_held(schedule):
    """For each rank, the most forwards whose activations it keeps at once."""
    last = "W" if schedule.splits_backward else "B"
    return [max(accumulate((work.kind == "F") - (work.kind == last) for work in row)) for row in schedule.rows]


@pytest.mark.parametrize(("name", "v"), VARIANTS)
def test_valid_for_any_number_of_ranks_and_microbatches(name, v):
    for p in RANKS:
        for m in range(1, 3 * p + 3):
            schedule = named_schedule(name, p, m, v)
            assert Schedule.parse(schedule.text()) == schedule
            assert schedule.placement == placement_of(name, p, v)
            assert schedule.microbatches == m
            assert schedule.splits_backward == (name in ("zero-bubble", "zbv"))


@pytest.mark.parametrize(("name", "v"), VARIANTS)
def test_one_way_is_valid_and_keeps_the_pipeline_full(name, v):
    for p, m in product(RANKS, (1, 3, 8, 15)):
        schedule = named_schedule(name, p, m, v)
        one_way = schedule.one_way()
        assert Schedule.parse(one_way.text()) == one_way
        assert (one_way.placement, one_way.microbatches) == (schedule.placement, m)
        each = m * len(schedule.placement) // p
        assert {"".join(work.kind for work in row) for row in one_way.rows} == {"F" * each + "B" * each}
        if m >= 2 * p:
            assert idle_share(one_way) <= Fraction(p - 1, m + p - 1)


@pytest.mark.parametrize(
    ("name", "m", "rows"),
    [
        ("gpipe", 3, ["F0 F1 F2 B0 B1 B2", "F0 F1 F2 B0 B1 B2"]),
        ("1f1b", 3, ["F0 F1 B0 F2 B1 B2", "F0 B0 F1 B1 F2 B2"]),
        ("zero-bubble", 3, ["F0 F1 B0 W0 F2 B1 W1 B2 W2", "F0 B0 F1 B1 W0 F2 B2 W1 W2"]),
        ("interleaved", 2, ["F0@0 F1@0 F0@2 F1@2 B0@2 B1@2 B0@0 B1@0", "F0@1 F1@1 F0@3 B0@3 F1@3 B1@3 B0@1 B1@1"]),
        ("zbv", 1, ["F0@0 F0@3 B0@3 W0@3 B0@0 W0@0", "F0@1 F0@2 B0@2 W0@2 B0@1 W0@1"]),
    ],
)
def test_rows_on_two_ranks(name, m, rows):
    assert [" ".join(row) for row in named_schedule(name, 2, m).text()] == rows


def test_placements():
    assert placement_of("1f1b", 3, None) == placement_of("zero-bubble", 3, 1) == (0, 1, 2)
    assert placement_of("interleaved", 3, None) == placement_of("gpipe", 3, 2) == (0, 1, 2, 0, 1, 2)
    assert placement_of("zbv", 3, None) == placement_of("zbv", 3, 2) == (0, 1, 2, 2, 1, 0)


@pytest.mark.parametrize("p", RANKS)
def test_what_is_held_does_not_grow_with_the_microbatches(p):
    for m in (*range(1, 3 * p), 100, 101):
        assert most_held(named_schedule("1f1b", p, m)) == [min(m, p - rank) for rank in range(p)]
        assert most_held(named_schedule("zero-bubble", p, m)) == [min(m, p)] * p
        assert max(most_held(named_schedule("zbv", p, m))) <= 2 * p
        for v in (2, 3):
            longest_round = p if m % p == 0 else 2 * p - 1
            assert max(most_held(named_schedule("interleaved", p, m, v))) <= (v - 1) * longest_round + p


@pytest.mark.parametrize("name", ["gpipe", "1f1b"])
def test_idle_share_with_one_stage_on_a_rank(name):
    for p, m, costs in product(RANKS, range(1, 16), COSTS):
        assert idle_share(named_schedule(name, p, m), costs) == Fraction(p - 1, m + p - 1)


@pytest.mark.parametrize(("name", "v"), list(product(["interleaved", "gpipe"], [1, 2, 3, 4])))
def test_idle_share_with_virtual_stages_even_if_the_ranks_do_not_divide_the_microbatches(name, v):
    for p, costs in product(RANKS, COSTS):
        for m in range(p, 3 * p + 1):
            assert idle_share(named_schedule(name, p, m, v), costs) == Fraction(p - 1, v * m + p - 1)


@pytest.mark.parametrize("p", RANKS)
def test_idle_share_of_zero_bubble(p):
    for m in range(p, 4 * p + 2):
        assert idle_share(named_schedule("zero-bubble", p, m)) == Fraction(p - 1, 3 * m + p - 1)


@pytest.mark.parametrize("p", RANKS)
def test_under_zbv_a_rank_never_waits_once_it_has_begun(p):
    for m in range(2 * p - 1, 4 * p + 2):
        schedule = named_schedule("zbv", p, m)
        times = simulate(schedule.rows)
        assert [times[row[-1]][1] - times[row[0]][0] for row in schedule.rows] == [6 * m] * p
        assert idle_share(schedule) == Fraction(p - 1, 6 * m + p - 1)


@pytest.mark.parametrize("p", RANKS[1:])
def test_zbv_idles_less_than_zero_bubble(p):
    for m in range(1, 3 * p):
        zbv, zero_bubble = (idle_share(named_schedule(name, p, m)) for name in ("zbv", "zero-bubble"))
        assert zbv < zero_bubble if m > p else zbv <= zero_bubble


@pytest.mark.parametrize(("m", "v"), [(4096, 1), (2, 64)])
def test_the_largest_sizes_are_read_back(m, v):
    schedule = named_schedule("interleaved", 2, m, v)
    assert Schedule.parse(schedule.text()) == schedule


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("1F1B", 2, 4, None), "no schedule '1F1B'; choose from gpipe, 1f1b, interleaved, zero-bubble, zbv"),
        ((["F0"], 2, 4, None), "no schedule"),
        (("1f1b", 2, 4, 2), "only with virtual_stages=1, not 2; use schedule='interleaved'"),
        (("zero-bubble", 2, 4, 2), "use schedule='zbv' for 2"),
        (("zbv", 2, 4, 1), "use schedule='zero-bubble' for 1"),
        (("zbv", 2, 4, 3), "schedule='interleaved' for any number"),
        (("interleaved", 2, 4, 0), "virtual_stages must be a whole number of at least 1, not 0"),
        (("interleaved", 2, 4, True), "virtual_stages must be a whole number"),
        (("interleaved", 2, 4, "2"), "virtual_stages must be a whole number"),
        (("interleaved", 2, 4, 65), "virtual_stages is 65; the limit is 64"),
        (("gpipe", 2, 0, None), "microbatches must be a whole number"),
        (("gpipe", 2, 4097, None), "microbatches is 4097; the limit is 4096"),
        (("gpipe", 0, 4, None), "pipeline ranks must be a whole number"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(apir.Error, match=message):
        named_schedule(*arguments)
