"""The interpreter, and `check=True`."""
