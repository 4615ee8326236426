"""What `Engine.fit` does besides training."""
