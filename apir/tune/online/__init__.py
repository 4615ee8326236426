"""Tuning the buckets of gradients while a job trains. Optuna is imported only when it is used."""
