from apir.tune.job.settings import Settings as Settings  # MOVED
from apir.tune.job.settings import current_order as current_order  # MOVED
from apir.tune.job.settings import current_settings as current_settings  # MOVED
