"""Passes that simplify the captured graph, before any layout is chosen."""
