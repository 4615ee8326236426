from apir.planner.predictor import Figures  # noqa: F401  # MOVED
from apir.planner.predictor import Predictor as Forecast  # noqa: F401  # MOVED
