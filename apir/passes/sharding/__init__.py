"""Passes that choose the layout of every value."""
