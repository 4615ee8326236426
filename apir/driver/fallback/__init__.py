"""Running a call that cannot be captured as the model's own Python, on sharded tensors."""

from apir.driver.fallback.arguments import Arguments
from apir.driver.fallback.planning import FallbackExplanation, plan_parameters
from apir.driver.fallback.refusals import Refusals, kind_of
from apir.driver.fallback.rerun import Rerun
from apir.driver.fallback.run import run_fallback

__all__ = ["Arguments", "FallbackExplanation", "Refusals", "Rerun", "kind_of", "plan_parameters", "run_fallback"]
