"""Reading the files that people type and store."""
