"""Rounds of measurements, and the verdict on them.

A machine's speed drifts, so a speed is compared only with others of its own short round, which has the default in it.
The search picks the finalists. Since it favours the lucky, only the finals count for the verdict.
"""

from __future__ import annotations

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

    for setting in sorted(rounds[0], key=standing, reverse=True):
        gains = [gain(each[setting], each[default]) for each in rounds]
        if setting == default:
            break
        if (mean := statistics.fmean(gains)) < MIN_GAIN and statistics.median(gains) < MIN_GAIN:
            continue
        if mean >= max(MIN_GAIN, STANDARD_ERRORS * statistics.stdev(gains) / math.sqrt(len(gains))):
            return setting
        if len(finals) < MAX_FINALS:
            return None
    return default
