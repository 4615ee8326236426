"""Whole batches, of which each rank loads only its rows."""
