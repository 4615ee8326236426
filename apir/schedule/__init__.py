"""Pipeline schedules as data, their checks and their simulator."""
