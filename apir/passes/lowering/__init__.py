"""Passes on each rank's own functions."""
