"""The passes of `canonicalize`, which simplify the captured graph before any layout is chosen."""
