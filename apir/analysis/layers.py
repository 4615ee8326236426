"""Finding attention and layers in the forward pass, from the graph alone."""

from __future__ import annotations

import itertools

import numpy as np

from apir.analysis.dependence import from_weights_alone, learned
from apir.cost import flops
from apir.ir.graph import Function, Op, Value
from apir.ir.sizes import hint
from apir.passes.pipelining.stage_cuts import candidate_cuts, crossing_bytes

LIMITS_TRIED = 24


def attention_regions(function: Function, with_projections: bool) -> list[list[Op]]:
    """Attention multiplies activations by each other. Its core is all that lies between the weights around that."""
    active, weights = _active_ops(function), from_weights_alone(function)
    products = [op for op in active if flops.is_product(op)]
    projections = {op for op in products if not weights.isdisjoint(op.operands[:3])}
    inside = set(active) - projections
    regions, seen = [], set[Op]()
    for mixer in (op for op in products if op not in projections and op not in seen):
        region, pending = [], [mixer]
        while pending:
            if (op := pending.pop()) in inside and op not in seen:
                seen.add(op)
                region.append(op)
                pending += [each.producer for each in op.operands if each.producer]
                pending += [user for each in op.results for user in each.uses]
        if with_projections:
            region += [each.producer for op in region for each in op.operands if each.producer in projections]
        regions.append(region)
    return _with_their_masks(function, regions, set(active))


def layer_regions(function: Function) -> list[list[Op]]:
    """The cuts for which what crosses them, and the largest region's activations, take the least memory together.

    Backward begins with the last region, so that one is not computed again.
    """
    ops = _active_ops(function)
    crossing = crossing_bytes(ops)
    places = np.array(candidate_cuts(ops, crossing))
    kept = [sum(hint(each.type.nbytes) for each in op.results if _is_read_by_backward(each)) for op in ops]
    held = np.cumsum([0, *kept], dtype=float)[places]
    spans = held[None] - held[:, None]
    least = max(np.diff(held).max(initial=0), 1)
    choices = [
        _cheapest_cuts(spans, crossing[places], limit) for limit in np.geomspace(least, max(held[-1], 1), LIMITS_TRIED)
    ]

    def memory(cuts: list[int]) -> float:
        return crossing[places[cuts]].sum() + np.diff(held[cuts]).max(initial=0)

    bounds = places[min(choices, key=memory)]
    return _with_their_masks(function, [ops[start:end] for start, end in itertools.pairwise(bounds[:-1])], set(ops))


def _cheapest_cuts(spans: np.ndarray, crossing: np.ndarray, limit: float) -> list[int]:
    """Both ends, and between them the narrowest cuts that leave no region above the limit."""
    totals, previous = np.zeros(len(crossing)), [0] * len(crossing)
    for end in range(1, len(crossing)):
        options = np.where(spans[:end, end] <= limit + 0.5, totals[:end], np.inf)
        previous[end] = int(options.argmin())
        totals[end] = options[previous[end]] + crossing[end]
    cuts = [len(crossing) - 1]
    while cuts[-1]:
        cuts.append(previous[cuts[-1]])
    return cuts[::-1]


def _active_ops(function: Function) -> list[Op]:
    """The forward ops on activations."""
    values = learned(function) - from_weights_alone(function)
    return [op for op in function.ops if not op.is_backward and not values.isdisjoint(op.results)]


def _is_read_by_backward(value: Value) -> bool:
    return any(user.is_backward for user in value.uses)


def _with_their_masks(function: Function, regions: list[list[Op]], active: set[Op]) -> list[list[Op]]:
    """Adds the other ops that serve one region alone, such as those that draw its dropout masks."""
    owner = {op: region for region in regions for op in region}
    for op in reversed(function.ops):
        if not op.is_backward and op not in active:
            # With exact draws, the state that one leaves to the next is no reason to keep its numbers.
            results = op.results[:-1] if op.name.startswith("rng.") and "draw" not in op.attrs else op.results
            users = [owner.get(user) for each in results for user in each.uses if not user.is_backward]
            if users and (region := users[0]) is not None and all(each is region for each in users):
                owner[op] = region
                region.append(op)
    return regions
