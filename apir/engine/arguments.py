"""Checks of the numbers, losses and functions that users pass."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from apir.errors import Error


def check_count(name: str, value: object, least: int = 1, optional: bool = False) -> None:
    is_count = isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least
    if not is_count and not (optional and value is None):
        raise Error(f"{name}={value!r}: give a whole number of at least {least}")


def takes(function: Callable[..., Any], count: int) -> bool:
    """Whether it can be called with so many arguments, as far as its signature tells."""
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)
    return True


def check_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise Error(f"{name}={value!r}: give a positive number")


def is_number(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.dim() == 0 or value.shape == (1,))
