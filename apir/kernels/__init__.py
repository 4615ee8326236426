"""What generated code computes with, besides PyTorch's own ops."""
