"""Passes that make communication explicit."""
