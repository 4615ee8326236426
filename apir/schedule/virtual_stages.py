# ruff: noqa: I001
from apir.schedule.builtin import DEFAULT_SCHEDULE  # noqa: F401  # MOVED
from apir.schedule.builtin import custom_schedule as own_schedule  # noqa: F401  # MOVED
from apir.schedule.builtin import placement_for  # noqa: F401  # MOVED
from apir.schedule.schedule import parse_schedule  # noqa: F401  # MOVED
from apir.schedule.steps import planned_stage  # noqa: F401  # MOVED
