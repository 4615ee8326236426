"""Global batches, of which each rank loads only its samples."""
