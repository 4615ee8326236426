"""The search over launch settings, apart from how a trial is run. `engine.tune` and `apir-tune search` share it."""

from apir.tune.search.loop import TrialSearch
from apir.tune.search.outputs import check_replaceable
from apir.tune.search.pruning import RULES, switches
from apir.tune.search.records import (
    CRASHED,
    INTERRUPTED,
    OK,
    OUT_OF_MEMORY,
    TIMED_OUT,
    Limits,
    Objective,
    Outcome,
    Prediction,
    Record,
    SearchResult,
)
from apir.tune.search.space import AXES, BUILT_IN, EVERYTHING, STRATEGY_FIELDS, Candidate, SearchSpace

__all__ = [
    "AXES",
    "BUILT_IN",
    "CRASHED",
    "EVERYTHING",
    "INTERRUPTED",
    "OK",
    "OUT_OF_MEMORY",
    "RULES",
    "STRATEGY_FIELDS",
    "TIMED_OUT",
    "Candidate",
    "Limits",
    "Objective",
    "Outcome",
    "Prediction",
    "Record",
    "SearchResult",
    "SearchSpace",
    "TrialSearch",
    "check_replaceable",
    "switches",
]
