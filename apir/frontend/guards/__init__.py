"""Guards: what the model's Python reads and writes, the allow-list, and the checks that every call makes."""
