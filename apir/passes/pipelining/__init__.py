"""Passes that split a module into pipeline stages."""
