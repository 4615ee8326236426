"""The search over launch settings, apart from how a trial is run. `engine.tune` and `apir-tune search` share it."""

from apir.tune.search.loop import TrialSearch
from apir.tune.search.space import Candidate, SearchSpace

__all__ = ["Candidate", "SearchSpace", "TrialSearch"]
