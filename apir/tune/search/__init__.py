"""The search over launch settings, apart from how a trial is run."""

from apir.tune.search.candidate import Candidate
from apir.tune.search.loop import Search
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
)
from apir.tune.search.result import Result
from apir.tune.search.space import EVERYTHING, Space

__all__ = [
    "CRASHED",
    "EVERYTHING",
    "INTERRUPTED",
    "OK",
    "OUT_OF_MEMORY",
    "RULES",
    "TIMED_OUT",
    "Candidate",
    "Limits",
    "Objective",
    "Outcome",
    "Prediction",
    "Record",
    "Result",
    "Search",
    "Space",
    "switches",
]
