"""What runs inside a job that is being tuned: taking the settings, measuring steps, and predicting candidates."""
