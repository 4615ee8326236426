"""Where the stages of a pipeline begin, in the sequence of forward ops."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from apir.cost import flops
from apir.errors import Error
from apir.ir.graph import Op, Value
from apir.ir.sizes import hint
from apir.ir.types import covers

MOST_SENDING = 0.1
"""What a typical cut may cost, as a share of one stage's work."""
STAGES_BESIDE_RANKS = 0.05
"""How much even virtual stages count, where even ranks count 1."""


def named_cuts(ops: Sequence[Op], names: Sequence[str], count: int) -> list[int]:
    if len(names) != count - 1:
        raise Error(f"stages={list(names)} names {len(names)} modules, but {count} stages need {count - 1}")
    cuts = []
    for name in names:
        inside = (i for i, op in enumerate(ops) if _runs_in(op, name))
        if (cut := next(inside, None)) is None:
            raise Error(f"stages={list(names)}: the module {name!r} does not run in this call")
        cuts.append(cut)
    if cuts != sorted(set(cuts)):
        raise Error(f"stages={list(names)} must name modules in the order in which they run")
    return cuts


def _runs_in(op: Op, name: str) -> bool:
    """A branch or a loop is not cut, so a stage that begins inside one takes all of it."""
    ops = (op, *(inner for region in op.regions for inner in region.walk_all()))
    return any(f"{each.location.module}.".startswith(f"{name}.") for each in ops)


def balanced_cuts(ops: Sequence[Op], weights: Mapping[Op, set[Value]], ranks: Sequence[int]) -> list[int]:
    """The cuts that even out work and send little. `weights` gives the parameters that each op reads."""
    crossing = crossing_bytes(ops)
    places = np.array(candidate_cuts(ops, crossing))
    works = [flops.work(op) + flops.PER_WEIGHT * sum(hint(w.type.numel) for w in weights[op]) for op in ops]
    done = np.cumsum([0, *works], dtype=float)[places]
    # However small the model, the user asked for stages: sending chooses among cuts, but is no reason to make none.
    bearable = MOST_SENDING * done[-1] / len(ranks) / max(float(np.median(crossing[places])), 1)
    sent = min(flops.PER_BYTE_SENT, bearable) * crossing[places]
    # span[i, j] is the squared cost of a stage from place i to place j, in units of the whole; a stage may be empty.
    span = ((done[None] - done[:, None] + sent[None] + sent[:, None]) / (done[-1] + 1)) ** 2
    span[np.tril_indices(len(places), -1)] = np.inf

    best, choices, penalties = np.where(places == 0, 0.0, np.inf), [], []
    for rank in ranks:
        # A parameter that an earlier call placed stays where it is, so reading it from afar outweighs any balance.
        misplaced = [
            sum(w.attrs.get("placed", 0) and not covers(w.type.stages, (rank,)) for w in weights[op]) for op in ops
        ]
        penalties.append(penalty := 1e3 * np.cumsum([0, *misplaced])[places])
        totals = best[:, None] + span + penalty[None] - penalty[:, None]
        best = totals.min(0)
        choices.append(totals.argmin(0))
    bounds = [len(places) - 1]
    for choice in reversed(choices):
        bounds.insert(0, choice[bounds[0]])
    if len(ranks) > len(set(ranks)):
        bounds = _evened_over_ranks(bounds, ranks, np.sqrt(span), penalties)
    return [int(places[bound]) for bound in bounds[1:-1]]


def _evened_over_ranks(
    bounds: list[int], ranks: Sequence[int], spans: np.ndarray, penalties: Sequence[np.ndarray]
) -> list[int]:
    """A rank with a heavy stage that cannot be cut, such as a large head, gets less in its other stages."""

    def cost(bounds: list[int]) -> float:
        pairs = list(itertools.pairwise(bounds))
        stages = np.array([spans[pair] for pair in pairs])
        misplaced = sum(penalty[end] - penalty[start] for penalty, (start, end) in zip(penalties, pairs))
        return (np.bincount(ranks, stages) ** 2).sum() + STAGES_BESIDE_RANKS * (stages**2).sum() + misplaced

    earlier = None
    while bounds != earlier:
        earlier = bounds
        for index in range(1, len(ranks)):
            places = range(bounds[index - 1] + 1, bounds[index + 1])
            bounds = min([bounds, *([*bounds[:index], place, *bounds[index + 1 :]] for place in places)], key=cost)
    return bounds


def crossing_bytes(ops: Sequence[Op]) -> np.ndarray:
    """For a cut before each op, and after the last, the size of what is made before it and used after it."""
    position = {op: index for index, op in enumerate(ops)}
    changes = np.zeros(len(ops) + 2)
    for index, op in enumerate(ops):
        for result in op.results:
            last = max((position.get(user, index) for user in result.uses), default=index)
            changes[index + 1] += hint(result.type.nbytes)
            changes[last + 1] -= hint(result.type.nbytes)
    return np.cumsum(changes)[:-1]


def candidate_cuts(ops: Sequence[Op], crossing: np.ndarray) -> list[int]:
    """The two ends, and the narrowest place before each matrix product. The ops of one autograd node stay together."""
    products = [index for index, op in enumerate(ops) if flops.is_product(op)] or list(range(len(ops)))
    places = {0, len(ops)}
    for before, after in itertools.pairwise([0, *products]):
        between = range(before + 1, after + 1)
        allowed = [
            i for i in between if ops[i].location.origin is None or ops[i].location.origin != ops[i - 1].location.origin
        ]
        if allowed:
            places.add(min(reversed(allowed), key=lambda index: crossing[index]))
    return sorted(places)
