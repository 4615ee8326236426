"""Tuning the buckets of gradients while a job trains. Optuna is imported only when it is used."""

from apir.tune.online import tuner as rounds  # noqa: F401  # MOVED
