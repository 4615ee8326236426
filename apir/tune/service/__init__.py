"""`apir-tune serve`: the service that tunes running jobs. It needs the extra `tune`."""
