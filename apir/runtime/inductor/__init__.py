"""`backend="inductor"`: rows of a rank's ops as kernels that PyTorch's Inductor compiles."""
