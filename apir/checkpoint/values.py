"""Tensors and plain values as bytes, which are read back without running any code that they name."""

from __future__ import annotations

import argparse
import contextlib
import datetime
import io
import pathlib
import pickle
import threading
import types
from functools import cache
from typing import Any

import numpy
import torch

from apir.checkpoint.trees import SIMPLE, holds
from apir.errors import Error

_ALLOWING = threading.Lock()


def serialize(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def deserialize(data: bytes) -> Any:
    with _ALLOWING:
        # The list of allowed classes is the whole process's, so it is left alone where that will do.
        with contextlib.suppress(pickle.UnpicklingError):
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        # The context takes its classes off the list afterwards, so those that the user put there are left out.
        allowed = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([each for each in _data_classes() if each not in allowed]):
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def serialize_checked(value: Any, name: str) -> bytes:
    """A value that would not load is refused now, while the job can still do something about it."""
    try:
        data = serialize(value)
        if holds(value, _may_be_refused):
            deserialize(data)
    except Error:
        raise
    except Exception as error:
        raise Error(
            f"{name}, a {type(value).__name__}, cannot be stored as data. Use tensors, arrays, numbers, strings, "
            "lists and dicts, or allow its classes with torch.serialization.add_safe_globals, for loading too"
        ) from error
    return data


def _may_be_refused(value: Any) -> bool:
    if type(value) is dict:
        return not SIMPLE.issuperset(map(type, value))
    return type(value) not in SIMPLE and type(value) not in (list, tuple)


@cache
def _data_classes() -> list[Any]:
    array: Any = numpy.zeros(1)
    return [
        *(array.__reduce__()[0], array[0].__reduce__()[0], numpy.ndarray, numpy.dtype),
        *{type(numpy.dtype(code)) for code in numpy.typecodes["All"] if code != "O"},
        *(bytes, frozenset, range, slice, argparse.Namespace, types.SimpleNamespace, type(pathlib.Path())),
        *(datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone),
    ]
