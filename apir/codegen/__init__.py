"""From a rank's functions to Python, and to Inductor."""
