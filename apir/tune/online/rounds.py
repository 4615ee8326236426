"""Rounds of measurements, and the verdict on them.

A machine's speed drifts, so a speed is compared only with others of its own short round, which has the default in it.
The search picks the finalists. Since it favours the lucky, only the finals count for the verdict.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Sequence

from apir.tune.online.settings import Setting

Round = list[tuple[Setting, float]]
"""Settings with their speeds."""

FINALISTS = 4
MIN_FINALS, MAX_FINALS = 6, 14
MIN_GAIN = 0.02
STANDARD_ERRORS = 4.0
"""Few rounds, several finalists and a look after each round call for more than the usual two."""


def gain(speed: float, other: float) -> float:
    """Close to the logarithm of the ratio, but no outlier takes it past 2, and a score may be zero or negative."""
    return 0.0 if speed == other else 2 * (speed - other) / (abs(speed) + abs(other))


def gains_in(rounds: Sequence[Round], default: Setting) -> dict[Setting, float]:
    gains = {default: 0.0}
    for speeds in map(dict, rounds):
        gains |= {setting: gain(speed, speeds[default]) for setting, speed in speeds.items()}
    return gains


def finalists(searched: Sequence[Round], default: Setting) -> list[Setting]:
    gains = gains_in(searched, default)
    return [each for each in sorted(gains, key=lambda each: -gains[each]) if gains[each] > 0][:FINALISTS]


def verdict(finals: Sequence[Round], default: Setting) -> Setting | None:
    """None while more rounds may tell."""
    if len(finals) < MIN_FINALS:
        return None
    rounds = [dict(each) for each in finals]

    def standing(setting: Setting) -> float:
        return statistics.median(gain(each[setting], statistics.median(each.values())) for each in rounds)

    def gains(setting: Setting, other: Setting) -> list[float]:
        return [gain(each[setting], each[other]) for each in rounds]

    is_last = len(finals) >= MAX_FINALS
    for setting in itertools.takewhile(lambda each: each != default, sorted(rounds[0], key=standing, reverse=True)):
        own = gains(setting, default)
        if statistics.fmean(own) >= MIN_GAIN and _at_least(own, STANDARD_ERRORS) >= 0:
            is_best = all(_at_least(gains(setting, other), 2) > -MIN_GAIN for other in rounds[0])
            return setting if is_best or is_last else None
        if max(statistics.fmean(own), statistics.median(own)) >= MIN_GAIN and not is_last:
            return None
    return default


def _at_least(gains: Sequence[float], standard_errors: float) -> float:
    return statistics.fmean(gains) - standard_errors * statistics.stdev(gains) / math.sqrt(len(gains))
