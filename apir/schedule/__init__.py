"""Pipeline schedules as data, and the simulator that checks and times them.

A new built-in schedule is one function and one entry of `BUILTIN`, both in `builtin.py`. The passes, the runtime and
the planner take it from there.
"""
