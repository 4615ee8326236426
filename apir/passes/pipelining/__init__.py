"""Passes that split a module into pipeline stages.

The group `assign-stages` is `cut-stages` and `join-tied-gradients`. The group `split-pipeline` is `outline-stages` and
`send-early`.
"""
