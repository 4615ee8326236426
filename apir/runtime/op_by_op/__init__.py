"""Running a call that cannot be captured as the model's own Python, on sharded tensors."""

from apir.runtime.op_by_op.arguments import Arguments
from apir.runtime.op_by_op.planning import OpByOpExplanation, plan_parameters
from apir.runtime.op_by_op.refusals import Refusals, kind_of
from apir.runtime.op_by_op.rerun import Rerun
from apir.runtime.op_by_op.run import run_op_by_op

__all__ = ["Arguments", "OpByOpExplanation", "Refusals", "Rerun", "kind_of", "plan_parameters", "run_op_by_op"]
