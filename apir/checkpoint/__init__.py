"""Checkpoints that open on any mesh, and what a job needs to survive failures."""

from apir.checkpoint.failures import failing_together
from apir.checkpoint.loading import Loaded, load
from apir.checkpoint.saving import Saving, save, wait_for_saves
from apir.checkpoint.series import Series
from apir.checkpoint.termination import Termination, outlast_termination

__all__ = [
    "Loaded",
    "Saving",
    "Series",
    "Termination",
    "failing_together",
    "load",
    "outlast_termination",
    "save",
    "wait_for_saves",
]
