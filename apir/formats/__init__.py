"""Reading and writing the files that people type and store."""
