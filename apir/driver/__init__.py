"""`apir.compile`: from a call of the model to a program that runs."""
