"""The order of one rank's work in each built-in schedule.

A *lane* is one kind of work at one virtual stage. Micro-batches go through a lane in order, so a row is fixed by
saying whose turn it is.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from apir.schedule.work import Work

Lane = tuple[str, int]


def all_forward_all_backward(rank: int, ranks: int, microbatches: int, stages: Sequence[int]) -> tuple[Work, ...]:
    forward, backward = _in_rounds(_round_sizes(ranks, microbatches), stages)
    return _numbered(forward + backward, microbatches)


def one_forward_one_backward(rank: int, ranks: int, microbatches: int, stages: Sequence[int]) -> tuple[Work, ...]:
    """Run ahead until the first micro-batch can be back from the last stage, then take turns."""
    sizes = _round_sizes(ranks, microbatches)
    forward, backward = _in_rounds(sizes, stages)
    ahead = (len(stages) - 1) * max(sizes) + ranks - 1 - rank
    steady = [lane for pair in zip(forward[ahead:], backward) for lane in pair]
    return _numbered(forward[:ahead] + steady + backward[len(steady) // 2 :], microbatches)


def zero_bubble(rank: int, ranks: int, microbatches: int, stages: Sequence[int]) -> tuple[Work, ...]:
    """ZB-H1. Under 1F1B rank r holds r micro-batches fewer than rank 0, so its W can lag by that many."""
    f, b, w = ((kind, rank) for kind in "FBW")
    return _numbered([f] * (ranks - 1 - rank) + [f, b] * rank + [f, b, w] * microbatches, microbatches)


def zero_bubble_v(rank: int, ranks: int, microbatches: int, stages: Sequence[int]) -> tuple[Work, ...]:
    """ZB-V. A rank has an early stage and a late one, and holds at most `2 * ranks` forwards between them."""
    (f_early, b_early, w_early), (f_late, b_late, w_late) = ([(kind, stage) for kind in "FBW"] for stage in stages)
    to_turn = ranks - rank  # the ranks from this one to the point of the V
    lanes = [f_early] * (2 * to_turn - 1) + [f_late, f_early] * rank + [f_late, b_late, w_late] * to_turn
    lanes += [f_early, b_early, w_early, f_late, b_late, w_late] * max(microbatches - ranks, ranks - 1)
    # With no forward left, other ranks wait only for B, so W goes in the gaps and at the end.
    lanes += [b_early, b_late] * rank + [b_early, w_early] * to_turn + [w_late, w_early] * rank
    return _numbered(lanes, microbatches)


def _round_sizes(ranks: int, microbatches: int) -> list[int]:
    """A round smaller than `ranks` cannot fill the pipeline, so a remainder is spread over the other rounds."""
    rounds = max(1, microbatches // ranks)
    return [microbatches // rounds + (index < microbatches % rounds) for index in range(rounds)]


def _in_rounds(sizes: Sequence[int], stages: Sequence[int]) -> tuple[list[Lane], list[Lane]]:
    """Forward and backward turns, where a round of micro-batches goes through one stage before the next."""
    forward = [("F", stage) for size in sizes for stage in stages for _ in range(size)]
    backward = [("B", stage) for size in sizes for stage in reversed(stages) for _ in range(size)]
    return forward, backward


def _numbered(lanes: Iterable[Lane], microbatches: int) -> tuple[Work, ...]:
    """Give each turn its lane's next micro-batch. A lane that has done them all passes."""
    done: dict[Lane, int] = {}
    row = []
    for lane in lanes:
        if (microbatch := done.get(lane, 0)) < microbatches:
            row.append(Work(lane[0], microbatch, lane[1]))
            done[lane] = microbatch + 1
    return tuple(row)
