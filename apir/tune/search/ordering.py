"""Which candidate to try next: the one with the greatest expected improvement, times its chance of running at all.

Each starts with the planner's figures, or without them with rules of thumb. The trials so far correct its speed through
a Gaussian process, in which candidates are alike where they share a setting's value.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from apir.tune.search.pruning import memory_budget
from apir.tune.search.records import CRASHED, OK, OUT_OF_MEMORY, TIMED_OUT, Limits, Objective, Record
from apir.tune.search.space import BUILT_IN, Candidate

# Standard deviations of a logarithm, so 0.05 is about 5%.
_NOISE, _ONE_CANDIDATE, _OWN_SETTING, _MESH = 0.04, 0.03, 0.15, 0.08
_PREDICTED_SETTING, _GUESSED_SETTING = 0.03, 0.06
_PREDICTED_MEMORY, _GUESSED_MEMORY = 0.02, 0.2
_erf = np.vectorize(math.erf, otypes=[float])


def ordered(waiting: Sequence[Record], tried: Sequence[Record], objective: Objective, limits: Limits) -> list[Record]:
    """The most promising first."""
    if not waiting:
        return []
    chance_to_fit = _chance_to_fit(waiting, tried, limits) + 1e-9
    promise = _log_expected_improvement(waiting, tried, objective) + np.log(chance_to_fit)
    # Rounded, so that processes on different machines agree.
    scores = np.round(promise + np.log(_chance_to_finish(waiting, tried)), 6)
    return [waiting[index] for index in np.argsort(-scores, kind="stable")]


def _guessed_time(c: Candidate) -> float:
    count = c.microbatches or max(c.pp, 64 // (c.data_size * (c.micro_batch_size or 64)))
    passes = 1 + (0, 0.04, 0.12, 0.33)[c.level]
    bubble = 1 + (c.pp - 1) / (count * c.virtual_stages) + 0.02 * (c.pp * c.virtual_stages - 1)
    gathers = (0.01, 0.02, 0.05)[c.zero_stage - 1] * (1 if c.zero_stage == 1 else math.sqrt(count)) * (c.fsdp > 1)
    traffic = 1 + 0.15 * math.log2(c.tp * c.sp * c.ep) + 0.01 * c.sequence_parallel + gathers
    return passes * bubble * traffic * (1 + 0.15 / (c.micro_batch_size or math.inf) + 0.01 * math.log2(count))


def _guessed_memory(c: Candidate, largest_micro_batch: int) -> float:
    """As if the activations of the largest micro-batch were twice the state."""
    shared = (0.5, 0.75, 1.0)[c.zero_stage - 1]
    state = (1 - shared + shared / c.fsdp) / (c.tp * c.pp)
    samples = c.micro_batch_size / largest_micro_batch if c.micro_batch_size else 1 / c.data_size
    split = (1 / c.tp if c.sequence_parallel else 0.3 + 0.7 / c.tp) / c.sp
    return state + 2 * samples * split * (1, 0.85, 0.65, 0.25)[c.level]


def _filled_in(predicted: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    """Where a prediction is NaN, the guess stands in, on the scale of the other predictions. All are logarithms."""
    known = ~np.isnan(predicted)
    return np.where(known, predicted, guesses + np.median((predicted - guesses)[known])) if known.any() else guesses


def _log_expected_improvement(waiting: Sequence[Record], tried: Sequence[Record], objective: Objective) -> np.ndarray:
    ran = objective.ranked(tried)
    seen, everyone = len(ran), [*ran, *waiting]
    guesses = np.log([_guessed_time(each.candidate) for each in everyone])
    prior = _filled_in(np.log([each.prediction.step_time or math.nan for each in everyone]), guesses)
    if not ran:
        return -4 * prior
    metrics = np.array([each.metric for each in ran], dtype=float)
    costs = objective.sign * (np.log(metrics) if (metrics > 0).all() else metrics / (np.abs(metrics).max() or 1))
    errors = costs - prior[:seen]
    kernel, variance = _kernel(everyone, seen)
    weights = np.linalg.solve(kernel[:seen] + _NOISE**2 * np.eye(seen), kernel.T).T
    mean = prior + errors.mean() + weights @ (errors - errors.mean())
    spread = np.sqrt(np.maximum(variance - (weights * kernel).sum(axis=1), 1e-6))[seen:]
    lead = (np.sort(mean[:seen])[: objective.places][-1] - mean[seen:]) / spread
    # Far behind, the improvement would round to nothing, and the order with it.
    near = np.maximum(lead, -5)
    improvement = spread * (near * _normal_cdf(near) + np.exp(-(near**2) / 2) / math.sqrt(2 * math.pi))
    return np.log(improvement) + (lead - near)


def _kernel(records: Sequence[Record], seen: int) -> tuple[np.ndarray, float]:
    """The covariances of all with the first `seen`, and the variance of each."""
    candidates = [each.candidate for each in records]
    usual = _PREDICTED_SETTING if any(each.prediction.step_time for each in records) else _GUESSED_SETTING
    features: list[tuple[float, Sequence[object]]] = [
        (1.0, [0] * len(records)),
        (_ONE_CANDIDATE, range(len(records))),
        (_MESH, [(c.dp, c.fsdp, c.tp, c.pp, c.sp) for c in candidates]),
    ]
    for name in candidates[0].settings:
        features.append((usual if name in BUILT_IN else _OWN_SETTING, [repr(c.settings.get(name)) for c in candidates]))
    kernel = np.zeros((len(records), seen))
    for deviation, feature in features:
        numbers: dict[object, int] = {}
        codes = np.array([numbers.setdefault(each, len(numbers)) for each in feature])
        kernel += deviation**2 * (codes[:, None] == codes[None, :seen])
    sizes = np.log2([c.micro_batch_size or 1 for c in candidates])
    kernel += (2 * usual) ** 2 * np.exp(-((sizes[:, None] - sizes[None, :seen]) ** 2) / 8)
    return kernel, float(kernel[0, 0])


def _chance_to_fit(waiting: Sequence[Record], tried: Sequence[Record], limits: Limits) -> np.ndarray:
    """Candidates fit up to some expected size. Each trial says on which side of it one of them lies."""
    known = [each for each in tried if each.status in (OK, OUT_OF_MEMORY)]
    everyone, budget = [*known, *waiting], memory_budget(waiting[0], limits.memory)
    largest_micro_batch = max(each.candidate.micro_batch_size or 1 for each in everyone)
    guesses = np.log([_guessed_memory(each.candidate, largest_micro_batch) for each in everyone])
    predicted = np.log([each.prediction.peak_memory or math.nan for each in everyone])
    has = ~np.isnan(predicted)
    if not (has.any() and budget) and all(each.status == OK for each in known):
        return np.ones(len(waiting))
    sizes = _filled_in(predicted, guesses)
    uncertainty = np.where(has, _PREDICTED_MEMORY, _GUESSED_MEMORY)
    edges = np.linspace(sizes.min() - 0.1, sizes.max() + 0.1, 200)
    belief = np.zeros(len(edges))
    if has.any() and budget:
        errors = [math.log(r.peak_memory) - s for r, s in zip(known, sizes) if r.status == OK and r.peak_memory]
        belief -= np.abs(edges - math.log(budget) + np.median(errors or [0])) / _PREDICTED_MEMORY
    for record, size, deviation in zip(known, sizes, uncertainty):
        belief += np.log(_normal_cdf((edges - size) / deviation * (1 if record.status == OK else -1)) + 1e-4)
    weights = np.exp(belief - belief.max())
    edge = np.average(edges, weights=weights)
    variance = np.average((edges - edge) ** 2, weights=weights)
    return _normal_cdf((edge - sizes) / np.sqrt(variance + uncertainty**2))[len(known) :]


def _chance_to_finish(waiting: Sequence[Record], tried: Sequence[Record]) -> np.ndarray:
    """A value that has only been seen to crash or hang is suspect."""
    failed, passed = Counter[str](), Counter[str]()
    for record in tried:
        counter = failed if record.status in (CRASHED, TIMED_OUT) else passed
        counter.update(map(repr, record.candidate.settings.items()))
    suspects = {value: count for value, count in failed.items() if value not in passed}
    counts = [sum(suspects.get(repr(item), 0) for item in each.candidate.settings.items()) for each in waiting]
    return 0.3 ** np.minimum(counts, 100)


def _normal_cdf(deviations: np.ndarray) -> np.ndarray:
    return (1 + _erf(deviations / math.sqrt(2))) / 2
