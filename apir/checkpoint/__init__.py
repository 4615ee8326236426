"""Checkpoints that open on any mesh: one reader and one writer of shards, and a file in `formats` for each format."""

from apir.checkpoint.loading import Loaded, load
from apir.checkpoint.saving import Saving, save, wait_for_saves
from apir.checkpoint.series import Series
from apir.checkpoint.weights import load_weights, save_weights

__all__ = ["Loaded", "Saving", "Series", "load", "load_weights", "save", "save_weights", "wait_for_saves"]
