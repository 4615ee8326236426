"""Reading a user's schedule, and refusing a bad one with its cause."""

import pytest

import apir
from apir.schedule.schedule import Schedule, Work


@pytest.mark.parametrize(
    "row",
    ["F0 F1 B0 B1", "F0,F1,B0,B1", " F0, F1,\r\n\tB0 B1,\n", ["F0", " F1", "B0", "B1"], ("F0@0", "F1@0", "B0", "B1")],
)
def test_ways_to_write_a_row(row):
    schedule = Schedule.parse([row, "F0 B0 F1 B1"])
    assert schedule.text() == (("F0", "F1", "B0", "B1"), ("F0", "B0", "F1", "B1"))
    assert schedule.rows[1][:2] == (Work("F", 0, 1), Work("B", 0, 1))
    assert (schedule.placement, schedule.microbatches, schedule.splits_backward) == ((0, 1), 2, False)


@pytest.mark.parametrize(
    ("rows", "placement"),
    [
        (["F0@1 B0@1", "F0@0 B0@0"], (1, 0)),
        (["F0@0 F0@1 B0@1 B0@0", "F0@2 B0@2"], (0, 0, 1)),
        (["F0@0 F0@2 B0@2 B0@0", "F0@1 B0@1"], (0, 1, 0)),
    ],
)
def test_any_placement_is_kept_in_the_text(rows, placement):
    schedule = Schedule.parse(rows)
    assert schedule.placement == placement
    assert [" ".join(row) for row in schedule.text()] == rows


def test_only_and_one_way():
    schedule = Schedule.parse(["F0 B0 F1 W0 B1 W1"])
    assert schedule.splits_backward
    assert [work.text(False) for work in schedule.only("BW")[0]] == ["B0", "W0", "B1", "W1"]
    assert schedule.one_way() == Schedule.parse(["F0 F1 B0 B1"])


@pytest.mark.parametrize("rows", [None, 3, [], "F0 B0", b"F0 B0", {0: "F0 B0"}, {"F0 B0"}])
def test_a_schedule_is_a_list_of_rows(rows):
    with pytest.raises(apir.Error, match="a list with one row for each pipeline rank"):
        Schedule.parse(rows)


@pytest.mark.parametrize(
    "entry",
    ["", "F", "f0", "X0", "F-1", "F0@", "F0@-1", "F0@1@2", "F0 B0", "F\u0663", "F" + "9" * 5000, 0, None, ["F0"]],
    ids=lambda entry: ascii(entry)[:12],
)
def test_bad_entries(entry):
    with pytest.raises(apir.Error, match="on rank 1, which is no step") as caught:
        Schedule.parse(["F0 B0", [entry, "B0"]])
    assert len(str(caught.value)) < 200


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["F0 B0", 7], "row for rank 1 must be a list"),
        (["F0 B0", ""], "gives rank 1 no work"),
        ([[], "F0 B0"], "gives rank 0 no work"),
        (["F0 B0", "F0 B0 F0"], "repeats F0 on rank 1"),
        (["F0 F1 B0 B1", "F0 B0 F1"], "missing B1 on rank 1$"),
        (["F0 B0", "F0 B0 F1 B1"], "missing F1 on rank 0$"),
        (["F1 B1"], "missing F0 on rank 0$"),
        (["F0", "F0"], "missing B0 on rank 0$"),
        (["F0@0 F0@2 B0@0", "F0@1 B0@1"], "missing B0@2 on rank 0$"),
        (["F0 B0 W0 F1 B1"], "missing W1 on rank 0; once"),
        (["F0@0 F0@1 B0@0", "B0@1"], "virtual stage 1 on two ranks, 0 and 1"),
        (["F0@0 B0@0", "F0@999999999 B0@999999999"], "virtual stage 1 is on no rank"),
        (["F0 F4096"], "the limit is 4096 micro-batches"),
        ([[f"F0@{stage}" for stage in range(65)]], "rank 0 65 virtual stages; the limit is 64"),
    ],
)
def test_refusals(rows, message):
    with pytest.raises(apir.Error, match=message):
        Schedule.parse(rows)


@pytest.mark.parametrize(
    ("rows", "cycle"),
    [
        (["B0 F0"], "rank 0 waits in B0 for F0 later in its own row"),
        (["F0 W0 B0"], "rank 0 waits in W0 for B0 later in its own row"),
        (
            ["F0 B0 F1 B1", "F0 F1 B0 B1"],
            "rank 0 waits in B0 for B0 of rank 1; rank 1 waits in F1 for F1 of rank 0",
        ),
        (  # Rank 0 is stuck too, but is no part of the cause.
            ["F0 F1 B0 B1", "F0 B0 F1 B1", "F0 F1 B0 B1"],
            "rank 1 waits in B0 for B0 of rank 2; rank 2 waits in F1 for F1 of rank 1",
        ),
        (
            ["F0@2 F0@0 B0@2 B0@0", "F0@1 B0@1"],
            "rank 0 waits in F0@2 for F0@1 of rank 1; rank 1 waits in F0@1 for F0@0 of rank 0",
        ),
    ],
)
def test_a_deadlock_is_refused_with_its_cycle(rows, cycle):
    with pytest.raises(apir.Error) as caught:
        Schedule.parse(rows)
    assert str(caught.value) == f"the schedule would deadlock: {cycle}"
