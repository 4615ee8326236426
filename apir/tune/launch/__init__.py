"""`apir-tune search`: each trial is the user's own command, under torchrun."""
