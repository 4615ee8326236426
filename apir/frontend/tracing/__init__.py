"""Tracing: running the model on fake tensors, and recording its ATen ops in a torch.fx graph."""
