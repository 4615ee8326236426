"""Tuning the buckets of gradients while a job trains. Only `proposals` needs Optuna, which it imports when used."""
