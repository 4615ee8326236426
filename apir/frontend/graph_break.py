"""Graph breaks: a call is right as it is, but no fixed graph can stand for it."""

from apir.errors import Error


class GraphBreak(Error):
    """A compiled model answers this by running the call in eager fallback. Any other error reaches the user."""


class RaisedAfterSideEffect(GraphBreak):
    """The model has raised after it had an effect, or may raise on this data. That holds for this call alone."""


class FailedCheck(GraphBreak):
    """A run has been dropped, since one of its flags failed. That holds for this call alone."""

    branch: int | None = None
    """The number of the branch whose answer the flag stands for, if it does."""


class CaptureWarning(Error, UserWarning):
    """A call has a graph break, and runs in eager fallback. A filter can make it the `apir.Error` that it also is."""
