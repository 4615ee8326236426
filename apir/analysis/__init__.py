"""Questions about a module that change nothing in it."""
