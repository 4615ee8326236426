"""What checkpoints and published weights share: boxes of tensors, lazy tensors, paths, and streaming to a file."""
