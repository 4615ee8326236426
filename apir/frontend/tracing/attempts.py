"""Tracing a call again until its reads of values have answers: with gathered inputs, and past a wrong guess."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from apir.errors import Error
from apir.frontend.graph_break import GraphBreak, RaisedAfterSideEffect
from apir.frontend.history import Branch
from apir.frontend.prologue import on_host
from apir.frontend.tracing.ahead import CannotRunAhead
from apir.frontend.tracing.values import NeedsGathering, Reading

MAX_WRONG_GUESSES = 4
_Result = TypeVar("_Result")


def with_attempts(attempt: Callable[[], _Result], reading: Reading) -> _Result:
    history, turned, errors = reading.history, list[Branch](), list[Exception]()
    while True:
        history.path = []
        try:
            return attempt()
        except NeedsGathering as error:
            on_host(error.tensor, reading.copies)
        except CannotRunAhead:
            # The function that is to blame has said so, or else all are.
            if history.static.isdisjoint(reading.functions):
                history.static |= reading.functions
            reading.functions = frozenset()
        except Exception as error:
            if not history.path:
                raise
            errors.append(error)
            branch, answer = history.path[-1]
            # A graph break says nothing against a guess: the usual way may well have one.
            has_raised = not isinstance(error, Error) or isinstance(error, RaisedAfterSideEffect)
            if not (has_raised and branch.is_guess) or branch in turned or len(turned) == MAX_WRONG_GUESSES:
                break
            branch.dead_end = answer
            history.turn(branch)
            turned.append(branch)
    for branch in turned:
        branch.dead_end = None
        history.turn(branch)
    if (known := history.turned) is not None:
        # The usual way stays captured.
        known.dead_end, history.turned = known.expected, None
        history.turn(known)
    elif isinstance(errors[0], Error):
        raise errors[0]
    if isinstance(errors[0], GraphBreak):
        raise RaisedAfterSideEffect(str(errors[0]))
    kind = type(errors[0]).__name__
    raise RaisedAfterSideEffect(f"cannot capture a call that may raise {kind} after the branch at {branch.line}")
