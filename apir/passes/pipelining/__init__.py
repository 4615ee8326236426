"""The passes of `assign-stages` and `split-pipeline`, which cut a module into pipeline stages."""
