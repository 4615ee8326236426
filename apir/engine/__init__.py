"""The Engine: one training loop over `apir.compile`, with its data, trials and callbacks."""
