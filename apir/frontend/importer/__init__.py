"""Import from torch.fx: the recorded graph as a function of the IR, with no writes or views left in it."""
