from apir.tune.online.tuner import require as require  # MOVED
