"""Pipeline schedules as plain data: what each rank does, and in which order."""
