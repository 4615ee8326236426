"""Submodules with programs of their own: those that a script calls, and those around a graph break."""
