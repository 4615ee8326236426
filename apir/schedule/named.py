from apir.schedule.builtin import placement_of  # noqa: F401  # MOVED
