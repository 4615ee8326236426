# isort: skip_file
from apir.tune.search.space import AXES  # noqa: F401  # MOVED
from apir.tune.search.space import STRATEGY_FIELDS  # noqa: F401  # MOVED
