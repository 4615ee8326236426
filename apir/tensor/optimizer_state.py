# ruff: noqa: I001  # MOVED
from apir.tensor.parameters import is_pytorchs  # noqa: F401  # MOVED
from apir.tensor.parameters import move_state_before_steps  # noqa: F401  # MOVED
