"""Passes that trade time or traffic for memory."""
